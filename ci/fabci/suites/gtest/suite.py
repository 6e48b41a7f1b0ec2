"""Lists a googletest program's tests, and runs this worker's shard of them in batches.

The tests are grouped so that few processes are started, and all cores finish at about the same
time.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import random
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.builds.under_test import note_commands
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.context.recorder import Recorder, host_names, open_suite
from fabci.execution.files import last_change, short_digest
from fabci.execution.host import Host
from fabci.execution.pool import Pool
from fabci.logs.gtest_list import (
    MAX_FILTER_BYTES,
    MAX_FILTER_TESTS,
    filter_for,
    is_disabled,
    matches,
)
from fabci.model.commands import Command, Side, Test
from fabci.model.errors import HostError, MissingInput, MissingPart, UsageError
from fabci.model.results import WHOLE_SUITE, Case, Outcome, tally
from fabci.suites.cells import cell_of_program
from fabci.suites.gtest.batch import ROLE, GtestBatch
from fabci.suites.gtest.excludes import check_negative_patterns
from fabci.suites.gtest.listing import GtestListing, ListingMemory
from fabci.suites.gtest.program import VALGRIND, GtestProgram, list_tests
from fabci.suites.naming import name_suite
from fabci.suites.repetitions import is_repeated, repeat
from fabci.suites.shards import DurationHistory, Shard, balance, estimates
from fabci.suites.wrapper import Wrapper

_VALGRIND_START_UP = 20
"""Roughly how many times slower a process starts under valgrind, or at most under a wrapper."""

_DEFAULT_TEST_SECONDS = 0.05
_MIN_START_UPS_PER_ROUND = 30
"""The work left for a core is not divided further once it takes less than this many start-ups."""
_ROUNDS_WITHOUT_DURATIONS = 3
_SLOW_START_UP = 2.0


@dataclass(frozen=True)
class GtestSuite:
    """A googletest program to run as one suite of the report."""

    name: str
    program: GtestProgram
    history: str
    """The key under which this machine remembers how long its tests took."""
    reproduce: Callable[[str | None], str]
    """Returns the command that repeats the tests of a filter, or the whole suite if given None."""
    shard: Shard = field(default_factory=Shard)
    properties: Mapping[str, str] = field(default_factory=dict)
    cpus: Sequence[int] = ()
    alone: Sequence[str] = ()
    """Filters for tests that run alone, besides the user's."""
    skips: Mapping[str, str] = field(default_factory=dict)
    """Filters for tests that cannot run, with the reason."""
    files: Sequence[Path] = ()
    """Files of this machine that the hosts need."""
    may_be_empty: bool = False
    may_all_skip: bool = False
    """The suite must have tests, but all of them may skip themselves."""


def chosen_seed(settings: Settings) -> int:
    return settings.seed or random.randint(1, 99999)


def run_binary(context: Context, variant: str | None, *, allow_empty: bool) -> None:
    """Run the program that --binary names."""
    settings, options = context.settings, context.settings.gtest
    assert options.binary
    # A name without a slash is looked for in the working directory first, and then on PATH.
    found = options.binary if Path(options.binary).exists() else shutil.which(options.binary)
    binary, shard = Path(found or options.binary).absolute(), Shard.of(settings)
    is_only_on_hosts = not found and context.hosts.names and Path(options.binary).is_absolute()
    if not is_only_on_hosts and not (found and binary.is_file() and os.access(binary, os.X_OK)):
        raise MissingInput(f"--binary: {options.binary} is not an executable file")
    if options.valgrind and not (
        context.dry_run or context.hosts.names or shutil.which(VALGRIND[0])
    ):
        raise MissingPart("valgrind is not installed")
    program = GtestProgram(
        Command([str(binary), *options.args], options.env, Path.cwd()),
        options.timeout,
        options.filter or {**os.environ, **options.env}.get("GTEST_FILTER"),
        [*VALGRIND, *options.valgrind_args] if options.valgrind else [],
        chosen_seed(settings) if options.shuffle or settings.seed else None,
    )
    note_commands(context, [program.command])

    def reproduce(tests: str | None) -> str:
        chosen = {"filter": tests, **shard.flags_for_all} if tests else {}
        return context.reproduce(**chosen, seed=program.seed)

    # Runs that differ in more than their filter must not replace each other's results.
    command = [binary, options.args, sorted(options.env.items())]
    parts = [binary.name, variant or short_digest(str(command))]
    parts += ["valgrind"] if options.valgrind else []
    name = name_suite(context, "gtest", [*parts, *context.hosts.name_parts], command, shard)
    # Unlike the digest in the name, this one does not depend on the binary's path.
    arguments = [*options.args, *sorted(options.env.items())]
    named = variant or (short_digest(str(arguments)) if arguments else "")
    facts = {
        "binary": str(binary),
        "variant": named,
        **cell_of_program(context, [str(binary), *options.args]),
        "modified": found and last_change([binary.resolve()]),
    }
    suite = GtestSuite(
        name=name.text,
        program=program,
        history=f"{binary.name}{'-valgrind' * options.valgrind}-{short_digest(str(binary))}",
        reproduce=reproduce,
        shard=shard,
        properties={key: value for key, value in facts.items() if value} | name.properties,
        files=[binary] if found else [],
        may_be_empty=allow_empty,
    )
    run_gtest(context, suite)


