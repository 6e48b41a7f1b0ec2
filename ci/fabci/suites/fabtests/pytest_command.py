"""Turns fabci's options into runfabtests.py's, and refuses those that it cannot honour."""

import importlib.util
import math
import re
import shlex
import sys
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.providers import Provider
from fabci.config.settings import Settings
from fabci.config.suites import Fabtests
from fabci.model.commands import Command
from fabci.model.errors import MissingPart, UsageError, unknown
from fabci.suites.fabtests import pytest_plugin
from fabci.suites.fabtests.commands import FabtestsTestBuilder, check_addresses

DEVICE_SETS = ("cuda_memory", "neuron_memory")
"""Also the marks of the tests that choose device memory for themselves."""
REPORT = "junit.xml"
EXCLUDES = "excludes"
_SAME_SETS = ("quick", "all", "verify", "unit", "functional", "short", "standard", "multinode")
_SETS = {**{name: name for name in (*_SAME_SETS, *DEVICE_SETS)}, "complex": "ubertest_all"}
_UBERTEST_DEPTH = {"quick": "quick", "all": "all", "complex": "all", "verify": "verify"}
_IN_PARALLEL = ("efa", "shm")
_PACKAGES = {
    "pytest": "pytest",
    "yaml": "pyyaml",
    "retrying": "retrying",
    "junitparser": "junitparser",
}
_UNSET_VARIABLES = ("PYTEST_PLUGINS", "PYTEST_XDIST_WORKER", "GOOD_ADDR")


def check_usage(settings: Settings, provider: Provider) -> None:
    options = settings.fabtests
    for name in options.suite:
        if name not in _SETS:
            raise UsageError(f"runfabtests.py: {unknown('test set', name, _SETS)}")
        if name in DEVICE_SETS and options.memory != "host":
            raise UsageError(f"the tests of {name} choose their own memory: drop --memory")
    for flag, given in {"--fork": options.fork, "--keep-cores": settings.keep_cores}.items():
        if given:
            raise UsageError(f"runfabtests.py has nothing like {flag}. Use --runner native")
    if _workers(options) > 1:
        if str(provider) not in _IN_PARALLEL or not options.oob:
            raise UsageError(
                "runfabtests.py runs tests side by side only on efa and shm, and only with --oob: "
                "drop --jobs"
            )
        if settings.fail_fast:
            raise UsageError(
                "with --jobs, runfabtests.py goes on after a failure: drop --fail-fast"
            )
    check_addresses("runfabtests.py", options)
    if re.search(r"[^\w/.+,=@%-]", temporary := tempfile.gettempdir()):
        raise UsageError(f'runfabtests.py would take "{temporary}" for shell code. Set TMPDIR')
    for name in options.env:
        if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
            raise UsageError(f'runfabtests.py sets variables in a shell, which cannot set "{name}"')


def require_packages(options: Fabtests) -> None:
    """Raise MissingPart unless the Python packages that runfabtests.py imports are installed."""
    needed = _PACKAGES | ({"xdist": "pytest-xdist"} if _workers(options) > 1 else {})
    if missing := [name for module, name in needed.items() if not importlib.util.find_spec(module)]:
        install = shlex.join([sys.executable, "-m", "pip", "install", *missing])
        raise MissingPart(
            f"runfabtests.py needs packages of fabci's extra `pytest`. Run: {install}"
        )


def _workers(options: Fabtests) -> int:
    return options.jobs or 1


@dataclass(frozen=True)
class Endpoints:
    """The names and addresses of the hosts, as runfabtests.py is given them."""

    server: str
    """Both the name that the script gives to ssh and the address that clients connect to."""
    client: str
    """The name that the script gives to ssh."""
    client_address: str


