"""Render the report as JUnit XML, split into files that are small enough for GitLab."""

import itertools
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from html import escape
from xml.etree import ElementTree

import junit_xml
from msgspec.structs import replace

from fabci.model.results import WHOLE_SUITE, Case, Outcome, Suite, Tally
from fabci.model.text import head_and_tail, printable
from fabci.reports.summary import case_details, remarks
from fabci.results.shards import own_shard
from fabci.results.verdict import Status, Verdict

DECLARATION = b'<?xml version="1.0" encoding="UTF-8"?>\n<!-- written by fabci -->\n'
LARGEST_FILE = 28_000_000
"""GitLab refuses a file of 30 MB."""
_BATCH = 32
"""How many cases are rendered at a time. Their text is capped, so they always fit in one file."""
_LONGEST_DETAILS, _LONGEST_MESSAGE = 24 << 10, 2 << 10
_MOST_ATTEMPTS = 10
_RESERVED_BYTES = 400
"""Room for the counts and the closing tags."""


@dataclass
class _SuitePart:
    """The part of a suite that goes into one file."""

    attributes: dict[str, str]
    body: list[bytes]
    counts: Tally = field(default_factory=Tally)


def render_junit(verdict: Verdict, largest: int = LARGEST_FILE) -> Iterator[list[bytes]]:
    """Yield each file as a list of chunks. A suite that does not fit continues in the next file."""
    parts: list[_SuitePart] = []
    size = _RESERVED_BYTES
    for suite in _suites(verdict):
        attributes, properties = _attributes(suite), _properties(suite)
        overhead = len(_opening("testsuite", attributes)) + len(properties) + _RESERVED_BYTES
        part = None
        for batch in _batches(suite.cases):
            rendered = _cases(batch, attributes["name"])
            if parts and size + overhead + len(rendered) > largest:
                yield _file(parts)
                parts, part, size = [], None, _RESERVED_BYTES
            if part is None:
                parts.append(part := _SuitePart(attributes, [properties]))
                size += overhead
            part.body.append(rendered)
            part.counts.count(batch)
            size += len(rendered)
    yield _file(parts)


def _suites(verdict: Verdict) -> list[Suite]:
    """Return the suites to write, with what a reader of the file alone would otherwise miss.

    A CI server judges only by the cases, so "no test passed" becomes a case. Another fabci may
    merge this file with those of other shards, so every suite names the shard.
    """
    suites = list(verdict.suites)
    if verdict.status is Status.NO_TEST_PASSED:
        case = Case(WHOLE_SUITE, Outcome.ERROR, "no test passed")
        suites.append(Suite("verdict", "", suites[0].started if suites else time.time(), [case]))
    # Converting the file back keeps only the properties that all of its suites share.
    if shard := own_shard(suites):
        return [replace(suite, properties=suite.properties | shard) for suite in suites]
    return suites


def _batches(cases: Iterable[Case]) -> Iterator[list[Case]]:
    """Yield the cases in batches, and at least one batch, so that an empty suite is written too."""
    rest = iter(cases)
    yield list(itertools.islice(rest, _BATCH))
    while batch := list(itertools.islice(rest, _BATCH)):
        yield batch


def _file(parts: Sequence[_SuitePart]) -> list[bytes]:
    # junit-xml's own outer tags need the whole report in memory, and break Jenkins' schema.
    totals = _counts(sum((part.counts for part in parts), Tally()))
    del totals["skipped"]  # the schema allows it on a suite only
    pieces = [DECLARATION, _opening("testsuites", totals)]
    for part in parts:
        pieces.append(_opening("testsuite", part.attributes | _counts(part.counts)))
        pieces += [*part.body, b"</testsuite>\n"]
    return [*pieces, b"</testsuites>\n"]


def _counts(counts: Tally) -> dict[str, str]:
    return {
        "tests": str(counts.total),
        "failures": str(counts.failed),
        "errors": str(counts.errors),
        "skipped": str(counts.skipped),
        "time": f"{counts.seconds:.3f}",
    }


