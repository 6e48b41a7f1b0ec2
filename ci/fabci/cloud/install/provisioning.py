"""`ec2.install`: run the installation script on every host, and let the hosts reach each other."""

import io
import os
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fabci.cloud.install.script import (
    installs_fabtests,
    installs_impi,
    print_script,
    shell_file,
    verifies_installer,
    whole_script,
)
from fabci.config.references import selected_provider
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.context.recorder import Recorder, Reported, open_suite
from fabci.execution.files import file_name
from fabci.execution.host import on_each
from fabci.execution.short_commands import check_output
from fabci.execution.ssh.host import SshHost
from fabci.execution.supervisor import CannotStart, Supervisor
from fabci.logs.build_log import first_error
from fabci.model.commands import Command, Exit
from fabci.model.errors import (
    EXIT_INFRASTRUCTURE,
    HostError,
    InfrastructureError,
    MissingPart,
    UsageError,
)
from fabci.model.results import BUILD, Case, NotRunReason, Outcome, Output
from fabci.model.text import excerpt
from fabci.results.attempts import not_run
from fabci.results.verdict import judge

_KEY_COMMENT = "fabci-hosts-of-a-run"
"""Marks the key's line in authorized_keys, so that a later run can replace it."""
_KEY_TIMEOUT = 60.0


@dataclass(frozen=True)
class KeyPair:
    """An SSH key that is made for one run, with which its hosts log in to each other."""

    public: str
    private: bytes = field(repr=False)

    @classmethod
    def make(cls, supervisor: Supervisor) -> "KeyPair":
        with supervisor.scratch() as scratch:
            path = scratch / "key"
            if (
                check_output(
                    "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", _KEY_COMMENT, "-f", path
                )
                is None
            ):
                raise MissingPart("ssh-keygen is not installed, or cannot make an Ed25519 key")
            return cls(path.with_suffix(".pub").read_text().strip(), path.read_bytes())

    def install(self, host: SshHost, peers: Sequence[SshHost]) -> None:
        """Authorize the key on a host, and have the host use it for reaching `peers`."""
        known_as = [(one.address, one.facts.hostname, one.name.rpartition("@")[2]) for one in peers]
        names = {name for some in known_as for name in some if re.fullmatch(r"[\w.:-]+", name)}
        command = Command(["sh", "-c", shell_file("keys"), "sh", self.public, *sorted(names)])
        reply = host.pipe(command, io.BytesIO(self.private), io.BytesIO(), _KEY_TIMEOUT)
        if reply.status:
            raise HostError(f"cannot install the run's key on {host.name}: {reply.error_text}")


Facts = Mapping[str, str]
"""What a host's script has reported, such as its current step and the commits it built."""
_FACT = re.compile(r"fabci: (now|failed|[\w-]+(?= is )):? (?:is )?(.*)")
"""Matches the lines that `step`, `fact` and `give_up` in common.sh print."""
_PROGRESS = ("now", "installation")
_COPY_TIMEOUT = 60.0


def provision(context: Context) -> dict[str, Any]:
    """Install on all hosts in parallel. Return the settings that later suites need.

    The settings have the shape of fabci.toml. Raise Reported if any host failed. The hosts are
    connected here, so that each one that cannot be reached gets its own case.
    """
    settings, names = context.settings, list(dict.fromkeys(context.hosts.names))
    if not settings.hosts:  # Without the setting, `names` may be the nodes of a Slurm allocation.
        raise UsageError("--hosts is required: nothing is installed on this machine")
    script = whole_script(settings)
    script.register_secrets(context.supervisor.secrets)
    if not verifies_installer(settings):
        context.console.warn(
            "install.installer_url runs as root without being verified. "
            "Set install.installer_sha256"
        )
    if context.dry_run:
        context.console.say(
            f"# on {', '.join(names)}: a key for reaching each other, and this script"
        )
        print_script(context, script)
        return {}
    ec2, provider = settings.ec2, selected_provider(settings).label
    cell = {"label": ec2.label, "arch": ec2.arch, "provider": provider}
    name = f"install({'-'.join([*cell.values(), *(['gdr'] if ec2.gdr else [])])})"
    with open_suite(
        context, name, cell | context.fleet_property(), len(names), kind=BUILD
    ) as recorder:
        recorder.note_hosts()
        facts: Facts = {}
        if hosts := _connect(context, recorder):
            installer = _HostInstaller(
                context, recorder, script.text(), KeyPair.make(context.supervisor), hosts
            )
            found = on_each(hosts, installer.provision)
            if all(found):
                facts = _common_facts(dict(zip(names, found, strict=True)))
        recorder.suite.properties |= {k: v for k, v in facts.items() if k not in _PROGRESS}
    if code := judge([recorder.suite]).exit_code:
        raise Reported(f"not run: {name} failed", code)
    return _settings_layer(settings, facts["directory"])


