"""Notices a googletest program that exits 0 although none of its tests has passed."""

import re

from fabci.logs.runners import GOOGLETEST_RAN_NOTHING
from fabci.model.commands import CaseVerdict
from fabci.model.results import Outcome

_RAN = re.compile(r"\[={10}\] (\d+) tests? from \d+ test (?:suite|case)s? ran")
_PASSED = re.compile(r"\[  PASSED  \] (\d+) tests?\.")
FAILED_TEST = re.compile(r"\[  FAILED  \] \d+ tests?, listed below")


def unless_nothing_ran(output: str, verdict: CaseVerdict) -> CaseVerdict:
    """Return the verdict, or a better one for a pass whose output shows that nothing was tested."""
    if verdict.outcome is not Outcome.PASSED or not (counts := _RAN.findall(output)):
        return verdict
    if not any(map(int, counts)):
        return CaseVerdict(Outcome.FAILED, GOOGLETEST_RAN_NOTHING)
    passed = _PASSED.findall(output)
    if passed and not any(map(int, passed)) and not FAILED_TEST.search(output):
        return CaseVerdict(Outcome.SKIPPED, "googletest skipped every test")
    return verdict
