"""Runs commands in a container image, with Apptainer or Podman.

A container shares the machine's network and IPC, and has a PID namespace of its own, so all of its
processes end with its command. It is in the ledger, and it also watches a pipe that fabci holds
open, which ends it even if fabci, its watchdog and the runtime are killed together.

Run as `python -m MODULE PODMAN NAME`, this removes a container that a ledger lists.
"""

import contextlib
import dataclasses
import fnmatch
import os
import resource
import secrets
import shutil
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fabci.config.pipeline import Container
from fabci.execution.files import short_digest
from fabci.execution.ledger import CleanupCommand, MarkedProcesses
from fabci.execution.machine.modules import SoftwareEnvironment
from fabci.execution.short_commands import environment_with, run_command
from fabci.execution.supervisor import Supervisor
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, MissingPart, UsageError

IMAGE_VARIABLE = "FABCI_IMAGE"
"""Set in a container to its name and its image's identity, for the key of a build made there."""
_MODULE = "fabci.execution.containers"
_PULL_TIMEOUT = 3600.0
_SIF_HEADER = 128
"""A SIF file starts with this many bytes, which hold its UUID and the time of its last change."""
_OF_THIS_MACHINE = """
    *PATH LD_PRELOAD PYTHONHOME VIRTUAL_ENV CC CXX FC F77 F90 TMPDIR HOSTNAME PWD OLDPWD _ ENV
    BASH_* LOADEDMODULES _LMFILES_ MODULE* __MODULES_* *LMOD_* _ModuleTable* SPACK_*
    FABCI_SPACK_LOCK
""".split()  # noqa: SIM905
"""Variables that describe this machine's software. A container does not inherit them."""
_OF_THE_RUNTIME = ("PATH", "LD_LIBRARY_PATH", "TMPDIR")
"""Those of them that the runtime itself needs."""
_PODMAN_VARIABLES = ("PATH", "LD_LIBRARY_PATH", "HOME", "XDG_*", "CONTAINERS_*")
_LIMITS = ("nofile", "nproc", "memlock", "stack")
"""The resource limits for which Podman would set values of its own."""
# $1 is the pipe. Opening it for writing first keeps the open for reading from blocking.
_WATCH = """exec 8<>"$1" 9<"$1" 8>&-; shift
( (trap '' HUP TERM; read -r _ <&9; kill -KILL $$) >/dev/null 2>&1 & )
exec "$@" 9<&-"""
# The first process of a PID namespace gets no signal that it does not handle, so it is a shell.
_FIRST = 'trap : TERM; sh -c "$0" sh "$@"; exit $?'


