"""Commits the report's summary to a git repository that other runs push to as well."""

import os
import random
import re
import time
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote, urlsplit

from fabci.builds.git_refs import run_git, without_credentials
from fabci.config.pipeline import Summaries, plain_ref
from fabci.context.context import Context
from fabci.execution.files import file_name, replace_atomically, short_digest
from fabci.execution.git import GitRepository
from fabci.model.errors import InfrastructureError, UsageError
from fabci.model.text import printable
from fabci.pipelines.steps.summary import ReportSummary
from fabci.reports.summary import verdict_line

TOKEN = "PAT"
"""The variable that holds a personal access token for the repository."""
_PUSH_CONFLICT = re.compile(
    "fetch first|non-fast-forward|cannot lock ref|failed to update ref|incorrect old value"
    "|reference already exists"
)
_LOOPBACK = ("localhost", "127.0.0.1", "::1")
_LONGEST_PAUSE = 5.0


def save_summary(context: Context, summary: ReportSummary) -> Path:
    """Commit and push the summary, and return its path in the repository.

    If another run pushes first, this starts again from a fresh clone.
    """
    summaries = context.settings.summaries
    url, env = without_credentials(_with_token(_location(summaries)))
    context.supervisor.secrets.learn({"SECRET": _authorization(env)})
    branch = [f"--branch={plain_ref(summaries.branch)}"] if summaries.branch else []
    if not summary.report.suites:
        raise UsageError(f"there are no results in {context.report.out.path} to save a summary of")
    path = Path(summaries.directory, _file_name(summary))
    if context.dry_run:
        context.console.note(f"would commit {path} to {url}")
        return path
    for attempt in range(summaries.attempts):
        if attempt:
            context.console.note(f"another run pushed to {url} first: trying again")
            pause = random.uniform(0, min(0.1 * 2 ** min(attempt, 8), _LONGEST_PAUSE))
            context.supervisor.wait(lambda: False, pause)
        with context.supervisor.scratch() as clone:
            arguments = ("clone", "--quiet", "--depth=1", "--no-local", "--origin=origin", *branch)
            run_git(context, f"clone {url}", clone, *arguments, "--", url, ".", env=env)
            if not _commit(context, clone, path, summary) or _push(context, clone, url, env):
                return path
    raise InfrastructureError(
        f"cannot push to {url}: others came first in each of {summaries.attempts} attempts"
    )


def _location(summaries: Summaries) -> str:
    if summaries.repository:
        return summaries.repository
    if re.fullmatch(r"[\w.-]+/[\w.-]+", on_github := os.environ.get("INTERNAL", "")):
        return f"https://github.com/{on_github}"
    raise UsageError("no repository for summaries: pass --repository, or set summaries.repository")


def _with_token(location: str) -> str:
    """Add the token to an HTTP URL, unless the URL has credentials of its own."""
    token = os.environ.get(TOKEN, "").strip()
    if not token or not location.startswith(("http://", "https://")):
        return location
    parts = urlsplit(location)
    if "@" in parts.netloc:
        return location
    if parts.scheme == "http" and parts.hostname not in _LOOPBACK:
        raise UsageError(f"{location} would get {TOKEN} unencrypted: use https")
    credentials = token if ":" in token else f"x-access-token:{token}"
    return parts._replace(netloc=f"{quote(credentials, safe=':')}@{parts.netloc}").geturl()


def _authorization(env: Mapping[str, str | None]) -> str | None:
    """Return the token as git encodes it in a header, so that this form can be masked too."""
    headers = (value for name, value in env.items() if name.startswith("GIT_CONFIG_VALUE_"))
    return next((header.split()[-1] for header in headers if header), None)


def _file_name(summary: ReportSummary) -> str:
    """Return a name that depends only on the run, so that saving twice adds no second file."""
    started = min((suite.started for suite in summary.report.suites if suite.started), default=0)
    when = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(started))
    version = summary.release.partition(" ")[2]
    suites = [(suite.name, suite.host, suite.started) for suite in summary.report.suites]
    which = short_digest(ascii(suites), 8)  # Several cells can start in the same second.
    parts = filter(None, [version, summary.job, os.environ.get("BUILD_NUMBER"), when, which])
    return f"summary_{'_'.join(map(file_name, parts))}.log"


def _commit(context: Context, clone: Path, path: Path, summary: ReportSummary) -> bool:
    """Commit the summary. Returns False if the repository has exactly this file already."""
    directory = clone.resolve() / path.parent
    if directory.resolve() != directory or ".git" in path.parts:
        raise UsageError(f"summaries.directory: {path.parent} is a link, or is git's own")
    directory.mkdir(parents=True, exist_ok=True)
    replace_atomically(clone / path, printable(summary.text).encode())
    run_git(context, f"add {path}", clone, "--literal-pathspecs", "add", "--force", "--", str(path))
    repository = GitRepository(clone)
    if not repository.read("status", "--porcelain"):
        return False
    known = repository.query("config", "user.name") and repository.query("config", "user.email")
    identity = [] if known else ["-c", "user.name=fabci", "-c", "user.email=fabci@localhost"]
    body = "\n".join(filter(None, [summary.release, verdict_line(summary.verdict)]))
    message = f"--message=Add the summary of {printable(summary.job)}\n\n{body}"
    run_git(context, f"commit {path}", clone, *identity, "commit", "--quiet", message)
    return True


def _push(context: Context, clone: Path, url: str, env: Mapping[str, str | None]) -> bool:
    """Push the commit. Returns False if the branch has moved since the clone."""
    try:
        run_git(context, f"push to {url}", clone, "push", "--quiet", "origin", "HEAD", env=env)
    except InfrastructureError as error:
        if _PUSH_CONFLICT.search(str(error)):
            return False
        raise
    return True
