"""Reads the latest runs of a report's suites from the history, for the HTML report."""

import re
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from fabci.analysis.history import database
from fabci.analysis.history.database import DIRTY, REQUEST, HistoryUnusable, decode_properties
from fabci.analysis.history.recording import project_of
from fabci.config.settings import Settings
from fabci.model.results import COMPARISON, Suite, tally
from fabci.reports.recent_runs import MOST_RUNS, EarlierRun, RecentRuns
from fabci.results.axes import axes_of
from fabci.results.identity import identify
from fabci.suites.naming import PROGRAM

# Every task renders the report, so these bound the time that a long history adds to it.
_MOST_SUITES, _MOST_CASES, _LONGEST_WAIT = 20_000, 30_000, 0.5
_DIGEST = re.compile(r"-[0-9a-f]{6}(?=[-)])")


def recent_runs(settings: Settings, suites: Sequence[Suite]) -> RecentRuns:
    """Return the earlier runs of the suites, with those of failing suites first.

    A history that cannot be read gives none. Recording the run warns about that.
    """
    wait = min(settings.history.wait, _LONGEST_WAIT)
    settings = replace(settings, history=replace(settings.history, wait=wait))
    wanted = [suite for suite in suites if suite.kind != COMPARISON]
    found, left = {}, _MOST_CASES
    try:
        with database.opened(settings) as db:
            by_key = defaultdict(list)
            latest = "SELECT id, key FROM suites WHERE standing != ? ORDER BY id DESC LIMIT ?"
            for number, key in db.execute(latest, [REQUEST, _MOST_SUITES]).fetchall():
                by_key[_DIGEST.sub("", key)].append(number)
            for suite in sorted(wanted, key=lambda suite: not tally(suite.cases).bad):
                identity, runs = identify(suite.name, suite.properties), list[EarlierRun]()
                for row in _runs_like(db, settings, suite, by_key[_DIGEST.sub("", identity.key)]):
                    # A test may have been in any of the shards.
                    if len(runs) == MOST_RUNS * identity.nworkers or left <= 0:
                        break
                    cases = list(database.cases_of_run(db, row["id"], most=left))
                    left -= len(cases) + sum(len(case.measurements) for case in cases) // 10
                    origin = row["revision"], row["branch"], row["standing"] == DIRTY
                    runs.append(EarlierRun(row["started"], *origin, cases))
                if runs:
                    found[suite.name] = sorted(runs, key=lambda run: run.started)
    except HistoryUnusable:
        return {}
    return found


def _runs_like(
    db: sqlite3.Connection, settings: Settings, suite: Suite, candidates: Sequence[int]
) -> Iterator[sqlite3.Row]:
    """Yield the candidates that ran this suite before, in the same cell on the same hardware."""
    identity, cursor = identify(suite.name, suite.properties), db.cursor()
    cursor.row_factory = sqlite3.Row
    own = _suite_identity(identity.key, suite.properties)
    for number in candidates:
        row = cursor.execute(
            "SELECT * FROM suites WHERE id = ? AND started < ? AND project = ? AND hardware = ?",
            [
                *(number, suite.started, project_of(settings, suite)),
                database.hardware_of(settings, suite),
            ],
        ).fetchone()
        if not row or (row["job"] and identity.job and row["job"] != identity.job):
            continue
        if _suite_identity(row["key"], decode_properties(row["properties"])) == own:
            yield row


def _suite_identity(key: str, properties: Mapping[str, str]) -> tuple[object, ...]:
    """Return a value that is equal for two runs of one suite.

    The digest of a program covers its path, which changes with each build in the cache. So a suite
    that is in a cell is known by that cell, and only the others by their program.
    """
    digest = properties.get(PROGRAM, "")
    plain = key.replace(f"-{digest}", "") if digest else key
    return plain, properties.get("variant"), axes_of(properties) or digest