@dataclass(frozen=True)
class PytestCommand:
    """Makes the commands that start runfabtests.py.

    The script pastes its arguments into shell code, and prints that code. So paths and the values
    of variables are passed in the environment, and the script gets only their names.
    """

    builder: FabtestsTestBuilder
    endpoints: Endpoints
    fail_fast: bool

    @property
    def script(self) -> Path:
        return self.builder.installation.prefix / "bin" / "runfabtests.py"

    @property
    def env_on_hosts(self) -> dict[str, str | None]:
        unset = {name: value for name, value in self.builder.env().items() if value is None}
        return {**unset, **self._forwarded_env}

    def collect_command(self, directory: Path) -> Command:
        return self._command(directory, 1, ["--collect-only", "-qq"], {})

    def run_command(self, directory: Path, path: str) -> Command:
        """Return the command that runs the tests.

        `path` is a PATH that finds fabci's relay as ssh.
        """
        workers = _workers(self.builder.options)
        flags = ["-p", "xdist.plugin"] if workers > 1 else []
        flags += ["-o", "junit_logging=out-err"]  # a test that passes may print a diagnostic too
        flags += ["--exitfirst"] if self.fail_fast else []
        return self._command(directory, workers, flags, {"PATH": path})

    def _command(
        self, directory: Path, workers: int, flags: Sequence[str], more: Mapping[str, str]
    ) -> Command:
        plugins = ["-p", "no:cacheprovider", "-p", pytest_plugin.__name__]
        env = {
            **dict.fromkeys(_UNSET_VARIABLES),
            # Some commands pass through a local shell first, which must not expand these.
            **{name: _shell_variable(name) for name in self._forwarded_env},
            "PYTEST_ADDOPTS": shlex.join([*plugins, "--color=no", *flags]),
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "PYTHONDONTWRITEBYTECODE": "1",
            "PYTHONUNBUFFERED": "1",
            pytest_plugin.DIRECTORY: str(directory),
            "TMPDIR": str(directory),
            **more,
        }
        argv = [sys.executable, str(self.script), "-v", "-t", self._sets, f"--nworkers={workers}"]
        argv += [f"--junit-xml={directory / REPORT}", f"--exclusion-file={directory / EXCLUDES}"]
        where = [
            shlex.quote(str(self.builder.provider)),
            self.endpoints.server,
            self.endpoints.client,
        ]
        return Command([*argv, *self._shared_options(), *where], env, directory)

    def _shared_options(self) -> list[str]:
        options = self.builder.options
        server_args, client_args = map(shlex.join, self.builder.side_args())
        assignments = [
            f"{name}={_shell_variable(f'FABTESTS_ENV_{name}')}" for name in self._test_env
        ]
        valued = {
            "binpath": _shell_variable("FABTESTS_BIN"),
            "environments": " ".join(assignments),
            "timeout": math.ceil(options.timeout),
            "client-interface": self.endpoints.client_address,
            "good-address": options.good_address,
            "ubertest-config-file": self._config and _shell_variable("FABTESTS_CONFIG"),
            "additional-server-arguments": server_args,
            "additional-client-arguments": client_args,
        }
        switches = {
            "exclude-negative-tests": not options.negative,
            "strict-fabtests-mode": options.strict,
            "oob-address-exchange": options.oob,
        }
        given = [f"--{name}={value}" for name, value in valued.items() if value]
        return given + [f"--{name}" for name, is_on in switches.items() if is_on]

    @property
    def _sets(self) -> str:
        return ",".join(_SETS[name] for name in self.builder.options.suite)

    @property
    def _config(self) -> Path | None:
        builder = self.builder
        if builder.options.complex_config:
            return Path(builder.options.complex_config).absolute()
        depth = next(filter(None, map(_UBERTEST_DEPTH.get, builder.options.suite)), None)
        return builder.installation.complex_config(builder.provider, depth) if depth else None

    @property
    def _test_env(self) -> dict[str, str]:
        return {name: value for name, value in self.builder.env().items() if value is not None}

    @property
    def _forwarded_env(self) -> dict[str, str]:
        """The tests' variables under other names, since each test's login shell may reset them."""
        forwarded = {f"FABTESTS_ENV_{name}": value for name, value in self._test_env.items()}
        forwarded["FABTESTS_BIN"] = str(self.script.parent)
        return forwarded | ({"FABTESTS_CONFIG": str(self._config)} if self._config else {})


def _shell_variable(name: str) -> str:
    return f'"${name}"'
