"""`coverage`: merges what a report's tasks have stored, and finds the changed lines no test ran."""

import itertools
import json
import math
import re
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from pathlib import Path
from typing import Any

import msgspec

from fabci.builds.gcov_counts import MERGE_OPTIONS, require_module, run_module
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.execution.files import replace_atomically, sha256_of
from fabci.execution.git import GIT_ENV, GitRepository
from fabci.execution.short_commands import check_output
from fabci.model.errors import FabciError, MissingInput, UsageError, unknown
from fabci.model.results import COMPARISON, Case, Outcome, Output, Suite
from fabci.reports.coverage import COBERTURA, WRITTEN_BY_FABCI
from fabci.results import coverage_data
from fabci.results.coverage_data import BuildCoverage, CoverageIndex
from fabci.results.report_file import RESULTS
from fabci.results.store import load_report

_TOTAL, _CHANGED = "total", "changed lines"
"""The names of the cases that can miss a threshold."""
_COMPILED = (".c", ".cc", ".cpp", ".cxx", ".cu")
_MOST_LINES = 500
"""How many lines each of the suite's listings has at most. coverage.xml has everything."""


@dataclass(frozen=True)
class CoverageRequest:
    """The flags of `coverage`."""

    base: str | None
    project: str | None
    repo: Path | None
    merge: Sequence[Path]
    include: Sequence[re.Pattern[str]]
    exclude: Sequence[re.Pattern[str]]
    min_total: float | None
    min_changed: float | None

    def takes(self, path: str) -> bool:
        is_included = not self.include or any(one.match(path) for one in self.include)
        return is_included and not any(one.match(path) for one in self.exclude)


@dataclass(frozen=True)
class _Stored:
    """The coverage of one build in one task, and where it is."""

    build: BuildCoverage
    file: Path
    suite: str
    written: float

    def agrees_with(self, digests: dict[str, str]) -> bool:
        return all(digests.get(name, own) == own for name, own in self.build.digests.items())


def report_coverage(context: Context, request: CoverageRequest) -> list[Case]:
    """Write coverage.xml, and record the totals and the changed lines as a suite."""
    out = context.report.out
    own_suites = out.read().suites
    request = _with_missed_thresholds(request, own_suites)
    if request.min_changed is not None and not request.base:
        raise UsageError("--min-changed needs --base, which says what has changed")
    for module in ("gcovr", *(["diff_cover"] if request.base else [])):
        require_module(module)
    reports = [(out.path, own_suites), *map(_other_report, request.merge)]
    if not any(coverage_data.data_names(suites) for _, suites in reports):
        raise MissingInput(f"the report in {out.path} has no coverage. Run tests with --mode cov")
    stored, lost, missing = _read_data(reports)
    stored = _of_project(stored, request.project, context.settings.project)
    repo = request.repo or _directory_of(stored)
    patch = _patch(repo, request.base) if request.base else None
    stored, outdated = _of_one_source(stored, repo if request.base else None)
    given = {name: getattr(request, name) for name in ("base", "min_total", "min_changed")}
    properties = {name: str(value) for name, value in given.items() if value is not None}
    with (
        open_suite(context, coverage_data.SUITE, properties, kind=COMPARISON) as recorder,
        context.supervisor.scratch() as scratch,
    ):
        (out.path / COBERTURA).unlink(missing_ok=True)
        digests = {name: one for its in stored for name, one in its.build.digests.items()}
        cases = [_total(_merge(context, stored, request, scratch, repo), request)] if stored else []
        if stored and patch is not None:
            cases.append(_changed(context, request, repo, patch, digests, scratch))
        if missing:
            cases.append(_listing("missing data", Outcome.ERROR, "left no coverage data", missing))
        if lost:
            why = "ended without writing counts, as after SIGKILL, a crash or _exit()"
            cases.append(_listing("lost counts", Outcome.SKIPPED, why, lost))
        if outdated:
            why = "tested another version of the source, which is left out"
            cases.append(_listing("other sources", Outcome.SKIPPED, why, outdated))
        for case in cases:
            case.started = time.time()
            case.reproduce = context.invocation.command() if case.outcome.bad else ""
        return [recorder.add(case) for case in cases]


