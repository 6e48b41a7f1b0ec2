"""Turns jobs into submissions, each for the scheduler that is to run it."""

import itertools
import os
import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fabci.builds import snapshot
from fabci.config.loading import variables_in_effect
from fabci.config.pipeline import Job, Site
from fabci.context.context import Context
from fabci.execution.files import file_name, remove_tree, short_digest
from fabci.execution.git import GitRepository
from fabci.execution.ssh import copies
from fabci.execution.ssh.host import SshHost
from fabci.model.commands import Command
from fabci.model.errors import HostError, UsageError
from fabci.pipelines.schedulers.api import LOCAL, Scheduler, Submission
from fabci.pipelines.schedulers.local import LocalScheduler
from fabci.pipelines.schedulers.recovery import record_id
from fabci.pipelines.schedulers.script import ScriptJob, write_script
from fabci.pipelines.shell_code import portable
from fabci.pipelines.state import Attempt, PipelineState, Progress
from fabci.pipelines.steps.trust import TRUSTED_COPY
from fabci.reports.directory import OutputDirectory
from fabci.results.store import RESULTS

_MANY = 1 << 16

_OF_THIS_MACHINE = tuple(
    f"FABCI_{name}" for name in ("CACHE", "STATE", "HOSTS", "SSH_", "SLURM_", "PBS_", "PIPELINE_")
)


@dataclass(frozen=True)
class RemoteSite:
    host: SshHost
    work: Path

    @classmethod
    def to(cls, context: Context, name: str, config: str | None) -> "RemoteSite":
        """Connect, and bring the checkout and the settings. All of it goes when the run ends."""
        site, usual = context.settings.sites[name], context.settings.ssh
        if not (address := site.host or os.environ.get(f"{name.upper()}_ADDR")):
            raise HostError(f"the site {name} has no host. Set sites.{name}.host")
        if site.scheduler != "local" and not site.directory:
            raise HostError(f"set sites.{name}.directory to one that the site's nodes share")
        if config and Path(config).name == TRUSTED_COPY and not site.config:
            raise HostError(f"trusted settings name paths of this machine: set sites.{name}.config")
        identity = site.identity or os.environ.get(f"{name.upper()}_KEY") or usual.identity
        options = replace(
            usual, identity=identity, scratch=site.directory or usual.scratch, through="ssh"
        )
        hosts = context.held.enter_context(context.hosts.others([address], options))
        (host,) = hosts.remote
        here, work, files = Path.cwd(), host.new_path() / "checkout", []
        if (
            GitRepository(Path.cwd()).check_output("rev-parse", "--git-dir") is not None
            or (here / "configure.ac").exists()
        ):
            ours = (context.settings.out, context.settings.cache, context.settings.state)
            files = snapshot.source_files(here, list(map(Path, ours)))
            with context.supervisor.scratch() as scratch:
                snapshot.copy_files(here, files, scratch / work.name)
                copies.send(context.supervisor, host, scratch / work.name, work.parent)
        if config and not site.config:
            # From within the copy, its relative paths lead to the copy too.
            if (inside := Path(os.path.relpath(config, here))) in files:
                host.path_map[Path(config)] = work / inside
            else:
                hosts.provide(Path(config))
        return cls(host, work)

    def bring_back(self, context: Context, report: str, to: Path) -> None:
        if self.host.check_output("test", "-e", f"{report}/{RESULTS}") is not None:
            copies.fetch(context.supervisor, self.host, Path(report), ["."], to)


class Dispatcher:
    def __init__(self, context: Context, state: PipelineState) -> None:
        self._context, self._state = context, state
        self._scripts, self._logs = Path(state.scripts), Path(state.logs)
        self._here, self._reports = Path(state.directory), reports_of(context, state)
        self._visits: dict[str, RemoteSite | HostError] = {}
        self.schedulers: dict[str, Scheduler] = {
            "": LocalScheduler(context.hosts.local, context.settings.pipeline.jobs)
            if state.scheduler == LOCAL
            else state.scheduler_setup.create()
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
            ScriptJob(
                self._command(one.job, report),
                self._scripts / f"{number}.{index}.result",
                self._logs / f"{file_name(_attempt_name(one))}.out" if is_packed else None,
                one.job.timeout,
                report,
            )
            for index, (one, report) in enumerate(zip(group, reports, strict=True))
        ]
        mask, max_log = (
            self._context.supervisor.secrets.mask,
            self._context.supervisor.log_limit.limit,
        )
        needed = [Path(parent.result) for parent in parents]
        script = write_script(
            self._scripts / f"{number}.sh", parts, needed, lambda t: mask(t) != t, max_log
        )
        # Its tests run on its own nodes.
        script = Command(script.argv, {**script.env, "FABCI_HOSTS": None})
        after = [parent.id for parent in parents]
        ticket = scheduler.submit(Submission(_whole(group), script, self._logs, after))
        record_id(self._scripts, ticket.id)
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


def site_command(
    job: Job, site: Site, env: dict[str, str], here: Path, work: Path | None
) -> Command:
    """`work` is the site's copy of `here`."""
    directory = Path(job.directory or here)
    if not directory.is_relative_to(here):
        raise UsageError(f"{directory} is no part of the checkout that {job.site} is sent")
    given = {k: v for k, v in variables_in_effect().items() if not k.startswith(_OF_THIS_MACHINE)}
    argv = [site.fabci, *job.argv] if job.is_task else portable(job.argv)
    if site.scheduler == "slurm":
        chosen = {
            "name": "batch",
            "partition": job.partition,
            "nodes": job.nodes,
            "cores": job.cores,
            "timeout": job.timeout,
            "silence": job.silence,
            "options": shlex.join(job.options + ["--exclusive"] * job.takes_whole_nodes),
            "command": shlex.join(argv),
        }
        argv = [
            site.fabci,
            "slurm-batch",
            "--retries=0",
            *(f"--{k}={v}" for k, v in chosen.items() if v),
        ]
    env = given | env | ({"FABCI_CONFIG": site.config} if site.config else {})
    return Command(argv, env, work and work / directory.relative_to(here))
