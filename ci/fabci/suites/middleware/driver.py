"""Runs each chosen suite on each provider under each MPI, and records it."""

import contextlib
import dataclasses
import functools
import math
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fabci.config.suites import Middleware, SuiteDefinition
from fabci.context.context import Context
from fabci.context.recorder import Recorder, Reported
from fabci.execution import srun_jobs
from fabci.execution.files import short_digest
from fabci.execution.host import on_each
from fabci.execution.machine.modules import SoftwareEnvironment
from fabci.model import values
from fabci.model.commands import SSH, Command
from fabci.model.errors import FabciError
from fabci.model.results import bad_cases
from fabci.model.text import excerpt
from fabci.suites import library_under_test, multinode
from fabci.suites.excludes import note_unused_excludes
from fabci.suites.middleware.deployment import Deployment
from fabci.suites.middleware.described import described_tests
from fabci.suites.middleware.selection import MiddlewareCell, NameFilter, cells
from fabci.suites.middleware.testlist import listed_tests
from fabci.suites.naming import build_choices, name_suite, network_choices
from fabci.suites.plan import (
    Item,
    NotRun,
    SuitePlan,
    preview,
    run_plan,
    runnable_tests,
)
from fabci.suites.shards import Shard


def run_middleware(context: Context, variant: str | None) -> None:
    """Run every cell.

    A failure does not stop the rest, so one missing MPI hides no other results.
    """
    chosen, shard = cells(context.settings), Shard.of(context.settings)
    hosts, is_srun = context.hosts, context.settings.middleware.launcher == "srun"
    if is_srun:
        context = dataclasses.replace(context, hosts=context.hosts.only_local())
    for cell in chosen:
        library_under_test.check_usage(context, cell.provider)
    if is_srun and not context.dry_run and shutil.which("srun"):
        context.supervisor.start_watchdog()
        entry = srun_jobs.ledger_entry(context.supervisor.run_id)
        context.held.enter_context(context.supervisor.ledger.holding(entry))
    names: set[str] = set()
    for cell in chosen:
        if context.settings.fail_fast and any(bad_cases(context.report.suites)):
            break
        own = context.with_settings(provider=cell.provider.label, util=None)
        with (
            contextlib.suppress(Reported, library_under_test.CannotRun),
            hosts.only_first(hosts_for_suite(cell.suite, context.settings.middleware, hosts.names)),
            context.hosts.using(SoftwareEnvironment.of(hosts.software, cell.suite)),
        ):
            nodes = list(dict.fromkeys(hosts.names)) if is_srun else []
            parts = [*_variant(own, variant), *hosts.name_parts]
            _CellRunner(own, cell, shard, nodes, parts).run(names)
    excludes = context.settings.middleware.exclude
    note_unused_excludes(context, {f'"{one}"': re.compile(one).search for one in excludes}, names)


def hosts_for_suite(
    suite: SuiteDefinition, options: Middleware, hosts: Sequence[str]
) -> int | None:
    """Return the most hosts that a test of the suite uses. None means all that there are."""
    if suite.runner in ("testlist", "multinode") or len(set(hosts)) < len(hosts):
        return None
    needs = [2 if suite.runner == "pair" or "{second_host}" in str(suite) else 1]
    for test in suite.tests.values():
        ranks = options.ranks or test.ranks or suite.ranks
        if SSH in str(test) or (suite.runner == "mpi" and not ranks):
            return None
        needs.append(test.hosts)
        if suite.runner == "mpi" and ranks:
            needs.append(math.ceil(ranks / (options.ppn or test.ppn or suite.ppn)))
    return max(needs)


def _variant(context: Context, given: str | None) -> list[str]:
    """Return the non-default options as parts of a name, so that such runs are kept apart."""
    options = context.settings.middleware
    parts = [f"group{'+'.join(options.group)}"] if options.group else []
    parts += [word for word in ("weekly",) if options.weekly]
    parts += [options.launcher] if options.launcher != "native" else []
    if given:
        return [*parts, given]
    parts += [f"{name}={value}" for name, value in sorted(options.env.items())]
    rest = [options.ranks, options.ppn, options.args, options.launcher_args, options.mpi_home]
    rest += [options.home, str(options.paths or "")]
    return [*parts, short_digest(str(rest))] if any(rest) else parts


