"""Runs a project's own `make check`, with a case for each result of Automake's test harness."""

import contextlib
import re
import shutil
import stat
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fabci.builds.builder import BuildResult, build_project, label_of
from fabci.builds.cache import Cache
from fabci.builds.under_test import note_build
from fabci.config.settings import AcceptedDiagnostic
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.files import file_name, list_tree, mask_file
from fabci.execution.machine.cpus import usable_cpus
from fabci.logs.attribution import (
    FailureAccounting,
    LogDiagnostics,
    attribute_diagnostics,
    suite_cases,
)
from fabci.logs.cursor import BoundedOutput
from fabci.logs.diagnostics import IN_A_PROGRAM, IN_ANY_TEST, Diagnostic, DiagnosticKind
from fabci.logs.names import UniqueNames
from fabci.logs.scanner import scan_file, text_of
from fabci.model.commands import CaseVerdict, Command, Side, Test
from fabci.model.errors import UsageError
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output
from fabci.model.text import excerpt, printable
from fabci.suites.naming import build_choices, name_suite
from fabci.suites.plan import SuitePlan, preview, run_plan
from fabci.suites.wrapper import Wrapper, libtool_in

_VERDICTS = {
    "PASS": CaseVerdict(Outcome.PASSED),
    "FAIL": CaseVerdict(Outcome.FAILED, "FAIL"),
    "SKIP": CaseVerdict(Outcome.SKIPPED, "SKIP"),
    "XFAIL": CaseVerdict(Outcome.SKIPPED, "XFAIL: it failed, as expected"),
    "XPASS": CaseVerdict(Outcome.FAILED, "XPASS: it passed, and is expected to fail"),
    "ERROR": CaseVerdict(Outcome.ERROR, "ERROR: a hard error"),
}
_TRS_RESULT = re.compile(rf"^\s*:test-result:\s*({'|'.join(_VERDICTS)})\b", re.MULTILINE)
_PRINTED_RESULT = re.compile(r"(X?PASS|X?FAIL|SKIP): (\S+)$")
_LOG_COMPILE = re.compile(r"^(\w*LOG_COMPILE) = ((?:.*\\\n)*.*)", re.MULTILINE)
_NOTHING_DONE = re.compile(r"make\S*: (?:Nothing to be done for \S+|\S+ is up to date\.)")
_COMPILED = (".o", ".lo", ".a", ".la", ".so", ".d", ".mod", ".gcno")
_CUT_SHORT = "make check did not run to its end, so some tests may have no result"
_NONE_PASSED = "Automake reports no test that passed. --allow-empty goes by make's exit code alone"


def run_make_check(context: Context, *, allow_empty: bool) -> None:
    """Build the project, and run `make check` in its build tree in the cache."""
    build = build_project(context, context.settings.project)
    assert build.entry
    note_build(context, build)
    parts, program = [label_of(build.entry.path)], build_choices(context.settings)
    named = name_suite(context, "make-check", parts, program)
    check_with_make(context, build, named.text, named.properties, {}, allow_empty=allow_empty)