def run_gtest(context: Context, suite: GtestSuite) -> bool:
    """Run and record a suite.

    Return whether any test passed or failed, or went to another worker.
    """
    properties = dict(suite.properties)
    if wrapper := Wrapper.of(context.settings):
        context, suite = wrapper.mark(context, properties), _under(wrapper, suite)
    program = suite.program
    context.supervisor.secrets.learn(program.command.env)
    for warning in program.ignored_variables():
        context.console.warn(warning)
    if context.dry_run:
        context.console.say(
            f"# {suite.name}\n{program.list_command()}\n{program.run_command(['TESTS'])}"
        )
        return True
    properties |= {"seed": str(program.seed)} if program.seed else {}
    properties |= {"filter": program.filter} if program.filter else {}
    with open_suite(context, suite.name, properties) as recorder:
        recorder.note_hosts()
        _prepare_hosts(context, suite)
        if program.filter in (context.settings.gtest.filter, os.environ.get("GTEST_FILTER")):
            check_negative_patterns(context, program, recorder.logs / "list-excluded.log")
        if program.seed:
            context.console.note(f"   shuffled with --seed {program.seed}")
        runner = _BatchRunner(context, suite, recorder)
        listing = _list_or_run(context, suite, recorder, runner)
        listed = listing.names
        left_out = {n: why for one, why in suite.skips.items() for n in listed if matches(n, one)}
        if not program.runs_disabled_tests:
            left_out |= dict.fromkeys(filter(is_disabled, listed), "disabled")
        # Sorted, because a program may list its tests in another order on another worker.
        enabled = sorted(name for name in listed if name not in left_out)
        in_shard, skipped = suite.shard.take(enabled, str), suite.shard.take(sorted(left_out), str)
        recorder.plan([*in_shard, *skipped], suite.shard.properties)
        wanted = list(filter(recorder.wants, in_shard))
        due = [name for name in wanted if name not in runner.reported]
        context.console.expect(len(wanted) + sum(map(recorder.wants, skipped)))
        for name in skipped:
            recorder.add(Case(name, Outcome.SKIPPED, left_out[name], time.time()), one_of_many=True)
        if wrapper and due:
            wrapper.check_selection([[ROLE]] * len(due))
            wrapper.check_hosts(context)

        def run_once(once: Recorder) -> None:
            own = runner if once is recorder else _BatchRunner(context, suite, once)
            own.run(due, listing.seconds)

        if due or not runner.reported:
            repeat(context, recorder, run_once)
        counts = tally(recorder.suite.cases)
        recorder.suite.may_be_empty = suite.may_be_empty or (suite.may_all_skip and bool(enabled))
        if not (counts.passed or counts.bad or recorder.suite.may_be_empty):
            cause = "every test was skipped" if listed else f'no test matches "{program.filter}"'
            cause = cause if listed or program.filter else "the program lists no test"
            is_a_shard = len(in_shard) < len(enabled)
            recorder.nothing_passed(cause, suite.reproduce(None), is_a_shard=is_a_shard)
        return bool(counts.passed or counts.bad) or len(in_shard) < len(enabled)


def _list_or_run(
    context: Context, suite: GtestSuite, recorder: Recorder, runner: "_BatchRunner"
) -> GtestListing:
    """Return the program's tests. If they are remembered, run them instead of listing them."""
    program, settings = suite.program, context.settings
    memory = ListingMemory(Path(settings.state), suite.history, program)
    is_plain_run = not (
        (context.hosts.names or suite.shard.nworkers > 1 or context.report.again)
        or (suite.skips or suite.alone or settings.gtest.alone or settings.fail_fast)
        or (program.wrapper or is_repeated(settings))
    )
    if is_plain_run and (listing := memory.read()):
        context.console.expect(len(listing.names))
        names = [n for n in listing.names if program.runs_disabled_tests or not is_disabled(n)]
        if names and runner.run_guessed(sorted(names), listing.seconds):
            return listing
    clock = time.monotonic()
    names = list_tests(context.hosts[0], program, recorder.logs / "list.log")
    listing = GtestListing(names, time.monotonic() - clock)
    if is_plain_run:
        memory.write(listing)
    return listing


