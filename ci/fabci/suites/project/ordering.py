"""Selects, shards and schedules tests that may depend on each other, as ctest's do."""

import contextlib
import dataclasses
import graphlib
import re
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.model.commands import EVERY_CORE, Test
from fabci.model.errors import FabciError
from fabci.model.results import NotRunReason, Outcome
from fabci.results.attempts import not_run
from fabci.suites.plan import Item, NotRun, RunTests
from fabci.suites.project.under_test import ProjectChoices
from fabci.suites.shards import Shard, estimates


@dataclass(frozen=True)
class OrderedTest:
    """A test with its relations to the others."""

    item: Item
    labels: Collection[str] = ()
    after: Collection[str] = ()
    """The names of tests that have to end first, if they run at all."""
    requires: Collection[str] = ()
    """The fixtures that it needs."""
    sets_up: Collection[str] = ()
    cleans_up: Collection[str] = ()

    @property
    def name(self) -> str:
        return self.item.name

    @property
    def is_related(self) -> bool:
        return bool(self.after or self.requires or self.sets_up or self.cleans_up)


def select(tests: Sequence[OrderedTest], choices: ProjectChoices) -> list[OrderedTest]:
    """Return the tests that the flags choose, and those of the fixtures that they need."""

    def is_chosen(test: OrderedTest) -> bool:
        has_label = not choices.label or any(map(choices.label.search, test.labels))
        return has_label and (not choices.filter or bool(choices.filter.search(test.name)))

    tests = [_unless_excluded(test, choices.exclude) for test in tests]
    names = _with_fixtures(tests, [test.name for test in tests if is_chosen(test)])
    return [test for test in tests if test.name in names]


def _unless_excluded(test: OrderedTest, patterns: Iterable[re.Pattern[str]]) -> OrderedTest:
    for pattern in (one for one in patterns if one.search(test.name)):
        return dataclasses.replace(test, item=NotRun(test.name, f'excluded by "{pattern.pattern}"'))
    return test


def _with_fixtures(tests: Sequence[OrderedTest], names: Iterable[str]) -> set[str]:
    """Return `names`, and the tests that set up and clean up for them."""
    chosen = set(names)
    while True:
        running = (one for one in tests if one.name in chosen and isinstance(one.item, Test))
        fixtures = {fixture for one in running for fixture in one.requires}
        more = {one.name for one in tests if fixtures & {*one.sets_up, *one.cleans_up}}
        if more <= chosen:
            return chosen
        chosen |= more


def take_share(
    tests: Sequence[OrderedTest], shard: Shard
) -> tuple[list[OrderedTest], dict[str, str]]:
    """Return this worker's tests and its shard's properties. Related tests stay together."""
    if shard.nworkers == 1:
        return list(tests), {}
    leaders = {test.name: test.name for test in tests}

    def leader(name: str) -> str:
        while leaders[name] != name:
            leaders[name] = leaders[leaders[name]]
            name = leaders[name]
        return name

    first_users: dict[str, str] = {}
    for test in tests:
        fixtures = (*test.requires, *test.sets_up, *test.cleans_up)
        others = [first_users.setdefault(fixture, test.name) for fixture in fixtures]
        for other in (*others, *filter(leaders.__contains__, test.after)):
            leaders[leader(other)] = leader(test.name)
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for test in tests:
        groups[leader(test.name)].append(test.name)
    seconds = dict(zip(leaders, estimates(list(leaders), shard.durations, 1.0), strict=True))
    totals = {"\n".join(names): sum(map(seconds.__getitem__, names)) for names in groups.values()}
    shard = dataclasses.replace(shard, durations=totals)
    mine = {name for names in shard.take(list(groups.values()), "\n".join) for name in names}
    return [test for test in tests if test.name in mine], shard.properties