def check_with_make(
    context: Context,
    build: BuildResult,
    name: str,
    properties: Mapping[str, str],
    variables: Mapping[str, str],
    *,
    allow_empty: bool,
    timeout: float | None = None,
) -> None:
    """Run the tests of a build as the suite `name`, with more `properties` and `variables`."""
    options, entry, configuration = context.settings.build, build.entry, build.configuration
    assert entry and configuration
    target = configuration.recipe.make_target
    allow_empty |= configuration.recipe.check == target  # the recipe says that it has no harness
    tree, jobs = configuration.tree(entry), options.jobs or len(usable_cpus())
    env = {**configuration.environment(entry, jobs, ccache=options.ccache), **variables}
    make_logs: dict[Path, CaseVerdict] = {}  # empty unless make has ended by itself

    def review(log: Path, verdict: CaseVerdict) -> CaseVerdict:
        recorded = [word for path in tree.rglob("*.trs") for word in _results_in(path)]
        make_logs[log] = verdict
        if not context.report.allow_empty and _NOTHING_DONE.fullmatch(excerpt(log).strip()):
            return CaseVerdict(Outcome.ERROR, f"make had nothing to do for {target}")
        printed = () if recorded else _serial_cases(log, LogDiagnostics())
        has_pass = "PASS" in recorded or any(one.outcome is Outcome.PASSED for one in printed)
        if verdict.outcome is Outcome.PASSED and not has_pass and not allow_empty:
            return CaseVerdict(Outcome.ERROR, _NONE_PASSED)
        return verdict

    def set_up(recorder: Recorder) -> None:
        recorder.suite.runners = [test.name]

    def remove_earlier_results() -> None:
        make_logs.clear()
        for earlier in list(tree.rglob("*.trs")):
            earlier.unlink()
        if configuration.recipe.system == "make" or configuration.recipe.check == target:
            _remove_stamps(tree)

    def collect(recorder: Recorder) -> None:
        names, accepted = UniqueNames(), recorder.accepted_diagnostics
        in_own_logs: set[int] = set()
        cases = list(_parallel_cases(context, tree, recorder.logs, accepted, in_own_logs))
        for log, verdict in make_logs.items():
            cases += _cases_in_make_output(log, verdict, cases, accepted, in_own_logs)
        for case in cases:
            case.name = names.of(case.name)
            case.reproduce = context.reproduce() if case.outcome.bad else ""
            recorder.add(case, one_of_many=True)

    def require_end_of_make(recorder: Recorder) -> None:
        if not make_logs and recorder.wants(test.name):
            recorder.add(Case(WHOLE_SUITE, Outcome.ERROR, _CUT_SHORT, time.time()))

    arguments = [target, *configuration.make_variables(entry, env)]
    command = Command(["make", "-k", f"-j{jobs}", *arguments], env, tree)
    if (wrapper := Wrapper.of(context.settings)) and not wrapper.debugged:
        command = _with_wrapper(command, wrapper, context.report.out.logs_of(name).absolute())
    test = Test(
        f"make {target}",
        [Side("make", command)],
        timeout or options.timeout,
        before_start=remove_earlier_results,
        review=review,
        scan_output=False,
    )
    plan = SuitePlan(
        name,
        [test],
        {**build.properties, **properties},
        jobs=1,
        preview=lambda _: [f"{preview(test)}  # in {tree}"],
        set_up=set_up,
        wraps_itself=True,
        collect=collect,
        require_pass=require_end_of_make,
    )
    with contextlib.ExitStack() as held:
        if not context.dry_run:
            cache = Cache(Path(context.settings.cache))
            held.enter_context(cache.lock_for_writing(context, entry.path, name, "check"))
            entry.stop_sharing()
        run_plan(context, plan)


def _remove_stamps(tree: Path) -> None:
    """Remove the files by which a handwritten Makefile may know that a test has run already.

    What the build made is read-only. Programs and objects that were made for tests stay.
    """
    for name, status in list_tree(tree).items():
        is_data = stat.S_ISREG(status.st_mode) and not status.st_mode & stat.S_IXUSR
        if is_data and status.st_mode & stat.S_IWUSR and not name.endswith(_COMPILED):
            (tree / name).unlink(missing_ok=True)


def _with_wrapper(make: Command, wrapper: Wrapper, logs: Path) -> Command:
    """Have Automake put the wrapper before each test, and before the project's own LOG_COMPILER."""
    assert make.cwd
    runners: dict[str, str] = {}
    for makefile in make.cwd.rglob("Makefile"):
        text = makefile.read_text("utf-8", "replace")
        if "check-TESTS:" in text and not _LOG_COMPILE.search(text):
            raise UsageError(f"--wrapper: {makefile} uses serial-tests, which take no wrapper")
        runners |= {
            name: " ".join(words.replace("\\\n", "").split())
            for name, words in _LOG_COMPILE.findall(text)
        }
    if not runners and make.cwd.exists():  # a dry run may have no build
        raise UsageError("--wrapper needs Automake's test harness, which this project does not use")
    settings = [f'{name}=sh -c "$$TEST_WRAPPER" sh {words}' for name, words in runners.items()]
    code = wrapper.shell_code(logs, libtool_in([make.cwd]))
    return Command([*make.argv, *settings], {**make.env, "TEST_WRAPPER": code}, make.cwd)


