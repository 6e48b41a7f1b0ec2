"""Read the variables of CI systems, and write the annotations and summaries that they display."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from fabci.execution.files import short_digest
from fabci.execution.locks import locked
from fabci.model.results import SourceLocation

Level = Literal["warning", "error"]
MOST_ANNOTATIONS = 10
"""GitHub shows at most this many annotations of each level for one step."""
_LONGEST_ANNOTATION = 4000
_LARGEST_STEP_SUMMARY = 1 << 20

# The first variable of a row identifies the CI system, and the whole row one of its builds.
_CI_BUILDS = (
    ("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT"),
    ("CI_PIPELINE_ID",),
    ("BUILD_BUILDID",),
    ("BUILD_NUMBER", "JOB_NAME"),
)
_CI_URLS = (
    "{GITHUB_SERVER_URL}/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}",
    "https://github.com/{GITHUB_REPOSITORY}/actions/runs/{GITHUB_RUN_ID}",
    "{CI_JOB_URL}",
    "{CI_PIPELINE_URL}",
    "{SYSTEM_COLLECTIONURI}{SYSTEM_TEAMPROJECTID}/_build/results?buildId={BUILD_BUILDID}",
    "{SYSTEM_COLLECTIONURI}{SYSTEM_TEAMPROJECT}/_build/results?buildId={BUILD_BUILDID}",
    "{BUILD_URL}",
    "{BUILDKITE_BUILD_URL}",
    "{CIRCLE_BUILD_URL}",
)
_CI_CHANGES = (
    ("GITHUB_REF", "GITHUB_REPOSITORY", "GITHUB_WORKFLOW", "GITHUB_JOB"),
    ("CI_COMMIT_REF_NAME", "CI_PROJECT_PATH", "CI_JOB_NAME"),
    ("BUILD_SOURCEBRANCH", "BUILD_DEFINITIONNAME", "SYSTEM_JOBNAME"),
    ("JOB_NAME", "CHANGE_ID"),
)
_JENKINS_REQUEST_VARIABLES = ("CHANGE_ID", "CHANGE_TARGET", "ghprbPullId", "GERRIT_CHANGE_NUMBER")
_REQUEST = re.compile(r"(?i)(refs/)?([#!]|[pm]r[/-]|pull/|merge-requests/)\d+(/\w+)?")


def ci_build(environ: Mapping[str, str]) -> str:
    """Return a string that identifies the surrounding CI build, or "" outside CI."""
    for names in _CI_BUILDS:
        if environ.get(names[0]):
            return " ".join(f"{name}={environ[name]}" for name in names if name in environ)
    return ""


def ci_url(environ: Mapping[str, str]) -> str:
    """Return the address of the CI build's page, or "" if there is none."""
    for template in _CI_URLS:
        with contextlib.suppress(KeyError):
            if url := template.format_map(environ):
                return url
    return ""


def ci_change(environ: Mapping[str, str]) -> str:
    """Return a name that all builds of this branch or pull request share, or "" outside CI."""
    for names in _CI_CHANGES:
        if environ.get(names[0]):
            return " ".join(environ.get(name, "") for name in names).strip()
    return ""


class CiTrigger(NamedTuple):
    """What a CI system was asked to build."""

    branch: str
    """Empty for a tag. For a pull request, the branch that it comes from."""
    commit: str
    is_request: bool
    """Whether it builds a pull request or a merge request."""


def ci_trigger(environ: Mapping[str, str]) -> CiTrigger | None:
    """Return what GitHub, GitLab, Azure or Jenkins is building, or None anywhere else."""

    def first(*names: str) -> str:
        return next(filter(None, map(environ.get, names)), "")

    if ref := first("GITHUB_REF"):
        # For most of these events, the ref is the target branch while the code is the request's.
        event = first("GITHUB_EVENT_NAME")
        is_request = event.startswith(("pull_request", "merge_group", "issue_comment"))
        ref, commit = first("GITHUB_HEAD_REF") or ref, first("GITHUB_SHA")
        is_request |= bool(first("GITHUB_HEAD_REF", "GITHUB_BASE_REF"))
    elif ref := first("CI_COMMIT_REF_NAME"):
        ref, commit = "" if first("CI_COMMIT_TAG") else ref, first("CI_COMMIT_SHA")
        is_request = bool(first("CI_MERGE_REQUEST_IID", "CI_EXTERNAL_PULL_REQUEST_IID"))
    elif ref := first("BUILD_SOURCEBRANCH"):
        ref, commit = first("SYSTEM_PULLREQUEST_SOURCEBRANCH") or ref, first("BUILD_SOURCEVERSION")
        is_request = first("BUILD_REASON") == "PullRequest"
    elif first("JENKINS_URL", "BUILD_NUMBER") and first(
        "BRANCH_NAME", "GIT_BRANCH", *_JENKINS_REQUEST_VARIABLES
    ):
        ref = "" if first("TAG_NAME") else first("CHANGE_BRANCH", "BRANCH_NAME", "GIT_BRANCH")
        commit, is_request = first("GIT_COMMIT"), bool(first(*_JENKINS_REQUEST_VARIABLES))
    else:
        return None
    return CiTrigger(branch_of(ref), commit, is_request or names_a_request(ref))