class _CellRunner:
    """Deploys one cell, makes its plan and runs it."""

    def __init__(
        self,
        context: Context,
        cell: MiddlewareCell,
        shard: Shard,
        nodes: Sequence[str],
        parts: Sequence[str],
    ) -> None:
        self._context = context
        self._cell = cell
        self._shard = shard.for_another_suite()
        self._nodes = nodes
        axes = library_under_test.cell_of(context.settings, cell.provider)
        self._axes = axes | ({"mpi": cell.mpi} if cell.mpi else {})
        settings = context.settings
        program = [_variant(context, None), build_choices(settings), *network_choices(settings)]
        named = [*library_under_test.name_parts_of_cell(context.settings, self._axes), *parts]
        name = name_suite(context, cell.name, named, program, shard)
        self._name, self._properties = name.text, self._axes | name.properties

    def run(self, names: set[str]) -> None:
        """Run the cell, and add the names of its tests, chosen or not, to `names`."""
        context, may_skip = self._context, self._context.settings.middleware.missing == "skip"
        with contextlib.ExitStack() as held:
            with library_under_test.recording_failure(
                context, self._name, self._properties, may_skip=may_skip, one_of_many=True
            ):
                deployment = Deployment.set_up(context, self._cell, self._nodes)
                if not context.dry_run:
                    deployment.work = held.enter_context(context.hosts[0].scratch())
                    on_each(
                        set(context.hosts),
                        lambda host: host.check_output("true", cwd=deployment.work),
                    )
                logs = (
                    held.enter_context(context.supervisor.scratch())
                    if not context.dry_run
                    else Path()
                )
                items = self._items(deployment, logs, names)
            run_plan(context, self._plan(deployment, items))

    def _plan(self, deployment: Deployment, items: Sequence[Item]) -> SuitePlan:
        context, options = self._context, self._context.settings.middleware
        properties = library_under_test.suite_properties(deployment.libfabric, self._properties)
        properties |= {"mpi_version": deployment.mpi.version} if deployment.mpi else {}
        properties |= {"matching": options.filter} if options.filter else {}
        properties |= {"excluding": " ".join(options.exclude)} if options.exclude else {}
        needs_hosts = runnable_tests(items) and options.launcher != "srun"
        return SuitePlan(
            self._name,
            items,
            properties,
            self._shard.properties,
            uses_all_hosts=True,  # hosts_for_suite has chosen them
            reproduce=self._reproduce,
            preview=lambda final: [
                f"# {self._name}",
                *(f"{command}  # on each host" for command in _preparations(deployment)),
                *(preview(item, context.hosts.names) for item in final),
            ],
            set_up=functools.partial(self._prepare_hosts, deployment) if needs_hosts else None,
        )

    def _items(self, deployment: Deployment, logs: Path, names: set[str]) -> list[Item]:
        context, suite = self._context, self._cell.suite
        options = context.settings.middleware
        name_filter = NameFilter.of(self._cell, options, names)
        if suite.runner == "testlist":
            return listed_tests(deployment, name_filter, self._shard, logs)
        if suite.runner != "multinode":
            return self._shard.take(
                described_tests(deployment, name_filter), lambda item: item.name
            )
        given = replace(
            context.settings.multinode,
            processes_per_node=options.ppn or suite.ppn,
            pattern=context.settings.multinode.pattern or "full_mesh",
            env={**context.settings.multinode.env, **suite.env, **options.env},
            timeout=options.timeout or suite.timeout,
        )
        program = multinode.built_program(deployment.libfabric)
        test = multinode.multinode_test(
            context.with_settings(multinode=given), program, self._cell.provider
        )
        item = NotRun(test.name, why) if (why := name_filter.excludes(test.name)) else test
        return self._shard.take(
            [item] if name_filter.selects(item.name) else [], lambda one: one.name
        )

    def _prepare_hosts(self, deployment: Deployment, recorder: Recorder) -> None:
        """Check the provider, and run the suite's `prepare` commands on every host."""
        context, env = self._context, self._context.settings.middleware.env
        library_under_test.check_provider(
            context, recorder, deployment.libfabric, self._cell.provider, env
        )
        log = recorder.logs / "prepare.log"
        for command in _preparations(deployment):
            for host in dict.fromkeys(self._context.hosts):
                ended = host.run(command, log, self._cell.suite.timeout)
                if ended.status or ended.stopped:
                    problem = f"{host.label(str(command))} ended with {ended}"
                    raise FabciError(f"{problem}\n{excerpt(log)}".rstrip())

    def _reproduce(self, test: str | None) -> str:
        cell = self._cell
        one_cell = {"test": cell.name, "mpi": cell.mpi, "provider": cell.provider.label}
        one_test = {} if test is None else {"filter": values.exactly(test)}
        return self._context.reproduce(
            **one_cell, providers=None, util=None, **one_test, **self._shard.flags_for_all
        )


def _preparations(deployment: Deployment) -> list[Command]:
    commands = map(values.command, deployment.cell.suite.prepare)
    return [Command(list(map(deployment.fill, one.argv)), one.env) for one in commands]
