"""Which branch and commit a suite tested, and whether its results speak for that branch."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.model.results import Suite
from fabci.reports.ci_systems import branch_of, ci_trigger, names_a_request
from fabci.results.provenance import Checkout, Checkouts, top_of

CLEAN, DIRTY, REQUEST = "clean", "dirty", "request"
_GIT_SOURCE = re.compile(r"(.*) at (\S+) \(([0-9a-f]{12})\)", re.DOTALL)


class Origin(NamedTuple):
    branch: str = ""
    commit: str = ""
    standing: str = CLEAN
    """Only what is clean is a baseline."""


def project_of(settings: Settings, suite: Suite) -> str:
    return settings.history.project or suite.properties.get("project") or settings.project


def hardware_of(settings: Settings, suite: Suite) -> str:
    return suite.properties.get("hardware", settings.hardware)


class Origins:
    """Asks git about each checkout once."""

    def __init__(self, context: Context) -> None:
        self._settings, self._ci = context.settings, ci_trigger(os.environ)
        self._checkouts = Checkouts()  # afresh, as a checkout may have changed during the run
        self._here = top_of(Path(context.settings.change.repo or Path.cwd()))
        given = {*context.invocation.flags, *context.invocation.variables}
        self._source_is_given = bool(given & {"source", "FABCI_SOURCE"})

    def of(self, suite: Suite) -> Origin:
        found, options = self._find(suite), self._settings.history
        found = found._replace(commit=options.commit or found.commit)
        if options.branch:
            standing = REQUEST if found.standing == REQUEST else CLEAN
            found = Origin(branch_of(options.branch), found.commit, standing)
        return found._replace(standing=REQUEST) if self._ci and self._ci.is_request else found

    def _find(self, suite: Suite) -> Origin:
        source = suite.properties.get("source", "")
        recipe = self._settings.recipes.get(suite.properties.get("project", ""))
        if found := _GIT_SOURCE.fullmatch(source):
            location, ref, commit = found.groups()
            if not (recipe and (location, ref) == (recipe.source, recipe.ref)):
                return self._of_ref(location, ref, commit)
        elif source.startswith("/") and not Path(source).is_file():
            return self._of_checkout(top_of(Path(source)), suite.started)
        elif source and self._source_is_given and not self._ci:
            return Origin()
        # No source, or a release that the settings pin: what can change is the checkout here.
        return self._of_checkout(self._here, suite.started)

    def _of_ref(self, location: str, ref: str, commit: str) -> Origin:
        if names_a_request(ref):
            return Origin(ref, commit, REQUEST)
        is_unnamed = ref == "HEAD" or commit.startswith(ref[:12])
        if is_unnamed and self._ci and self._ci.commit.startswith(commit):
            return Origin(self._ci.branch, commit)
        if ref == "HEAD" and location.startswith("/"):
            checkout = None if self._ci else self._checkout(top_of(Path(location)))
            is_there = checkout and checkout.commit.startswith(commit)
            return Origin(checkout.branch if checkout and is_there else "", commit)
        return Origin(branch_of(ref), commit)

    def _of_checkout(self, top: Path | None, started: float) -> Origin:
        ci, checkout = self._ci, self._checkout(top)
        if not checkout:
            return Origin(ci.branch, ci.commit[:12]) if ci else Origin()
        is_dirty = checkout.is_modified or checkout.moved > started
        origin = Origin(checkout.branch, checkout.commit[:12], DIRTY if is_dirty else CLEAN)
        if ci and (ci.commit.startswith(origin.commit) or (not ci.commit and top == self._here)):
            return origin._replace(branch=ci.branch)
        # A job that checks out other code may give it any name, such as a fork's `main`.
        return origin._replace(branch="") if ci and top == self._here else origin

    def _checkout(self, top: Path | None) -> Checkout | None:
        return self._checkouts.around(top) if top else None
