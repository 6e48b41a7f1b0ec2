"""All that a task works with."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fabci.execution.hosts import Hosts
from fabci.execution.pool import Cores, Pool
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.model.errors import FabciError, UsageError
from fabci.model.invocation import Invocation
from fabci.model.results import TESTS, Suite
from fabci.model.settings import Settings
from fabci.reports.ci_systems import ci_url
from fabci.reports.console import Console
from fabci.reports.details import short_path
from fabci.reports.directory import OutputDirectory
from fabci.results.attempts import RetryPlan
from fabci.results.provenance import Checkouts
from fabci.run.recorder import Recorder
from fabci.run.task_record import TaskRecord


@dataclass
class Run:
    settings: Settings
    invocation: Invocation
    supervisor: Supervisor
    console: Console
    out: OutputDirectory
    dry_run: bool
    held: contextlib.ExitStack
    """Released when the task ends."""
    hosts: Hosts
    task: TaskRecord
    suites: list[Suite] = field(default_factory=list)
    """What this task added to the report, and is judged by."""
    skipped: str | None = None
    """Why the task as a whole was skipped, where that was allowed."""
    again: RetryPlan | None = None
    allow_empty: bool | None = None
    """The user accepts that no test passes. None if the task has no such flag."""
    checkouts: Checkouts = field(default_factory=Checkouts)
    can_rerun: bool = False
    """`rerun-failed` may call this task once more."""

    @property
    def signals(self) -> Signals:
        return self.supervisor.signals

    def with_settings(self, **changes: object) -> "Run":
        """The same run, for a part of it that builds or tests something else."""
        return dataclasses.replace(self, settings=msgspec.structs.replace(self.settings, **changes))

    @property
    def stored_invocation(self) -> Invocation:
        return self.invocation.masked(self.supervisor.secrets)

    def pool(self, jobs: int | None, cpus: Sequence[int] = ()) -> Pool:
        """`cpus` narrows those of this machine."""
        cores = [Cores(h.facts.cpus, h.cpu_scope, h.port_scope) for h in self.hosts]
        chosen = [Cores(cpus)] if cpus and not self.hosts.names else cores
        return Pool(self.signals, chosen, jobs, self.console.note)

    def reproduce(self, **changes: object) -> str:
        """This task's command, writing elsewhere so that it leaves the report as it is."""
        out = short_path(self.out.path.resolve()).removesuffix("-rerun")
        elsewhere = "fabci-out-rerun" if out in (".", "/") else f"{out}-rerun"
        return self.invocation.command(**changes, out=elsewhere)

    @contextlib.contextmanager
    def suite(
        self,
        name: str,
        properties: Mapping[str, str],
        total: int = 1,
        kind: str = TESTS,
        *,
        resume: bool = False,
    ) -> Iterator[Recorder]:
        """Record a suite. An error that escapes the block becomes one of its cases.

        To `resume` one keeps its logs.
        """
        if self.settings.hardware:
            properties = {**properties, "hardware": self.settings.hardware}
        properties = {**self.provenance(has_source="source" in properties), **properties}
        self.task.start()
        with self.out.claim(self.supervisor.secrets.mask_name(name)) as claimed:
            recorder = Recorder(self, claimed, properties, kind)
            recorder.begin(resume=resume)
            self.suites.append(recorder.suite)
            with self.console.suite(claimed, total):
                try:
                    yield recorder
                except BaseException as error:
                    reported = recorder.add_error(error)
                    recorder.finish()
                    if isinstance(error, FabciError | OSError) and not isinstance(
                        error, UsageError
                    ):
                        raise reported from error
                    raise
                recorder.finish()

    def provenance(self, *, has_source: bool = False) -> dict[str, str]:
        """The properties that tell what a suite tested. A build names its own source's commit."""
        checkout = None if has_source else self.checkouts.around(Path.cwd())
        url = ci_url(os.environ)
        return (checkout.properties if checkout else {}) | ({"ci_url": url} if url else {})
