"""Runs UCX's suites: deals the work, and records it."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from fabci.machine.cpus import executor_number
from fabci.machine.view import Env
from fabci.model.commands import Test
from fabci.model.errors import FabciError, HostError, MissingPart
from fabci.model.results import BUILD, WHOLE_SUITE, Case, Outcome, bad_cases
from fabci.model.values import exactly
from fabci.plan.shards import Shard
from fabci.reports.durations import ITEM
from fabci.run import Recorder, Reported, Run
from fabci.suites.gtest.suite import GtestSuite, chosen_seed, run_gtest
from fabci.suites.items import Item, NotRun
from fabci.suites.preview import preview
from fabci.suites.ucx import catalogue, unit_tests
from fabci.suites.ucx.builds import Builds
from fabci.suites.ucx.catalogue import Suite
from fabci.suites.ucx.installation import Installation
from fabci.suites.ucx.job import Job
from fabci.suites.ucx.kit import Kit
from fabci.suites.ucx.naming import Naming


def run_tests(run: Run, family: str | None, variant: str | None) -> None:
    """Everything. Each suite goes to one worker, but for the big gtest runs, which all share."""
    driver = Driver(run, variant)
    if reason := driver.job.why_no_tests:
        run.console.warn(f"no test is run: {reason}")
        driver.skip(Suite("run-tests", lambda _: ()), reason)
        return
    if not run.dry_run:
        _check_machine(run, driver.job)
    suites = [one for task in catalogue.IN_RUN_TESTS.values() for one in task]
    suites = [suite for suite in suites if family in (None, suite.family)]
    share = driver.share
    mine = share.take([one for one in suites if not one.is_shared], lambda one: f"ucx.{one.name}")
    driver.run_all([one for one in suites if one.is_shared or one in mine], whole=mine)


def _check_machine(run: Run, job: Job) -> None:
    with run.suite("check-machine", {}, kind=BUILD) as recorder:
        recorder.note_hosts()
        job.network.check()
        recorder.add(Case("no InfiniBand port is stuck in INIT", Outcome.PASSED, "", time.time()))


class Driver:
    def __init__(self, run: Run, variant: str | None = None, mode: str | None = None) -> None:
        """`mode` overrides the build that each suite usually runs on."""
        self._run, self._mode = run, mode
        hosts = run.hosts if run.hosts.names and not run.dry_run else None
        self.job = Job(run.settings, chosen_seed(run.settings), hosts=hosts)
        executor_number(self.job.environ)  # a bad one is refused before any build
        self.share = Shard.of(run.settings)
        self._builds, self._naming = Builds(run), Naming(run, self.job, self.share, variant, mode)
        self._matched = False

    def run_all(self, suites: Iterable[Suite], whole: Sequence[Suite] = ()) -> None:
        """Goes on after a failure. The suites in `whole` are not divided among the workers."""
        run = self._run
        only = run.settings.ucx.only
        if run.dry_run and run.hosts.names:
            run.console.say("# A dry run asks no host: these are the commands for this machine.")
        for suite in suites:
            if suite.needs_gtest and not re.search(only or "", suite.name):
                continue
            self._matched |= suite.needs_gtest
            share = Shard(durations=self.share.durations) if suite in whole else self.share
            if run.settings.fail_fast and any(bad_cases(run.suites)):
                self.skip(suite, "not run: --fail-fast")
                continue
            with contextlib.suppress(Reported), self._blaming_hosts(suite, share):
                self._run_one(suite, share)
        sees_all = not whole or self.share.nworkers == 1
        if only and not self._matched and sees_all and not run.dry_run:
            with run.suite("ucx(--only)", {}):
                raise FabciError(f'no test that can run here matches "{only}"')

    def skip(self, suite: Suite, reason: str, *, is_missing: bool = False) -> None:
        run, name = self._run, self._naming.name(suite, self.share if suite.is_shared else Shard())
        if run.dry_run:
            run.console.say(f"# {name} cannot run here: {reason}")
            return
        with run.suite(name, self._naming.cell(suite)) as recorder:
            recorder.suite.may_be_empty = True
            if is_missing and run.settings.ucx.missing == "error":
                raise MissingPart(reason)
            recorder.add(Case(WHOLE_SUITE, Outcome.SKIPPED, reason, time.time()))

    @contextlib.contextmanager
    def _blaming_hosts(self, suite: Suite, share: Shard) -> Iterator[None]:
        """A host that fails before the suite has begun is that suite's case."""
        try:
            yield
        except HostError:
            self._matched = True  # there is no telling
            with self._run.suite(self._naming.name(suite, share), self._naming.cell(suite)):
                raise

    def _run_one(self, suite: Suite, share: Shard) -> None:
        run = self._run
        try:
            configuration = suite.configuration(self.job, self._mode)
            env = {**configuration.env, **(suite.needs(self.job) if suite.needs else {})}
            ucx = self._builds.get(configuration, with_gtest=suite.needs_gtest)
        except MissingPart as problem:
            self.skip(suite, str(problem), is_missing=not isinstance(problem, unit_tests.TurnedOff))
            return
        except Reported:
            with run.suite(self._naming.name(suite, share), self._naming.cell(suite)):
                raise
        properties = {**ucx.properties, **self._naming.cell(suite), "seed": str(self.job.seed)}
        properties |= {} if suite.is_shared or share.nworkers > 1 else {ITEM: f"ucx.{suite.name}"}
        if isinstance(suite.tests, unit_tests.GtestRun):
            self._run_gtest(
                suite, suite.tests, Kit(ucx, self.job, Path(), Path(), env), share, properties
            )
        elif run.dry_run:
            self._show(suite, share, ucx, env)
        else:
            name, properties = self._naming.name(suite, share), properties | share.properties
            if run.settings.ucx.only and not suite.needs_gtest:
                properties["matching"] = run.settings.ucx.only
            with run.suite(name, properties) as recorder, run.hosts[0].scratch() as scratch:
                recorder.note_hosts()
                kit = Kit(ucx, self.job, recorder.logs.absolute(), scratch, env)
                self._record(recorder, suite, kit, self._chosen(suite, kit, share))

    def _chosen(self, suite: Suite, kit: Kit, share: Shard) -> list[Item]:
        assert callable(suite.tests)
        only = "" if suite.needs_gtest else self._run.settings.ucx.only or ""
        items = [kit.runnable(item) for item in suite.tests(kit) if re.search(only, item.name)]
        self._matched |= bool(items)
        tests = [item for item in items if isinstance(item, Test)]
        rest = [item for item in items if isinstance(item, NotRun)]
        if not tests and self._run.settings.ucx.missing == "error" and not self._run.dry_run:
            for item in (item for item in rest if item.outcome is Outcome.SKIPPED):
                raise MissingPart(item.reason)
        return [*share.take(tests, lambda one: one.name), *share.take(rest, lambda one: one.name)]

    def _record(self, recorder: Recorder, suite: Suite, kit: Kit, items: Sequence[Item]) -> None:
        run, tests = self._run, [item for item in items if isinstance(item, Test)]
        is_due = any(recorder.wants(one.name) for one in (*kit.preparations, *tests))
        preparations = kit.preparations if tests and is_due else []
        run.console.expect(len(items) + len(preparations))
        recorder.suite.may_be_empty = not tests
        kit.work.mkdir(parents=True, exist_ok=True)
        for path, text in kit.files.items():
            path.write_text(text)
            run.hosts.provide(path)
        for item in (item for item in items if isinstance(item, NotRun)):
            recorder.add(item.case())
        for step in preparations:
            if not recorder.run_tests(
                [step], lambda _: self._naming.reproduce(suite), cpus=self.job.cpus, as_steps=True
            ):
                for test in tests:
                    recorder.add(Case(test.name, Outcome.ERROR, f'not run: "{step.name}" failed'))
                return

        def reproduce(test: Test) -> str:
            return self._naming.reproduce(
                suite, only=exactly(suite.name if suite.needs_gtest else test.name)
            )

        recorder.run_tests(tests, reproduce, cpus=self.job.cpus)

    def _run_gtest(
        self,
        suite: Suite,
        how: unit_tests.GtestRun,
        kit: Kit,
        share: Shard,
        properties: Mapping[str, str],
    ) -> None:
        program = how.program(kit)
        if isinstance(lack := kit.runnable(kit.single(WHOLE_SUITE, *program.command.argv)), NotRun):
            if lack.outcome is Outcome.SKIPPED:
                self.skip(suite, lack.reason, is_missing=True)
                return
            with self._run.suite(self._naming.name(suite, share), properties) as recorder:
                recorder.add(lack.case())
            return

        def reproduce(tests: str | None) -> str:
            chosen = {"filter": tests} if tests and not how.filter else {}
            return self._naming.reproduce(suite, only=exactly(suite.name), **chosen)

        history = f"ucx-{properties['mode']}{'-valgrind' * how.valgrind}"
        name = self._naming.name(suite, share)
        gtest = GtestSuite(name, program, history, reproduce, share, properties, self.job.cpus)
        gtest = dataclasses.replace(gtest, skips=unit_tests.skips(kit))
        alone = [unit_tests.TIMED] if how.checks_performance(self.job) else []
        is_special = how != unit_tests.EVERYTHING
        run_gtest(self._run, dataclasses.replace(gtest, may_all_skip=is_special, alone=alone))

    def _show(self, suite: Suite, share: Shard, ucx: Installation, env: Env) -> None:
        say, name = self._run.console.say, self._naming.name(suite, share)
        kit = Kit(ucx, self.job, self._run.out.logs_of(name).absolute(), Path("SCRATCH"), env)
        items = self._chosen(suite, kit, share)
        say(f"# {name}")
        for item in (*kit.preparations, *items):
            say(preview(item))
