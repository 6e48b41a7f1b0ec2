"""Runs fabci's programs as a user would, with a private cache and state."""

import contextlib
import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
import uuid
from pathlib import Path
from xml.etree import ElementTree

import psutil
import pytest

from tests.lab import forking

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent
_FOREIGN = (
    *("FABCI_", "FI_", "GITHUB_", "CI_", "BUILD_", "MAKE", "PROVIDER", "worker", "nworkers"),
    *("TF_BUILD", "RUNNING_IN_AZURE", "RUN_IMPI_TESTS", "SYSTEM_PULLREQUEST_"),
    *("WORKSPACE", "EXECUTOR_NUMBER", "RUN_TESTS", "JENKINS_", "GTEST_", "UCX_", "LMOD_", "MODULE"),
    *("ASAN_CHECK", "VALGRIND_CHECK", "TEST_PERF", "PROTO_ENABLE"),
    *("WEEKLY", "I_MPI_", "OMPI_", "MPIR_", "CCL_", "SLURM_"),
    *("CHANGE_TARGET", "UPSTREAM", "JOB_NAME", "INTERNAL", "SMTP_PASSWORD"),
    *("NODES", "label", "ami_arch", "slave_", "TARGET_BRANCH", "PULL_REQUEST_"),
)


def is_foreign(name):
    """True for a variable of the surrounding shell or CI system that would steer fabci."""
    return name.startswith(_FOREIGN) or name == "PAT"


_USUAL_ENV = {name: value for name, value in os.environ.items() if not is_foreign(name)}


def lacking(what):
    """Skip for want of a lab part. In CI, fail."""
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(f"the lab lacks {what}")


def require(*programs):
    for program in programs:
        if not shutil.which(program):
            lacking(program)


def from_pypi(prefix, *packages):
    """Programs that their makers ship as wheels."""
    install = [
        sys.executable,
        "-m",
        "pip",
        "install",
        "-q",
        "--ignore-installed",
        "--prefix",
        prefix,
    ]
    if subprocess.run([*install, *packages], capture_output=True).returncode:
        lacking(packages[0])
    return prefix


def from_conda_forge(prefix, package):
    require("micromamba")
    create = ["micromamba", "create", "-qy", "-p", prefix, "-c", "conda-forge", package]
    if subprocess.run(create, capture_output=True).returncode:
        lacking(package)
    return prefix


def eventually(condition, limit=300):
    """Wait until `condition` returns something true, and return that.

    A file that it reads may be missing meanwhile: not yet written, or about to be replaced.
    The limit is long, because another worker's tests may hold the cores for minutes.
    """
    deadline = time.monotonic() + limit
    while True:
        with contextlib.suppress(FileNotFoundError):
            if result := condition():
                return result
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.02)


def command_of(process):
    """Return a process's arguments, or nothing if it has ended meanwhile."""
    try:
        return process.cmdline()
    except psutil.Error:
        return []


def peer(*arguments):
    return shlex.join([sys.executable, "-SI", str(ROOT / "tests/lab/peer.py"), *arguments])


class Workspace:
    def __init__(self, base, cache=None):
        self.path = base / "work"
        self.path.mkdir(parents=True)
        self.cache = cache or base / "cache"
        self.state = base / "state"
        self.tmp = base / "tmp"
        self.tmp.mkdir()
        self.env = {name: value for name, value in os.environ.items() if not is_foreign(name)}
        self.env |= {
            "FABCI_CACHE": str(self.cache),
            "FABCI_STATE": str(self.state),
            "TMPDIR": str(self.tmp),
            "CCACHE_DIR": str(base / "ccache"),
            "no_proxy": "127.0.0.1",
            "LAB_WORKSPACE": uuid.uuid4().hex,
        }
        for name in ("tasks.py", "noxfile.py"):
            shutil.copy(ROOT / name, self.path)

    def write(self, name, text, mode=None):
        path = self.path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        if mode:
            path.chmod(mode)
        return path

    def start(self, *arguments, program="fabci", env=None, cwd=None, within=(), **options):
        """Start a program for real, so that a test can signal it or watch it start."""
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            # A suite started in the background, or under nohup, inherits ignored signals.
            [
                shutil.which("env"),
                "--default-signal=INT,HUP",
                *within,
                BIN / program,
                *map(str, arguments),
            ],
            cwd=cwd or self.path,
            env={**self.env, **(env or {})},
            **{"stdin": subprocess.DEVNULL, **pipes, **options},
            text=True,
        )

    def finish(self, process, code=0, timeout=1500):
        out, err = process.communicate(timeout=timeout)
        result = subprocess.CompletedProcess(process.args, process.returncode, out, err)
        result.text = (out or "") + (err or "")
        assert "Traceback" not in result.text, result.text
        assert code is None or result.returncode == code, result.text
        return result

    def run(self, *arguments, code=0, fork=True, program="fabci", env=None, cwd=None, **options):
        """Run a program to its end.

        `fabci`, `inv` and `nox` are forked from a warm interpreter, unless `fork` is false or there
        are `options` for `start`. Pass `fork=False` where start-up or imports are the subject.
        """
        process = None
        if fork and program in forking.PROGRAMS and not options:
            argv = [BIN / program, *map(str, arguments)]
            process = forking.fork(argv, self.env | (env or {}), cwd or self.path, _USUAL_ENV)
        if process is None:
            process = self.start(*arguments, program=program, env=env, cwd=cwd, **options)
        return self.finish(process, code)

    def report(self, out="fabci-out"):
        return json.loads((self.path / out / "results.json").read_text())

    def suites(self, out="fabci-out"):
        return {suite["name"]: suite for suite in self.report(out)["suites"]}

    def cases(self, kind="", out="fabci-out"):
        """By name, from the suites whose names start with `kind`."""
        chosen = [suite for name, suite in self.suites(out).items() if name.startswith(kind)]
        return {case["name"]: case for suite in chosen for case in suite["cases"]}

    def outcomes(self, kind="", out="fabci-out"):
        return {name: case["outcome"] for name, case in self.cases(kind, out).items()}

    def only_case(self):
        (case,) = self.cases().values()
        return case

    def log(self, output):
        return (self.path / "fabci-out" / output["log"]).read_text()

    def junit(self):
        return ElementTree.parse(self.path / "fabci-out/junit.xml").getroot()

    def await_junit(self, **totals):
        eventually(lambda: totals.items() <= self.junit().attrib.items())

    def processes(self):
        """The live processes that descend from this workspace's commands."""
        found, marker = [], f"\0LAB_WORKSPACE={self.env['LAB_WORKSPACE']}\0".encode()
        for pid in psutil.pids():
            # Every test ends with this search, and psutil would parse each environment.
            with (
                contextlib.suppress(OSError, psutil.NoSuchProcess),
                open(f"/proc/{pid}/environ", "rb", buffering=0) as environ,  # noqa: PTH123
            ):
                if marker in b"\0" + environ.read():
                    found.append(psutil.Process(pid))
        return found

    def kill_everything(self, spare=list):
        """As a power cut would: watchdogs too. They are stopped first, so that none can act."""
        while found := set(self.processes()) - set(spare()):
            for number in (signal.SIGSTOP, signal.SIGKILL):
                for process in found:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.send_signal(number)

    def leftovers(self):
        return [*self.processes(), *self.state.glob("ledgers/*"), *self.tmp.glob("fabci-*")]
