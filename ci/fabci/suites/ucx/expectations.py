"""How a test must end, and what its output must show."""

import dataclasses
import re
from collections.abc import Callable
from pathlib import Path

from fabci.model.commands import Expect, Side, Test, Verdict
from fabci.model.results import Outcome
from fabci.model.text import printable

Review = Callable[[Path, Verdict], Verdict]


def expecting(test: Test, /, **by_role: Expect) -> Test:
    """A side that may be ended by a signal leaves no core."""

    def expect(side: Side) -> Side:
        command = dataclasses.replace(side.command, may_dump_core=False)
        return dataclasses.replace(side, command=command, expect=by_role[side.role])

    sides = [expect(side) if side.role in by_role else side for side in test.sides]
    return dataclasses.replace(test, sides=sides)


def shows(*patterns: str) -> Review:
    """The output must have a line for each of these."""

    def review(log: Path, verdict: Verdict) -> Verdict:
        lacking = [pattern for pattern in patterns if _line_matching(log, pattern) is None]
        if verdict.outcome is Outcome.PASSED and lacking:
            return Verdict(Outcome.FAILED, f'no line of the output matches "{lacking[0]}"')
        return verdict

    return review


def never_shows(pattern: str, meaning: str) -> Review:
    def review(log: Path, verdict: Verdict) -> Verdict:
        if verdict.outcome is Outcome.PASSED and (line := _line_matching(log, pattern)):
            return Verdict(Outcome.FAILED, f"{meaning}: {line}")
        return verdict

    return review


def _line_matching(log: Path, pattern: str) -> str | None:
    with log.open(encoding="utf-8", errors="replace") as lines:
        return next(
            (line.strip() for line in map(printable, lines) if re.search(pattern, line)), None
        )
