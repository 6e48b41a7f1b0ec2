"""Add a task's suites to the history, each with the branch and commit that it tested."""

import itertools
import os
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec

from fabci.analysis.history import prune
from fabci.analysis.history.database import (
    CLEAN,
    DIRTY,
    REQUEST,
    HistoryLimit,
    HistoryUnusable,
    encode_properties,
    hardware_of,
    opened,
    writing,
)
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.model.errors import FabciError, explain
from fabci.model.results import COMPARISON, WRAPPED, Suite
from fabci.model.text import printable
from fabci.reports.ci_systems import branch_of, ci_build, ci_trigger, names_a_request
from fabci.results.identity import identify, is_skipped_pipeline, shows_early_stop
from fabci.results.provenance import Checkout, CheckoutCache, checkout_root

_GIT_SOURCE = re.compile(r"(.*) at (\S+) \(([0-9a-f]{12})\)", re.DOTALL)


class SuiteOrigin(NamedTuple):
    """The code that a suite tested. A branch or commit that is not known is empty."""

    branch: str = ""
    commit: str = ""
    standing: str = CLEAN
    """CLEAN, DIRTY or REQUEST, as the column of this name stores it."""


def project_of(settings: Settings, suite: Suite) -> str:
    return settings.history.project or suite.properties.get("project") or settings.project


class OriginFinder:
    """Finds the origin of suites from their properties, the settings, git and the CI system.

    It asks git about each checkout only once.
    """

    def __init__(self, context: Context) -> None:
        self._settings, self._ci = context.settings, ci_trigger(os.environ)
        # Nothing is reused from the start of the run, because a checkout may have changed since.
        self._checkouts = CheckoutCache()
        self._here = checkout_root(Path(context.settings.change.repo or Path.cwd()))
        given = {*context.invocation.flags, *context.invocation.variables}
        self._source_is_given = bool(given & {"source", "FABCI_SOURCE"})

    def of(self, suite: Suite) -> SuiteOrigin:
        """Return a suite's origin. The settings history.branch and history.commit override it.

        No setting can turn the run of a pull request into a baseline.
        """
        found, options = self._find(suite), self._settings.history
        found = found._replace(commit=options.commit or found.commit)
        if options.branch:
            standing = REQUEST if found.standing == REQUEST else CLEAN
            found = SuiteOrigin(branch_of(options.branch), found.commit, standing)
        return found._replace(standing=REQUEST) if self._ci and self._ci.is_request else found

    def _find(self, suite: Suite) -> SuiteOrigin:
        source = suite.properties.get("source", "")
        recipe = self._settings.recipes.get(suite.properties.get("project", ""))
        if found := _GIT_SOURCE.fullmatch(source):
            location, ref, commit = found.groups()
            if not (recipe and (location, ref) == (recipe.source, recipe.ref)):
                return self._of_ref(location, ref, commit)
        elif source.startswith("/") and not Path(source).is_file():
            return self._of_checkout(checkout_root(Path(source)), suite.started)
        elif source and self._source_is_given and not self._ci:
            return SuiteOrigin()
        # The suite has no source, or tests a release that the settings pin. Then the only code that
        # changes from run to run is the current checkout.
        return self._of_checkout(self._here, suite.started)

    def _of_ref(self, location: str, ref: str, commit: str) -> SuiteOrigin:
        if names_a_request(ref):
            return SuiteOrigin(ref, commit, REQUEST)
        is_unnamed = ref == "HEAD" or commit.startswith(ref[:12])
        if is_unnamed and self._ci and self._ci.commit.startswith(commit):
            return SuiteOrigin(self._ci.branch, commit)
        if ref == "HEAD" and location.startswith("/"):
            checkout = None if self._ci else self._checkout(checkout_root(Path(location)))
            is_there = checkout and checkout.commit.startswith(commit)
            return SuiteOrigin(checkout.branch if checkout and is_there else "", commit)
        return SuiteOrigin(branch_of(ref), commit)

    def _of_checkout(self, top: Path | None, started: float) -> SuiteOrigin:
        ci, checkout = self._ci, self._checkout(top)
        if not checkout:
            return SuiteOrigin(ci.branch, ci.commit[:12]) if ci else SuiteOrigin()
        is_dirty = checkout.is_modified or checkout.moved > started
        origin = SuiteOrigin(checkout.branch, checkout.commit[:12], DIRTY if is_dirty else CLEAN)
        if ci and (ci.commit.startswith(origin.commit) or (not ci.commit and top == self._here)):
            return origin._replace(branch=ci.branch)
        # A CI job that checks out other code may give its branch any name, such as a fork's `main`,
        # so that name is not trusted.
        return origin._replace(branch="") if ci and top == self._here else origin

    def _checkout(self, top: Path | None) -> Checkout | None:
        return self._checkouts.around(top) if top else None


_LONGEST_REASON = 200


def record(context: Context) -> None:
    """Add the task's suites to the history. A suite that is there already gets its cases replaced.

    Any problem with the history is only a warning.
    """
    suites = [
        one
        for one in context.report.suites
        if one.kind != COMPARISON and not is_skipped_pipeline(one) and WRAPPED not in one.properties
    ]
    if not suites:
        return
    try:
        origins = list(map(OriginFinder(context).of, suites))
        with opened(context.settings, create=True) as db, writing(db):
            for suite, origin in zip(suites, origins, strict=True):
                _add(db, context, suite, origin)
            losses = prune.trim(db, context.settings.history)
        for loss in losses:
            context.console.warn(loss)
    except (HistoryUnusable, FabciError, OSError) as error:
        context.console.warn(f"this run is not in the history: {explain(error)}")


def _add(db: sqlite3.Connection, context: Context, suite: Suite, origin: SuiteOrigin) -> None:
    """Insert one suite with its cases, or replace the cases of its earlier attempt."""

    def clean(text: str) -> str:
        return printable(context.supervisor.secrets.mask_name(text))

    settings, identity = context.settings, identify(suite.name, suite.properties)
    origin, most = SuiteOrigin(*map(clean, origin)), settings.history.most_cases
    cut_by = HistoryLimit.MOST_CASES if len(suite.cases) > most else None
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
        "build": _build_id(suite, origin),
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
    if known and SuiteOrigin(*known[1:]) != origin:
        return  # This is a retry on other code. It says nothing about the code of the stored run.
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
            whole = whole and not shows_early_stop(case)
            yield (
                *(number, position, case.name, case.outcome.value),
                case.reason[:_LONGEST_REASON].partition("\n")[0],
                *(case.duration, case.infrastructure, case.flaky, len(case.earlier) + 1),
                case.known_failure,
                msgspec.json.encode(case.measurements).decode() if case.measurements else None,
            )

    db.executemany("INSERT INTO cases VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", rows())
    # When a pipeline is resumed, its suite must get the same `run` as the suites that its jobs add.
    db.execute(
        "UPDATE suites SET whole = :whole, run = :run, properties = :properties WHERE id = :id",
        {**row, "whole": whole, "id": number},
    )


def _build_id(suite: Suite, origin: SuiteOrigin) -> str:
    """Return a value that is equal for two runs of the same code, or "" if that is not known."""
    prefix = suite.properties.get("prefix", "")
    if prefix and "source" in suite.properties:
        return prefix  # A prefix in the build cache is named after the content of the build.
    if origin.standing != CLEAN or not origin.commit:
        return ""
    return f"{origin.commit} {prefix or suite.properties.get('binary', '')}".strip()
