"""Remove old runs from the history: after every task, and for `history.prune`."""

import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fabci.analysis.history.database import (
    CLEAN,
    HistoryDamaged,
    HistoryLimit,
    decode_properties,
    encode_properties,
    history_file,
    opened,
    writing,
)
from fabci.config.settings import History, Settings
from fabci.model.text import first_few
from fabci.results.identity import CaseSelection, identify

_SHRINK_TO = 0.9
"""A full history shrinks to this fraction of its limit, so that few runs have to shrink it."""
_MOST_NAMED = 3


class _StoredRun(NamedTuple):
    id: int
    started: float
    label: str
    """The suite and its branch, for messages."""
    properties: dict[str, str]
    is_complete: bool
    is_baseline: bool
    """Whether `compare` may still read it, because no later run on its branch replaces it."""


def trim(db: sqlite3.Connection, options: History) -> list[str]:
    """Keep the history within its age and size limits. Return warnings about lost baselines."""
    oldest, most_bytes = time.time() - options.keep, options.megabytes << 20
    expired = _baselines_older_than(db, oldest)
    db.execute("DELETE FROM suites WHERE started < ?", [oldest])
    emptied = _shrink(db, most_bytes * _SHRINK_TO) if _used_bytes(db) > most_bytes else []
    losses = {"history.keep": expired, HistoryLimit.MEGABYTES.value: emptied}
    return [_warning(setting, runs) for setting, runs in losses.items() if runs]


def _baselines_older_than(db: sqlite3.Connection, moment: float) -> list[_StoredRun]:
    """Return the baselines that started before `moment`.

    Every task calls this, so it reads only the suites that have such an old run.
    """
    those = "(branch, key) IN (SELECT branch, key FROM suites WHERE started < ?)"
    runs = _stored_runs(db, those, moment)
    return [run for run in runs if run.is_baseline and run.started < moment]


def _shrink(db: sqlite3.Connection, most_bytes: float) -> list[_StoredRun]:
    """Remove the oldest runs, and baselines last of all. Return the baselines that were emptied.

    A baseline loses only its cases. Its row stays, so that `compare` can say why they are missing.
    """
    emptied = []
    runs = _stored_runs(db)
    for run in sorted(
        runs, key=lambda r: (r.is_baseline, r.is_baseline and r.is_complete, r.started)
    ):
        if _used_bytes(db) <= most_bytes:
            break
        if not run.is_baseline:
            db.execute("DELETE FROM suites WHERE id = ?", [run.id])
        elif db.execute("DELETE FROM cases WHERE suite = ?", [run.id]).rowcount:
            marked = encode_properties(run.properties, HistoryLimit.MEGABYTES)
            db.execute("UPDATE suites SET whole = 0, properties = ? WHERE id = ?", [marked, run.id])
            emptied.append(run)
    return emptied


def _stored_runs(
    db: sqlite3.Connection, where: str = "TRUE", *values: float
) -> Iterator[_StoredRun]:
    """Yield the runs of suites, the latest first."""
    # For each suite and selection of its tests, the latest task that recorded all of them.
    latest: dict[tuple[object, ...], str] = {}
    cursor = db.cursor()
    cursor.row_factory = sqlite3.Row
    for row in cursor.execute(f"SELECT * FROM suites WHERE {where} ORDER BY started DESC", values):
        properties, task = decode_properties(row["properties"]), row["run"]
        identity, selection = identify(row["name"], properties), CaseSelection.of(properties)
        columns = ("project", "branch", "key", "job", "hardware")
        suite = (*(row[column] for column in columns), identity.worker, identity.nworkers)
        is_replaced = any(
            latest.get((suite, s), task) != task for s in (selection, CaseSelection())
        )
        is_baseline = row["standing"] == CLEAN and bool(row["branch"]) and not is_replaced
        if is_baseline and row["whole"]:
            latest[suite, selection] = task
        label = f"{row['name']} on {row['branch']}"
        yield _StoredRun(row["id"], row["started"], label, properties, row["whole"], is_baseline)


def _warning(setting: str, runs: Sequence[_StoredRun]) -> str:
    labels = list(dict.fromkeys(run.label for run in runs))
    return (
        f"{setting} has removed the baseline of {first_few(labels, _MOST_NAMED)} from the history"
    )


def prune(settings: Settings, older_than: float | None, *, dry_run: bool) -> str:
    """Remove the runs that are older than `older_than` seconds, and return a line that says so.

    With None, remove every run, or the whole file if it is damaged.
    """
    path, verb = history_file(settings), "would remove" if dry_run else "removed"
    before = [float("inf") if older_than is None else time.time() - older_than]
    try:
        with opened(settings) as db:
            if older_than is None and (found := _integrity_problem(db)):
                raise HistoryDamaged(path, found)
            count = "SELECT count(*), total(started < ?) FROM suites"
            total, old = db.execute(count, before).fetchone()
            if not dry_run:
                with writing(db):
                    db.execute("DELETE FROM suites WHERE started < ?", before)
                db.execute("VACUUM")
    except HistoryDamaged:
        if older_than is not None:
            raise
        for one in () if dry_run else (Path(f"{path}-journal"), path):
            one.unlink(missing_ok=True)
        return f"{verb} the damaged {path}"
    return f"{verb} {old:.0f} of {total} runs of suites from {path}"


def _integrity_problem(db: sqlite3.Connection) -> str:
    """Return what SQLite's own check finds wrong with the file, or an empty string."""
    db.execute("SELECT 1 FROM cases LIMIT 0")
    (answer,) = db.execute("PRAGMA quick_check(1)").fetchone()
    return "" if answer == "ok" else str(answer)


def _used_bytes(db: sqlite3.Connection) -> int:
    pages, free, size = (
        int(db.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * size
