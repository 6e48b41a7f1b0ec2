"""A project's own `make check`, with a case for each result of Automake's test harness."""

import re
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from fabci.builds.builder import build_project, label_of
from fabci.builds.cache import Cache
from fabci.execution.files import blot_out, file_name
from fabci.logs.names import UniqueNames
from fabci.machine.cpus import usable_cpus
from fabci.model.commands import Command, Side, Test, Verdict
from fabci.model.results import Case, Outcome, Output
from fabci.readers.text import excerpt
from fabci.run import Run
from fabci.suites.naming import build_choices, name_suite
from fabci.suites.preview import preview

_VERDICTS = {
    "PASS": Verdict(Outcome.PASSED),
    "FAIL": Verdict(Outcome.FAILED, "FAIL"),
    "SKIP": Verdict(Outcome.SKIPPED, "SKIP"),
    "XFAIL": Verdict(Outcome.SKIPPED, "XFAIL: it failed, as expected"),
    "XPASS": Verdict(Outcome.FAILED, "XPASS: it passed, and is expected to fail"),
    "ERROR": Verdict(Outcome.ERROR, "ERROR: a hard error"),
}
_RECORDED = re.compile(rf"^\s*:test-result:\s*({'|'.join(_VERDICTS)})\b", re.MULTILINE)
_PRINTED = re.compile(r"(X?PASS|X?FAIL|SKIP): (\S+)$")
_NONE_PASSED = "Automake reports no test that passed. --allow-empty goes by make's exit code alone"


def run_make_check(run: Run, *, allow_empty: bool) -> None:
    options, build = run.settings.build, build_project(run, run.settings.project)
    entry, configuration = build.entry, build.configuration
    assert entry and configuration
    tree, jobs = configuration.tree(entry), options.jobs or len(usable_cpus())
    env = configuration.environment(entry, jobs, ccache=options.ccache)
    named = name_suite(run, "make-check", [label_of(entry.path)], build_choices(run.settings))
    name = named.text
    printed: list[Case] = []

    def review(log: Path, verdict: Verdict) -> Verdict:
        recorded = [word for path in tree.rglob("*.trs") for word in _results_in(path)]
        printed.extend([] if recorded else _serial_cases(log))
        has_pass = "PASS" in recorded or any(one.outcome is Outcome.PASSED for one in printed)
        if verdict.outcome is Outcome.PASSED and not has_pass and not allow_empty:
            return Verdict(Outcome.ERROR, _NONE_PASSED)
        return verdict

    make = Side("make", Command(["make", "-k", f"-j{jobs}", "check"], env, tree))
    test = Test("make check", [make], options.timeout, review=review)
    if run.dry_run:
        run.console.say(f"{preview(test)}  # in {tree}")
        return
    with (
        Cache(Path(run.settings.cache)).filling(run, entry.path, name, "check"),
        run.suite(name, {**build.properties, **named.properties}) as recorder,
    ):
        for earlier in list(tree.rglob("*.trs")):
            earlier.unlink()
        try:
            recorder.run_tests([test], lambda _: run.reproduce(), jobs=1)
        finally:
            names = UniqueNames()
            for case in (*_parallel_cases(run, tree, recorder.logs), *printed):
                case.name, case.reproduce = names.of(case.name), run.reproduce() * case.outcome.bad
                recorder.add(case, one_of_many=True)


def _results_in(record: Path) -> list[str]:
    return _RECORDED.findall(record.read_text("utf-8", "replace"))


def _parallel_cases(run: Run, tree: Path, logs: Path) -> Iterator[Case]:
    """The usual harness leaves a .trs and a .log for each test. One of TAP has several results."""
    for record in sorted(tree.rglob("*.trs")):
        name, log = str(record.relative_to(tree).with_suffix("")), record.with_suffix(".log")
        results, kept = _results_in(record), logs / f"{file_name(name)}.log"
        if log.is_file():
            blot_out(Path(shutil.copyfile(log, kept)), run.supervisor.secrets)
        for number, word in enumerate(results, 1):
            case = _case(f"{name} {number}" if len(results) > 1 else name, word)
            if kept.exists():
                shown = excerpt(kept) if case.outcome.bad else ""
                case.outputs = [Output("test", "", "", str(kept.relative_to(run.out.path)), shown)]
            yield case


def _serial_cases(log: Path) -> Iterator[Case]:
    """The older harness only prints its results."""
    with log.open(encoding="utf-8", errors="replace") as lines:
        for found in filter(None, map(_PRINTED.match, lines)):
            yield _case(found[2], found[1])


def _case(name: str, word: str) -> Case:
    return Case(name, _VERDICTS[word].outcome, _VERDICTS[word].reason, time.time())