def _with_missed_thresholds(request: CoverageRequest, suites: Sequence[Suite]) -> CoverageRequest:
    """Keep a threshold that an earlier call has missed, unless this call gives another."""
    for suite in (suite for suite in suites if suite.name == coverage_data.SUITE):
        failed = {case.name for case in suite.cases if case.outcome is Outcome.FAILED}
        if _TOTAL in failed and "min_total" in suite.properties and request.min_total is None:
            request = replace(request, min_total=float(suite.properties["min_total"]))
        if _CHANGED in failed and "min_changed" in suite.properties and request.min_changed is None:
            base, least = suite.properties["base"], float(suite.properties["min_changed"])
            request = replace(request, base=request.base or base, min_changed=least)
    return request


def _other_report(directory: Path) -> tuple[Path, list[Suite]]:
    if not (directory / RESULTS).is_file():
        raise MissingInput(f"--merge: {directory} has no {RESULTS}")
    return directory, load_report(directory).suites


def _read_data(
    reports: Iterable[tuple[Path, Sequence[Suite]]],
) -> tuple[list[_Stored], list[str], list[str]]:
    """Return the data, the processes that lost their counts, and the suites that lack data."""
    stored, lost, missing, seen = [], [], [], set()
    for directory, suites in reports:
        # The reports of jobs and of other sites are below the one that they were merged into.
        indexes = directory.rglob(f"{coverage_data.DIRECTORY}/*/{coverage_data.INDEX}")
        places = {path.parent.name: path for path in indexes}
        for name, suite in coverage_data.data_names(suites).items():
            if name not in places:
                missing.append(suite)
            elif name not in seen:
                seen.add(name)
                index, place = _read_index(places[name]), places[name].parent.absolute()
                lost += index.lost
                for build in index.builds:
                    stored.append(_Stored(build, place / build.file, suite, index.written))
    return stored, lost, missing


def _read_index(path: Path) -> CoverageIndex:
    try:
        index = msgspec.json.decode(path.read_bytes(), type=CoverageIndex)
    except msgspec.DecodeError as problem:
        raise FabciError(f"{path} is damaged: {problem}. Run its tests again") from None
    if index.version != coverage_data.VERSION:
        raise FabciError(f"{path} was written by another version of fabci. Run its tests again")
    return index


def _of_project(stored: Sequence[_Stored], given: str | None, usual: str) -> list[_Stored]:
    projects = sorted({one.build.project for one in stored})
    if given and stored and given not in projects:
        raise UsageError(
            f"--project: the report's coverage has an {unknown('project', given, projects)}"
        )
    if not given and len(projects) > 1 and usual not in projects:
        raise UsageError(f"the report has coverage of {' and '.join(projects)}. Give --project")
    chosen = given or (projects[0] if len(projects) == 1 else usual)
    return [one for one in stored if one.build.project == chosen]


def _directory_of(stored: Sequence[_Stored]) -> Path:
    """Return the directory that was built last, or the working directory if there is none here."""
    sources = (Path(one.build.source) for one in sorted(stored, key=lambda one: -one.written))
    return next((path for path in sources if path.is_absolute() and path.is_dir()), Path.cwd())


def _of_one_source(stored: Sequence[_Stored], repo: Path | None) -> tuple[list[_Stored], list[str]]:
    """Return the data of one version of the source, and the suites that tested another.

    Lines of different versions cannot be added up. The checkout's version wins, and else the last.
    """
    names = {name for one in stored for name in one.build.digests}
    here = {n: sha256_of(repo / n) for n in names if (repo / n).is_file()} if repo else {}
    kept, outdated, digests = [], [], dict[str, str]()
    for one in sorted(stored, key=lambda one: (not one.agrees_with(here), -one.written)):
        if one.agrees_with(digests):
            kept.append(one)
            digests |= one.build.digests
        else:
            outdated.append(one.suite)
    return kept, outdated


