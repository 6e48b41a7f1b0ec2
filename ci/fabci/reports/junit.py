"""JUnit XML for CI servers."""

import time
from collections.abc import Sequence

import junit_xml

from fabci.model.results import Case, Outcome, Suite
from fabci.readers.text import printable
from fabci.reports.details import case_details


def render_junit(suites: Sequence[Suite]) -> bytes:
    rendered = [_suite(suite) for suite in suites]
    text: str = junit_xml.to_xml_report_string(rendered, prettyprint=False, encoding="utf-8")
    return b'<?xml version="1.0" encoding="UTF-8"?>\n' + text.encode() + b"\n"


def _suite(suite: Suite) -> object:
    name = printable(suite.name)
    # Jenkins splits a class name at its last dot.
    class_name = "fabci." + name.replace(".", "_")
    return junit_xml.TestSuite(
        name,
        [_case(case, class_name) for case in suite.cases],
        hostname=printable(suite.host),
        timestamp=time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(suite.started)),
        properties={printable(k): printable(v) for k, v in suite.properties.items()},
    )


def _case(case: Case, class_name: str) -> object:
    rendered = junit_xml.TestCase(printable(case.name), class_name, case.duration)
    reason, details = printable(case.reason), printable(case_details(case))
    if case.outcome is Outcome.FAILED:
        rendered.add_failure_info(reason, details)
    elif case.outcome is Outcome.ERROR:
        rendered.add_error_info(reason, details, "infrastructure" if case.infrastructure else None)
    else:
        rendered.stdout = details
        if case.outcome is Outcome.SKIPPED:
            rendered.add_skipped_info(reason)
    return rendered
