"""Runs UCX's suites: divides them among the workers, gets their builds and runs their plans."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.other_versions import refuse_same_libraries
from fabci.config.references import compiler_label
from fabci.config.suites import Ucx
from fabci.context.context import Context
from fabci.context.recorder import Recorder, Reported, open_suite
from fabci.execution.files import short_digest
from fabci.execution.machine.cpus import executor_number
from fabci.execution.machine.toolchain import find_toolchain
from fabci.model.errors import HostError, MissingPart
from fabci.model.results import BUILD, WHOLE_SUITE, Case, NotRunReason, Outcome, bad_cases, tally
from fabci.model.values import exactly
from fabci.suites.gtest.suite import GtestSuite, chosen_seed, run_gtest
from fabci.suites.naming import PROGRAM, build_choices, digest_of, name_suite
from fabci.suites.plan import (
    Item,
    NotRun,
    SuitePlan,
    hosts_needed,
    preview,
    run_plan,
    runnable_tests,
)
from fabci.suites.shards import ITEM, Shard
from fabci.suites.ucx import selection, unit_tests
from fabci.suites.ucx.builder import UcxTestBuilder
from fabci.suites.ucx.catalogue import DEVEL, IN_RUN_TESTS, RELEASE, UcxSuite
from fabci.suites.ucx.installation import UcxBuilds, UcxInstallation, with_workspace
from fabci.suites.ucx.job import UcxJob
from fabci.suites.ucx.perftest import BatchResults, case_names_of
from fabci.suites.ucx.script import UcxScript

_MAX_REASONS = 3


@dataclass(frozen=True)
class UcxNaming:
    """Gives a suite its name in the report, its properties and its reproduce line."""

    context: Context
    job: UcxJob
    shard: Shard
    variant: str | None
    mode: str | None

    def cell(self, suite: UcxSuite) -> dict[str, str]:
        compiler = compiler_label(self.context.settings.compiler)
        return {"compiler": compiler, "mode": self.mode or suite.family, "suite": suite.name}

    def properties(self, suite: UcxSuite) -> dict[str, str]:
        return self.cell(suite) | {PROGRAM: digest_of(self._program(suite))}

    def name(self, suite: UcxSuite, shard: Shard) -> str:
        options, parts = self.context.settings.ucx, [self.cell(suite)["compiler"], self.mode]
        if options.prefix:
            parts = [Path(options.prefix).name, short_digest(options.prefix)]
        parts += [self.variant, *(f"{name}={value}" for name, value in sorted(options.env.items()))]
        parts += [self.job.protocols and f"UCX_PROTO_ENABLE={self.job.protocols}"]
        with self.context.hosts.only_first(suite.hosts):
            named = [*filter(None, parts), *self.context.hosts.name_parts]
        return name_suite(
            self.context, f"ucx.{suite.name}", named, self._program(suite), shard
        ).text

    def _program(self, suite: UcxSuite) -> list[object]:
        settings = with_workspace(self.context).settings
        gtest = [settings.gtest.args, sorted(settings.gtest.env.items())] * suite.needs_gtest
        built = settings.ucx.tree if settings.ucx.prefix else build_choices(settings)
        # A pass of a shortened perftest must not replace a failure of the whole one.
        amount, usual = (
            (u.perftest_iterations, u.perftest_max_size) for u in (settings.ucx, Ucx())
        )
        shortened = [amount] if suite.runs_perftest and amount != usual else []
        return [built, list(suite.arguments), gtest, *shortened]

    def reproduce(self, suite: UcxSuite, **changes: object) -> str:
        """Return a reproduce line. For a failure in `run-tests`, it calls the suite's own task."""
        context, invocation = self.context, self.context.invocation
        changes |= {"seed": self.job.seed, **self.shard.flags_for_all}
        changes |= {"against": [suite.against]} if suite.against else {}
        task = invocation.task
        if task == "ucx.run-tests":
            task = next(name for name, suites in IN_RUN_TESTS.items() if suite in suites)
            changes |= {"mode": self.mode, "project": "ucx" if task == "run-mpi-tests" else None}
            task = task if changes["project"] else f"ucx.{task}"
        variables = {**self.job.variables, **invocation.variables}
        invocation = dataclasses.replace(invocation, task=task, variables=variables)
        return dataclasses.replace(context, invocation=invocation).reproduce(**changes)


