"""`--supersede`: a new run of a change stops the previous run of the same change."""

import contextlib
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fabci.context.context import Context
from fabci.execution import cleanup
from fabci.execution.files import file_name, replace_atomically
from fabci.execution.ledger import LedgerOwner
from fabci.execution.locks import locked
from fabci.execution.process_tree import is_alive
from fabci.pipelines.lifecycle import detached_ledger


class _LatestRun(msgspec.Struct):
    """The stored record of the last run that started with a key."""

    version: int
    run: str
    lease: LedgerOwner


@contextlib.contextmanager
def superseding(context: Context, key: str) -> Iterator[None]:
    """Stop the previous run that has this key, and be the key's latest run during the block.

    The block begins once that run and its jobs are gone.
    """
    path = Path(context.settings.state, "pipelines", f"{file_name(key)}.json")
    this_run = _LatestRun(1, context.supervisor.run_id, context.supervisor.ledger.lease)
    kept = detached_ledger(context, this_run.run).path
    with locked(path.with_name(".lock")):
        older = _read(path)
        replace_atomically(path, msgspec.json.encode(this_run))
    if older:
        _stop_older_run(context, older, this_run.lease, key)
    try:
        yield
    finally:
        with locked(path.with_name(".lock")):
            # A detached run keeps its record, since a later run can still supersede it.
            if _read(path) == this_run and not kept.exists():
                path.unlink()


def _read(path: Path) -> _LatestRun | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=_LatestRun)
    except (OSError, msgspec.DecodeError):
        return None


def _stop_older_run(context: Context, older: _LatestRun, here: LedgerOwner, key: str) -> None:
    """Send SIGTERM to a run on this machine and wait for it, or cancel its jobs if it detached."""
    lease = older.lease
    if lease.host != here.host:
        context.console.warn(f'the last run of "{key}" was on {lease.host}, and is left alone')
        return
    is_visible = (lease.boot, lease.pid_namespace) == (here.boot, here.pid_namespace)
    if is_visible and lease.pid != here.pid and is_alive(lease.pid, lease.started):
        context.console.note(f'superseding the run of "{key}" (pid {lease.pid})')
        with contextlib.suppress(ProcessLookupError):
            os.kill(lease.pid, signal.SIGTERM)
        context.signals.wait_for(
            lambda: not is_alive(lease.pid, lease.started), what="the superseded run to end"
        )
    for step in cleanup.release(detached_ledger(context, older.run).path):
        (context.console.warn if step.failed else context.console.note)(step.text)