def branch_of(ref: str) -> str:
    """Return `main` for `refs/heads/main` or `origin/main`, and "" for a tag."""
    name = re.sub(r"^(refs/heads/|(refs/remotes/)?(origin|upstream)/)", "", ref)
    return "" if name.startswith("refs/tags/") else name


def names_a_request(ref: str) -> bool:
    """Return whether a ref is that of a pull request, such as `pr/12` or `refs/pull/12/merge`."""
    return bool(_REQUEST.fullmatch(branch_of(ref)))


def annotations(
    environ: Mapping[str, str],
    level: Level,
    title: str,
    message: str,
    at: SourceLocation | None = None,
) -> list[str]:
    """Return the lines for standard output that make GitHub or Azure display a message."""
    title, message = (
        _without_inline_commands(text[:_LONGEST_ANNOTATION]) for text in (title, message)
    )
    lines = []
    if _on_github(environ):
        place = f"file={_github_property(at.file)},line={at.line}," if at else ""
        lines.append(
            f"::{level} {place}title={_github_property(title)}::{_one_line(message, '%25')}"
        )
    if _on_azure(environ):
        text = _one_line(f"{title}: {message}", "%AZP25")
        place = f";sourcepath={_azure_property(at.file)};linenumber={at.line}" if at else ""
        lines.append(f"##vso[task.logissue type={level}{place}]{text}")
    return lines


def _github_property(text: str) -> str:
    return _one_line(_without_inline_commands(text), "%25").replace(":", "%3A").replace(",", "%2C")


def _azure_property(text: str) -> str:
    escaped = _one_line(_without_inline_commands(text), "%AZP25")
    return escaped.replace(";", "%3B").replace("]", "%5D")


def without_commands(environ: Mapping[str, str], text: str) -> str:
    """Alter text so that GitHub and Azure do not run the workflow commands that it may hold."""
    if not (_on_github(environ) or _on_azure(environ)):
        return text
    return re.sub(r"(?m)^([^\S\n]*):(?=:)", r"\1: ", _without_inline_commands(text))


def put_step_summary(environ: Mapping[str, str], markdown: Path) -> None:
    """Add a summary to GitHub's page for this step, in place of this directory's earlier one."""
    if not environ.get("GITHUB_STEP_SUMMARY"):
        return
    path = Path(environ["GITHUB_STEP_SUMMARY"])
    mark = f"fabci {short_digest(str(markdown.resolve()))} -->\n".encode()
    opening, closing = b"\n<!-- " + mark, b"\n<!-- end of " + mark
    # A container may be given the variable without the file.
    with contextlib.suppress(OSError), locked(path):
        before, _, rest = path.read_bytes().partition(opening)
        after = rest.partition(closing)[2]
        block = opening + markdown.read_bytes() + closing
        if len(before + block + after) > _LARGEST_STEP_SUMMARY:  # GitHub would drop all of it
            block = opening + markdown.read_bytes().partition(b"\n")[0] + b"\n" + closing
        path.write_bytes(before + block + after)


def _on_github(environ: Mapping[str, str]) -> bool:
    return environ.get("GITHUB_ACTIONS") == "true"


def _on_azure(environ: Mapping[str, str]) -> bool:
    # UCX's containers lack Azure's TF_BUILD, so its pipelines pass them RUNNING_IN_AZURE.
    return bool(environ.get("TF_BUILD")) or environ.get("RUNNING_IN_AZURE") == "yes"


def _without_inline_commands(text: str) -> str:
    """Break up `##[` and `##vso[`, which GitHub and Azure take for commands anywhere in a line."""
    return re.sub(r"##(?=(?i:vso)?\[)", "## ", text)


def _one_line(text: str, percent: str) -> str:
    return text.replace("%", percent).replace("\r", "%0D").replace("\n", "%0A")
