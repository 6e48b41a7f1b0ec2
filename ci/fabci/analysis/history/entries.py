"""Runs of suites, in one form whether they come from the history or from a report."""

import functools
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass

import msgspec

from fabci.analysis.history.limits import CUT_BY, Limit, decode_properties
from fabci.analysis.history.origin import CLEAN, hardware_of
from fabci.config.settings import Settings
from fabci.model.results import Case, Measurement, Outcome, Suite
from fabci.results.identity import Identity, Selection, cuts_short, identify
from fabci.results.migration import with_not_run_reason

_measurements = msgspec.json.Decoder(list[Measurement]).decode
_CASES = (
    "SELECT name, outcome, reason, infrastructure, flaky, known_failure, measurements"
    " FROM cases WHERE suite = ?"
)


@dataclass(eq=False)
class Entry:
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
    cut_by: Callable[[], Limit | None] = lambda: None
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


def entry_of(settings: Settings, suite: Suite, file: str = "") -> Entry:
    return Entry(
        *(suite.name, suite.host, suite.started, suite.kind, suite.properties),
        hardware=hardware_of(settings, suite),
        cases=lambda: suite.cases,
        cases_named=lambda names: (case for case in suite.cases if case.name in names),
        is_complete=lambda: not any(map(cuts_short, suite.cases)),
        run=file,
    )


def of_branch(db: sqlite3.Connection, branch: str, key: str, project: str | None) -> list[Entry]:
    """The runs of one suite that speak for a branch, the latest first."""
    where = "branch = ? AND key = ? AND project = coalesce(?, project)"
    return _select(db, where, branch, key, project)


def of_run(db: sqlite3.Connection, branch: str, run: str) -> list[Entry]:
    return _select(db, "branch = ? AND run = ?", branch, run)


def _select(db: sqlite3.Connection, where: str, *values: str | None) -> list[Entry]:
    cursor = db.cursor()
    cursor.row_factory = sqlite3.Row
    query = f"SELECT * FROM suites WHERE {where} AND standing = ? ORDER BY started DESC"
    return [
        Entry(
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


def _cut_by(db: sqlite3.Connection, suite: sqlite3.Row) -> Limit | None:
    if suite["whole"]:
        return None
    if (limit := decode_properties(suite["properties"]).get(CUT_BY)) is not None:
        return Limit(limit) if limit else None
    # An earlier fabci did not name the limit. It applied unless a case says why the run is partial.
    return None if any(map(cuts_short, _cases(db, suite["id"]))) else Limit.MOST_CASES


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
