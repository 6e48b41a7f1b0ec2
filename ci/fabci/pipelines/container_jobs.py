"""Runs a pipeline's job in a container.

The job's command is `python -m MODULE REQUEST COMMAND...`, so the image is found, and the container
is put in a ledger, on the node that runs the job.
"""

import contextlib
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import msgspec

import fabci
from fabci.config.pipeline import Container, Job
from fabci.config.settings import Settings
from fabci.execution.containers import ContainerImage
from fabci.execution.short_commands import environment_with
from fabci.execution.signals import POLL, Signals
from fabci.execution.supervisor import Supervisor
from fabci.model.commands import Command, Exit
from fabci.model.errors import (
    FabciError,
    InfrastructureError,
    Interrupted,
    exit_code_for,
    explain,
)
from fabci.model.secrets import Secrets

_MODULE = "fabci.pipelines.container_jobs"
_STOP_SECONDS = 1.0
"""How long a job gets to end after a signal. Its container must be gone before KILL comes."""
_AFTER_THE_JOB = 'exec 3<&0; { read -r _ <&3; [ ! -e "$0" ] || exec "$@"; } &'


class _Request(msgspec.Struct):
    name: str
    container: Container
    state: str
    mounts: list[str]
    variables: list[str]
    """The names of the job's own variables, which the container gets whatever they are."""
    python: str = ""
    """The interpreter that has to work in the image, if the job is a task of this fabci."""


def in_container(
    job: Job,
    argv: Sequence[str],
    variables: Sequence[str],
    settings: Settings,
    directories: Sequence[Path],
) -> list[str]:
    """Return the command that runs `argv` in the job's container, which sees `directories`."""
    assert job.container
    mounts, python = [*directories, Path(settings.cache)], ""
    if job.is_task and not job.container.fabci:
        python = sys.executable
        homes = [Path(sys.prefix), Path(sys.base_prefix), Path(fabci.__file__).parents[1]]
        mounts += [home for home in homes if home not in (Path("/usr"), Path("/usr/local"))]
    request = _Request(
        job.container_name, job.container, settings.state, [*map(str, mounts)], [*variables], python
    )
    return [sys.executable, "-m", _MODULE, msgspec.json.encode(request).decode(), *argv]


def _run(request: _Request, argv: Sequence[str], supervisor: Supervisor) -> int:
    image = ContainerImage(supervisor, request.name, request.container)
    mounts = list(map(Path, request.mounts))
    for path in mounts:
        path.mkdir(parents=True, exist_ok=True)
    if (config := Path(os.environ.get("FABCI_CONFIG", ""))).is_file():
        mounts.append(config.parent)
    _check_image(image, request, mounts)
    with supervisor.scratch() as state:
        # The ledgers of another PID namespace are of no use here, so they go with the container.
        env = {name: os.environ.get(name) for name in request.variables}
        inner = Command(argv, {**env, "FABCI_STATE": str(state)}, Path.cwd())
        with image.running(inner, [*mounts, state]) as command:
            runtime = subprocess.Popen(command.argv, env=environment_with(command.env))
            while runtime.poll() is None and not supervisor.signals.received:
                supervisor.wait_despite_signals(lambda: False, POLL)
            supervisor.wait_despite_signals(lambda: runtime.poll() is not None, _STOP_SECONDS)
    supervisor.signals.check()
    return Exit(runtime.wait()).shell_status


def _check_image(image: ContainerImage, request: _Request, mounts: Sequence[Path]) -> None:
    """Raise for what would otherwise look like the job's own failure."""
    probe = [request.python, "-c", "import fabci, msgspec"] if request.python else ["true"]
    if image.check_output(*probe, mounts=mounts) is None:
        raise InfrastructureError(
            f"{request.python} does not run fabci in the container {request.name}. Set "
            f"containers.{request.name}.fabci to the image's own, or use `build --container`"
        )


@contextlib.contextmanager
def _released_from_outside(ledger: Path) -> Iterator[None]:
    """Have a process that is no part of the job release what the ledger lists after the block.

    Ending a job signals all its processes, including the watchdog and the one that removes the
    container. This one has no marker, session or parent by which it could be found.
    """
    replay = [sys.executable, "-m", "fabci.execution.cleanup", str(ledger)]
    with subprocess.Popen(
        ["/bin/sh", "-c", _AFTER_THE_JOB, str(ledger), *replay],
        env={
            name: value for name, value in os.environ.items() if not name.startswith("FABCI_RUN_")
        },
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        cwd="/",
        start_new_session=True,
    ) as starter:
        starter.wait()
        try:
            yield
        finally:
            starter.communicate()


def _main(encoded: str, *argv: str) -> int:
    request = msgspec.json.decode(encoded, type=_Request)
    with Signals() as signals:
        supervisor = Supervisor(Path(request.state), signals, Secrets())
        try:
            with _released_from_outside(supervisor.ledger.path), supervisor:
                return _run(request, argv, supervisor)
        except (FabciError, Interrupted, OSError) as problem:
            if signals.received:
                return Interrupted(signals.received).exit_code
            print(f"fabci: {explain(problem)}", file=sys.stderr)
            return exit_code_for(problem)


if __name__ == "__main__":
    sys.exit(_main(*sys.argv[1:]))
