"""Nox sessions, one per matrix cell. A noxfile.py needs only to call `register()`."""

import contextlib
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import nox
from nox.command import CommandFailed

from fabci.model.errors import EXIT_USAGE, UsageError
from fabci.model.settings import Settings
from fabci.plan.matrix import Cell, UcxCell, cells, ucx_cells
from fabci.readers.settings import load_settings

__all__ = ["register"]

_PARENT_CHECK = 0.2


def register() -> None:
    """Define `fabtests(COMPILER-MODE-PROVIDER)` and `ucx(COMPILER-MODE-SHARD)` from the settings.

    A bare `nox` runs UCX's where the settings' project is ucx, and otherwise libfabric's.
    """
    try:
        settings = load_settings()
        by_id = {cell.id: cell for cell in cells(settings)}
    except UsageError as error:
        print(f"fabci: {error}", file=sys.stderr)
        raise SystemExit(EXIT_USAGE) from None
    ucx_by_id = {cell.id: cell for cell in ucx_cells(settings)}
    parent, is_ucx = os.getppid(), settings.project == "ucx"

    def fabtests(session: nox.Session, cell: str) -> None:
        """Build libfabric through the cache and run fabtests."""
        arguments = _arguments(by_id[cell], list(by_id.values()), settings)
        _run(session, "run-fabtests", cell, arguments, settings, parent)

    def ucx(session: nox.Session, cell: str) -> None:
        """Build UCX through the cache and run a share of its suites."""
        one = ucx_by_id[cell]
        arguments = ["--compiler", one.compiler, "--mode", one.mode]
        arguments += ["--worker", str(one.worker), "--nworkers", str(one.nworkers)]
        arguments += ["--missing", settings.matrix.missing]
        _run(session, "ucx.run-tests", cell, arguments, settings, parent)

    _define(fabtests, by_id.values(), default=not is_ucx)
    _define(ucx, ucx_by_id.values(), default=is_ucx)


def _define(body: Callable[..., None], matrix: Iterable[Cell | UcxCell], *, default: bool) -> None:
    # Parameters are plain strings, since `nox -j` and `--report` serialise them.
    if parameters := [nox.param(cell.id, id=cell.id, tags=cell.tags) for cell in matrix]:
        define = nox.session(python=False, allow_parallel=True, default=default)
        define(nox.parametrize("cell", parameters)(body))


def _arguments(cell: Cell, matrix: list[Cell], settings: Settings) -> list[str]:
    from fabci.builds.providers import needs_enabling
    from fabci.machine.devices import missing_device

    arguments = ["--compiler", cell.compiler, "--mode", cell.mode]
    arguments += ["--provider", cell.provider.label, "--missing", settings.matrix.missing]
    # One build serves all the providers that run on this compiler and mode.
    siblings = [c.provider for c in matrix if (c.compiler, c.mode) == (cell.compiler, cell.mode)]
    parts = {part for one in siblings if not missing_device(one.core) for part in one.parts}
    if extra := sorted(filter(needs_enabling, parts - set(settings.build.disable))):
        arguments += ["--enable", ",".join([*settings.build.enable, *extra])]
    if cell.variant:
        arguments += ["--variant", cell.variant]
    for name, value in cell.env.items():
        arguments += ["--env", f"{name}={value}"]
    return [*arguments, *cell.args]


def _run(
    session: nox.Session,
    name: str,
    cell: str,
    arguments: list[str],
    settings: Settings,
    parent: int,
) -> None:
    """Run the task in this process, so that a signal to Nox is a signal to fabci."""
    from fabci.model.secrets import Secrets
    from fabci.tasks import namespace
    from fabci.tasks._call import execute

    if "--parallel-worker" in sys.argv:
        threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    task, arguments = namespace[name], [*arguments, *session.posargs]
    secrets = Secrets()
    secrets.learn(os.environ)
    secrets.learn({k: v for k, _, v in (word.partition("=") for word in arguments)})
    session.log(secrets.mask(shlex.join(["fabci", name, *arguments])))
    flags: dict[str, Any] = {}
    try:
        flags = task.parse(arguments)
        code, skipped = execute(task, flags, inherit=False)
    except UsageError as error:
        print(f"fabci: {error}", file=sys.stderr)
        code, skipped = EXIT_USAGE, None
    if not flags.get("dry_run"):
        with contextlib.suppress(UsageError, OSError):  # the task has said so already
            out = Path(flags.get("out", settings.out))
            _record_refusal(out, cell, refused=code == EXIT_USAGE, tap=settings.tap)
    if code == EXIT_USAGE or code > 128:
        raise SystemExit(code)  # Nox would go on to the next session, and then exit 1
    if code:
        raise CommandFailed(f"exit {code}")
    if skipped:
        session.skip(skipped)


def _record_refusal(out: Path, cell: str, *, refused: bool, tap: bool) -> None:
    """Bad usage ends Nox, and the cells that did run must not pass for the whole matrix."""
    from fabci.model.results import WHOLE_SUITE, Case, Outcome, Suite
    from fabci.reports.directory import OutputDirectory

    directory, name = OutputDirectory(out), f"session({cell})"
    if refused:
        reason = "bad usage or settings: neither this cell nor those after it ran"
        case = Case(WHOLE_SUITE, Outcome.ERROR, reason)
        directory.begin(Suite(name, os.uname().nodename, time.time(), [case]))
    if refused or directory.drop(name):
        directory.publish(tap=tap)


def _end_with(parent: int) -> None:
    """`nox -j` leaves its workers running when it is terminated or killed."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK)
    os.kill(os.getpid(), signal.SIGTERM)
