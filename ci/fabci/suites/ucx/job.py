"""What UCX's suites know of the machine, which is the first host, and of the CI job."""

import contextlib
import functools
import os
import platform
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.settings import Settings
from fabci.config.suites import Ucx
from fabci.execution.hosts import Hosts
from fabci.execution.machine.cpus import executor_cpus, executor_number, usable_cpus
from fabci.execution.machine.devices import Cuda, Network, find_cuda
from fabci.execution.machine.view import Env, Machine
from fabci.model.errors import MissingPart
from fabci.suites.ucx import facts
from fabci.suites.ucx.script import UcxScript

CUDA_MODULES = ("cuda_module", "gdrcopy_module")
_SIGNALS = "SIGILL,SIGSEGV,SIGBUS,SIGFPE,SIGPIPE,SIGABRT"
_VARIABLES = (
    "WORKSPACE",
    "BUILD_NUMBER",
    "EXECUTOR_NUMBER",
    "JENKINS_RUN_TESTS",
    "JENKINS_TEST_PERF",
    "TEST_PERF",
    "ASAN_CHECK",
    "VALGRIND_CHECK",
    "PROTO_ENABLE",
)
_WITHIN_A_HOST = re.compile(r"self|sh?m|mm|posix|sysv|cma|knem|xpmem|(cuda|gdr|rocm|ze)(_\w+)?")
_WITH_UD_FOR_CONNECTING = {"rc_verbs": "rc_v", "rc_mlx5": "rc_x"}
"""UCP cannot set up an RC connection over RC itself. These names in UCX_TLS allow UD for that."""
_FIRST_PORT, _PORTS, _PORTS_APART = 33000, 1000, 100


def ucx_tls_for(transport: str) -> str:
    """Return the UCX_TLS with which UCP sends data over this transport and no other."""
    return _WITH_UD_FOR_CONNECTING.get(transport, transport)


def module_names(options: Ucx, setting: str, read_script: Callable[[], UcxScript]) -> list[str]:
    """Return the names to try for a module: the user's, or else the script's and then fabci's."""
    name: str = getattr(options, setting)
    if name != getattr(Ucx(), setting):
        return [name]
    return list(dict.fromkeys([*read_script().words(facts.MODULES[setting]), name]))


def load_cuda(options: Ucx, machine: Machine, read_script: Callable[[], UcxScript]) -> Cuda:
    """Find CUDA through the script's modules, or through those of the settings if only they exist.

    The script is read only on a machine with GPUs.
    """
    cuda = find_cuda(options.cuda_module, options.gdrcopy_module, machine)
    if not cuda.gpus:
        return cuda
    toolkit, gdrcopy = (module_names(options, one, read_script)[0] for one in CUDA_MODULES)
    stated = find_cuda(toolkit, gdrcopy, machine)
    return cuda if (stated.missing or not stated.env) and not cuda.missing else stated


