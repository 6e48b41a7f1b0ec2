"""Builds each job's command and submits it: locally, to a batch scheduler, or to a remote site."""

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
from fabci.execution.machine.modules import SoftwareEnvironment
from fabci.execution.ssh import copies
from fabci.execution.ssh.host import SshHost
from fabci.model.commands import Command
from fabci.model.errors import HostError, UsageError
from fabci.pipelines.container_jobs import in_container
from fabci.pipelines.schedulers.api import LOCAL, QueueFull, Scheduler, Submission
from fabci.pipelines.schedulers.local import LocalScheduler
from fabci.pipelines.schedulers.recovery import record_id
from fabci.pipelines.schedulers.script import ScriptJob, write_script
from fabci.pipelines.shared_files import refresh
from fabci.pipelines.shell_code import with_pipefail_shell
from fabci.pipelines.state import JobAttempt, JobProgress, PipelineState
from fabci.pipelines.steps.trust import TRUSTED_COPY
from fabci.reports.directory import OutputDirectory
from fabci.results.report_file import RESULTS

_UNLIMITED_JOBS = 1 << 16
"""The job limit for a site that has a queue of its own."""

_MACHINE_SPECIFIC = tuple(
    f"FABCI_{name}" for name in ("CACHE", "STATE", "HOSTS", "SSH_", "SLURM_", "PBS_", "PIPELINE_")
)
"""The prefixes of the variables that are not passed on to a site."""


