"""Remembers a program's list of tests, so that its next run need not wait for a listing.

A large program needs as long to list its tests as to start. The remembered list is only a guess.
One batch runs all that the filter selects except the other batches' tests, which shows whether the
guess was complete. If not, the tests are listed after all.
"""

import contextlib
from pathlib import Path

import msgspec

from fabci.execution.files import file_name, replace_atomically, short_digest
from fabci.logs.gtest_list import MAX_FILTER_BYTES, MAX_FILTER_TESTS, filter_for
from fabci.suites.gtest.program import GtestProgram

_SHORTEST_SECONDS = 0.1
"""A quicker listing is not worth remembering."""


class GtestListing(msgspec.Struct):
    """The tests that a program's filter selects."""

    names: list[str]
    seconds: float
    """How long the listing took, which is also how long the program needs to start."""
    program: str = ""
    """A digest of what the list is known to depend on."""


class ListingMemory:
    """The latest listing of a program on this machine. Errors in storing it are ignored."""

    def __init__(self, state: Path, key: str, program: GtestProgram) -> None:
        self._path = state / "listings" / f"{file_name(key)}.json"
        self._digest = ""
        with contextlib.suppress(OSError):
            binary = Path(program.command.argv[0]).stat()
            chosen = [program.filter, program.command.env, binary.st_mtime_ns, binary.st_size]
            self._digest = short_digest(str([program.command.argv[0], *chosen]))

    def read(self) -> GtestListing | None:
        with contextlib.suppress(OSError, msgspec.MsgspecError):
            listing = msgspec.json.decode(self._path.read_bytes(), type=GtestListing)
            return listing if listing.program == self._digest else None
        return None

    def write(self, listing: GtestListing) -> None:
        exact = ":".join(listing.names)
        is_useful = (
            listing.seconds >= _SHORTEST_SECONDS
            and len(listing.names) <= MAX_FILTER_TESTS
            and len(exact) <= MAX_FILTER_BYTES
            and exact == filter_for(listing.names)  # a wildcard could hide a new test
        )
        with contextlib.suppress(OSError, UnicodeError):
            if is_useful and self._digest:
                self._path.parent.mkdir(parents=True, exist_ok=True)
                stored = msgspec.structs.replace(listing, program=self._digest)
                replace_atomically(self._path, msgspec.json.encode(stored))
            else:
                self._path.unlink(missing_ok=True)
