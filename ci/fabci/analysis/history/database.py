"""The history's file. All that can be wrong with it becomes an `Unusable`."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec

from fabci.config.settings import Settings
from fabci.model.errors import explain

VERSION = 1
_APPLICATION = int.from_bytes(b"fbci", "big")
_SCHEMA = """
CREATE TABLE suites (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    started REAL NOT NULL, name TEXT NOT NULL, host TEXT NOT NULL,
    branch TEXT NOT NULL, revision TEXT NOT NULL, standing TEXT NOT NULL,
    project TEXT NOT NULL, hardware TEXT NOT NULL, key TEXT NOT NULL, job TEXT NOT NULL,
    kind TEXT NOT NULL, build TEXT NOT NULL, run TEXT NOT NULL, ci_build TEXT NOT NULL,
    properties TEXT NOT NULL, whole INTEGER NOT NULL,
    UNIQUE (started, name, host)
);
CREATE INDEX suites_of_branch ON suites (branch, key);
CREATE TABLE cases (
    suite INTEGER NOT NULL REFERENCES suites ON DELETE CASCADE, position INTEGER NOT NULL,
    name TEXT NOT NULL, outcome TEXT NOT NULL, reason TEXT NOT NULL, duration REAL,
    infrastructure INTEGER NOT NULL, flaky INTEGER NOT NULL, attempts INTEGER NOT NULL,
    known_failure TEXT NOT NULL, measurements TEXT,
    PRIMARY KEY (suite, position)
) WITHOUT ROWID
"""


class Unusable(Exception):
    """Always a warning, never an error."""


class Damaged(Unusable):
    def __init__(self, path: Path, why: object) -> None:
        super().__init__(f"{path} is damaged ({why}). `fabci history.prune --all` removes it")


def history_file(settings: Settings) -> Path:
    return Path(settings.state, "history.sqlite").absolute()


@contextlib.contextmanager
def opened(settings: Settings, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    """A history that does not exist reads as an empty one.

    It has a rollback journal, as a write-ahead log needs memory that hosts do not share.
    """
    path, wait = history_file(settings), settings.history.wait
    try:
        if create:
            path.parent.mkdir(parents=True, exist_ok=True)
        exists = create or (path.exists() and path.stat().st_size)
        name = f"{path.as_uri()}?mode={'rwc' if create else 'rw'}" if exists else ":memory:"
        connection = sqlite3.connect(name, timeout=wait, isolation_level=None, uri=True)
        with contextlib.closing(connection) as db:
            db.execute("PRAGMA foreign_keys = ON")
            db.execute("PRAGMA synchronous = NORMAL")
            if not _is_set_up(db, path):
                _set_up(db, path)
            yield db
    except (sqlite3.DatabaseError, msgspec.DecodeError, ValueError) as error:
        if "locked" in str(error):
            raise Unusable(f"{path} was still locked after {wait:g}s (history.wait)") from None
        signs = ("disk", "readonly", "unable to open", "locking", "permission")
        if isinstance(error, sqlite3.OperationalError) and any(s in str(error) for s in signs):
            raise Unusable(f"{path}: {error}") from None
        raise Damaged(path, error) from None
    except OSError as error:
        raise Unusable(explain(error)) from None


@contextlib.contextmanager
def writing(db: sqlite3.Connection) -> Iterator[None]:
    """Locks first: SQLite does not wait for a reader that turns into a writer."""
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _is_set_up(db: sqlite3.Connection, path: Path) -> bool:
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != _APPLICATION:
        raise Damaged(path, "it is not a history of fabci's")
    if version > VERSION:
        raise Unusable(f"{path} has format version {version}, and is left alone: upgrade fabci")
    return bool(tables)


def _set_up(db: sqlite3.Connection, path: Path) -> None:
    with writing(db):
        if not _is_set_up(db, path):  # another process may have come first
            for statement in _SCHEMA.split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA application_id = {_APPLICATION}")
            db.execute(f"PRAGMA user_version = {VERSION}")
