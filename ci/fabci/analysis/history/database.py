"""The history's file. All that can be wrong with it becomes an `Unusable`."""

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
from fabci.results.identity import Identity, Selection, cuts_short, identify
from fabci.results.migration import with_not_run_reason

VERSION = 1
CLEAN, DIRTY, REQUEST = "clean", "dirty", "request"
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


class HistoryUnusable(Exception):
    """Always a warning, never an error."""


class HistoryDamaged(HistoryUnusable):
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
        raise HistoryDamaged(path, "it is not a history of fabci's")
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
            db.execute(f"PRAGMA application_id = {_APPLICATION}")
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
_CASES = (
    "SELECT name, outcome, reason, infrastructure, flaky, known_failure, measurements"
    " FROM cases WHERE suite = ?"
)


@dataclass(eq=False)
class SuiteRun:
    name: str
    host: str
    started: float
    kind: str
    properties: Mapping[str, str]
    hardware: str
    cases: Callable[[], Iterable[Case]]
    cases_named: Callable[[Collection[str]], Iterable[Case]]
    """Gives the cases that have one of these names, without decoding the history's others."""
    is_complete: Callable[[], bool]
    """It ran to its end, and all of its cases are here."""
    run: str
    """The task that recorded it, or the file that holds it."""
    commit: str = ""
    ci_build: str = ""
    cut_by: Callable[[], HistoryLimit | None] = lambda: None
    """Gives the limit that has kept some of its cases out of the history, if any has."""

    @functools.cached_property
    def identity(self) -> Identity:
        return identify(self.name, self.properties)

    @property
    def selection(self) -> Selection:
        return Selection.of(self.properties)

    @property
    def stamp(self) -> tuple[str, str, float]:
        """The same in every report and history that this very run has been put into."""
        return self.identity.key, self.host, self.started


def hardware_of(settings: Settings, suite: Suite) -> str:
    return suite.properties.get("hardware", settings.hardware)


def entry_of(settings: Settings, suite: Suite, file: str = "") -> SuiteRun:
    return SuiteRun(
        *(suite.name, suite.host, suite.started, suite.kind, suite.properties),
        hardware=hardware_of(settings, suite),
        cases=lambda: suite.cases,
        cases_named=lambda names: (case for case in suite.cases if case.name in names),
        is_complete=lambda: not any(map(cuts_short, suite.cases)),
        run=file,
    )


def of_branch(db: sqlite3.Connection, branch: str, key: str, project: str | None) -> list[SuiteRun]:
    """The runs of one suite that speak for a branch, the latest first."""
    where = "branch = ? AND key = ? AND project = coalesce(?, project)"
    return _select(db, where, branch, key, project)


def of_run(db: sqlite3.Connection, branch: str, run: str) -> list[SuiteRun]:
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
    if suite["whole"]:
        return None
    if (limit := decode_properties(suite["properties"]).get(CUT_BY)) is not None:
        return HistoryLimit(limit) if limit else None
    # An earlier fabci did not name the limit. It applied unless a case says why the run is partial.
    return None if any(map(cuts_short, _cases(db, suite["id"]))) else HistoryLimit.MOST_CASES


def _cases_named(db: sqlite3.Connection, suite: int, names: Collection[str]) -> Iterator[Case]:
    db.create_function("is_named", 1, names.__contains__)
    return _decode(db.execute(f"{_CASES} AND is_named(name)", [suite]).fetchall())


def _cases(db: sqlite3.Connection, suite: int) -> Iterator[Case]:
    # The rows are fetched at once, since writers wait for as long as a query is open.
    return _decode(db.execute(_CASES, [suite]).fetchall())


def _decode(rows: Iterable[tuple[str, str, str, int, int, str, str | None]]) -> Iterator[Case]:
    for name, outcome, reason, infrastructure, flaky, known_failure, measured in rows:
        case = Case(
            name,
            Outcome(outcome),
            reason or outcome,
            infrastructure=bool(infrastructure),
            known_failure=known_failure,
            measurements=_measurements(measured) if measured else [],
            flaky=bool(flaky),
        )
        yield with_not_run_reason(case) if reason else case  # this format has no column for it
