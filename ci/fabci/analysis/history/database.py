"""The history's SQLite file: its schema, how it is opened, and how runs are read from it.

Whatever goes wrong with the file is raised as `HistoryUnusable`.
"""

import contextlib
import enum
import functools
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from fabci.config.settings import Settings
from fabci.model.errors import explain
from fabci.model.results import Case, Measurement, Outcome, Suite
from fabci.results.identity import CaseSelection, SuiteIdentity, identify, shows_early_stop
from fabci.results.migration import with_not_run_reason

VERSION = 1
CLEAN, DIRTY, REQUEST = "clean", "dirty", "request"
"""Values of the column `standing`. Only clean runs serve as baselines.

A dirty run tested a checkout with uncommitted changes. A request tested a pull request.
"""
_APPLICATION_ID = int.from_bytes(b"fbci", "big")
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


class HistoryUnusable(Exception):
    """The history cannot be read or written. Callers warn about this, and do not fail."""


class HistoryDamaged(HistoryUnusable):
    """The file is corrupt, or is not a history that fabci wrote."""

    def __init__(self, path: Path, why: object) -> None:
        super().__init__(f"{path} is damaged ({why}). `fabci history.prune --all` removes it")


def history_file(settings: Settings) -> Path:
    return Path(settings.state, "history.sqlite").absolute()


@contextlib.contextmanager
def opened(settings: Settings, *, create: bool = False) -> Iterator[sqlite3.Connection]:
    """Connect to the history. Without `create`, a missing file reads as an empty history.

    The database uses a rollback journal, because a write-ahead log needs shared memory, which hosts
    that mount the same state directory do not have.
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
            raise HistoryUnusable(
                f"{path} was still locked after {wait:g}s (history.wait)"
            ) from None
        signs = ("disk", "readonly", "unable to open", "locking", "permission")
        if isinstance(error, sqlite3.OperationalError) and any(s in str(error) for s in signs):
            raise HistoryUnusable(f"{path}: {error}") from None
        raise HistoryDamaged(path, error) from None
    except OSError as error:
        raise HistoryUnusable(explain(error)) from None


@contextlib.contextmanager
def writing(db: sqlite3.Connection) -> Iterator[None]:
    """Run the block as one write transaction.

    The write lock is taken first, because SQLite fails at once, and does not wait, when a
    transaction that has begun by reading finds the lock taken.
    """
    db.execute("BEGIN IMMEDIATE")
    with db:
        yield


def _is_set_up(db: sqlite3.Connection, path: Path) -> bool:
    """Return whether the tables exist. Raise if the file is foreign or of a newer version."""
    application, version, tables = db.execute(
        "SELECT *, (SELECT count(*) FROM sqlite_master)"
        " FROM pragma_application_id, pragma_user_version"
    ).fetchone()
    if tables and application != _APPLICATION_ID:
        raise HistoryDamaged(path, "it is not a history that fabci wrote")
    if version > VERSION:
        raise HistoryUnusable(
            f"{path} has format version {version}, and is left alone: upgrade fabci"
        )
    return bool(tables)


def _set_up(db: sqlite3.Connection, path: Path) -> None:
    with writing(db):
        if not _is_set_up(db, path):  # another process may have come first
            for statement in _SCHEMA.split(";"):
                db.execute(statement)
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {VERSION}")


CUT_BY = "history.cut_by"
"""The stored property that names the limit. It is empty if the run has all of its cases."""


class HistoryLimit(enum.Enum):
    """A setting that can leave a run in the history without some of its cases."""

    MOST_CASES = "history.most_cases"
    MEGABYTES = "history.megabytes"


def encode_properties(properties: Mapping[str, str], cut_by: HistoryLimit | None) -> str:
    """Return a suite's properties as the history stores them."""
    return msgspec.json.encode({**properties, CUT_BY: cut_by.value if cut_by else ""}).decode()


decode_properties = msgspec.json.Decoder(dict[str, str]).decode


_measurements = msgspec.json.Decoder(list[Measurement]).decode
_CaseRow = tuple[str, str, str, float | None, int, int, str, str | None]
_CASES = (
    "SELECT name, outcome, reason, duration, infrastructure, flaky, known_failure, measurements"
    " FROM cases WHERE suite = ?"
)


