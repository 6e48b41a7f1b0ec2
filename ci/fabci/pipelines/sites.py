"""Other clusters. Their jobs run on the login node, in a copy of the working directory."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fabci.builds import snapshot
from fabci.execution.probes import ask
from fabci.execution.ssh import copies
from fabci.execution.ssh.host import SshHost
from fabci.model.commands import Command
from fabci.model.errors import HostError
from fabci.model.pipeline import Job, Site
from fabci.reports.directory import RESULTS
from fabci.run import Run


@dataclass(frozen=True)
class Visit:
    host: SshHost
    work: Path

    @classmethod
    def to(cls, run: Run, name: str, config: str | None) -> "Visit":
        """Connect, and bring the checkout and the settings. All of it goes when the run ends."""
        site, usual = run.settings.sites[name], run.settings.ssh
        if not (address := site.host or os.environ.get(f"{name.upper()}_ADDR")):
            raise HostError(f"the site {name} has no host. Set sites.{name}.host")
        identity = site.identity or os.environ.get(f"{name.upper()}_KEY") or usual.identity
        options = replace(usual, identity=identity, scratch=site.directory, through="ssh")
        hosts = run.held.enter_context(run.hosts.others([address], options))
        (host,) = hosts.remote
        if config and not site.config:
            hosts.provide(Path(config))
        here, work = Path.cwd(), host.new_path()
        if ask("git", "rev-parse", "--git-dir") is None and not (here / "configure.ac").exists():
            return cls(host, work)
        ours = [Path(path) for path in (run.settings.out, run.settings.cache, run.settings.state)]
        with run.supervisor.scratch() as scratch:
            snapshot.copy_files(here, snapshot.source_files(here, ours), scratch / "checkout")
            copies.send(run.supervisor, host, scratch / "checkout", work)
        return cls(host, work / "checkout")

    def bring_back(self, run: Run, report: str, to: Path) -> None:
        if self.host.ask("test", "-e", f"{report}/{RESULTS}") is not None:
            copies.fetch(run.supervisor, self.host, Path(report), ["."], to)


def site_command(job: Job, site: Site, env: dict[str, str], work: Path | None) -> Command:
    argv = [site.fabci, *job.argv] if job.is_task else job.argv
    if site.scheduler == "slurm":
        chosen = {
            "name": "batch",
            "partition": job.partition,
            "nodes": job.nodes,
            "cores": job.cores,
            "timeout": job.timeout,
            "silence": job.silence,
            "options": shlex.join(job.options + ["--exclusive"] * (job.is_task and not job.cores)),
            "command": shlex.join(argv),
        }
        argv = [site.fabci, "slurm-batch", *(f"--{k}={v}" for k, v in chosen.items() if v)]
    return Command(argv, env | ({"FABCI_CONFIG": site.config} if site.config else {}), work)