def _under(wrapper: Wrapper, suite: GtestSuite) -> GtestSuite:
    """Return the suite as it runs under a wrapper, where its tests take other times."""
    if suite.program.is_under_valgrind:
        raise UsageError(f"{wrapper.flag} does not go with --valgrind")
    timeout = math.inf if wrapper.debugged else suite.program.timeout
    program = dataclasses.replace(suite.program, wrapper=wrapper, timeout=timeout)
    return dataclasses.replace(suite, program=program, history=f"{suite.history}-{wrapper.label}")


def _prepare_hosts(context: Context, suite: GtestSuite) -> None:
    for path in suite.files:
        context.hosts.provide(path)
    for host in (
        context.hosts.remote if context.hosts.names and suite.program.is_under_valgrind else ()
    ):
        if host.check_output(VALGRIND[0], "--version") is None:
            raise MissingPart(f"valgrind is not installed on {host.name}")


class _BatchRunner:
    """Runs a suite's tests in parallel processes, and starts a new one after a crash."""

    def __init__(self, context: Context, suite: GtestSuite, recorder: Recorder) -> None:
        self._context, self._suite, self._recorder = context, suite, recorder
        self._serial = itertools.count(1)
        self._seconds: dict[str, float] = {}
        self.reported: set[str] = set()
        self._guessed: Sequence[str] = ()
        self._has_run_the_rest = False
        """While tests are guessed: one batch has run all that the others were not given."""
        self._hosts_used: set[str] = set()
        self._stopped = False
        self._wrapper_files = recorder.logs

    def run(self, names: Sequence[str], start_up: float) -> None:
        with contextlib.ExitStack() as held:
            if wrapper := self._suite.program.wrapper:
                files = wrapper.directory(self._context, self._recorder.logs)
                self._wrapper_files = held.enter_context(files)
            self._run_all(names, start_up)

    def run_guessed(self, names: Sequence[str], start_up: float) -> bool:
        """Run tests that have not been listed. Return True if they were exactly the program's."""
        self._guessed = names
        try:
            self._run_all(names, start_up)
        finally:
            self._guessed = ()
        return self._has_run_the_rest and self.reported == set(names)

    def _run_all(self, names: Sequence[str], start_up: float) -> None:
        settings, suite = self._context.settings, self._suite
        history = DurationHistory(Path(settings.state), suite.history)
        # With --seed the batches must be the same as before, and newer durations would change them.
        remembered = {} if settings.seed else history.read()
        durations = {**remembered, **suite.shard.durations} if suite.shard.durations else remembered
        jobs, all_cores = settings.gtest.jobs, len(self._context.hosts[0].facts.cpus)
        pool = self._context.pool(jobs, suite.cpus)
        filters = [*suite.alone, *settings.gtest.alone]
        is_alone = {name for one in filters for name in names if matches(name, one)}
        alone, together = sorted(is_alone), [name for name in names if name not in is_alone]
        if suite.program.seed:
            random.Random(suite.program.seed).shuffle(together)
        is_slowed = suite.program.is_under_valgrind or suite.program.wrapper
        start_up *= _VALGRIND_START_UP if is_slowed else 1
        try:
            batches = plan_batches(together, durations, pool.width, start_up)
            self._run_batches(pool, batches, 1, spread=True)
            one_by_one = self._context.pool(jobs and 1, suite.cpus)
            self._run_batches(one_by_one, [[name] for name in alone], all_cores, spread=False)
        except HostError as lost:
            left = len(set(names) - self.reported)
            raise HostError(f"{lost}; {left} never started" if left else str(lost)) from None
        finally:
            history.update(self._seconds)
            if (hosts := self._context.hosts.names) and len(self.reported) == len(names):
                used = [host for host in hosts if host in self._hosts_used] or hosts[:1]
                self._recorder.suite.properties["hosts"] = ",".join(used)
        if not self._guessed or self._context.signals.received:
            self._recorder.account_for([name for name in names if name not in self.reported])

    def _run_batches(
        self, pool: Pool, batches: Sequence[Sequence[str]], cores: int, *, spread: bool
    ) -> None:
        context, program = self._context, self._suite.program
        side = Side("test", program.command)
        tests = [
            Test(str(n), [side], program.timeout, cores_per_side=cores) for n in range(len(batches))
        ]

        def run_batch(test: Test, _: Sequence[int]) -> bool:
            left, host = batches[int(test.name)], context.hosts[test.sides[0].host or 0]
            self._hosts_used.add(host.name)
            if self._guessed and test.name == "0":
                others = [name for batch in batches[1:] for name in batch]
                left = self._run_batch(host, left, program.filter_without(others))
            while left and not self._stopped:
                left = self._run_batch(host, left)
            return not self._stopped

        pool.run(tests, run_batch, spread=spread)

    def _run_batch(
        self, host: Host, names: Sequence[str], wider_filter: str | None = None
    ) -> list[str]:
        """Run one process, and return the tests that need another.

        A wrapper or the program's own main() can turn on googletest's fail-fast, which reports
        every test after a failure as skipped. So skips that follow a failure are believed only
        once a later test of the process has run. Otherwise they get a process without the failure.
        """
        suspect_skips: list[Case] = []
        has_failed, hosts = False, host_names([host])

        def record(case: Case) -> bool:
            nonlocal has_failed
            case.hosts = hosts
            if case.name.startswith(WHOLE_SUITE):
                return self._record(case)
            if has_failed and case.outcome is Outcome.SKIPPED:
                suspect_skips.append(case)
                return True
            while suspect_skips and case.outcome is not Outcome.ERROR:
                self._record(suspect_skips.pop(0))
            has_failed = has_failed or case.outcome is Outcome.FAILED
            return self._record(case)

        log = self._recorder.logs / f"batch-{next(self._serial)}.log"
        batch = GtestBatch(
            self._context,
            host,
            self._suite.program,
            names,
            log,
            record,
            self._recorder.accepted_diagnostics,
            self._wrapper_files,
            is_guessed=bool(self._guessed),
            wider_filter=wider_filter,
        )
        left = batch.run()
        self._has_run_the_rest |= bool(wider_filter) and batch.has_run_all
        return [*(case.name for case in suspect_skips), *left]

    def _record(self, case: Case) -> bool:
        is_a_test = not case.name.startswith(WHOLE_SUITE) and not case.name.endswith(")")
        has_passed = case.leaked and case.name in self.reported  # and then its process exited
        if has_passed and not is_repeated(self._context.settings):
            self._recorder.expect_again(case.name)
        self.reported.add(case.name)
        if is_a_test and not case.infrastructure:
            self._seconds[case.name] = case.duration
        if case.outcome.bad:
            case.reproduce = self._suite.reproduce(filter_for([case.name]) if is_a_test else None)
        case = self._recorder.add(case, one_of_many=True)
        self._stopped |= case.outcome.bad and self._context.settings.fail_fast and not case.flaky
        return not self._stopped