class ContainerImage:
    """An image on this machine. With `may_pull`, one that Podman lacks is pulled."""

    def __init__(
        self, supervisor: Supervisor, name: str, options: Container, *, may_pull: bool = True
    ) -> None:
        self.name, self._supervisor, self._options = name, supervisor, options
        self._env = SoftwareEnvironment(options.modules).load()
        runtime = "podman" if options.podman else "apptainer"
        if not (found := shutil.which(runtime, path=self._env.get("PATH"))):
            raise MissingPart(f"the container {name} needs {runtime}, which is not installed")
        self._program = str(Path(found).absolute())
        self.identity = self._podman_id(may_pull) if options.podman else self._file_identity()
        """A text that changes whenever the image does, even if its name stays."""

    @contextlib.contextmanager
    def running(self, command: Command, mounts: Sequence[Path]) -> Iterator[Command]:
        """Give a command that runs `command` in a new container, which ends with the block.

        The container has `mounts` at their own paths, and they must include `command.cwd`.
        """
        name, ledger = f"fabci-{secrets.token_hex(8)}", self._supervisor.ledger
        marker = f"FABCI_RUN_{name.removeprefix('fabci-')}"
        with contextlib.ExitStack() as held:
            scratch = held.enter_context(self._supervisor.scratch())
            os.mkfifo(pipe := scratch / "fabci-is-alive", 0o600)
            if self._options.podman:
                held.enter_context(self._podman_container(name))
            held.enter_context(ledger.holding(MarkedProcesses(f"{marker}=")))
            held.callback(os.close, os.open(pipe, os.O_RDWR))
            own = {"TMPDIR": str(scratch), IMAGE_VARIABLE: f"{self.name} {self.identity}"}
            inner = Command(
                ["sh", "-c", _FIRST, _WATCH, str(pipe), *command.argv],
                {**own, **command.env, marker: "container"},
                command.cwd or scratch,
            )
            seen = _mount_points([*mounts, *map(Path, self._options.mounts), scratch])
            outer = self._podman(name, inner, seen) if self._options.podman else None
            yield dataclasses.replace(outer or self._apptainer(inner, seen), cwd=inner.cwd)

    def check_output(
        self, *argv: str, env: Mapping[str, str | None] | None = None, mounts: Sequence[Path] = ()
    ) -> str | None:
        """Return a short command's output, or None if it fails. Raise if no container starts."""
        shown = Command(
            ["sh", "-c", 'echo; exec "$@"', "sh", *argv], {"LC_ALL": "C", **(env or {})}
        )
        with self.running(shown, mounts) as command:
            result = run_command(command.argv, cwd=command.cwd, env=command.env)
        if not result.stdout:
            raise InfrastructureError(
                f"the container {self.name} does not start: {result.stderr.strip()[-500:]}"
            )
        return None if result.status else result.stdout[1:]

    def _apptainer(self, inner: Command, mounts: Sequence[str]) -> Command:
        argv = [self._program, "--quiet", "exec", "--pid", "--no-eval", f"--pwd={inner.cwd}"]
        argv += [*(f"--bind={path}" for path in mounts), *self._options.options]
        env = self._runtime_env(inner)
        env |= {f"APPTAINERENV_{name}": value for name, value in inner.env.items()}
        return Command([*argv, str(self._options.apptainer), *inner.argv], env)

    def _podman(self, name: str, inner: Command, mounts: Sequence[str]) -> Command:
        argv = [self._program, "run", "--rm", f"--name={name}", "--pull=never", "--entrypoint="]
        argv += ["--network=host", "--ipc=host", "--security-opt=label=disable", "--pids-limit=-1"]
        argv += [f"--workdir={inner.cwd}", *(f"--volume={path}:{path}" for path in mounts)]
        argv += [f"--ulimit={limit}={_own_limit(limit)}" for limit in _LIMITS]
        env = self._runtime_env(inner)
        # Without a value, Podman takes that of its own environment, so no secret shows in ps.
        passed = {*environment_with(env), "FABCI_RUN_*"} - set(_OF_THE_RUNTIME)
        argv += [f"--env={variable}" for variable in sorted(passed)]
        argv += [f"--env={one}={inner.env[one]}" for one in _OF_THE_RUNTIME if inner.env.get(one)]
        return Command([*argv, *self._options.options, self.identity, *inner.argv], env)

    def _runtime_env(self, inner: Command) -> dict[str, str | None]:
        """Return the runtime's environment, all of which but `_OF_THE_RUNTIME` is passed on."""
        hidden = _matching(environment_with(self._env), _OF_THIS_MACHINE)
        unset = dict.fromkeys(name for name in hidden if not name.startswith("APPTAINER"))
        env = {**self._env, **unset, **inner.env}
        kept = {name: value for name, value in env.items() if name not in _OF_THE_RUNTIME}
        return kept | {name: self._env[name] for name in _OF_THE_RUNTIME if name in self._env}

    @contextlib.contextmanager
    def _podman_container(self, name: str) -> Iterator[None]:
        """Keep a container in the ledger, since Podman stores it even after its processes die."""
        env = _matching(environment_with(self._env), _PODMAN_VARIABLES)
        entry = CleanupCommand(f"container {name}", _MODULE, (self._program, name), env)
        self._supervisor.ledger.add(entry)
        try:
            yield
        finally:
            _remove_container(self._program, name, env)
            self._supervisor.ledger.remove(entry)

    def _podman_id(self, may_pull: bool) -> str:
        image = str(self._options.podman)
        inspect = [self._program, "image", "inspect", "--format={{.Id}}", image]
        if (found := run_command(inspect, env=self._env)).status and may_pull:
            pull = Command([self._program, "pull", "--quiet", image], self._env)
            self._supervisor.check_call(pull, f"pull the image {image}", _PULL_TIMEOUT)
            found = run_command(inspect, env=self._env)
        if found.status:
            raise InfrastructureError(f"cannot inspect the image {image}: {found.stderr.strip()}")
        return found.stdout.strip()

    def _file_identity(self) -> str:
        """Identify an image by sizes and times, since reading gigabytes would slow every job."""
        image = Path(str(self._options.apptainer))
        if not image.exists():
            raise InfrastructureError(
                f"the image {image} of the container {self.name} does not exist. "
                "Make it with `apptainer pull` or `apptainer build`"
            )
        if image.is_file():
            with image.open("rb") as file:
                facts = [file.read(_SIF_HEADER).hex(), _size_and_time(image.resolve())]
        else:
            files = (Path(top, name) for top, _, names in os.walk(image) for name in names)
            facts = sorted(f"{one.relative_to(image)} {_size_and_time(one)}" for one in files)
        return short_digest("\n".join(facts), 32)


def _own_limit(name: str) -> str:
    """Return one of this process's resource limits as SOFT:HARD."""
    limits: Sequence[int] = resource.getrlimit(getattr(resource, f"RLIMIT_{name.upper()}"))
    if name == "nproc":  # Podman lowers its own limit to pid_max, and may be unable to raise it.
        most = int(Path("/proc/sys/kernel/pid_max").read_text())
        limits = [most if one == resource.RLIM_INFINITY else min(one, most) for one in limits]
    return ":".join(map(str, limits))


def _size_and_time(path: Path) -> str:
    return f"{(status := path.lstat()).st_size} {status.st_mtime_ns}"


def _matching(environ: Mapping[str, str], patterns: Sequence[str]) -> dict[str, str]:
    return {n: v for n, v in environ.items() if any(fnmatch.fnmatchcase(n, p) for p in patterns)}


def _mount_points(paths: Sequence[Path]) -> list[str]:
    """Return the paths that are below no other, each also as it is without symbolic links."""
    every = {one for path in paths for one in (path.absolute(), path.resolve())}
    for path in every:
        if set(str(path)) & set(":,"):
            raise UsageError(f'a container cannot mount {path}, because of its ":" or ","')
    return sorted(str(path) for path in every if every.isdisjoint(path.parents))


def _remove_container(podman: str, name: str, env: Mapping[str, str]) -> None:
    remove = [podman, "rm", "--force", "--ignore", "--time=0", name]
    if (result := run_command(remove, env=env)).status:
        raise InfrastructureError(f"cannot remove the container {name}: {result.stderr.strip()}")


if __name__ == "__main__":
    try:
        _remove_container(sys.argv[1], sys.argv[2], {})
    except InfrastructureError as _problem:
        sys.exit(str(_problem))