def run_in_order(
    context: Context,
    tests: Sequence[OrderedTest],
    recorder: Recorder,
    final: Sequence[Test],
    run_tests: RunTests,
) -> None:
    """Run each test after those that it depends on. `final` are the tests as they are started."""
    # A retry needs its fixtures again, although their tests have passed.
    due = _with_fixtures(tests, (one.name for one in final if recorder.wants(one.name)))
    commands = {test.name: test for test in final if test.name in due}
    for name in (name for name in commands if not recorder.wants(name)):
        recorder.expect_again(name)
    with contextlib.ExitStack() as daemons:
        turns = _Turns(context, recorder, commands, run_tests, daemons)
        for test in (one for one in tests if isinstance(one.item, NotRun) and one.item.outcome.bad):
            turns.broken |= dict.fromkeys(test.sets_up, test.name)
        for turn in _turns({test.name: test for test in tests if test.name in commands}):
            turns.run(turn)


@dataclass
class _Turns:
    """Runs one turn after another, and remembers what became of the fixtures."""

    context: Context
    recorder: Recorder
    commands: Mapping[str, Test]
    run_tests: RunTests
    daemons: contextlib.ExitStack
    """Holds what the tests that set up fixtures have left running."""
    broken: dict[str, str] = dataclasses.field(default_factory=dict)
    """The fixtures that could not be set up, each with the test that failed."""
    begun: set[str] = dataclasses.field(default_factory=set)
    """The fixtures for which a test has run, and which therefore have to be cleaned up."""
    is_stopping: bool = False

    def run(self, turn: Sequence[OrderedTest]) -> None:
        """Run tests that do not depend on each other."""
        together = []
        for test in turn:
            if test.sets_up:
                self._set_up(test)
            elif test.cleans_up or self.commands[test.name].cores_per_side == EVERY_CORE:
                self._start([test])
            else:
                together.append(test)
        self._start(together)

    def _set_up(self, test: OrderedTest) -> None:
        command = dataclasses.replace(self.commands[test.name], keeps_children=self.daemons)
        if self._may_start(test):
            self.begun.update(test.sets_up)
            if self._run([command]) or _was_skipped(self.recorder, command):
                return
        self.broken |= dict.fromkeys(test.sets_up, test.name)

    def _start(self, tests: Sequence[OrderedTest]) -> None:
        if commands := [self.commands[test.name] for test in tests if self._may_start(test)]:
            self._run(commands)

    def _run(self, commands: Sequence[Test]) -> bool:
        has_passed = self.run_tests(commands)
        if self.context.settings.fail_fast:
            names = {test.name for test in commands}
            cases = (case for case in self.recorder.suite.cases if case.name in names)
            self.is_stopping |= any(case.outcome.bad and not case.flaky for case in cases)
        return has_passed

    def _may_start(self, test: OrderedTest) -> bool:
        """Return False for a test that is not to start, and record why."""
        if self.is_stopping and self.begun.isdisjoint(test.cleans_up):
            why, outcome, detail = NotRunReason.FAIL_FAST, Outcome.SKIPPED, "--fail-fast"
        elif setup := next(filter(None, map(self.broken.get, test.requires)), None):
            why, outcome, detail = NotRunReason.PREREQUISITE, Outcome.ERROR, f'"{setup}" failed'
        else:
            return True
        self.recorder.add(not_run(test.name, outcome, why, detail, time.time()), one_of_many=True)
        return False


def _was_skipped(recorder: Recorder, test: Test) -> bool:
    case = next((one for one in recorder.suite.cases if one.name == test.name), None)
    return bool(case and case.outcome is Outcome.SKIPPED and not case.known_failure)


def _turns(tests: Mapping[str, OrderedTest]) -> Iterable[list[OrderedTest]]:
    """Yield the tests that may run side by side, in their listed order."""
    places = {name: place for place, name in enumerate(tests)}
    sorter = graphlib.TopologicalSorter(
        {
            name: [one for one in test.after if one in tests and one != name]
            for name, test in tests.items()
        }
    )
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        raise FabciError(f"tests depend on each other: {' -> '.join(error.args[1])}") from None
    while sorter.is_active():
        turn = sorted(sorter.get_ready(), key=places.__getitem__)
        yield [tests[name] for name in turn]
        sorter.done(*turn)
