"""Releases what the ledgers of dead runs list. Run as a module, it is a run's watchdog."""

import contextlib
import sys
import time
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fabci.execution.files import discard_drafts
from fabci.execution.ledger import (
    VERSION,
    CleanupCommand,
    LedgerFile,
    LedgerOwner,
    MarkedProcesses,
    ProcessSession,
    ledger_directory,
    save_ledger_file,
)
from fabci.execution.locks import claim
from fabci.execution.process_tree import is_alive
from fabci.execution.signals import POLL
from fabci.model.debug_log import logger
from fabci.model.errors import FabciError, InfrastructureError, explain

_STALE_DRAFT_SECONDS = 60.0


@dataclass(frozen=True)
class CleanupMessage:
    """One line of what `cleanup` did, or failed to do."""

    text: str
    failed: bool = False


class _Versioned(msgspec.Struct):
    version: int


def clean_up(state: Path, *, dry_run: bool = False) -> Iterator[CleanupMessage]:
    """Release what dead runs left. Live runs and other machines' runs are left alone."""
    for draft in () if dry_run else ledger_directory(state).glob(".*.tmp"):
        with contextlib.suppress(OSError):  # left by a run that was killed in its first write
            if time.time() - draft.stat().st_mtime > _STALE_DRAFT_SECONDS:
                draft.unlink()
    for path in sorted(ledger_directory(state).glob("*.json")):
        try:
            if not (reason := _reason_to_leave(record := _read(path))):
                # Read it again: its owner may have changed it just before it ended.
                reason = _reason_to_leave(record := _read(path))
        except FileNotFoundError:
            continue  # its run, or its watchdog, has just finished
        except (OSError, FabciError) as error:
            yield CleanupMessage(explain(error), failed=True)
            continue
        if reason:
            yield CleanupMessage(f"run {record.run}: left alone, {reason}")
        elif dry_run:
            yield from (
                CleanupMessage(f"run {record.run}: would remove {r}") for r in record.resources
            )
        else:
            yield from _replay(path)


def release(path: Path) -> Iterator[CleanupMessage]:
    """Release one ledger now, even if it is kept or its owner is alive. It need not exist."""
    try:
        record = _read(path)
    except FileNotFoundError:
        return
    if reason := foreign_owner(record.lease):
        yield CleanupMessage(f"run {record.run}: left alone, {reason}", failed=True)
    else:
        yield from _replay(path)


def remove_cleanup_commands(
    path: Path, arguments: Collection[str], check: Callable[[], None]
) -> None:
    """Drop from a dead run's ledger each `CleanupCommand` that has one of these arguments.

    If the ledger is being released, this waits for that to finish. `check` raises to end the wait.
    """
    with _ledger_lock(path, check), contextlib.suppress(FileNotFoundError):
        record = _read(path)
        logger.debug("ledger %s: removing the clean-up commands of a resumed run", path.stem)
        record.resources = [
            one
            for one in record.resources
            if not (isinstance(one, CleanupCommand) and set(arguments) & set(one.arguments))
        ]
        save_ledger_file(path, record)


def readable_ledgers(state: Path) -> Iterator[LedgerFile]:
    """Yield the ledgers in a state directory, skipping those that are damaged."""
    for path in sorted(ledger_directory(state).glob("*.json")):
        with contextlib.suppress(OSError, FabciError):
            yield _read(path)


def is_running(record: LedgerFile) -> bool:
    """Tell whether the ledger's owner is a live process of this machine, and it is not kept."""
    lease = record.lease
    is_visible = lease.boot == LedgerOwner.of_this_process().boot and not foreign_owner(lease)
    return record.kept_until is None and is_visible and is_alive(lease.pid, lease.started)


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _read(path: Path) -> LedgerFile:
    data = path.read_bytes()
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) > VERSION:
            raise InfrastructureError(f"{path}: ledger version {version} needs a newer fabci")
        return msgspec.json.decode(data, type=LedgerFile)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InfrastructureError(f"{path}: damaged ledger ({error}). Remove it by hand") from None


def _reason_to_leave(record: LedgerFile) -> str | None:
    """Say why `cleanup` must leave a ledger alone, or return None if it may release it."""
    lease, expiry = record.lease, record.kept_until
    if reason := foreign_owner(lease):
        return reason
    if expiry is not None:
        return f"it is kept until {local_time(expiry)}" if time.time() < expiry else None
    return f"it is still running (pid {lease.pid})" if is_running(record) else None


def foreign_owner(lease: LedgerOwner) -> str | None:
    """Say which other host or container a ledger belongs to, or return None if it is ours."""
    here = LedgerOwner.of_this_process()
    if lease.boot != here.boot:
        return None if lease.host == here.host else f"it belongs to host {lease.host}"
    if lease.pid_namespace != here.pid_namespace:
        return "it belongs to another container"
    return None


@contextlib.contextmanager
def _ledger_lock(path: Path, check: Callable[[], None] = lambda: None) -> Iterator[None]:
    while not (holder := claim(f"ledger/{path.name}")):
        check()
        time.sleep(POLL)
    with holder:
        yield


def _replay(path: Path) -> Iterator[CleanupMessage]:
    with _ledger_lock(path):
        try:
            record = _read(path)
        except FileNotFoundError:
            discard_drafts(path)
            return
        yield from _release_all(path, record)


def _release_all(path: Path, record: LedgerFile) -> Iterator[CleanupMessage]:
    # Processes go first, so that nothing is still writing to the files.
    order: dict[type, int] = {ProcessSession: 0, MarkedProcesses: 1}
    for resource in sorted(record.resources, key=lambda one: order.get(type(one), 2)):
        logger.info("ledger %s: releasing %s", path.stem, resource)
        try:
            resource.release(record.lease)
        except (OSError, FabciError) as error:
            logger.warning("ledger %s: cannot release %s: %s", path.stem, resource, error)
            yield CleanupMessage(
                f"run {record.run}: cannot remove {resource}: {explain(error)}", failed=True
            )
        else:
            record.resources.remove(resource)
            yield CleanupMessage(f"run {record.run}: removed {resource}")
    discard_drafts(path)
    save_ledger_file(path, record)


if __name__ == "__main__":
    logger.warning("fabci was killed, so its watchdog replays %s", sys.argv[1])
    sys.exit(any([step.failed for step in _replay(Path(sys.argv[1]))]))  # noqa: C419