def _merge(
    context: Context, stored: Sequence[_Stored], request: CoverageRequest, scratch: Path, repo: Path
) -> dict[str, Any]:
    """Write coverage.xml, and return gcovr's summary."""
    names = {name for one in stored for name in one.build.digests}
    if not (chosen := set(filter(request.takes, names))):
        raise FabciError("no source file with coverage is left. Check --include and --exclude")
    # A file of options, since thousands of shards or patterns would not fit on a command line.
    options = [
        f"add-tracefile = {_link(one.file, scratch / f'{n}.json.gz')}"
        for n, one in enumerate(stored)
    ]
    left_out = "|".join(map(re.escape, sorted(names - chosen)))
    options += [f"exclude = (?:{left_out})$"] if left_out else []
    (scratch / "gcovr.cfg").write_text("\n".join(options) + "\n")
    arguments = [*MERGE_OPTIONS, "--cobertura", COBERTURA, "--json-summary", "summary.json"]
    run_module(context, "gcovr", arguments, scratch)
    xml = re.sub(
        r"<source>.*?</source>",
        lambda _: f"<source>{escape(str(repo.absolute()))}</source>",
        (scratch / COBERTURA).read_text("utf-8"),
    )
    replace_atomically(context.report.out.path / COBERTURA, xml.encode() + WRITTEN_BY_FABCI)
    summary: dict[str, Any] = json.loads((scratch / "summary.json").read_bytes())
    return summary


def _link(file: Path, link: Path) -> str:
    """Give a file a plain name, because gcovr takes the name of a tracefile as a glob."""
    link.symlink_to(file)
    return link.name


def _share(ran: int, total: int, noun: str) -> str:
    """Return text such as "66.6% of 3 lines". It rounds down, so that 100% means all."""
    return (
        f"{math.floor(1000 * ran / total) / 10:g}% of {total:,} {noun}" if total else f"no {noun}"
    )


def _judged(name: str, reason: str, ran: int, total: int, least: float | None, text: str) -> Case:
    is_short = least is not None and 100 * ran < least * total
    reason += f", which is below the {least:g}% that are required" if is_short else ""
    outputs = [Output("coverage", excerpt=text)] if text else []
    return Case(name, Outcome.FAILED if is_short else Outcome.PASSED, reason, outputs=outputs)


def _total(summary: dict[str, Any], request: CoverageRequest) -> Case:
    kinds = {"function": "functions", "branch": "branches", "line": "lines"}
    function, branch, line = (
        _share(summary[f"{kind}_covered"], summary[f"{kind}_total"], noun)
        for kind, noun in kinds.items()
    )
    ran, total = Counter[str](), Counter[str]()
    for file in summary["files"]:
        directory = "/".join(Path(file["filename"]).parent.parts[:2]) or "."
        ran[directory] += file["line_covered"]
        total[directory] += file["line_total"]
    width = max(map(len, total), default=0)
    rows = (f"{d:{width}}  {_share(ran[d], total[d], 'lines')}" for d in sorted(total) if total[d])
    reason = f"tests ran {function}, {branch} and {line}"
    return _judged(_TOTAL, reason, ran.total(), total.total(), request.min_total, _limited(rows))


def _patch(repo: Path, base: str) -> str:
    """Return what has changed in the directory since it left `base`, new files and edits too."""
    git = GitRepository(repo)
    if not GitRepository.around(repo):
        raise UsageError(f"--base needs a git checkout, and {repo} is in none. Give --repo")
    if base.startswith("-") or not (commit := git.commit(base, f"origin/{base}")):
        raise UsageError(f'--base: the checkout {repo} has no "{base}". Fetch it')
    if not (start := git.query("merge-base", commit, "HEAD")):
        raise UsageError(f'--base: HEAD and "{base}" have no common commit. Fetch more history')
    plain = ("--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/")
    options = ("-U0", "--inter-hunk-context=0", "--find-renames", "--relative", *plain)
    patch = git.read("-c", "core.quotePath=false", "diff", *options, start, "--", ".")
    for name in git.read("ls-files", "-z", "--others", "--exclude-standard").split("\0"):
        if name.endswith((*_COMPILED, ".h", ".hpp", ".inl")) and (repo / name).is_file():
            lines = (repo / name).read_bytes().count(b"\n") + 1
            patch += f"diff --git a/{name} b/{name}\n--- /dev/null\n+++ b/{name}\n"
            patch += f"@@ -0,0 +1,{lines} @@\n" + "+\n" * lines
    return patch


