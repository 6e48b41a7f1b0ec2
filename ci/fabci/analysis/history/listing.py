"""The tables of the flakiest and the slowest tests in the history."""

import heapq
import re
import sqlite3
import statistics
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from fabci.analysis.history.database import CUT_BY, decode_properties, opened
from fabci.config.settings import Settings
from fabci.model.results import TESTS, WHOLE_SUITE
from fabci.reports.summary import format_duration

_NO_RESULTS = "the history has no such results"
_SUITES = """
WHERE kind = :tests AND started >= :since AND wanted(key, suites.name)
    AND (:branch IS NULL OR branch = :branch AND standing != 'request')
    AND project = coalesce(:project, project)
"""
_RUNS = f"""
FROM suites JOIN cases ON suite = id {_SUITES}
    AND NOT infrastructure AND instr(cases.name, :whole) != 1
"""
# A "flip" is a pass and a failure of one test on the same build. A pass that had earlier attempts
# and is not marked flaky is no flip: it followed a rebuild, or a machine's recovery.
_FLAKY = f"""
SELECT key, name, sum(retried), sum(flips), sum(runs), max(last) FROM (
    SELECT key, cases.name, count(*) AS runs, sum(flaky) AS retried,
        CASE WHEN build = '' THEN 0 ELSE min(
            sum(outcome = 'passed' AND attempts = 1), sum(outcome != 'passed' AND NOT flaky)
        ) END AS flips,
        max(CASE WHEN flaky OR outcome != 'passed' THEN started END) AS last
    {_RUNS} AND (outcome != 'skipped' OR known_failure != '')
    GROUP BY key, cases.name, job, hardware, build
) GROUP BY key, name HAVING sum(retried + flips)
ORDER BY 1.0 * sum(retried + flips) / sum(runs) DESC, sum(runs) DESC, key, name LIMIT :limit
"""
_DURATIONS = f"""
SELECT key, cases.name, group_concat(duration)
{_RUNS} AND outcome = 'passed' AND duration > 0 AND instr(properties, '"scheduler":') = 0
GROUP BY key, cases.name
"""


@dataclass(frozen=True)
class HistoryQuery:
    """Which runs a table is made from, and how many rows it has."""

    limit: int
    window: float
    """How far to look back, in seconds."""
    branch: str | None
    suite: re.Pattern[str] | None


def flakiest(settings: Settings, query: HistoryQuery) -> list[str]:
    """Return a table of the tests that pass on a retry, or both pass and fail on one build."""
    with opened(settings) as db:
        found = _execute(db, _FLAKY, settings, query).fetchall()
        (count,) = _execute(db, f"SELECT count(*) {_RUNS}", settings, query).fetchone()
    rows = [
        (f"{(retried + flips) / runs:.0%}", retried, flips, runs, day(last), f"{key}: {name}")
        for key, name, retried, flips, runs, last in found
    ]
    if not rows:
        return [f"no flaky test among {count} results" if count else _NO_RESULTS]
    return list(_table(("RATE", "ON RETRY", "FLIPS", "RUNS", "LAST FAILED", "TEST"), rows))


def slowest(settings: Settings, query: HistoryQuery) -> list[str]:
    """Return the lines of a table of the tests with the longest median duration.

    Only passes count, because the duration of a failure is often just the time limit.
    """

    def columns(key: str, name: str, listed: str) -> tuple[float, float, int, str]:
        durations = list(map(float, listed.split(",")))
        return statistics.median(durations), max(durations), len(durations), f"{key}: {name}"

    with opened(settings) as db:
        every = (columns(*row) for row in _execute(db, _DURATIONS, settings, query))
        found = heapq.nlargest(query.limit, every)
    rows = [
        (format_duration(median), format_duration(most), runs, test)
        for median, most, runs, test in found
    ]
    return list(_table(("MEDIAN", "LONGEST", "RUNS", "TEST"), rows)) if rows else [_NO_RESULTS]


def truncation_warnings(settings: Settings, query: HistoryQuery) -> list[str]:
    """Return a warning for each limit that has dropped cases from the runs that match the query."""
    with opened(settings) as db:
        rows = _execute(
            db, f"SELECT properties FROM suites {_SUITES} AND NOT whole", settings, query
        )
        limits = Counter(decode_properties(properties).get(CUT_BY) for (properties,) in rows)
    return [
        f"{limit} has left out cases of {count} of these runs"
        for limit, count in limits.items()
        if limit
    ]


def day(moment: float) -> str:
    """Format a Unix time as a local date."""
    return time.strftime("%Y-%m-%d", time.localtime(moment))


def _execute(
    db: sqlite3.Connection, text: str, settings: Settings, query: HistoryQuery
) -> sqlite3.Cursor:
    def wanted(*names: str) -> bool:
        return not query.suite or any(map(query.suite.search, names))

    db.create_function("wanted", 2, wanted, deterministic=True)
    values = {"tests": TESTS, "whole": WHOLE_SUITE, "project": settings.history.project}
    since = time.time() - query.window
    return db.execute(
        text, {**values, "since": since, "branch": query.branch, "limit": query.limit}
    )


def _table(head: Sequence[str], rows: Sequence[Sequence[object]]) -> Iterator[str]:
    texts = [list(map(str, row)) for row in (head, *rows)]
    widths = [max(map(len, column)) for column in zip(*texts, strict=True)]
    for *columns, name in texts:
        yield "  ".join([*map(str.rjust, columns, widths), name])
