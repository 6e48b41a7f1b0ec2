"""Asks a googletest program for its tests, and refuses an answer that may lack some."""

import contextlib
import os
from pathlib import Path

from fabci.execution.host import Host
from fabci.logs.gtest_list import UnreadableListing, listed_tests, tests_in_json
from fabci.model.errors import FabciError
from fabci.model.text import excerpt, printable
from fabci.suites.gtest.program import Program

_SHORTEST_LIMIT = 60.0
"""Seconds that a listing gets at least, however short the limit of a test is."""


def list_tests(host: Host, program: Program, log: Path) -> list[str]:
    """Return the full names of the tests that the program's filter selects.

    Since version 1.8.1, googletest also writes the listing to a file, where the program's other
    output cannot spoil it. For a program that writes none, the printed listing is all there is.
    """
    with host.scratch() as scratch:
        file = scratch / "tests.json"
        ended = host.run(program.listing(file), log, max(program.timeout, _SHORTEST_LIMIT))
        if ended.status or ended.stopped:
            raise FabciError(f"listing the tests ended with {ended}\n{excerpt(log)}".rstrip())
        written = _content(host, file)
    try:
        if written is None:
            return _printed_tests(log)
        names = tests_in_json(written)
    except UnreadableListing as problem:
        raise FabciError(
            f"cannot tell which tests the program has: {problem}. Keep the program from printing "
            f"anything else under --gtest_list_tests, or end that output with a newline\n"
            f"{excerpt(log)}".rstrip()
        ) from None
    # A script that starts several programs prints all their tests, but the file has the last one's.
    with contextlib.suppress(UnreadableListing):
        return max(names, _printed_tests(log), key=len)
    return names


def _printed_tests(log: Path) -> list[str]:
    with log.open(encoding="utf-8", errors="replace") as lines:
        return listed_tests(map(printable, lines))


def _content(host: Host, file: Path) -> bytes | None:
    """Return None if the host has no such file."""
    if not host.name:
        return file.read_bytes() if file.exists() else None
    text = host.ask("cat", file)
    return None if text is None else os.fsencode(text)