def plan_batches(
    names: Sequence[str], durations: Mapping[str, float], workers: int, start_up: float
) -> list[list[str]]:
    """Return batches of tests, in the order in which free workers should take them.

    Each round gives the workers the longest tests, up to half of the remaining time. The short
    batches of the last rounds make up for estimates that were wrong. `start_up` is the seconds that
    a process needs to start.
    """
    weighed = zip(
        estimates(names, durations, max(_DEFAULT_TEST_SECONDS, start_up / 4)), names, strict=True
    )
    left = sorted(weighed, key=lambda test: -test[0])
    mostly_unknown = sum(name in durations for name in names) < 0.9 * len(names)
    is_cheap = start_up < _SLOW_START_UP
    extra_rounds = _ROUNDS_WITHOUT_DURATIONS if mostly_unknown and is_cheap else 0
    batches: list[list[str]] = []
    while left:
        total = sum(seconds for seconds, _ in left)
        is_long = total / workers > _MIN_START_UPS_PER_ROUND * max(start_up, _DEFAULT_TEST_SECONDS)
        count = len(left)
        if workers > 1 and (is_long or (extra_rounds > 0 and count > 2 * workers)):
            count = max(workers, _count_to_reach(left, total / 2))
        now, left, extra_rounds = left[:count], left[count:], extra_rounds - 1
        for indexes in balance([seconds for seconds, _ in now], workers):
            batches += _within_limits([now[index][1] for index in indexes])
    return batches


def _count_to_reach(tests: Sequence[tuple[float, str]], wanted: float) -> int:
    """Return how many of the first tests it takes to fill `wanted` seconds."""
    for count, (seconds, _) in enumerate(tests, 1):
        if (wanted := wanted - seconds) <= 0:
            return count
    return len(tests)


def _within_limits(names: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for name in names:
        size += (length := len(name.encode()) + 1)
        if batch and (len(batch) == MAX_FILTER_TESTS or size > MAX_FILTER_BYTES):
            yield batch
            batch, size = [], length
        batch.append(name)
    yield batch
