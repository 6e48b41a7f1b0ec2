"""Replays the ledgers of dead runs. Run as a module, it is a run's watchdog."""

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
    Lease,
    Processes,
    Record,
    Session,
    Undo,
    ledger_directory,
    save_record,
)
from fabci.execution.locks import claim
from fabci.execution.process_tree import is_alive
from fabci.execution.signals import POLL
from fabci.model.errors import FabciError, InfrastructureError, explain

_TO_WRITE = 60.0


@dataclass(frozen=True)
class Step:
    text: str
    failed: bool = False


class _Versioned(msgspec.Struct):
    version: int


def clean_up(state: Path, *, dry_run: bool = False) -> Iterator[Step]:
    """Release what dead runs left. Live runs and other machines' runs are left alone."""
    for draft in () if dry_run else ledger_directory(state).glob(".*.tmp"):
        with contextlib.suppress(OSError):  # of a run that was killed as it began its ledger
            if time.time() - draft.stat().st_mtime > _TO_WRITE:
                draft.unlink()
    for path in sorted(ledger_directory(state).glob("*.json")):
        try:
            if not (reason := _reason_to_leave(record := _read(path))):
                # Its process may have written more, or kept it, just before it ended.
                reason = _reason_to_leave(record := _read(path))
        except FileNotFoundError:
            continue  # its run, or its watchdog, has just finished
        except (OSError, FabciError) as error:
            yield Step(explain(error), failed=True)
            continue
        if reason:
            yield Step(f"run {record.run}: left alone, {reason}")
        elif dry_run:
            yield from (Step(f"run {record.run}: would remove {r}") for r in record.resources)
        else:
            yield from _replay(path)


def release(path: Path) -> Iterator[Step]:
    """Replay one ledger now, even if it is kept or its process is alive. It need not exist."""
    try:
        record = _read(path)
    except FileNotFoundError:
        return
    if reason := elsewhere(record.lease):
        yield Step(f"run {record.run}: left alone, {reason}", failed=True)
    else:
        yield from _replay(path)


def withdraw(path: Path, arguments: Collection[str], check: Callable[[], None]) -> None:
    """Take from a dead run's ledger each `Undo` that has one of these among its arguments.

    If the ledger is being replayed, that ends first.
    """
    with _turn(path, check), contextlib.suppress(FileNotFoundError):
        record = _read(path)
        record.resources = [
            one
            for one in record.resources
            if not (isinstance(one, Undo) and set(arguments) & set(one.arguments))
        ]
        save_record(path, record)


def readable_records(state: Path) -> Iterator[Record]:
    for path in sorted(ledger_directory(state).glob("*.json")):
        with contextlib.suppress(OSError, FabciError):
            yield _read(path)


def is_running(record: Record) -> bool:
    """It is leased to a process of this machine that is alive."""
    lease = record.lease
    is_visible = lease.boot == Lease.of_this_process().boot and not elsewhere(lease)
    return record.kept_until is None and is_visible and is_alive(lease.pid, lease.started)


def local_time(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(seconds))


def _read(path: Path) -> Record:
    data = path.read_bytes()
    try:
        if (version := msgspec.json.decode(data, type=_Versioned).version) > VERSION:
            raise InfrastructureError(f"{path}: ledger version {version} needs a newer fabci")
        return msgspec.json.decode(data, type=Record)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InfrastructureError(f"{path}: damaged ledger ({error}). Remove it by hand") from None


def _reason_to_leave(record: Record) -> str | None:
    lease, expiry = record.lease, record.kept_until
    if reason := elsewhere(lease):
        return reason
    if expiry is not None:
        return f"it is kept until {local_time(expiry)}" if time.time() < expiry else None
    return f"it is still running (pid {lease.pid})" if is_running(record) else None


def elsewhere(lease: Lease) -> str | None:
    """Why its ledger is not this machine's to replay. None if it is."""
    here = Lease.of_this_process()
    if lease.boot != here.boot:
        return None if lease.host == here.host else f"it belongs to host {lease.host}"
    if lease.pid_namespace != here.pid_namespace:
        return "it belongs to another container"
    return None


@contextlib.contextmanager
def _turn(path: Path, check: Callable[[], None] = lambda: None) -> Iterator[None]:
    while not (holder := claim(f"ledger/{path.name}")):
        check()
        time.sleep(POLL)
    with holder:
        yield


def _replay(path: Path) -> Iterator[Step]:
    with _turn(path):
        try:
            record = _read(path)
        except FileNotFoundError:
            discard_drafts(path)
            return
        yield from _release_all(path, record)


def _release_all(path: Path, record: Record) -> Iterator[Step]:
    # Processes go first, so that nothing is still writing to the files.
    order: dict[type, int] = {Session: 0, Processes: 1}
    for resource in sorted(record.resources, key=lambda one: order.get(type(one), 2)):
        try:
            resource.release(record.lease)
        except (OSError, FabciError) as error:
            yield Step(f"run {record.run}: cannot remove {resource}: {explain(error)}", failed=True)
        else:
            record.resources.remove(resource)
            yield Step(f"run {record.run}: removed {resource}")
    discard_drafts(path)
    save_record(path, record)


if __name__ == "__main__":
    sys.exit(any([step.failed for step in _replay(Path(sys.argv[1]))]))  # noqa: C419