def _attributes(suite: Suite) -> dict[str, str]:
    return {
        "name": printable(suite.name),
        "hostname": printable(suite.host),
        "timestamp": time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(suite.started)),
    }


def _opening(tag: str, attributes: dict[str, str]) -> bytes:
    return f"<{tag}{_quoted(attributes)}>\n".encode()


def _properties(suite: Suite) -> bytes:
    properties = {printable(key): _message(value) for key, value in suite.properties.items()}
    return _children(junit_xml.TestSuite("", properties=properties).build_xml_doc())


def _cases(cases: Sequence[Case], suite_name: str) -> bytes:
    # Jenkins splits a class name at its last dot.
    class_name = "fabci." + suite_name.replace(".", "_")
    element = junit_xml.TestSuite("", [_case(one, class_name) for one in cases]).build_xml_doc()
    for child, case in zip(element, cases, strict=True):
        child.set("time", f"{case.duration:.3f}")
        if case.earlier:
            at = case.outcome is not Outcome.PASSED  # after the verdict, before the output
            child[at:at] = _attempts(case)
    return _children(element)


def _attempts(case: Case) -> list[ElementTree.Element]:
    """Return Maven Surefire's elements for failed earlier attempts. They change no verdict."""
    failed = [attempt for attempt in case.earlier if attempt.outcome.bad][-_MOST_ATTEMPTS:]
    elements = []
    for attempt in failed:
        tag = "flaky" if case.outcome is Outcome.PASSED else "rerun"
        tag += "Error" if attempt.outcome is Outcome.ERROR else "Failure"
        kind = "infrastructure" if attempt.infrastructure else attempt.outcome.value
        limit = _LONGEST_MESSAGE // len(failed)
        message = head_and_tail(printable(attempt.reason), 0, limit, limit)
        elements.append(element := ElementTree.Element(tag, message=message, type=kind))
        limit = _LONGEST_DETAILS // len(failed)
        details = head_and_tail(printable(case_details(attempt)), 0, limit, limit)
        ElementTree.SubElement(element, "stackTrace").text = details
    return elements


def _children(element: ElementTree.Element) -> bytes:
    return "".join([f"{_serialised(child)}\n" for child in element]).encode()


def _serialised(element: ElementTree.Element) -> str:
    """Write an element as XML. ElementTree takes twice as long, partly to look for namespaces."""
    tag, text = element.tag, element.text
    content = escape(text, False) if text else "".join(map(_serialised, element))
    return f"<{tag}{_quoted(element.attrib)}" + (f">{content}</{tag}>" if content else "/>")


def _quoted(attributes: dict[str, str]) -> str:
    text = "".join([f' {name}="{escape(value)}"' for name, value in attributes.items()])
    return text.replace("\n", "&#10;").replace("\t", "&#9;")


def _case(case: Case, class_name: str) -> object:
    name = case.name
    if case.class_name:
        class_name, name = _message(case.class_name), name.removeprefix(f"{case.class_name}.")
    rendered = junit_xml.TestCase(_message(name) or "(no name)", class_name)
    details = ""
    if case.outputs or case.reproduce or case.earlier or case.shifts or remarks(case):
        # Not every server shows the attempts' own elements.
        text = case_details(case, brief_attempts=not case.outcome.bad)
        details = printable("\n".join(filter(None, (*remarks(case), text))))
        details = head_and_tail(details, 0, _LONGEST_DETAILS, _LONGEST_DETAILS)
    if case.outcome is Outcome.PASSED:
        rendered.stdout = details
        return rendered
    reason = _message(case.reason) or case.outcome.value  # junit-xml drops an outcome with none
    if case.outcome is Outcome.FAILED:
        rendered.add_failure_info(reason, details)
    elif case.outcome is Outcome.ERROR:
        rendered.add_error_info(reason, details, "infrastructure" if case.infrastructure else None)
    else:
        rendered.stdout = details
        rendered.add_skipped_info(reason)
    return rendered


def _message(text: str) -> str:
    if len(text) < _LONGEST_MESSAGE and text.isprintable():
        return text
    return head_and_tail(printable(text), 0, _LONGEST_MESSAGE, _LONGEST_MESSAGE)
