"""All that a task works with."""

import contextlib
import dataclasses
import socket
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import msgspec

from fabci.execution.hosts import Hosts
from fabci.execution.pool import Cores, Pool
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.model.errors import (
    EXIT_INFRASTRUCTURE,
    FabciError,
    UsageError,
    exit_code_for,
    explain,
)
from fabci.model.invocation import Invocation
from fabci.model.results import (
    TESTS,
    Report,
    Suite,
    tally_all,
)
from fabci.model.settings import Settings
from fabci.reports.agenda import Agenda, with_not_started
from fabci.reports.console import Console
from fabci.reports.details import short_path
from fabci.reports.directory import OutputDirectory
from fabci.reports.pledges import Pledge
from fabci.results.attempts import Again
from fabci.run.recorder import Recorder, marker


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
    pledge: Pledge
    suites: list[Suite] = field(default_factory=list)
    """What this task added to the report, and is judged by."""
    skipped: str | None = None
    """Why the task as a whole was skipped, where that was allowed."""
    again: Again | None = None
    agenda: Agenda | None = None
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
        plain = msgspec.to_builtins(self.invocation, enc_hook=str)
        return Invocation(**self.supervisor.secrets.mask_all(plain))

    def is_like(self, other: Invocation) -> bool:
        """The same call, but for where it writes and how often it tries."""
        own, same = self.stored_invocation, {"out": None, "retries": None}
        return (own.words(**same), own.variables) == (other.words(**same), other.variables)

    def note_agenda(self, report: Report) -> None:
        if self.agenda:
            self.agenda.note(report, self.supervisor.secrets.mask_all)

    def shown_suites(self, report: Report) -> list[Suite]:
        """With the tasks that never started, but for those that follow this one."""
        missed = self.agenda.missed(report, self.supervisor.secrets.mask_all) if self.agenda else []
        return with_not_started(report.suites, missed)

    def settle_pledge(self, error: BaseException | None) -> bool:
        """When the task has ended, by `error` if any. True if that has changed the report."""
        pledge, mask = self.pledge, self.supervisor.secrets.mask_all

        def strike_out(report: Report) -> bool:
            return bool(self.agenda and self.agenda.strike_out(report, mask))

        is_told = tally_all(self.suites).bad or (isinstance(error, UsageError) and not self.suites)
        if error and pledge.is_held and not is_told:
            is_ours = exit_code_for(error) == EXIT_INFRASTRUCTURE
            self.suites.append(pledge.broken(mask(explain(error)), infrastructure=is_ours))
            try:
                self.out.save(self.suites[-1], final=True)
            except BaseException:
                pledge.abandon()
                raise
        had_its_turn = not error and (pledge.is_held or self.suites)
        pledge.withdraw()
        return bool(had_its_turn) and self.out.drop(pledge.name, strike_out)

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
        with self.out.claim(self.supervisor.secrets.mask_name(name)) as claimed:
            recorder = Recorder(self, claimed, properties, kind)
            self.pledge.make()
            recorder.begin(resume=resume)
            self.pledge.withdraw()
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
                self.pledge.make()
                recorder.finish()

    def saving_together(self, name: str) -> contextlib.AbstractContextManager[None]:
        """For many quick suites, where rewriting the report for each would take the time."""
        now, name = time.time(), self.supervisor.secrets.mask_name(name)
        return self.out.saving_together(Suite(name, socket.gethostname(), now, [marker(now)]))
