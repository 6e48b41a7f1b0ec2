"""Keep fleets in the ledger, so that they are removed even if fabci is killed.

Ledgers name this module, and the watchdog and `cleanup` run it with `-m` to remove a fleet, so it
must keep its name.
"""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec.structs import replace

from fabci.cloud import fleet as fleets
from fabci.cloud.api import Clock
from fabci.cloud.fleet import Fleet
from fabci.cloud.removal import remove_all
from fabci.execution.cleanup import foreign_owner, is_running, readable_ledgers
from fabci.execution.ledger import CleanupCommand, Ledger, LedgerFile
from fabci.model.errors import FabciError, explain

_MODULE = "fabci.cloud.recovery"
_CREDENTIAL_VARIABLES = (
    *("AWS_PROFILE", "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE"),
    "AWS_EC2_METADATA_DISABLED",
)


def ledger_entry_for(path: Path, fleet: Fleet) -> CleanupCommand:
    """Return a ledger entry that removes a fleet.

    It holds a copy of the fleet, in case the output directory is gone by then.
    """
    copy = msgspec.json.encode(replace(fleet, settings={})).decode()
    env = {name: os.environ[name] for name in _CREDENTIAL_VARIABLES if name in os.environ}
    what = f"what is tagged fabci:run={fleet.id} in EC2"
    return CleanupCommand(what, _MODULE, (str(path.absolute()), copy), env)


def add_to_ledger(state: Path, path: Path, fleet: Fleet, *, is_kept: bool) -> None:
    """Give a fleet its own ledger, until it expires if `is_kept`, or until this process ends."""
    if fleet.is_empty:
        remove_from_ledger(state, fleet)
    else:
        _ledger(state, fleet, fleet.expires if is_kept else None).add(ledger_entry_for(path, fleet))


def remove_from_ledger(state: Path, fleet: Fleet) -> None:
    _ledger(state, fleet).path.unlink(missing_ok=True)


def _ledger(state: Path, fleet: Fleet, kept_until: float | None = None) -> Ledger:
    return Ledger(state, f"ec2-{fleet.id}", kept_until)


def in_ledgers(state: Path, path: Path | None = None) -> Iterator[tuple[Fleet, int | None]]:
    """Yield each fleet in a ledger, with the pid of the live process that holds it, or None.

    With `path`, yield only the fleets that are stored in that file.
    """
    for record, written_to, fleet in _entries(state):
        if not path or os.path.realpath(written_to) == os.path.realpath(path):
            yield fleet, record.lease.pid if is_running(record) else None


def run_tags_in_ledgers(state: Path, now: float) -> set[str]:
    """Return the run tags of the fleets that a ledger is responsible for.

    The ledger of another machine is responsible only until its fleet expires.
    """
    return {
        fleet.id
        for record, _, fleet in _entries(state)
        if now < fleet.expires or not foreign_owner(record.lease)
    }


def _entries(state: Path) -> Iterator[tuple[LedgerFile, str, Fleet]]:
    for record in readable_ledgers(state):
        for entry in record.resources:
            if isinstance(entry, CleanupCommand) and entry.module == _MODULE:
                path, copy = entry.arguments[:2]
                yield record, path, msgspec.json.decode(copy, type=Fleet)


def recover(path: Path, copy: Fleet, clock: Clock) -> None:
    """Remove a fleet, going by its file if that still describes it, and otherwise by `copy`."""
    with fleets.locked(path, clock):
        stored = None
        with contextlib.suppress(FabciError, OSError):
            stored = fleets.load(path)
        fleet = stored if stored and stored.id == copy.id else copy
        try:
            if not fleet.is_empty:
                remove_all(fleet.connect(clock), fleet)
        finally:
            if fleet is stored:
                with contextlib.suppress(OSError):
                    fleets.save(path, fleet)


if __name__ == "__main__":
    try:
        recover(Path(sys.argv[1]), msgspec.json.decode(sys.argv[2], type=Fleet), Clock())
    except (FabciError, OSError) as _problem:
        sys.exit(explain(_problem))