@dataclass(eq=False)
class SuiteRun:
    """One run of one suite, in the same form whether it comes from the history or a report.

    The cases are behind functions, so that only those that are needed are read from the history.
    """

    name: str
    host: str
    started: float
    kind: str
    properties: Mapping[str, str]
    hardware: str
    cases: Callable[[], Iterable[Case]]
    cases_named: Callable[[Collection[str]], Iterable[Case]]
    """Returns the cases that have one of the given names, without decoding the others."""
    is_complete: Callable[[], bool]
    """Returns whether the suite ran to its end and all of its cases are here."""
    run: str
    """The id of the task that recorded it, or the path of the file that holds it."""
    commit: str = ""
    ci_build: str = ""
    cut_by: Callable[[], HistoryLimit | None] = lambda: None
    """Returns the limit that has kept some of its cases out of the history, or None."""

    @functools.cached_property
    def identity(self) -> SuiteIdentity:
        return identify(self.name, self.properties)

    @property
    def selection(self) -> CaseSelection:
        return CaseSelection.of(self.properties)

    @property
    def unique_id(self) -> tuple[str, str, float]:
        """A value that is the same in every report and history that holds this very run."""
        return self.identity.key, self.host, self.started


def hardware_of(settings: Settings, suite: Suite) -> str:
    return suite.properties.get("hardware", settings.hardware)


def suite_run_of(settings: Settings, suite: Suite, file: str = "") -> SuiteRun:
    """Wrap a suite of a report. `file` is the report's path, if it is a baseline."""
    return SuiteRun(
        *(suite.name, suite.host, suite.started, suite.kind, suite.properties),
        hardware=hardware_of(settings, suite),
        cases=lambda: suite.cases,
        cases_named=lambda names: (case for case in suite.cases if case.name in names),
        is_complete=lambda: not any(map(shows_early_stop, suite.cases)),
        run=file,
    )


def runs_on_branch(
    db: sqlite3.Connection, branch: str, key: str, project: str | None
) -> list[SuiteRun]:
    """Return a suite's clean runs on a branch, latest first. `project` None matches any."""
    where = "branch = ? AND key = ? AND project = coalesce(?, project)"
    return _select(db, where, branch, key, project)


def runs_of_task(db: sqlite3.Connection, branch: str, run: str) -> list[SuiteRun]:
    """Return the clean runs of all suites that one task recorded, latest first."""
    return _select(db, "branch = ? AND run = ?", branch, run)


def _select(db: sqlite3.Connection, where: str, *values: str | None) -> list[SuiteRun]:
    cursor = db.cursor()
    cursor.row_factory = sqlite3.Row
    query = f"SELECT * FROM suites WHERE {where} AND standing = ? ORDER BY started DESC"
    return [
        SuiteRun(
            *(row["name"], row["host"], row["started"], row["kind"]),
            properties=decode_properties(row["properties"]),
            hardware=row["hardware"],
            cases=functools.partial(_cases, db, row["id"]),
            cases_named=functools.partial(_cases_named, db, row["id"]),
            is_complete=functools.partial(bool, row["whole"]),
            run=row["run"],
            commit=row["revision"],
            ci_build=row["ci_build"],
            cut_by=functools.partial(_cut_by, db, row),
        )
        for row in cursor.execute(query, [*values, CLEAN])
    ]


def _cut_by(db: sqlite3.Connection, suite: sqlite3.Row) -> HistoryLimit | None:
    """Return the limit that has kept some of a stored suite's cases out, or None."""
    if suite["whole"]:
        return None
    if (limit := decode_properties(suite["properties"]).get(CUT_BY)) is not None:
        return HistoryLimit(limit) if limit else None
    # Earlier versions of fabci did not store the limit. Unless one of the cases explains why the
    # run is incomplete, history.most_cases must have cut it.
    return None if any(map(shows_early_stop, _cases(db, suite["id"]))) else HistoryLimit.MOST_CASES


def _cases_named(db: sqlite3.Connection, suite: int, names: Collection[str]) -> Iterator[Case]:
    db.create_function("is_named", 1, names.__contains__)
    return _decode(db.execute(f"{_CASES} AND is_named(name)", [suite]).fetchall())


def _cases(db: sqlite3.Connection, suite: int) -> Iterator[Case]:
    # The rows are fetched at once, since writers wait for as long as a query is open.
    return _decode(db.execute(_CASES, [suite]).fetchall())


def cases_of_run(db: sqlite3.Connection, suite: int, most: int) -> Iterator[Case]:
    """Return the first `most` cases of the stored suite with this id."""
    return _decode(db.execute(f"{_CASES} LIMIT ?", [suite, most]).fetchall())


def _decode(rows: Iterable[_CaseRow]) -> Iterator[Case]:
    for name, outcome, reason, duration, infrastructure, flaky, known_failure, measured in rows:
        case = Case(
            name,
            Outcome(outcome),
            reason or outcome,
            duration=duration or 0.0,
            infrastructure=bool(infrastructure),
            known_failure=known_failure,
            measurements=_measurements(measured) if measured else [],
            flaky=bool(flaky),
        )
        # The history has no column for why a case did not run, so that is read from its reason.
        yield with_not_run_reason(case) if reason else case
