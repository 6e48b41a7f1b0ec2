"""`compare`: a report against its baseline, as one more suite of that report."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.analysis import baselines
from fabci.analysis.baselines import SuiteBaseline
from fabci.analysis.findings import ComparisonFinding, FindingKind, OutcomeComparison, listing
from fabci.analysis.history.database import HistoryUnusable, SuiteRun, opened
from fabci.analysis.history.listing import day
from fabci.analysis.metric_findings import measured, no_longer_measured
from fabci.config.pipeline import target_branch
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.logs.names import UniqueNames
from fabci.logs.registry import plural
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
from fabci.reports.ci_systems import branch_of
from fabci.reports.summary import short_path
from fabci.results.identity import is_waived
from fabci.results.verdict import judge


@dataclass(frozen=True)
class CompareRequest:
    files: Sequence[Path]
    """Without any, the baseline is the target branch in the history."""
    accept: Sequence[str]
    partial: bool
    allow_no_baseline: bool
    verbose: bool


@dataclass(frozen=True)
class _Result:
    findings: list[ComparisonFinding]
    compared: int
    """Tests on which both sides have a word."""
    has_baseline: bool
    latest: SuiteRun | None


def compare(context: Context, request: CompareRequest) -> int:
    """Returns the exit code, which a dry run has too."""
    settings, suites = context.settings, context.report.out.read().suites
    now, branch = baselines.comparable(settings, suites), branch_of(target_branch(settings.change))
    before = ", ".join(map(short_path, request.files)) or branch
    if not now and any(map(is_waived, suites)):
        return _not_compared(context, before, "the change needed no run", is_allowed=True)
    if not now:
        raise UsageError(
            f"{short_path(context.report.out.path)} has no results of this build to compare"
        )
    if request.files:
        pairs = baselines.from_files(settings, now, request.files, partial=request.partial)
        result = _judge(context, request, pairs)
        lack = f"{before} has none of this run's tests"
    else:
        try:
            with opened(settings) as db:
                result = _judge(context, request, baselines.from_history(db, settings, now, branch))
        except HistoryUnusable as trouble:
            return _not_compared(
                context, before, f"cannot use the history: {trouble}", is_allowed=True
            )
        lack = (
            f"the history has no other run of these tests on {branch} within history.keep. "
            "Only a clean checkout of it counts, or a run with history.branch set"
        )
        if latest := result.latest:
            before = f"{branch}{latest.commit and ' at '}{latest.commit} ({day(latest.started)})"
    if not result.has_baseline:
        is_allowed = request.allow_no_baseline
        hint = "" if is_allowed else ". --allow-no-baseline accepts that"
        return _not_compared(context, before, f"no baseline: {lack}{hint}", is_allowed=is_allowed)
    context.console.say(f"Compared {plural(result.compared, 'test')} with {before}")
    for line in listing(result.findings, verbose=request.verbose):
        context.console.say(line)
    if any(one.kind is FindingKind.LOST for one in result.findings):
        context.console.say("\nIf a loss is intended, name it with --accept or in history.accept.")
    if doubtful := sum(one.kind is FindingKind.DOUBTFUL for one in result.findings):
        context.console.warn(f"{plural(doubtful, 'test')} may have got worse. `fabci ab` can tell")
    names = UniqueNames()
    return _save(context, before, [one.as_case(names.of(one.name)) for one in result.findings])


def _judge(context: Context, request: CompareRequest, pairs: Sequence[SuiteBaseline]) -> _Result:
    options = context.settings.history
    accept, partial = [*options.accept, *request.accept], request.partial or not request.files
    has_tests = any(pair.first.kind == TESTS for pair in pairs)
    findings: list[ComparisonFinding] = []
    compared, is_covered, used = 0, False, []
    for pair in pairs:
        context.signals.check()
        if not pair.before:
            findings += _without_baseline(pair, request)
            continue
        outcomes = OutcomeComparison(pair, accept, options.runs, partial=partial)
        findings += outcomes.findings()
        findings += no_longer_measured(pair, outcomes.expected, options.runs, accept)
        if pair.first.kind == TESTS or not has_tests:  # a build alone is no baseline for tests
            compared += outcomes.compared
            is_covered |= bool(pair.now) and outcomes.expected.covers_suite
            used.append(pair.before[0])
    findings += measured(context.settings, pairs, accept)
    may_have_losses = any(
        one.kind in (FindingKind.LOST, FindingKind.CUT_BASELINE) for one in findings
    )
    has_baseline = bool(compared) or is_covered or may_have_losses
    latest = max(used, key=lambda one: one.started, default=None)
    return _Result(findings, compared, has_baseline, latest)


def _without_baseline(pair: SuiteBaseline, request: CompareRequest) -> Iterable[ComparisonFinding]:
    for case in (case for shard in pair.now for case in shard.cases() if case.outcome.bad):
        yield ComparisonFinding(
            FindingKind.BROKEN, pair.name, case.name, f"(not in the baseline) {case.reason}", case
        )
    if pair.first.kind == TESTS:
        why = "the baseline has no other run of it" + (
            "" if request.files else " within history.keep"
        )
        yield ComparisonFinding(FindingKind.NOT_COMPARED, pair.name, "", why)


def _not_compared(context: Context, before: str, why: str, *, is_allowed: bool) -> int:
    context.console.warn(reason := f"nothing was compared: {why}")
    earlier = [suite for suite in context.report.out.read().suites if suite.name == COMPARE]
    if is_allowed and any(not case.infrastructure for _, case in bad_cases(earlier)):
        context.console.note("The findings of the last `compare` stand")
        return judge(earlier).exit_code
    outcome = Outcome.SKIPPED if is_allowed else Outcome.ERROR
    return _save(
        context, before, [Case(WHOLE_SUITE, outcome, reason, infrastructure=not is_allowed)]
    )


def _save(context: Context, before: str, cases: Sequence[Case]) -> int:
    """Its findings may all be skips, such as failures that are not new."""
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
