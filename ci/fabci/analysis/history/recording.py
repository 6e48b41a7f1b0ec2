"""Adds a task's suites to the history."""

import itertools
import os
import re
import sqlite3
from collections.abc import Iterator

import msgspec

from fabci.analysis.history import prune
from fabci.analysis.history.database import Unusable, opened, writing
from fabci.analysis.history.limits import Limit, encode_properties
from fabci.analysis.history.origin import CLEAN, Origin, Origins, hardware_of, project_of
from fabci.context.context import Context
from fabci.model.errors import FabciError, explain
from fabci.model.results import COMPARISON, Suite
from fabci.model.text import printable
from fabci.reports.ci_systems import ci_build
from fabci.results.identity import cuts_short, identify, is_waived

_LONGEST_REASON = 200


def record(context: Context) -> None:
    """Trouble is a warning. A suite that is there already gets its cases renewed."""
    suites = [one for one in context.report.suites if one.kind != COMPARISON and not is_waived(one)]
    if not suites:
        return
    try:
        origins = list(map(Origins(context).of, suites))
        with opened(context.settings, create=True) as db, writing(db):
            for suite, origin in zip(suites, origins, strict=True):
                _add(db, context, suite, origin)
            losses = prune.trim(db, context.settings.history)
        for loss in losses:
            context.console.warn(loss)
    except (Unusable, FabciError, OSError) as trouble:
        context.console.warn(f"this run is not in the history: {explain(trouble)}")


def _add(db: sqlite3.Connection, context: Context, suite: Suite, origin: Origin) -> None:
    def clean(text: str) -> str:
        return printable(context.supervisor.secrets.mask_name(text))

    settings, identity = context.settings, identify(suite.name, suite.properties)
    origin, most = Origin(*map(clean, origin)), settings.history.most_cases
    cut_by = Limit.MOST_CASES if len(suite.cases) > most else None
    row = {
        "started": suite.started,
        "name": suite.name,
        "host": suite.host,
        "branch": origin.branch,
        "revision": origin.commit,
        "standing": origin.standing,
        "project": clean(project_of(settings, suite)),
        "hardware": clean(hardware_of(settings, suite)),
        "key": identity.key,
        "job": identity.job,
        "kind": suite.kind,
        "build": _build(suite, origin),
        "run": context.supervisor.run_id,
        "ci_build": clean(re.sub(r" GITHUB_RUN_ATTEMPT=\d*", "", ci_build(os.environ))),
        "properties": encode_properties(suite.properties, cut_by),
        "whole": False,
    }
    known = db.execute(
        "SELECT id, branch, revision, standing FROM suites"
        " WHERE started = :started AND name = :name AND host = :host",
        row,
    ).fetchone()
    if known and Origin(*known[1:]) != origin:
        return  # tried again on other code, which says nothing about the code that it ran on
    if known:
        number = known[0]
        db.execute("DELETE FROM cases WHERE suite = ?", [number])
    else:
        insert = f"INSERT INTO suites ({', '.join(row)}) VALUES (:{', :'.join(row)})"
        number = db.execute(insert, row).lastrowid
    whole = not cut_by
    if cut_by:
        context.console.warn(
            f"the history takes only the first {most} of the {len(suite.cases)} cases of "
            f"{suite.name}. Raise {cut_by.value}, or `compare` fails against this run"
        )

    def rows() -> Iterator[tuple[object, ...]]:
        nonlocal whole
        for position, case in enumerate(itertools.islice(suite.cases, most)):
            whole = whole and not cuts_short(case)
            yield (
                *(number, position, case.name, case.outcome.value),
                case.reason[:_LONGEST_REASON].partition("\n")[0],
                *(case.duration, case.infrastructure, case.flaky, len(case.earlier) + 1),
                case.known_failure,
                msgspec.json.encode(case.measurements).decode() if case.measurements else None,
            )

    db.executemany("INSERT INTO cases VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows())
    # A pipeline that goes on must stay in one run with the suites that its jobs have added.
    db.execute(
        "UPDATE suites SET whole = :whole, run = :run, properties = :properties WHERE id = :id",
        {**row, "whole": whole, "id": number},
    )


def _build(suite: Suite, origin: Origin) -> str:
    """The same for two runs of the same code. Empty where that cannot be told."""
    prefix = suite.properties.get("prefix", "")
    if prefix and "source" in suite.properties:
        return prefix  # in the cache, where a path stands for the content
    if origin.standing != CLEAN or not origin.commit:
        return ""
    return f"{origin.commit} {prefix or suite.properties.get('binary', '')}".strip()
