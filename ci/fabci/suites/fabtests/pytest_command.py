"""Turns fabci's options into runfabtests.py's, and refuses those that it cannot honour."""

import importlib.util
import math
import re
import shlex
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.providers import Provider
from fabci.config.settings import Settings
from fabci.config.suites import Fabtests
from fabci.model.commands import Command
from fabci.model.errors import MissingPart, UsageError
from fabci.suites.fabtests import pytest_plugin
from fabci.suites.fabtests.commands import FabtestsTestBuilder, check_addresses
from fabci.suites.fabtests.lists import NEGATIVE, PROVIDER
from fabci.suites.fabtests.pytest_tree import PytestTree, is_device_marker

REPORT = "junit.xml"
EXCLUDES = "excludes"
_RENAMED_SETS = {"complex": "ubertest_all"}
_ONLY_IN_THE_SHELL_SCRIPT = ("regression", NEGATIVE, PROVIDER)
_DEPTHS = ("quick", "all", "verify")
_UBERTEST_DEPTH = {
    **{name: depth for depth in _DEPTHS for name in (depth, f"ubertest_{depth}")},
    "ubertest": "quick",
    "complex": "all",
}
_IN_PARALLEL = ("efa", "shm")
_PACKAGES = {
    "pytest": "pytest",
    "xdist": "pytest-xdist",  # the suite has a hook of xdist's, even for a serial run
    "yaml": "pyyaml",
    "retrying": "retrying",
    "junitparser": "junitparser",
}
_WRAPPED = 'sh -c "$FABTESTS_WRAPPER" sh '
"""The script pastes a program's directory into shell code, so these words can go before it."""
_UNSET_VARIABLES = ("PYTEST_PLUGINS", "PYTEST_XDIST_WORKER", "GOOD_ADDR")


def check_usage(settings: Settings, provider: Provider) -> None:
    options = settings.fabtests
    for name in options.suite:
        if name in _ONLY_IN_THE_SHELL_SCRIPT:
            raise UsageError(f'runfabtests.py: unknown test set "{name}". Use --runner native')
        if is_device_marker(name) and options.memory != "host":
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


def require_packages() -> None:
    """Raise MissingPart unless the Python packages that runfabtests.py imports are installed."""
    missing = [name for module, name in _PACKAGES.items() if not importlib.util.find_spec(module)]
    if missing:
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
    wrapper: str = ""
    """Shell code that runs its arguments under the user's wrapper."""

    @property
    def script(self) -> Path:
        return PytestTree(self.builder.installation.prefix).script

    @property
    def env_on_hosts(self) -> dict[str, str | None]:
        unset = {name: value for name, value in self.builder.env().items() if value is None}
        return {**unset, **self._forwarded_env}

    def collect_command(self, directory: Path, path: str) -> Command:
        """Return the command that lists the tests. `path` is a PATH that finds the relay as ssh."""
        return self._command(directory, 1, ["--collect-only", "-qq"], path)

    def run_command(self, directory: Path, path: str) -> Command:
        """Return the command that runs the tests. `path` is as in `collect_command`."""
        flags = ["-o", "junit_logging=out-err"]  # a test that passes may print a diagnostic too
        flags += ["--exitfirst"] if self.fail_fast else []
        return self._command(directory, _workers(self.builder.options), flags, path)

    def _command(self, directory: Path, workers: int, flags: Sequence[str], path: str) -> Command:
        plugins = ["-p", "no:cacheprovider", "-p", "xdist.plugin", "-p", pytest_plugin.__name__]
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
            "FABTESTS_LOG_DIR": str(directory / "logs"),  # the default is in the home directory
            "PATH": path,
        }
        argv = [sys.executable, str(self.script), "-v", "-t", self._sets, f"--nworkers={workers}"]
        argv += [f"--junit-xml={directory / REPORT}", f"--exclusion-file={directory / EXCLUDES}"]
        where = [
            shlex.quote(str(self.builder.provider)),
            self.endpoints.server,
            self.endpoints.client,
        ]
        argv += [*self._shared_options(), *self.builder.options.runner_args]
        return Command([*argv, *where], env, directory)

    def _shared_options(self) -> list[str]:
        options = self.builder.options
        server_args, client_args = map(shlex.join, self.builder.side_args())
        assignments = [
            f"{name}={_shell_variable(f'FABTESTS_ENV_{name}')}" for name in self._test_env
        ]
        valued = {
            "binpath": _WRAPPED * bool(self.wrapper) + _shell_variable("FABTESTS_BIN"),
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
        return ",".join(_RENAMED_SETS.get(name, name) for name in self.builder.options.suite)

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
        forwarded |= {"FABTESTS_WRAPPER": self.wrapper} if self.wrapper else {}
        return forwarded | ({"FABTESTS_CONFIG": str(self._config)} if self._config else {})


def _shell_variable(name: str) -> str:
    return f'"${name}"'