def _results_in(record: Path) -> list[str]:
    return _TRS_RESULT.findall(record.read_text("utf-8", "replace"))


def _parallel_cases(
    context: Context, tree: Path, logs: Path, accepted: Sequence[AcceptedDiagnostic], seen: set[int]
) -> Iterator[Case]:
    """Yield the results of Automake's parallel harness, which is its default.

    It leaves a .trs and a .log file for each test, and a TAP test has several results in them. The
    identities of the diagnostics in those logs are added to `seen`.
    """
    for record in sorted(tree.rglob("*.trs")):
        name, log = str(record.relative_to(tree).with_suffix("")), record.with_suffix(".log")
        results, kept = _results_in(record), logs / f"{file_name(name)}.log"
        if log.is_file():
            mask_file(Path(shutil.copyfile(log, kept)), context.supervisor.secrets)
        found = scan_file(kept, accepted) if kept.exists() else []
        seen.update(one.identity for one in found)
        for number, word in enumerate(results, 1):
            case = _case(f"{name} {number}" if len(results) > 1 else name, word)
            counted = _unexcused(found, word) if len(results) == 1 else []
            if kept.exists():
                shown = excerpt(kept) if case.outcome.bad or counted else ""
                case.outputs = [
                    Output("test", "", "", str(kept.relative_to(context.report.out.path)), shown)
                ]
            attribute_diagnostics(case, counted)
            yield case
        if len(results) != 1:  # the log does not tell which of the results a report belongs to
            yield from suite_cases(_unexcused(found, ""), f"{WHOLE_SUITE} {name}:")


def _unexcused(found: Sequence[Diagnostic], word: str) -> list[Diagnostic]:
    """Return the diagnostics that fail a test.

    As with a known failure, XFAIL excuses all but leaks.
    """
    kinds = {DiagnosticKind.LEAK} if word == "XFAIL" else IN_ANY_TEST
    return [one for one in found if one.kind in kinds]


def _cases_in_make_output(
    log: Path,
    of_make: CaseVerdict,
    recorded: Sequence[Case],
    accepted: Sequence[AcceptedDiagnostic],
    seen: set[int],
) -> list[Case]:
    """Return the results that make only printed, and failures in its output outside any test."""
    diagnostics = LogDiagnostics(accepted)
    for text in text_of(log):
        diagnostics.add(text)
    printed = [] if recorded else list(_serial_cases(log, diagnostics))
    outcomes = [case.outcome for case in (*recorded, *printed)]
    failed = diagnostics.failed_by_format["automake"] = sum(one.bad for one in outcomes)
    # The harness's shell says here that a test has crashed, and VERBOSE=1 repeats tests' logs.
    has_own_crashes = any(case.outcome is not Outcome.PASSED for case in recorded)
    outside = [
        one
        for one in FailureAccounting(diagnostics, ["automake"], False, failed, None).unexplained()
        if one.identity not in seen and not (has_own_crashes and one.kind is DiagnosticKind.CRASH)
    ]
    if of_make.outcome.bad and not outcomes:  # without a harness, make's own case is the failure
        outside = [one for one in outside if one.kind in IN_ANY_TEST]
    return [*printed, *suite_cases(outside)]


def _serial_cases(log: Path, diagnostics: LogDiagnostics) -> Iterator[Case]:
    """Yield the results of the older, serial harness, which prints each after its test's output."""
    output = BoundedOutput()
    with log.open(encoding="utf-8", errors="replace") as lines:
        for line in lines:
            if not (found := _PRINTED_RESULT.match(line)):
                output.add_line(printable(line.rstrip("\n")))
                continue
            case = _case(found[2], found[1])
            if diagnostics.has_reports:
                attribute_diagnostics(
                    case, _unexcused(diagnostics.claim(output.text, IN_A_PROGRAM), found[1])
                )
            output = BoundedOutput()
            yield case


def _case(name: str, word: str) -> Case:
    return Case(name, _VERDICTS[word].outcome, _VERDICTS[word].reason, time.time())
