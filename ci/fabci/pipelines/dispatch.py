"""Turns jobs into submissions, each for the scheduler that is to run it."""

import itertools
import sys
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from fabci.config.pipeline import Job
from fabci.context.context import Context
from fabci.execution.files import file_name, remove_tree, short_digest
from fabci.model.commands import Command
from fabci.model.errors import HostError
from fabci.pipelines.pipefail import portable
from fabci.pipelines.schedulers.local import LocalScheduler
from fabci.pipelines.schedulers.protocol import Scheduler, Submission
from fabci.pipelines.schedulers.recovery import IDS, batch_scheduler
from fabci.pipelines.schedulers.script import Part, write_script
from fabci.pipelines.sites import RemoteSite, site_command
from fabci.pipelines.state import Attempt, PipelineState, Progress
from fabci.reports.directory import OutputDirectory
from fabci.results.store import RESULTS

_MANY = 1 << 16


class Dispatcher:
    def __init__(self, context: Context, state: PipelineState) -> None:
        self._context, self._state = context, state
        self._scripts, self._logs = Path(state.scripts), Path(state.logs)
        self._here, self._reports = Path(state.directory), reports_of(context, state)
        self._visits: dict[str, RemoteSite | HostError] = {}
        self.schedulers: dict[str, Scheduler] = {
            "": LocalScheduler(context.hosts.local, context.settings.pipeline.jobs)
            if state.scheduler == "local"
            else batch_scheduler(state.scheduler, context.settings)
        }
        self._serial = itertools.count(len(list(self._scripts.glob("*.sh"))) + 1)

    @property
    def main(self) -> Scheduler:
        return self.schedulers[""]

    def scheduler_of(self, job: Job) -> Scheduler:
        """Connects to the job's site, the first time. Raises HostError."""
        if job.site not in self.schedulers:
            queues = self._context.settings.sites[job.site].scheduler != "local"
            self.schedulers[job.site] = LocalScheduler(self._visit(job.site).host, _MANY * queues)
        return self.schedulers[job.site]

    def describe(self, job: Job) -> list[str]:
        command = self._command(job, self._report_of(job))
        if job.site:
            return [f"{command}  # on the site {job.site}"]
        if not self.main.is_batch:
            return [str(command)]
        script = Command([f"{file_name(job.name)}.sh"])
        after = [f"<{need}>" for need in job.needs]
        submit = self.main.describe(Submission(job, script, self._logs, after))
        return [submit, f"# which runs: {command}"]

    def submit(self, group: Sequence[Progress], parents: Sequence[Attempt]) -> None:
        """Several jobs share one allocation. `parents` are those it needs that have not ended."""
        first = group[0].job
        scheduler = self.scheduler_of(first)
        reports = [self._report_of(one.job) for one in group]
        for one, report in zip(group, reports, strict=True):
            self._make_ready(one, report)
        if not scheduler.is_batch:
            there = self._visit(first.site).host.new_path() if first.site else reports[0]
            job = replace(first, name=_attempt_name(group[0]))
            ticket = scheduler.submit(Submission(job, self._command(first, there), self._logs))
            group[0].attempt = Attempt(ticket.id, str(ticket.log), report=str(there))
            return
        number, is_packed = next(self._serial), len(group) > 1
        parts = [
            Part(
                self._command(one.job, report),
                self._scripts / f"{number}.{index}.result",
                self._logs / f"{file_name(_attempt_name(one))}.out" if is_packed else None,
                one.job.timeout,
                report,
            )
            for index, (one, report) in enumerate(zip(group, reports, strict=True))
        ]
        mask, max_log = self._context.supervisor.secrets.mask, self._context.supervisor.floods.limit
        needed = [Path(parent.result) for parent in parents]
        script = write_script(
            self._scripts / f"{number}.sh", parts, needed, lambda t: mask(t) != t, max_log
        )
        # Its tests run on its own nodes.
        script = Command(script.argv, {**script.env, "FABCI_HOSTS": None})
        after = [parent.id for parent in parents]
        ticket = scheduler.submit(Submission(_whole(group), script, self._logs, after))
        with (self._scripts / IDS).open("a") as ids:
            print(ticket.id, file=ids)
        for one, part, report in zip(group, parts, reports, strict=True):
            log = str(part.log or ticket.log)
            one.attempt = Attempt(
                ticket.id, log, str(part.result), str(report), is_packed, digest_of(one.job)
            )

    def collect(self, job: Job, attempt: Attempt) -> Path | None:
        """The report that the job wrote, if any, below this one's. Raises HostError."""
        report = self._report_of(job)
        if job.site:
            self._visit(job.site).bring_back(self._context, attempt.report, report)
        return report if (report / RESULTS).exists() else None

    def _report_of(self, job: Job) -> Path:
        return self._reports / file_name(job.name)

    def _make_ready(self, one: Progress, report: Path) -> None:
        """Only a task of fabci's own goes on from its report, and only if it is the same task."""
        job, mark = one.job, report.with_name(f".{report.name}.{digest_of(one.job)}")
        if job.is_task and not job.site and mark.exists():
            if (report / RESULTS).exists():
                OutputDirectory(report).carry_over()
            return
        if one.earlier or self._context.report.again:
            remove_tree(report)
            for other in report.parent.glob(f".{report.name}.{'?' * len(digest_of(job))}"):
                other.unlink()
        if job.is_task:
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()

    def _command(self, job: Job, report: Path) -> Command:
        env = {**self._state.env, **job.env, "FABCI_OUT": str(report)}
        goes_on = job.is_task and not job.site and (report / RESULTS).exists()
        if goes_on or self._context.settings.rerun:
            env["FABCI_RERUN"] = str(goes_on).lower()
        if job.site:
            visit = self._visits.get(job.site)
            work = visit.work if isinstance(visit, RemoteSite) else None
            return site_command(job, self._context.settings.sites[job.site], env, self._here, work)
        argv = [sys.executable, "-m", "fabci", *job.argv] if job.is_task else portable(job.argv)
        return Command(argv, env, Path(job.directory) if job.directory else self._here)

    def _visit(self, name: str) -> RemoteSite:
        """A site that is down is tried once, and not once for each of its jobs."""
        if name not in self._visits:
            try:
                self._visits[name] = RemoteSite.to(
                    self._context, name, self._state.env.get("FABCI_CONFIG")
                )
            except HostError as problem:
                self._visits[name] = problem
        if isinstance(visit := self._visits[name], HostError):
            raise HostError(str(visit))
        return visit


def reports_of(context: Context, state: PipelineState) -> Path:
    """Holds the output directory of each job's own fabci, by the job's name."""
    return context.report.out.logs_of(state.title).absolute()


def digest_of(job: Job) -> str:
    return short_digest(job.command_line, 12)


def _attempt_name(progress: Progress) -> str:
    """So that a retry keeps the log of the attempt before it."""
    return progress.job.name + (f".{len(progress.earlier) + 1}" if progress.earlier else "")


def _whole(group: Sequence[Progress]) -> Job:
    first, *rest = (one.job for one in group)
    if not rest:
        return first
    limits = [job.timeout or 0 for job in (first, *rest)]
    return replace(
        first, name=f"{first.name}+{len(rest)}", timeout=sum(limits) * all(limits) or None
    )
