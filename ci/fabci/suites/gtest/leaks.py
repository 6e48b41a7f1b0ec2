"""Finds the tests that made the leaks which LeakSanitizer reports when a whole batch exits."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from fabci.logs.attribution import attribute_diagnostics
from fabci.logs.diagnostics import Diagnostic, DiagnosticKind
from fabci.model.results import Case

_TEST_CLASS = re.compile(r"\b(\w+)_Test(?:<.*>)?::")
"""TEST(suite, name) defines the class suite_name_Test, whose methods show in a stack."""


def blame_leaks(
    passed: Sequence[Case], reports: Sequence[Diagnostic]
) -> tuple[list[Case], list[Diagnostic]]:
    """Return a failure for each test that is in a leak's stack, and the reports that are left.

    A leak is left if several tests could have made it, as those of one parameterised class.
    """
    by_test: dict[str, tuple[Case, list[Diagnostic]]] = {}
    left = []
    for report in reports:
        is_a_leak = report.kind is DiagnosticKind.LEAK and report.signature
        classes = set(_TEST_CLASS.findall(report.report)) if is_a_leak else set()
        tests = [case for case in passed if _class_of(case.name) in classes] if classes else []
        if len(tests) == 1 and not report.acceptance(None):
            by_test.setdefault(tests[0].name, (replace(tests[0]), []))[1].append(report)
            # Leaks of one size count as one report, although their stacks may differ.
            if report.times == 1:
                continue
        left.append(report)
    for case, leaks in by_test.values():
        attribute_diagnostics(case, leaks)
    return [case for case, _ in by_test.values() if case.outcome.bad], left


def _class_of(test: str) -> str:
    """Return `suite_name` for `prefix/suite.name/3` and for `suite/3.name`."""
    suites, _, name = test.partition(".")
    suite = [part for part in suites.split("/") if not part.isdigit()] or [""]
    return f"{suite[-1]}_{name.partition('/')[0]}"
