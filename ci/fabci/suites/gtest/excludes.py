"""Finds the negative patterns of a user's googletest filter that match no test."""

import dataclasses
from pathlib import Path

from fabci.context.context import Context
from fabci.logs.gtest_list import matches
from fabci.suites.excludes import note_patterns
from fabci.suites.gtest.program import GtestProgram, list_tests


def check_negative_patterns(context: Context, program: GtestProgram, log: Path) -> None:
    """List the tests that the patterns after the filter's `-` match, and warn of unused ones."""
    if not (
        negative := [one for one in (program.filter or "").partition("-")[2].split(":") if one]
    ):
        return
    excluded = dataclasses.replace(program, filter=":".join(negative))
    names = list_tests(context.hosts[0], excluded, log)
    unused = [one for one in negative if not any(matches(name, one) for name in names)]
    note_patterns(context, [f'"{one}"' for one in unused])