def _connect(context: Context, recorder: Recorder) -> list[SshHost]:
    """Return all hosts, or none if any is unreachable: installing the rest would be wasted."""
    problems = context.hosts.wait_for_all(0)
    if not (lost := [name for name, problem in problems.items() if problem]):
        return context.hosts.remote
    for name, problem in problems.items():
        why = f"{lost[0]} cannot be reached"
        case = not_run(name, Outcome.SKIPPED, NotRunReason.PREREQUISITE, why, time.time())
        if problem:
            case.outcome, case.reason, case.infrastructure = Outcome.ERROR, str(problem), True
            case.reproduce = context.reproduce()
        recorder.add(case)
    return []


class _HostInstaller:
    """Runs the script on hosts, and records a case for each."""

    def __init__(
        self,
        context: Context,
        recorder: Recorder,
        script: str,
        key: KeyPair,
        hosts: Sequence[SshHost],
    ) -> None:
        self._context, self._recorder, self._key, self._hosts = context, recorder, key, hosts
        self._script = os.fsencode(script)

    def provision(self, host: SshHost) -> Facts:
        """Install on one host and record its case. Return its facts, or none if it failed."""
        context, log = self._context, self._recorder.logs / f"{file_name(host.name)}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        log.touch()
        output = Output(host.label("install"), log=str(log.relative_to(context.report.out.path)))
        case = Case(host.name, Outcome.PASSED, "", time.time(), 0, [output], hosts=[host.name])
        clock = time.monotonic()
        facts: Facts = {}
        try:
            with context.console.running(host.name):
                self._key.install(host, self._hosts)
                ended = self._run_script(host, log)
            facts, output.status = _facts(log), str(ended)
            if reason := self._problem(ended, facts, log):
                case.infrastructure = ended.status == EXIT_INFRASTRUCTURE and not ended.stopped
                case.outcome = Outcome.ERROR if case.infrastructure else Outcome.FAILED
                case.reason = reason
        except (InfrastructureError, CannotStart) as problem:
            case.outcome, case.reason, case.infrastructure = Outcome.ERROR, str(problem), True
        case.duration = round(time.monotonic() - clock, 3)
        if case.outcome.bad:
            output.excerpt, case.reproduce = excerpt(log), context.reproduce()
        return {} if self._recorder.add(case).outcome.bad else facts

    def _run_script(self, host: SshHost, log: Path) -> Exit:
        """Copy the script over standard input, because it may hold credentials, and run it."""
        with host.scratch() as scratch:
            save = Command(["sh", "-c", "cat > install.sh"], cwd=scratch)
            reply = host.pipe(save, io.BytesIO(self._script), io.BytesIO(), _COPY_TIMEOUT)
            if reply.status:
                raise HostError(f"cannot copy the script to {host.name}: {reply.error_text}")
            command = Command(["bash", "install.sh"], cwd=scratch, may_dump_core=False)
            return host.run(command, log, self._context.settings.install.timeout)

    def _problem(self, ended: Exit, facts: Facts, log: Path) -> str | None:
        """Return why the script failed, or None if it ran to its end."""
        step, reason = facts.get("now", "starting"), facts.get("failed")
        if ended.stopped:
            return f"timed out after {self._context.settings.install.timeout:g} s while {step}"
        if not ended.status and "installation" in facts:
            return None
        reason = reason or f"the script ended early, with {ended}, while {step}"
        error = first_error(log) if step.startswith("building") else None
        return f"{reason}: {error.line}" if error else reason


def _facts(log: Path) -> dict[str, str]:
    with log.open(encoding="utf-8", errors="replace") as lines:
        return {found[1]: found[2] for line in lines if (found := _FACT.match(line))}


def _common_facts(by_host: Mapping[str, Facts]) -> Facts:
    """Return the facts, or raise if the hosts disagree.

    A branch can move between two hosts' fetches, and home directories can differ.
    """
    (first, facts), *others = by_host.items()
    for host, own in others:
        for name in (name for name in facts if own.get(name) != facts[name]):
            raise InfrastructureError(
                f"the hosts must be alike, but {name} is {facts[name]} on {first} "
                f"and {own.get(name)} on {host}"
            )
    return facts


def _settings_layer(settings: Settings, root: str) -> dict[str, Any]:
    """Return the settings that point the suites at what was installed under `root`."""
    options = settings.install
    prefix = f"{root}/libfabric" if installs_fabtests(settings) else options.efa_path
    # The installer's Open MPI may have a search path to the installer's libfabric linked in.
    # Preloading our libfabric overrides that.
    mpis = {"ompi": {"home": options.ompi_path, "preload": installs_fabtests(settings)}}
    if installs_impi(settings):
        mpis["impi"] = {"home": f"{root}/intel/oneapi/mpi/latest"}
    layer: dict[str, Any] = {"fabtests": {"prefix": prefix}, "mpis": mpis}
    if settings.ec2.gdr:
        libraries = [f"{root}/nccl/lib", f"{options.cuda_path}/lib64"]
        layer["suites"] = {"nccl": {"home": f"{root}/nccl", "needs": [], "libraries": libraries}}
    return layer
