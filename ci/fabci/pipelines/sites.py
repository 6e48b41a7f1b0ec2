"""Other clusters. Their jobs run on the login node, in a copy of the working directory."""

import os
import shlex
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from fabci.builds import snapshot
from fabci.config.loading import variables_in_effect
from fabci.config.pipeline import Job, Site
from fabci.context.context import Context
from fabci.execution.probes import ask
from fabci.execution.ssh import copies
from fabci.execution.ssh.host import SshHost
from fabci.model.commands import Command
from fabci.model.errors import HostError, UsageError
from fabci.pipelines.pipefail import portable
from fabci.pipelines.steps.trust import TRUSTED_COPY
from fabci.results.store import RESULTS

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
        if ask("git", "rev-parse", "--git-dir") is not None or (here / "configure.ac").exists():
            ours = (context.settings.out, context.settings.cache, context.settings.state)
            files = snapshot.source_files(here, list(map(Path, ours)))
            with context.supervisor.scratch() as scratch:
                snapshot.copy_files(here, files, scratch / work.name)
                copies.send(context.supervisor, host, scratch / work.name, work.parent)
        if config and not site.config:
            # From within the copy, its relative paths lead to the copy too.
            if (inside := Path(os.path.relpath(config, here))) in files:
                host.places[Path(config)] = work / inside
            else:
                hosts.provide(Path(config))
        return cls(host, work)

    def bring_back(self, context: Context, report: str, to: Path) -> None:
        if self.host.ask("test", "-e", f"{report}/{RESULTS}") is not None:
            copies.fetch(context.supervisor, self.host, Path(report), ["."], to)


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