@dataclass(frozen=True)
class RemoteSite:
    """A connection to another cluster's login node, with a copy of the working directory there."""

    host: SshHost
    work: Path

    @classmethod
    def connect(cls, context: Context, name: str, config: str | None) -> "RemoteSite":
        """Connect, and copy the checkout and settings. The copy is removed when the run ends."""
        site, defaults = context.settings.sites[name], context.settings.ssh
        if not (address := site.host or os.environ.get(f"{name.upper()}_ADDR")):
            raise HostError(f"the site {name} has no host. Set sites.{name}.host")
        if site.scheduler != "local" and not site.directory:
            raise HostError(f"set sites.{name}.directory to one that the site's nodes share")
        if config and Path(config).name == TRUSTED_COPY and not site.config:
            raise HostError(f"trusted settings name paths of this machine: set sites.{name}.config")
        identity = site.identity or os.environ.get(f"{name.upper()}_KEY") or defaults.identity
        options = replace(
            defaults, identity=identity, scratch=site.directory or defaults.scratch, through="ssh"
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
            # Use the settings file in the copy, so that its relative paths lead into the copy.
            if (inside := os.path.relpath(config, here)) in files:
                host.path_map[Path(config)] = work / inside
            else:
                hosts.provide(Path(config))
        return cls(host, work)

    def fetch_report(self, context: Context, report: str, to: Path) -> None:
        """Copy a job's output directory from the site to `to`, if the job wrote a report."""
        if self.host.check_output("test", "-e", f"{report}/{RESULTS}") is not None:
            copies.fetch(context.supervisor, self.host, Path(report), ["."], to)


class Dispatcher:
    """Submits jobs, and finds the reports that they write."""

    def __init__(self, context: Context, state: PipelineState) -> None:
        self._context, self._state = context, state
        self._scripts, self._logs = Path(state.scripts), Path(state.logs)
        self._here, self._reports = Path(state.directory), job_reports_directory(context, state)
        self._sites: dict[str, RemoteSite | HostError] = {}
        self.schedulers: dict[str, Scheduler] = {
            "": LocalScheduler(context.hosts.local, context.settings.pipeline.jobs)
            if state.scheduler == LOCAL
            else state.scheduler_setup.create()
        }
        """The scheduler of each site, by name. The empty name is that of the pipeline's own."""
        self._script_count = len(list(self._scripts.glob("*.sh")))

    @property
    def main(self) -> Scheduler:
        """The scheduler for the jobs that name no site."""
        return self.schedulers[""]

    def scheduler_of(self, job: Job) -> Scheduler:
        """Return the job's scheduler, connecting to its site on first use. Raises HostError."""
        if job.site not in self.schedulers:
            has_queue = self._context.settings.sites[job.site].scheduler != "local"
            self.schedulers[job.site] = LocalScheduler(
                self._site(job.site).host, _UNLIMITED_JOBS * has_queue
            )
        return self.schedulers[job.site]

    def describe(self, job: Job) -> list[str]:
        """Return the lines that a dry run shows for a job."""
        bare = replace(job, modules=[], spack=None, container=None)
        command = f"{self._command(bare, self._report_of(job))}{job.surroundings}"
        if job.site:
            return [f"{command}  # on the site {job.site}"]
        if not self.main.is_batch:
            return [command]
        script = Command([f"{file_name(job.name)}.sh"])
        after = [f"<{need}>" for need in job.needs]
        submit = self.main.describe(Submission(job, script, self._logs, after))
        return [submit, f"# which runs: {command}"]

    def submit(self, group: Sequence[JobProgress], parents: Sequence[JobAttempt]) -> None:
        """Submit the jobs of `group` as one allocation, and set the `attempt` of each.

        `parents` are the attempts that the scheduler must wait for.
        """
        first = group[0].job
        scheduler = self.scheduler_of(first)
        reports = [self._report_of(progress.job) for progress in group]
        for progress, report in zip(group, reports, strict=True):
            self._prepare_report(progress, report)
        if not scheduler.is_batch:
            job_out = self._site(first.site).host.new_path() if first.site else reports[0]
            job = replace(first, name=_attempt_name(group[0]))
            handle = scheduler.submit(Submission(job, self._command(first, job_out), self._logs))
            group[0].attempt = JobAttempt(handle.id, str(handle.log), report=str(job_out))
            return
        self._script_count += 1
        number, is_packed = self._script_count, len(group) > 1
        script_jobs = [
            ScriptJob(
                self._command(progress.job, report),
                self._scripts / f"{number}.{index}.result",
                self._logs / f"{file_name(_attempt_name(progress))}.out" if is_packed else None,
                progress.job.timeout,
                report,
            )
            for index, (progress, report) in enumerate(zip(group, reports, strict=True))
        ]
        mask = self._context.supervisor.secrets.mask
        max_log = self._context.supervisor.log_limit.limit
        needed = [Path(parent.result) for parent in parents]
        script = write_script(
            self._scripts / f"{number}.sh", script_jobs, needed, lambda t: mask(t) != t, max_log
        )
        # The job's tests must run on its own allocation, and not on the controller's hosts.
        script = Command(script.argv, {**script.env, "FABCI_HOSTS": None})
        after = [parent.id for parent in parents]
        try:
            handle = scheduler.submit(Submission(_allocation_for(group), script, self._logs, after))
        except QueueFull:  # This may go on for hours, so leave no script for each try.
            Path(script.argv[0]).unlink()
            self._script_count -= 1
            raise
        record_id(self._scripts, handle.id)
        for progress, script_job, report in zip(group, script_jobs, reports, strict=True):
            log = str(script_job.log or handle.log)
            progress.attempt = JobAttempt(
                handle.id,
                log,
                str(script_job.result),
                str(report),
                is_packed,
                command_digest(progress.job),
                scheduler_log="" if is_packed else str(handle.scheduler_log or ""),
            )

    def collect(self, job: Job, attempt: JobAttempt) -> Path | None:
        """Return the job's output directory, or None if it wrote no report.

        A site's directory is fetched first, which can raise HostError.
        """
        report = self._report_of(job)
        if job.site:
            self._site(job.site).fetch_report(self._context, attempt.report, report)
        elif attempt.result:
            refresh(report / RESULTS, self._reports.parent)
        return report if (report / RESULTS).exists() else None

    def _report_of(self, job: Job) -> Path:
        return self._reports / file_name(job.name)

    def _prepare_report(self, progress: JobProgress, report: Path) -> None:
        """Keep or remove the report of a job's earlier attempt.

        A fabci task continues from that report, and so repeats only its failed cases, if a marker
        file shows that its command is unchanged. Any other job starts afresh.
        """
        job = progress.job
        marker = report.with_name(f".{report.name}.{command_digest(job)}")
        if job.is_task and not job.site and marker.exists():
            if (report / RESULTS).exists():
                OutputDirectory(report).continue_in_this_build()
            return
        if progress.earlier or self._context.report.again:
            remove_tree(report)
            for other in report.parent.glob(f".{report.name}.{'?' * len(command_digest(job))}"):
                other.unlink()
        if job.is_task:
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()

    def _command(self, job: Job, report: Path) -> Command:
        env = {**self._state.env, **job.env, "FABCI_OUT": str(report)}
        resumes = job.is_task and not job.site and (report / RESULTS).exists()
        if resumes or self._context.settings.rerun:
            env["FABCI_RERUN"] = str(resumes).lower()
        if job.site:
            remote = self._sites.get(job.site)
            work = remote.work if isinstance(remote, RemoteSite) else None
            return site_command(job, self._context.settings.sites[job.site], env, self._here, work)
        directory = Path(job.directory) if job.directory else self._here
        program = job.container.fabci if job.container else None
        fabci = [program] if program else [sys.executable, "-m", "fabci"]
        own = [*fabci, *job.argv] if job.is_task else with_pipefail_shell(job.argv)
        argv = SoftwareEnvironment.of(job).around(own)
        if job.container:
            shared = [self._here, directory, self._context.report.out.path.absolute()]
            argv = in_container(job, argv, list(env), self._context.settings, shared)
        return Command(argv, env, directory)

    def _site(self, name: str) -> RemoteSite:
        """Return the connection to a site. One that is down is tried only once."""
        if name not in self._sites:
            try:
                self._sites[name] = RemoteSite.connect(
                    self._context, name, self._state.env.get("FABCI_CONFIG")
                )
            except HostError as problem:
                self._sites[name] = problem
        if isinstance(remote := self._sites[name], HostError):
            raise HostError(str(remote))
        return remote


def job_reports_directory(context: Context, state: PipelineState) -> Path:
    """Return the directory that holds each job's own output directory, by the job's name."""
    return context.report.out.logs_of(state.title).absolute()


def command_digest(job: Job) -> str:
    """Return a digest that shows whether a job's command changed, without storing a secret."""
    return short_digest(job.command_line, 12)


def _attempt_name(progress: JobProgress) -> str:
    """Return the name for an attempt's log. Retries are numbered, so that earlier logs stay."""
    return progress.job.name + (f".{len(progress.earlier) + 1}" if progress.earlier else "")


def _allocation_for(group: Sequence[JobProgress]) -> Job:
    """Return the request for jobs that share an allocation, with the sum of their time limits."""
    first, *rest = (progress.job for progress in group)
    if not rest:
        return first
    limits = [job.timeout or 0 for job in (first, *rest)]
    return replace(
        first, name=f"{first.name}+{len(rest)}", timeout=sum(limits) * all(limits) or None
    )


def site_command(
    job: Job, site: Site, env: dict[str, str], here: Path, work: Path | None
) -> Command:
    """Return the command that runs a job on a site's login node, or submits it from there.

    `work` is the site's copy of the directory `here`.
    """
    directory = Path(job.directory or here)
    if not directory.is_relative_to(here):
        raise UsageError(f"{directory} is outside the checkout that is copied to {job.site}")
    given = {k: v for k, v in variables_in_effect().items() if not k.startswith(_MACHINE_SPECIFIC)}
    argv = [site.fabci, *job.argv] if job.is_task else with_pipefail_shell(job.argv)
    argv = SoftwareEnvironment.of(job).around(argv)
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