def _changed(
    context: Context,
    request: CoverageRequest,
    repo: Path,
    patch: str,
    digests: dict[str, str],
    scratch: Path,
) -> Case:
    name = _CHANGED
    for file in filter(request.takes, sorted(digests)):
        if (repo / file).is_file() and sha256_of(repo / file) != digests[file]:
            reason = f"{repo / file} is not the file that was tested. Run the tests again"
            return Case(name, Outcome.ERROR, reason)
    if not any((repo / file).is_file() for file in digests):
        return Case(name, Outcome.ERROR, f"{repo} has none of the tested files. Give --repo")
    (scratch / "patch").write_text(patch, "utf-8", "replace")
    # diff-cover takes paths from the top of a checkout.
    check_output("git", "init", "-q", scratch, env=GIT_ENV)
    arguments = [COBERTURA, "--diff-file", "patch", "--format", "json:changed.json", "--quiet"]
    run_module(context, "diff_cover.diff_cover_tool", arguments, scratch)
    result = json.loads((scratch / "changed.json").read_bytes())
    total = result["total_num_lines"]
    ran = total - result["total_num_violations"]
    unbuilt = [
        file
        for file in _files_with_new_lines(patch)
        if file.endswith(_COMPILED) and file not in digests and request.takes(file)
    ]
    listing = itertools.chain(
        (f"{file}: changed, but not compiled in any of the builds" for file in unbuilt),
        *(
            _lines(repo, f, one["violation_lines"])
            for f, one in sorted(result["src_stats"].items())
        ),
    )
    reason = f"tests ran {_share(ran, total, 'lines')} of code that changed since {request.base}"
    reason = reason if total else f"no compiled line of code has changed since {request.base}"
    case = _judged(name, reason, ran, total, request.min_changed, _limited(listing))
    if unbuilt:
        case.reason += f"; changed and not compiled: {', '.join(unbuilt[:3])}"
        case.reason += f" and {len(unbuilt) - 3} more" if len(unbuilt) > 3 else ""
        if request.min_changed:  # how much of them is code is unknown, and none of it has run
            case.outcome = Outcome.FAILED
            case.reason += ". Build those too, or --exclude them"
    return case


def _files_with_new_lines(patch: str) -> Iterator[str]:
    for part in re.split(r"(?m)^diff --git ", patch):
        name = re.search(r"(?m)^\+\+\+ b/([^\t\n]+)", part)
        if name and re.search(r"(?m)^@@ \S+ \+\d+(?:,[1-9]\d*)? @@", part):
            yield name[1]


def _lines(repo: Path, file: str, numbers: Sequence[int]) -> Iterator[str]:
    text = (repo / file).read_text("utf-8", "replace").split("\n")
    return (f"{file}:{number}: {text[number - 1].strip()[:160]}" for number in numbers)


def _listing(name: str, outcome: Outcome, why: str, subjects: Sequence[str]) -> Case:
    more = f" and {len(subjects) - 1:,} more" if len(subjects) > 1 else ""
    outputs = [Output("coverage", excerpt=_limited(subjects))] if more else []
    return Case(name, outcome, f"{subjects[0]}{more} {why}", outputs=outputs)


def _limited(lines: Iterable[str]) -> str:
    every = list(lines)
    more = [f"and {len(every) - _MOST_LINES:,} more"] if len(every) > _MOST_LINES else []
    return "\n".join([*every[:_MOST_LINES], *more])
