"""A suite's plan, which says what to run, and the function that runs a plan and records it.

A suite gets its builds, chooses this worker's tests and describes them as a `SuitePlan`. `run_plan`
does the rest, so that dry runs, retries, shards and the rule that something has to pass work alike
for every suite.
"""

import contextlib
import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.context.context import Context
from fabci.context.recorder import Recorder, open_suite
from fabci.model.commands import CLIENT, SERVER, SSH, Side, Test
from fabci.model.errors import UsageError
from fabci.model.results import Case, NotRunReason, Outcome, tally
from fabci.results.attempts import not_run
from fabci.suites.repetitions import repeat
from fabci.suites.wrapper import Wrapper, without_wrapper


@dataclass(frozen=True)
class NotRun:
    """A test that is part of a plan, but will not be started. It is recorded with the reason."""

    name: str
    reason: str
    outcome: Outcome = Outcome.SKIPPED

    def case(self) -> Case:
        return Case(self.name, self.outcome, self.reason, time.time())


Item = Test | NotRun
RunTests = Callable[[Sequence[Test]], bool]
"""Runs and records tests side by side, and returns True if all have passed."""


@dataclass(frozen=True)
class SuitePlan:
    """What one suite runs on this worker, and what counts as having passed.

    A plain list of tests needs only the first group of fields. The functions in the second group
    are for suites that have more to do, and are listed in the order in which they are called.
    """

    name: str
    """The suite's name in the report, from `naming.name_suite`."""
    items: Sequence[Item] = ()
    """This worker's tests, after the filter and `Shard.take`."""
    properties: Mapping[str, str] = field(default_factory=dict)
    shard_properties: Mapping[str, str] = field(default_factory=dict)
    """`Shard.properties`, read after the items were taken. It is empty for a single worker."""
    preparations: Sequence[Test] = ()
    """Steps that the tests need, such as compiling them. They run first, and in order."""
    jobs: int | None = None
    """How many tests run at once. None means as many as there are free cores for."""
    cpus: Sequence[int] = ()
    """The CPUs of this machine that the tests may use. Empty means all."""
    uses_all_hosts: bool = False
    """Keep every host of the run, and not only as many as the tests' sides name."""
    allow_empty: bool = False
    """The suite need not have a test that passed."""
    reproduce: Callable[[str | None], str] | None = None
    """Returns the command that repeats the named test, or the whole suite if it is given None.

    The default is the task's own command for both.
    """
    wraps_itself: bool = False
    """The suite passes --wrapper on to the runner that starts its programs. --gdb is refused."""
    has_tools: bool = False
    """A command that starts with a bare name, such as make, is skipped under a wrapper."""

    complete: Callable[["SuitePlan", Path], "SuitePlan"] | None = None
    """Returns the full plan, given this one and the directory of the suite's logs.

    It is called once the suite is in the report, so that an error, such as the loss of a host that
    it asks, becomes a case of the suite. It cannot change the name or the properties.
    """
    preview: Callable[[Sequence[Item]], Iterable[str]] | None = None
    """Returns what a dry run prints. The default is the commands of the preparations and items."""
    set_up: Callable[[Recorder], None] | None = None
    """Checks or equips the hosts before anything runs."""
    execute: Callable[[Recorder], None] | None = None
    """Runs and records the tests in place of fabci's runner, as when one process runs them all."""
    schedule: Callable[[Recorder, Sequence[Test], RunTests], None] | None = None
    """Gives the tests to fabci's runner in several turns, as when some depend on others."""
    collect: Callable[[Recorder], None] | None = None
    """Takes further results or files from the tests, even if their run was cut short."""
    require_pass: Callable[[Recorder], None] | None = None
    """Replaces the usual rule, which fails a suite in which no test passed or failed."""


def leave_to_verdict(_: Recorder) -> None:
    """A `require_pass` that adds no case. The task's verdict still demands a test that passed."""


def run_plan(context: Context, plan: SuitePlan) -> None:
    """Run a plan and add its suite to the report. A dry run only prints the commands.

    An error becomes a case of the suite, and is then raised as `Reported`.
    """
    properties = dict(plan.properties)
    if wrapper := Wrapper.of(context.settings):
        context = wrapper.mark(context, properties)
        _check_wrapper(wrapper, plan)
    if context.dry_run:
        plan = _completed(plan, wrapper, logs := context.report.out.logs_of(plan.name))
        items = _as_they_run(plan, wrapper, logs.absolute())
        usual = (preview(item, context.hosts.names) for item in (*plan.preparations, *items))
        for text in plan.preview(items) if plan.preview else usual:
            context.console.say(text)
        return
    with open_suite(context, plan.name, properties, len(plan.items)) as recorder:
        plan = _completed(plan, wrapper, recorder.logs)
        recorder.plan((item.name for item in plan.items), plan.shard_properties)
        recorder.suite.build_steps = [step.name for step in plan.preparations]
        if plan.set_up:
            plan.set_up(recorder)
        _run_items(context, plan, recorder)
        if plan.require_pass:
            plan.require_pass(recorder)
        else:
            _require_pass(context, plan, recorder)


def _completed(plan: SuitePlan, wrapper: Wrapper | None, logs: Path) -> SuitePlan:
    plan = plan.complete(plan, logs) if plan.complete else plan
    if not wrapper:
        return plan

    def unless_a_tool(item: Item) -> Item:
        reason = plan.has_tools and isinstance(item, Test) and wrapper.reason_to_skip(item)
        return NotRun(item.name, reason) if reason else item

    plan = dataclasses.replace(plan, items=list(map(unless_a_tool, plan.items)))
    _check_wrapper(wrapper, plan)
    return plan


