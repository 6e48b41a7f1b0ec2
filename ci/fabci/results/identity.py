"""Matches a suite with the same suite in another run, and tells which of its tests a run chose."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from fabci.logs.gtest_list import matches
from fabci.model.results import Case, Outcome, Suite
from fabci.results.attempts import is_suite_level, skipped_by_fail_fast

INSTRUMENTED_WITH = "instrumented"
"""The property that holds the instrumented modes, such as asan, of what a suite has run."""
_SHARD = re.compile(r"-?worker(\d+)of(\d+)(?=\)$)")
_PREFIX = re.compile(r"\((.+?)-[0-9a-f]{6}(?:-|(?=\)$))")


class SuiteIdentity(NamedTuple):
    """The parts of a suite's name, by which it is matched with the same suite in another run."""

    key: str
    """The suite's name without its job, its shard, and the prefix or digest of an installation."""
    job: str
    prefix: str
    """The last part of the path of an installation that fabci did not build."""
    name: str
    """The suite's full name, without its shard or a suffix such as ` #2`."""
    worker: int
    nworkers: int


def identify(name: str, properties: Mapping[str, str]) -> SuiteIdentity:
    """Split a suite's name, such as `JOB/gtest(unit-worker1of4) #2`, into its parts."""
    name, worker, nworkers = re.sub(r" #\d+$", "", name), 0, 1
    if shard := _SHARD.search(name):
        name, worker, nworkers = _SHARD.sub("", name), int(shard[1]), int(shard[2])
    job, key = _without_job(name)
    prefix = ""
    has_no_build = "provider" in properties and "mode" not in properties
    if (has_no_build or key.startswith("ucx.")) and (found := _PREFIX.search(key)):
        key, prefix = _PREFIX.sub("(", key, count=1), found[1]
    elif binary := properties.get("binary", "").rpartition("/")[2]:
        start, variant = f"gtest({binary}", properties.get("variant")
        digest = rf"^{re.escape(start)}-[0-9a-f]{{6}}(?=[-)])"
        key = re.sub(digest, lambda _: f"{start}-{variant}" if variant else start, key)
    # A build's figures say nothing about those of one that is instrumented otherwise.
    mode = properties.get(INSTRUMENTED_WITH)
    if mode and not (mode == properties.get("mode") and f"-{mode}" in key):
        key = f"{key} with {mode}"
    return SuiteIdentity(key, job, prefix, name, worker, nworkers)


def _without_job(name: str) -> tuple[str, str]:
    """Split `JOB/NAME` in two. A slash in parentheses, as in `log(node1/out)`, does not count."""
    depth, cut = 0, -1
    for at, character in enumerate(name):
        depth += (character == "(") - (character == ")")
        if character == "/" and not depth:
            cut = at
    return name[: max(cut, 0)], name[cut + 1 :]


class CaseSelection(NamedTuple):
    """The filters that a suite was run with, from its properties. All are empty for a full run."""

    filter: str = ""
    """A filter in googletest's notation."""
    matching: str = ""
    """A regular expression."""
    selected: str = ""
    """A pipeline's jobs and tags."""
    excluding: str = ""
    """The tests that the user excluded. They are reported as skips."""

    @classmethod
    def of(cls, properties: Mapping[str, str]) -> "CaseSelection":
        return cls(*(properties.get(name, "") for name in cls._fields))

    def __str__(self) -> str:
        return " ".join(filter(None, self))

    def takes(self, test: str) -> bool:
        """Return True if the selection includes this test.

        A selection of a pipeline's jobs gives False, since a test's name does not tell its job.
        """
        if self.selected or (self.filter and not matches(test, self.filter)):
            return False
        try:
            return bool(re.search(self.matching, test))
        except re.error:  # a property of a JUnit file that means something else
            return True


def shows_early_stop(case: Case) -> bool:
    """Return True if the case shows that its suite may have stopped before all tests had run."""
    return case.outcome is not Outcome.PASSED and (
        case.infrastructure
        or skipped_by_fail_fast(case)
        or (case.outcome.bad and is_suite_level(case))
    )


def is_pipeline(properties: Mapping[str, str]) -> bool:
    return "scheduler" in properties


def is_skipped_pipeline(suite: Suite) -> bool:
    """Return True if the suite stands for a pipeline that the change did not need to run."""
    is_named_so = suite.name.partition("(")[0] == "pipeline"
    return is_named_so and suite.may_be_empty and not is_pipeline(suite.properties)