@dataclass(frozen=True)
class UcxJob:
    """The machine's devices, and the Jenkins variables that test_jenkins.sh reads."""

    settings: Settings
    seed: int
    environ: Mapping[str, str] = field(default_factory=lambda: os.environ)
    root: Path = Path("/")
    hosts: Hosts | None = None
    """None unless the tests run on SSH hosts."""
    read_script: Callable[[], UcxScript] = UcxScript

    @functools.cached_property
    def script(self) -> UcxScript:
        """What the UCX under test states. Its source is fetched when this is first needed."""
        return self.read_script()

    def modules(self, setting: str) -> list[str]:
        return module_names(self.settings.ucx, setting, lambda: self.script)

    def load(self, setting: str) -> Env:
        """Return the variables of CUDA and of the first of `modules` that exists."""
        first, *others = self.modules(setting)
        try:
            return self.machine.load(first, self.cuda.env)
        except MissingPart:
            for name in others:
                with contextlib.suppress(MissingPart):
                    return self.machine.load(name, self.cuda.env)
            raise

    @property
    def machine(self) -> Machine:
        return Machine(self.root, self.hosts[0] if self.hosts else None)

    @functools.cached_property
    def network(self) -> Network:
        return Network(self.machine)

    @functools.cached_property
    def _second_network(self) -> Network:
        return Network(Machine(self.root, self.hosts[1] if self.hosts else None))

    @property
    def ib_transports(self) -> list[str]:
        """The transports that the user wants tested one by one, or none without an active port."""
        wanted = list(dict.fromkeys(self.settings.ucx.ib_transports))
        return wanted if wanted and self.network.ib_ports() else []

    def can_use_second_host(self, transports: str | None, device: str | None) -> bool:
        """Return whether the second host can reach the first with this UCX_TLS, on this device."""
        if not self.hosts or all(map(_WITHIN_A_HOST.fullmatch, (transports or "all").split(","))):
            return False
        second = self._second_network
        if not device or device in second.ib_ports():
            return True
        # A bridge for containers has the same address on every host, and leads to none.
        is_up = device in second.active_interfaces()
        return is_up and second.addresses(device) != self.network.addresses(device)

    @functools.cached_property
    def cuda(self) -> Cuda:
        return load_cuda(self.settings.ucx, self.machine, lambda: self.script)

    @property
    def variables(self) -> dict[str, str]:
        """The Jenkins variables that are set, which a reproduce line has to set too."""
        return {name: self.environ[name] for name in _VARIABLES if self.environ.get(name)}

    @property
    def affinity(self) -> list[int]:
        """The cores that this Jenkins executor is limited to, if any. SSH hosts are not limited."""
        return [] if self.hosts else executor_cpus(self.environ)

    @property
    def cpus(self) -> list[int]:
        return list(self.hosts[0].facts.cpus) if self.hosts else self.affinity or usable_cpus()

    @property
    def why_no_tests(self) -> str:
        asked = self.environ.get("RUN_TESTS") or self.environ.get("JENKINS_RUN_TESTS")
        if self._is_interactive or asked:
            return ""
        return "BUILD_NUMBER is set, but neither RUN_TESTS nor JENKINS_RUN_TESTS is"

    @property
    def checks_performance(self) -> bool:
        default = "1" if self._is_interactive else ""
        asked = self.environ.get("TEST_PERF") or self.environ.get("JENKINS_TEST_PERF")
        return (asked or default) == "1" and not self.checks_with_valgrind

    @property
    def checks_with_asan(self) -> bool:
        return self.environ.get("ASAN_CHECK") == "yes"

    @property
    def checks_with_valgrind(self) -> bool:
        """As in the script, ASAN_CHECK goes first if both are set."""
        return self.environ.get("VALGRIND_CHECK") == "yes" and not self.checks_with_asan

    @property
    def protocols(self) -> str:
        """The UCX_PROTO_ENABLE that PROTO_ENABLE asks for, if this UCX has that switch."""
        asked = self.environ.get("PROTO_ENABLE", "")
        switch = facts.PROTOCOL_SWITCHES.get(asked)
        return asked[0] if switch and switch.function in self.script.functions else ""

    @property
    def why_no_valgrind(self) -> str:
        if self.environ.get("JENKINS_NO_VALGRIND"):
            return "JENKINS_NO_VALGRIND is set"
        if not self.settings.ucx.valgrind:
            return "turned off"
        machine = self.hosts[0].facts.platform.split()[0] if self.hosts else platform.machine()
        return f"not run on {machine}" if machine.startswith(("aarch", "ppc")) else ""

    @property
    def env(self) -> dict[str, str | None]:
        """The variables that every program of UCX gets."""
        environ = self.environ
        first = _FIRST_PORT + (executor_number(environ) or 0) % 300 * _PORTS_APART
        env: dict[str, str | None] = {
            **self.cuda.env,
            **self._exported,
            "UCX_HANDLE_ERRORS": "freeze,bt" if self.settings.ucx.freeze else "bt",
            "UCX_ERROR_SIGNALS": _SIGNALS,
            "UCX_TCP_PORT_RANGE": f"{first}-{first + _PORTS}",
            "UCX_TCP_CM_REUSEADDR": "y",
        }
        if author := environ.get("ghprbActualCommitAuthorEmail"):
            console = f"{environ.get('JOB_URL', '')}/{environ.get('BUILD_NUMBER', '1')}/console"
            env |= {"UCX_ERROR_MAIL_TO": author, "UCX_ERROR_MAIL_FOOTER": console}
        return env

    @property
    def _exported(self) -> dict[str, str]:
        """The variables that the script exports for all tests. They are read from UCX 1.17 on."""
        env = self.script.exports("set_ucx_common_test_env")
        if env and not (self.checks_with_asan or self.checks_with_valgrind or self.protocols):
            env |= self.script.exports("run_tests")
        if self.hosts:  # the script's value confines RoCE to one device of one host
            env.pop("UCX_IB_ROCE_SUBNET_PREFIX_LEN", None)
        chosen = {"UCX_PROTO_ENABLE": self.protocols} if self.protocols else {}
        return (env or {"UCX_IB_ROCE_LOCAL_SUBNET": "y"}) | chosen

    @property
    def maven_repository(self) -> str:
        """The directory that keeps Maven's downloads from one build to the next."""
        workspace = self.environ.get("WORKSPACE")
        return str(Path(workspace, ".deps") if workspace else Path(self.settings.cache, "maven"))

    def missing_tool(self, what: str, setting: str) -> MissingPart:
        """Return the error for a tool that neither PATH nor the setting's module provides."""
        module = " or ".join(self.modules(setting))
        where = f" on {self.hosts[0].name}" if self.hosts else ""
        return MissingPart(f"neither the module {module} nor PATH has {what}{where}")

    def gpus(self, count: int) -> dict[str, str]:
        """Return the variable that gives this worker its own GPUs, if there are enough."""
        if self.cuda.gpus < count:
            return {}
        numbers = ((self.settings.worker + offset) % self.cuda.gpus for offset in range(count))
        return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, numbers))}

    @property
    def _is_interactive(self) -> bool:
        return not self.environ.get("BUILD_NUMBER")