def _check_wrapper(wrapper: Wrapper, plan: SuitePlan) -> None:
    if plan.wraps_itself and wrapper.debugged:
        raise UsageError(f"--gdb: the programs of {plan.name} are started by another runner")
    if plan.execute and not plan.wraps_itself:
        raise UsageError(
            f"{wrapper.flag}: the programs of {plan.name} are started by another runner, "
            "which takes no wrapper"
        )
    tests = runnable_tests(plan.items)
    wrapper.check_selection([[side.role for side in test.sides] for test in tests])
    if wrapper.debugged and tests:
        wrapper.apply(tests[0], Path())


def _as_they_run(plan: SuitePlan, wrapper: Wrapper | None, directory: Path) -> list[Item]:
    """Return the items with the wrapper, if any, in its place. Its files go into `directory`."""

    def final(test: Test) -> Test:
        if wrapper and not plan.wraps_itself:
            return wrapper.apply(test, directory)
        return without_wrapper(test)

    return [final(item) if isinstance(item, Test) else item for item in plan.items]


def _reproduce(context: Context, plan: SuitePlan, test: str | None = None) -> str:
    return plan.reproduce(test) if plan.reproduce else context.reproduce()


def _run_items(context: Context, plan: SuitePlan, recorder: Recorder) -> None:
    tests = runnable_tests(plan.items)
    # In a retry, the preparations run again if they, or any test, are to be repeated.
    is_due = tests and any(recorder.wants(one.name) for one in (*plan.preparations, *tests))
    steps = plan.preparations if is_due else ()
    context.console.expect(len(plan.items) + len(steps))
    for item in plan.items:
        if isinstance(item, NotRun):
            recorder.add(item.case(), one_of_many=True)
    needed = None if plan.uses_all_hosts else hosts_needed([*plan.preparations, *tests])
    with context.hosts.only_first(needed):
        for step in steps:
            if not recorder.run_tests(
                [step], lambda _: _reproduce(context, plan), cpus=plan.cpus, as_steps=True
            ):
                why = f'"{step.name}" failed'
                for test in tests:
                    recorder.add(not_run(test.name, Outcome.ERROR, NotRunReason.PREREQUISITE, why))
                return
        if (wrapper := Wrapper.of(context.settings)) and (tests or plan.execute):
            wrapper.check_hosts(context)
        repeat(context, recorder, lambda once: _run_once(context, plan, wrapper, once))


def _run_once(
    context: Context, plan: SuitePlan, wrapper: Wrapper | None, recorder: Recorder
) -> None:
    with contextlib.ExitStack() as held:
        if plan.collect:
            held.callback(plan.collect, recorder)
        if plan.execute:
            plan.execute(recorder)
            return
        files = held.enter_context(wrapper.directory(context, recorder.logs)) if wrapper else Path()
        tests = runnable_tests(_as_they_run(plan, wrapper, files))

        def run(some: Sequence[Test]) -> bool:
            return recorder.run_tests(
                some, lambda test: _reproduce(context, plan, test.name), plan.jobs, plan.cpus
            )

        if plan.schedule:
            plan.schedule(recorder, tests, run)
        else:
            run(tests)


def _require_pass(context: Context, plan: SuitePlan, recorder: Recorder) -> None:
    suite = recorder.suite
    counts = tally(case for case in suite.cases if case.name not in suite.build_steps)
    if plan.allow_empty:
        suite.may_be_empty = True
    elif not (counts.passed or tally(suite.cases).bad):
        cause = "every test was skipped" if plan.items else "no test is selected"
        is_a_shard = bool(plan.shard_properties)
        recorder.nothing_passed(cause, _reproduce(context, plan), is_a_shard=is_a_shard)


def runnable_tests(items: Iterable[Item]) -> list[Test]:
    """Return the items that will be started."""
    return [item for item in items if isinstance(item, Test)]


def hosts_needed(tests: Sequence[Test]) -> int | None:
    """Return how many of the run's hosts the tests use. None means that a launcher may use all."""
    if any(test.uses(SSH) for test in tests):
        return None
    last = max((side.host or 0 for test in tests for side in test.sides), default=0)
    return max(last + 1, 2 if any(test.uses(CLIENT) for test in tests) else 1)


def preview(test: Item, hosts: Sequence[str] = ()) -> str:
    """Return a test's commands as a dry run prints them.

    Ports and the hosts' addresses stay placeholders, because they are only known when the test
    runs.
    """
    if isinstance(test, NotRun):
        return f"# {test.name}: {test.reason}"
    test = without_wrapper(test)
    known = {} if hosts else {SERVER: "127.0.0.1", CLIENT: "127.0.0.1"}
    known |= {SERVER: test.server_address} if test.server_address else {}

    def line(side: Side, ending: str = "") -> str:
        place = f"  # on {hosts[side.host % len(hosts)]}" if hosts and side.host is not None else ""
        return f"{side.command.filled(known)}{ending}{place}"

    if test.sizes:
        return "\n".join(preview(test.at_size(size), hosts) for size in test.sizes)
    first, *clients = test.sides
    lines = [f"# {test.name}", line(first, " &" if clients else "")]
    if clients:
        lines += [f"# wait for {test.ready}", *map(line, clients)]
    return "\n".join(lines)