def run_tests(
    context: Context, mode: str | None, variant: str | None, *, allow_empty: bool, may_skip: bool
) -> None:
    """Run every suite. Each goes to one worker, except the big gtest runs, which are divided.

    `mode` is a family of suites, or an instrumented build to run the development suites on. With
    `may_skip`, a missing compiler makes the whole task a skip, as a cell of a matrix needs.
    """
    is_a_family = mode in (None, DEVEL, RELEASE)
    driver = UcxDriver(context, variant, None if is_a_family else mode, allow_empty=allow_empty)
    whole_task = UcxSuite("run-tests", lambda _: ())
    if reason := driver.job.why_no_tests:
        context.console.warn(f"no test is run: {reason}")
        driver.skip_all(whole_task, reason)
        return
    if driver.job.environ.get("RUN_TESTS") == "no":
        context.console.warn("RUN_TESTS=no does not turn the tests off. ucx.prepare only builds")
    if may_skip and (reason := _missing_compiler(context)):
        driver.skip(whole_task, reason)
        context.report.skipped = reason
        return
    if not context.dry_run:
        _check_machine(context, driver.job)
    suites, shard = selection.of_run_tests(driver.job, mode), driver.shard
    driver.report_gaps(whole_task)
    in_shard = shard.take(
        [one for one in suites if not one.is_shared], lambda one: f"ucx.{one.name}"
    )
    driver.run_all([one for one in suites if one.is_shared or one in in_shard], whole=in_shard)


def _missing_compiler(context: Context) -> str:
    if not (context.settings.ucx.prefix or context.hosts.names or context.dry_run):
        try:
            find_toolchain(context.settings.compiler, context.settings)
        except MissingPart as problem:
            return str(problem)
    return ""


def _check_machine(context: Context, job: UcxJob) -> None:
    with open_suite(context, "check-machine", {}, kind=BUILD) as recorder:
        with context.hosts.only_first(1):
            recorder.note_hosts()
        job.network.check()
        recorder.add(Case("no InfiniBand port is stuck in INIT", Outcome.PASSED, "", time.time()))


