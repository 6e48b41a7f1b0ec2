"""`compare`: compare a report with its baseline, and add the findings to it as one more suite."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.analysis import baselines
from fabci.analysis.baselines import SuiteBaseline
from fabci.analysis.findings import (
    ComparisonFinding,
    FindingKind,
    OutcomeComparison,
    format_findings,
)
from fabci.analysis.history.database import HistoryUnusable, SuiteRun, opened
from fabci.analysis.history.listing import day
from fabci.analysis.metric_findings import metric_findings, no_longer_measured
from fabci.config.pipeline import target_branch
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.logs.names import UniqueNames
from fabci.model.errors import UsageError
from fabci.model.results import (
    COMPARE,
    COMPARISON,
    TESTS,
    WHOLE_SUITE,
    Case,
    Outcome,
    Suite,
    bad_cases,
)
from fabci.model.text import plural
from fabci.reports.ci_systems import branch_of
from fabci.reports.summary import short_path
from fabci.results.identity import is_skipped_pipeline
from fabci.results.verdict import judge


@dataclass(frozen=True)
class CompareRequest:
    """The flags of `compare`."""

    files: Sequence[Path]
    """The baseline's results files. Without any, it is the target branch in the history."""
    accept: Sequence[str]
    partial: bool
    allow_no_baseline: bool
    verbose: bool


@dataclass(frozen=True)
class _ComparisonResult:
    findings: list[ComparisonFinding]
    compared: int
    """How many tests could be compared with an outcome in the baseline."""
    has_baseline: bool
    latest: SuiteRun | None


def compare(context: Context, request: CompareRequest) -> int:
    """Print and record the findings, and return the exit code. A dry run only omits recording."""
    settings, suites = context.settings, context.report.out.read().suites
    current = baselines.comparable(settings, suites)
    branch = branch_of(target_branch(settings.change))
    before = ", ".join(map(short_path, request.files)) or branch
    if not current and any(map(is_skipped_pipeline, suites)):
        return _not_compared(context, before, "the change needed no run", is_allowed=True)
    if not current:
        raise UsageError(
            f"{short_path(context.report.out.path)} has no results of this build to compare"
        )
    if request.files:
        pairs = baselines.from_files(settings, current, request.files, partial=request.partial)
        result = _find_differences(context, request, pairs)
        why_no_baseline = f"{before} has none of this run's tests"
    else:
        try:
            with opened(settings) as db:
                pairs = baselines.from_history(db, settings, current, branch)
                result = _find_differences(context, request, pairs)
        except HistoryUnusable as error:
            return _not_compared(
                context, before, f"cannot use the history: {error}", is_allowed=True
            )
        why_no_baseline = (
            f"the history has no other run of these tests on {branch} within history.keep. "
            "Only a clean checkout of it counts, or a run with history.branch set"
        )
        if latest := result.latest:
            before = f"{branch}{latest.commit and ' at '}{latest.commit} ({day(latest.started)})"
    if not result.has_baseline:
        is_allowed = request.allow_no_baseline
        hint = "" if is_allowed else ". --allow-no-baseline accepts that"
        return _not_compared(
            context, before, f"no baseline: {why_no_baseline}{hint}", is_allowed=is_allowed
        )
    context.console.say(f"Compared {plural(result.compared, 'test')} with {before}")
    for line in format_findings(result.findings, verbose=request.verbose):
        context.console.say(line)
    if any(one.kind is FindingKind.LOST for one in result.findings):
        context.console.say("\nIf a loss is intended, name it with --accept or in history.accept.")
    if doubtful := sum(one.kind is FindingKind.DOUBTFUL for one in result.findings):
        context.console.warn(
            f"{plural(doubtful, 'test')} may have got worse. Check with `fabci ab`"
        )
    names = UniqueNames()
    return _save(context, before, [one.as_case(names.of(one.name)) for one in result.findings])


def _find_differences(
    context: Context, request: CompareRequest, pairs: Sequence[SuiteBaseline]
) -> _ComparisonResult:
    options = context.settings.history
    accept, partial = [*options.accept, *request.accept], request.partial or not request.files
    has_tests = any(pair.first.kind == TESTS for pair in pairs)
    findings: list[ComparisonFinding] = []
    compared, is_covered, used = 0, False, []
    for pair in pairs:
        context.signals.check()
        if not pair.earlier:
            findings += _without_baseline(pair, request)
            continue
        outcomes = OutcomeComparison(pair, accept, options.runs, partial=partial)
        findings += outcomes.findings()
        findings += no_longer_measured(pair, outcomes.expected, options.runs, accept)
        if pair.first.kind == TESTS or not has_tests:  # a build alone is no baseline for tests
            compared += outcomes.compared
            is_covered |= bool(pair.current) and outcomes.expected.covers_suite
            used.append(pair.earlier[0])
    findings += metric_findings(context.settings, pairs, accept)
    may_have_losses = any(
        one.kind in (FindingKind.LOST, FindingKind.CUT_BASELINE) for one in findings
    )
    has_baseline = bool(compared) or is_covered or may_have_losses
    latest = max(used, key=lambda one: one.started, default=None)
    return _ComparisonResult(findings, compared, has_baseline, latest)


def _without_baseline(pair: SuiteBaseline, request: CompareRequest) -> Iterable[ComparisonFinding]:
    """Report a suite that has no earlier run. Its failures all count as new."""
    for case in (case for shard in pair.current for case in shard.cases() if case.outcome.bad):
        yield ComparisonFinding(
            FindingKind.BROKEN, pair.name, case.name, f"(not in the baseline) {case.reason}", case
        )
    if pair.first.kind == TESTS:
        why = "the baseline has no other run of it" + (
            "" if request.files else " within history.keep"
        )
        yield ComparisonFinding(FindingKind.NOT_COMPARED, pair.name, "", why)


def _not_compared(context: Context, before: str, why: str, *, is_allowed: bool) -> int:
    """Record that nothing was compared, which is an error unless `is_allowed`.

    An allowed one does not replace the failures that an earlier `compare` found.
    """
    context.console.warn(reason := f"nothing was compared: {why}")
    earlier = [suite for suite in context.report.out.read().suites if suite.name == COMPARE]
    if is_allowed and any(not case.infrastructure for _, case in bad_cases(earlier)):
        context.console.note("The report keeps the findings of the last `compare`")
        return judge(earlier).exit_code
    outcome = Outcome.SKIPPED if is_allowed else Outcome.ERROR
    return _save(
        context, before, [Case(WHOLE_SUITE, outcome, reason, infrastructure=not is_allowed)]
    )


def _save(context: Context, before: str, cases: Sequence[Case]) -> int:
    """Record the findings as a suite, and return its exit code.

    The suite passes even if all of its cases are skips, such as failures that are not new.
    """
    if context.dry_run:
        return judge([Suite(COMPARE, "", 0, cases, kind=COMPARISON, may_be_empty=True)]).exit_code
    secrets = context.supervisor.secrets
    with open_suite(
        context, COMPARE, {"before": before, "after": "this run"}, kind=COMPARISON
    ) as recorder:
        for case in cases:
            case.name, case.reason = secrets.mask_name(case.name), secrets.mask_all(case.reason)
        recorder.add_converted(cases)
        recorder.suite.may_be_empty = True
    return judge([recorder.suite]).exit_code
