"""Render the report as TAP 13, which readers of TAP 14 accept too."""

import json
from collections.abc import Iterator

from fabci.model.results import Outcome, tally_all
from fabci.model.text import prefix_lines, printable
from fabci.reports.summary import NOW_PASSES, case_details, change_lines, remarks
from fabci.results.verdict import Status, Verdict


def render_tap(verdict: Verdict) -> Iterator[str]:
    suites, counts = verdict.suites, tally_all(verdict.suites)
    # To a TAP harness, a run of nothing but skips would be a pass.
    none_passed = verdict.status is Status.NO_TEST_PASSED
    yield f"TAP version 13\n1..{counts.total + none_passed}\n"
    cases = ((suite, case) for suite in suites for case in suite.cases)
    for number, (suite, case) in enumerate(cases, 1):
        line = f"ok {number} - {_escaped(f'{suite.name}: {case.name}')}"
        if case.outcome is Outcome.PASSED:
            # A known failure that passes is what TAP calls a passing TODO, which harnesses list.
            todo = f" # TODO {NOW_PASSES}: {_escaped(case.known_failure)}"
            yield f"{line}{todo if case.known_failure else ''}\n"
            if case.flaky:
                yield _comment(f"{remarks(case)[0]}\n{case_details(case)}".rstrip())
            elif case.shifts:
                yield _comment("\n".join(change_lines(case)))
        elif case.outcome is Outcome.SKIPPED:
            yield f"{line} # SKIP {_escaped(case.reason)}\n"
        else:
            yield f"not {line}\n  ---\n  message: {json.dumps(printable(case.reason))}\n"
            if case.flaky:
                yield "  flaky: true\n"
            yield f"  duration_ms: {case.duration * 1000:.0f}\n  ...\n"
            yield _comment(case_details(case))
    if none_passed:
        yield f"not ok {counts.total + 1} - no test passed\n"


def _comment(text: str) -> str:
    text = printable(text)
    return prefix_lines(text, "# ") + "\n" if text else ""


def _escaped(text: str) -> str:
    return " ".join(printable(text).splitlines()).replace("\\", "\\\\").replace("#", "\\#")