class UcxDriver:
    """Runs the suites of one task.

    Any of them may be skipped, but not all: if the last one ends and no test has passed or failed,
    that suite gets a failure which says why.
    """

    def __init__(
        self,
        context: Context,
        variant: str | None = None,
        mode: str | None = None,
        *,
        allow_empty: bool = False,
    ) -> None:
        """`mode` overrides the build that each suite usually runs on."""
        hosts = context.hosts if context.hosts.names and not context.dry_run else None
        seed = chosen_seed(context.settings)
        self.job = UcxJob(context.settings, seed, hosts=hosts, read_script=self._read_script)
        executor_number(self.job.environ)  # a bad one is refused before any build
        self._mode = mode = selection.mode_for(context, self.job, mode)
        # In an instrumented mode, a given prefix is refused unless it has that instrumentation.
        context = context.with_settings(mode=mode) if mode else context
        self._context, self._allow_empty = context, allow_empty
        self.job = dataclasses.replace(self.job, settings=context.settings)
        self.shard = Shard.of(context.settings)
        self._builds = UcxBuilds(context)
        self._naming = UcxNaming(context, self.job, self.shard, variant, mode)
        self._needs_a_verdict = not allow_empty
        """No test has passed or failed so far, and none has gone to another worker."""
        self._is_last_suite = False
        self._skip_reasons: list[str] = []

    def _read_script(self) -> UcxScript:
        return self._builds.script()

    def run_all(self, suites: Sequence[UcxSuite], whole: Sequence[UcxSuite] | None = None) -> None:
        """Run suites in order, going on after a failure.

        `whole` is given if the suites have already been divided among the workers. It holds those
        whose tests are not to be divided further.
        """
        context, only = self._context, self._context.settings.ucx.only
        if context.dry_run and context.hosts.names:
            context.console.say(
                "# A dry run asks no host: these are the commands for this machine."
            )
        if whole is not None and self.shard.nworkers > 1 and not self.job.checks_with_valgrind:
            self._needs_a_verdict = False
        if not (suites := selection.of_a_task(context, self.job, suites)):
            return
        with self._recording_host_errors(suites[0], self.shard):
            present = [one for one in suites if one.exists_in(self.job)]
            chosen = self._matching(present)
        if not present:
            self.skip_all(suites[-1], selection.why_absent(self.job, suites[-1]))
        elif not chosen and self._needs_a_verdict:
            self.skip_all(suites[-1], f'no suite matches "{only}"')
        for suite in chosen:
            self._is_last_suite = suite is chosen[-1]
            shard = Shard(durations=self.shard.durations) if suite in (whole or ()) else self.shard
            shard = shard.for_another_suite()
            if any(bad_cases(context.report.suites)):
                self._needs_a_verdict = False
                if context.settings.fail_fast:
                    self.skip(suite, "not run: --fail-fast", why=NotRunReason.FAIL_FAST)
                    continue
            with contextlib.suppress(Reported), self._recording_host_errors(suite, shard):
                self._run_one(suite, shard)

    def _matching(self, suites: Sequence[UcxSuite]) -> list[UcxSuite]:
        """Return the suites in which --only selects something, so that no other causes a build."""
        options = self._context.settings.ucx
        if not (only := options.only):
            return list(suites)

        def matches(suite: UcxSuite) -> bool:
            if suite.needs_gtest or not callable(suite.tests):
                return bool(re.search(only, suite.name))
            if options.prefix:
                return True
            unbuilt = UcxInstallation.unbuilt(self.job.script.source, {})
            items = suite.tests(UcxTestBuilder(unbuilt, self.job, Path(), Path("SCRATCH")))
            return any(re.search(only, name) for item in items for name in case_names_of(item))

        found = list(filter(matches, suites))
        if not found and not options.prefix and not self.job.script.source:
            # A dry run has not fetched the batch files, which name further cases.
            return [suite for suite in suites if suite.runs_perftest]
        return found

    def report_gaps(self, whole_task: UcxSuite) -> None:
        """Warn of what UCX's scripts do and fabci does not, and record a case for each."""
        context, script = self._context, self.job.script
        if context.dry_run and not (script.source or script.version):
            context.console.say("# A dry run fetches no source: these are the tests of UCX 1.13.")
        gaps = dict(script.gaps())
        for reason in gaps.values():
            context.console.warn(reason)
        if not gaps or context.dry_run or self.shard.worker or context.settings.ucx.only:
            return
        suite = dataclasses.replace(whole_task, name="not-replaced")
        name = self._naming.name(suite, Shard())
        outcome = Outcome.ERROR if context.settings.ucx.missing == "error" else Outcome.SKIPPED
        with open_suite(context, name, self._naming.properties(suite), len(gaps)) as recorder:
            recorder.suite.may_be_empty = True
            for gap, reason in gaps.items():
                recorder.add(NotRun(gap, reason, outcome).case())

    def skip_all(self, suite: UcxSuite, reason: str) -> None:
        """Record that the task has nothing to run."""
        self._is_last_suite = True
        self.skip(suite, reason)

    def skip(
        self,
        suite: UcxSuite,
        reason: str,
        *,
        is_missing: bool = False,
        why: NotRunReason = NotRunReason.MISSING_PART,
    ) -> None:
        """Record a suite as skipped. With `is_missing`, `--missing error` makes it an error."""
        context = self._context
        name = self._naming.name(suite, self.shard if suite.is_shared else Shard())
        if context.dry_run:
            context.console.say(f"# {name} cannot run here: {reason}")
            return
        self._skip_reasons.append(reason)
        with open_suite(context, name, self._naming.properties(suite)) as recorder:
            recorder.suite.may_be_empty = True
            if is_missing and context.settings.ucx.missing == "error":
                raise MissingPart(reason)
            if not self._fail_if_nothing_ran(recorder):
                recorder.add(Case(WHOLE_SUITE, Outcome.SKIPPED, reason, time.time(), not_run=why))

    def _fail_if_nothing_ran(self, recorder: Recorder) -> bool:
        """Fail the task's last suite if no suite has tested anything, and return whether it did."""
        if not (self._is_last_suite and self._needs_a_verdict):
            return False
        only, reasons = self._context.settings.ucx.only, list(dict.fromkeys(self._skip_reasons))
        cause = f'no test that can run here matches "{only}"' if only else "no test can run here"
        if reasons:
            cause += f" ({'; '.join(reasons[:_MAX_REASONS])})"
        recorder.suite.may_be_empty = False
        recorder.nothing_passed(cause, self._context.reproduce())
        return True

    @contextlib.contextmanager
    def _recording_host_errors(self, suite: UcxSuite, shard: Shard) -> Iterator[None]:
        """Record the loss of a host before a suite has begun as a case of that suite."""
        try:
            yield
        except HostError:
            with open_suite(
                self._context, self._naming.name(suite, shard), self._naming.properties(suite)
            ):
                raise

    def _run_one(self, suite: UcxSuite, shard: Shard) -> None:
        context = self._context
        try:
            configuration = suite.configuration(self.job, self._mode)
            env = {**configuration.env, **(suite.needs(self.job) if suite.needs else {})}
            other = self._builds.other(configuration, suite.against) if suite.against else None
            ucx = (
                self._builds.get(configuration, with_gtest=suite.needs_gtest)
                if suite.needs_build
                else self._builds.source_only()
            )
        except MissingPart as problem:
            self.skip(suite, str(problem), is_missing=not isinstance(problem, unit_tests.TurnedOff))
            return
        except Reported:
            with open_suite(
                context, self._naming.name(suite, shard), self._naming.properties(suite)
            ):
                raise
        properties = {
            **ucx.properties,
            **self._naming.properties(suite),
            "seed": str(self.job.seed),
        }
        properties |= {} if suite.is_shared or shard.nworkers > 1 else {ITEM: f"ucx.{suite.name}"}
        builder = UcxTestBuilder(ucx, self.job, Path(), Path("SCRATCH"), env, other)
        if other:
            refuse_same_libraries(suite.against, ucx.libraries, other.libraries)
            properties["against"] = other.build.properties.get("source", str(other.prefix))
        if isinstance(suite.tests, unit_tests.GtestRun):
            self._run_gtest(suite, suite.tests, builder, shard, properties)
            return
        if context.settings.ucx.only and not suite.needs_gtest:
            properties["matching"] = context.settings.ucx.only
        with contextlib.ExitStack() as held:

            def complete(plan: SuitePlan, logs: Path) -> SuitePlan:
                builder.work = logs.absolute()
                if not context.dry_run:
                    builder.scratch = held.enter_context(context.hosts[0].scratch())
                return self._with_tests(plan, suite, builder, shard)

            name = self._naming.name(suite, shard)
            run_plan(context, SuitePlan(name, properties=properties, complete=complete))

    def _with_tests(
        self, plan: SuitePlan, suite: UcxSuite, builder: UcxTestBuilder, shard: Shard
    ) -> SuitePlan:
        """Add this worker's tests of a suite that is no run of gtest to its plan."""
        context = self._context
        items, is_divided = self._select_items(suite, builder, shard)
        tests = runnable_tests(items)

        def reproduce(test: str | None) -> str:
            only = {"only": exactly(suite.name if suite.needs_gtest else test)} if test else {}
            return self._naming.reproduce(suite, **only)

        batches = BatchResults(context, tests, reproduce)

        def set_up(recorder: Recorder) -> None:
            batches.begin(recorder)
            builder.work.mkdir(parents=True, exist_ok=True)
            with context.hosts.only_first(hosts_needed([*builder.preparations, *tests])):
                recorder.note_hosts()
                for path, text in builder.files.items():
                    path.write_text(text)
                    context.hosts.provide(path)

        return dataclasses.replace(
            plan,
            items=items,
            shard_properties=shard.properties,
            preparations=builder.preparations,
            cpus=self.job.cpus,
            reproduce=reproduce,
            has_tools=True,
            preview=lambda final: [
                f"# {plan.name}",
                *map(preview, (*builder.preparations, *final)),
            ],
            set_up=set_up,
            collect=lambda recorder: batches.record(
                recorder, len(items) + len(builder.preparations)
            ),
            require_pass=lambda recorder: self._require_pass(
                recorder, items, is_divided=is_divided
            ),
        )

    def _require_pass(self, recorder: Recorder, items: Sequence[Item], *, is_divided: bool) -> None:
        """Note whether the suite tested anything. Compiling its programs does not count."""
        suite, names = recorder.suite, {item.name for item in items}
        own = [case for case in suite.cases if case.name in names]
        has_passed = any(case.outcome is Outcome.PASSED for case in own)
        suite.may_be_empty = not has_passed
        self._skip_reasons += [case.reason for case in own if case.outcome is Outcome.SKIPPED]
        if has_passed or is_divided or tally(suite.cases).bad:
            self._needs_a_verdict = False
        self._fail_if_nothing_ran(recorder)

    def _select_items(
        self, suite: UcxSuite, builder: UcxTestBuilder, shard: Shard
    ) -> tuple[list[Item], bool]:
        """Return this worker's items, and whether other workers have tests of the suite."""
        assert callable(suite.tests)
        only = "" if suite.needs_gtest else self._context.settings.ucx.only or ""
        items = [
            builder.runnable(item)
            for item in suite.tests(builder)
            if any(re.search(only, name) for name in case_names_of(item))
        ]
        tests = runnable_tests(items)
        rest = [item for item in items if isinstance(item, NotRun)]
        if (
            not tests
            and self._context.settings.ucx.missing == "error"
            and not self._context.dry_run
        ):
            for item in (item for item in rest if item.outcome is Outcome.SKIPPED):
                raise MissingPart(item.reason)
        in_shard = shard.take(tests, lambda one: one.name)
        return [*in_shard, *shard.take(rest, lambda one: one.name)], len(in_shard) < len(tests)

    def _run_gtest(
        self,
        suite: UcxSuite,
        gtest_run: unit_tests.GtestRun,
        builder: UcxTestBuilder,
        shard: Shard,
        properties: Mapping[str, str],
    ) -> None:
        program = gtest_run.program(builder)
        if isinstance(
            missing := builder.runnable(builder.single(WHOLE_SUITE, *program.command.argv)), NotRun
        ):
            if missing.outcome is Outcome.SKIPPED:
                self.skip(suite, missing.reason, is_missing=True)
                return
            with open_suite(self._context, self._naming.name(suite, shard), properties) as recorder:
                recorder.add(missing.case())
            return

        def reproduce(tests: str | None) -> str:
            chosen = {"filter": tests} if tests and not gtest_run.filter else {}
            return self._naming.reproduce(suite, only=exactly(suite.name), **chosen)

        history = f"ucx-{properties['mode']}{'-valgrind' * gtest_run.valgrind}"
        name = self._naming.name(suite, shard)
        gtest = GtestSuite(name, program, history, reproduce, shard, properties, self.job.cpus)
        gtest = dataclasses.replace(gtest, skips=unit_tests.skips(builder))
        alone = [unit_tests.TIMED] if gtest_run.checks_performance(self.job) else []
        is_last_chance = self._is_last_suite and self._needs_a_verdict
        gtest = dataclasses.replace(
            gtest,
            alone=alone,
            may_be_empty=self._allow_empty,
            may_all_skip=gtest_run != unit_tests.EVERYTHING and not is_last_chance,
        )
        with self._context.hosts.only_first(suite.hosts):
            if run_gtest(self._context, gtest):
                self._needs_a_verdict = False
