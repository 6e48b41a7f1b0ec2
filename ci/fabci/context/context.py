"""What a running task works with: a context that does not change, and the open report."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fabci.config.settings import Settings
from fabci.context.task_record import TaskRecord
from fabci.execution.hosts import Hosts
from fabci.execution.pool import HostCores, Pool
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.model.invocation import Invocation
from fabci.model.results import Suite
from fabci.reports.ci_systems import ci_url
from fabci.reports.console import Console
from fabci.reports.directory import FLEET, OutputDirectory
from fabci.reports.summary import short_path
from fabci.results.attempts import RetryPlan
from fabci.results.earlier_runs import FLEET_ID
from fabci.results.provenance import CheckoutCache


@dataclass
class OpenReport:
    """The report while a task adds to it. `recorder.open_suite` adds a suite."""

    out: OutputDirectory
    task: TaskRecord
    suites: list[Suite] = field(default_factory=list)
    """The suites that this task has added, and by which it is judged."""
    skipped: str | None = None
    """Why the task as a whole was skipped, where that was allowed."""
    again: RetryPlan | None = None
    """Set while the task repeats the failed cases of an earlier attempt."""
    allow_empty: bool | None = None
    """The user accepts that no test passes. None if the task has no such flag."""
    can_rerun: bool = False
    """`rerun-failed` may call this task once more."""
    checkouts: CheckoutCache = field(default_factory=CheckoutCache)


@dataclass(frozen=True)
class Context:
    """The settings, processes and hosts of one call of a task."""

    settings: Settings
    invocation: Invocation
    supervisor: Supervisor
    console: Console
    hosts: Hosts
    dry_run: bool
    held: contextlib.ExitStack
    """Holds resources until the task ends."""
    report: OpenReport

    @property
    def signals(self) -> Signals:
        return self.supervisor.signals

    def with_settings(self, **changes: object) -> "Context":
        """Return a copy with other settings, for a part of the task that tests something else."""
        return dataclasses.replace(self, settings=msgspec.structs.replace(self.settings, **changes))

    @property
    def stored_invocation(self) -> Invocation:
        return self.invocation.masked(self.supervisor.secrets)

    def pool(self, jobs: int | None, cpus: Sequence[int] = ()) -> Pool:
        """Return a pool that runs up to `jobs` tests at once, on `cpus` if any are given."""
        cores = [HostCores(h.facts.cpus, h.cpu_scope, h.port_scope) for h in self.hosts]
        chosen = [HostCores(cpus)] if cpus and not self.hosts.names else cores
        return Pool(self.signals, chosen, jobs, self.console.note)

    def reproduce(self, **changes: object) -> str:
        """Return a command that repeats this task with another output directory."""
        out = short_path(self.report.out.path.resolve()).removesuffix("-rerun")
        elsewhere = "fabci-out-rerun" if out in (".", "/") else f"{out}-rerun"
        return self.invocation.command(**changes, out=elsewhere)

    def writing_to(self, directory: Path) -> "Context":
        """Return a copy for a part of the task that has a report of its own."""
        report = dataclasses.replace(self.report, out=OutputDirectory(directory), suites=[])
        return dataclasses.replace(self, report=report)

    def fleet_property(self) -> dict[str, str]:
        """Return the id of the EC2 fleet in use, for a suite that has a case for each host."""
        fleet = self.settings.ec2.fleet
        if not fleet or not (file := Path(fleet, FLEET)).exists():
            return {}
        return {FLEET_ID: json.loads(file.read_bytes())["id"]}

    def provenance(self, *, has_source: bool = False) -> dict[str, str]:
        """The properties that tell what a suite tested. A build names its own source's commit."""
        checkout = None if has_source else self.report.checkouts.around(Path.cwd())
        url = ci_url(os.environ)
        return (checkout.properties if checkout else {}) | ({"ci_url": url} if url else {})
