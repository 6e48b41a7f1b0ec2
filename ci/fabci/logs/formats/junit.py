"""Reads JUnit XML from any producer, and googletest's XML."""

import itertools
import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from datetime import datetime, timezone
from xml.parsers import expat

from fabci.logs import prefixes
from fabci.logs.cursor import BoundedOutput
from fabci.logs.registry import Format, log_error, register
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output
from fabci.model.text import plural, printable

TAG = "<testsuite"
_START = r"<\?xml .{0,200}<testsuites?[\s>/]|\s{0,8}<testsuites?(?:[\s>/]|$)"
_ROOT = re.compile(r"<testsuites?[\s>/]")
_PREFIXED_ROOT = re.compile(rf"{prefixes.PREFIX}(?:<\?xml |<testsuites?[\s>/])")
_AROUND_SUITES = re.compile(r"(?=<testsuites?[\s>/])|(?<=</testsuite>)|(?<=</testsuites>)")
_CONTROL_REFERENCE = re.compile(r"&#(?:x0*(?:1?[0-9a-fA-F]|[fF]{3}[efEF])|0*(?:[12]?\d|3[01]));")
_VERDICTS = {"error": Outcome.ERROR, "failure": Outcome.FAILED, "skipped": Outcome.SKIPPED}
_TEXTS = {"system-out": "stdout", "system-err": "stderr", **{tag: tag for tag in _VERDICTS}}
_ATTEMPTS = {
    f"{kind}{tag.title()}": tag for kind in ("flaky", "rerun") for tag in ("error", "failure")
}
"""Surefire's elements for a test's other attempts, and the verdicts that they stand for."""
_CTEST_COULD_NOT_RUN = ("Unable to find executable", "Required Files Missing", "Fixture dependency")
_UNFINISHED_STATUSES = {
    "interrupted",
    "cancelled",
    "canceled",
    "aborted",
    "incomplete",
    "timeout",
    "crashed",
}
"""Values of `status` and `result` for a test that began and got no verdict."""
_MOST_ATTEMPTS = 10
_LARGEST_TAG = 8 << 20
_MOST_PROPERTIES = 100


@dataclass
class JunitOrigin:
    """The host and the properties that all the suites in a file share."""

    host: str | None = None
    properties: dict[str, str] | None = None


@dataclass
class _XmlTest:
    attributes: dict[str, str]
    messages: dict[str, str] = field(default_factory=dict)
    texts: dict[str, BoundedOutput] = field(default_factory=dict)
    infrastructure: bool = False
    attempts: "list[_XmlTest]" = field(default_factory=list)

    def open(self, tag: str, attributes: dict[str, str]) -> BoundedOutput:
        """Start one of the elements in `_TEXTS`, and return where its text goes."""
        if tag in _VERDICTS:
            self.messages.setdefault(tag, attributes.get("message", "").strip())
            self.infrastructure |= attributes.get("type") == "infrastructure"
        sink = self.texts.setdefault(_TEXTS[tag], BoundedOutput())
        sink.add("\n")
        return sink


@dataclass
class _XmlSuite:
    attributes: dict[str, str]
    bad_before: int
    held: int = 0
    """The number of its cases, with those that its inner suites hold or declare."""
    counts_cases: bool = True


class _XmlDocument:
    """Turns the elements of one XML document into cases as they are parsed."""

    def __init__(self, origin: JunitOrigin, log: str) -> None:
        self.parser = expat.ParserCreate()
        self.parser.buffer_text = True
        self.parser.StartElementHandler = self._start
        self.parser.EndElementHandler = self._end
        self.parser.CharacterDataHandler = self._text
        self.cases: list[Case] = []
        self.done = False
        self.unparsed = 0
        """The number of characters fed since the parser last reported an element or text."""
        self._origin, self._log = origin, log
        self._open: list[str] = []
        self._suites: list[_XmlSuite] = []
        self._properties: dict[str, str] = {}
        self._bad = 0
        self._test: _XmlTest | None = None
        self._sink: BoundedOutput | None = None

    def _start(self, tag: str, attributes: dict[str, str]) -> None:
        parent = self._open[-1] if self._open else ""
        self._open.append(tag)
        self.unparsed, test = 0, self._test
        if len(self._open) > 200:
            raise expat.ExpatError("its elements are nested too deeply")
        if tag in ("testsuite", "testsuites"):
            self._suites.append(_XmlSuite(attributes, self._bad, 0, _counts_cases(attributes)))
        elif tag == "testcase":
            self._test = _XmlTest(attributes)
        elif tag in ("error", "failure") and parent in ("testsuite", "testsuites"):
            self._test = _XmlTest(
                {"name": WHOLE_SUITE}, {tag: attributes.get("message", "").strip()}
            )
            self._sink = self._test.texts[tag] = BoundedOutput()
        elif test and parent == "testcase" and tag in _TEXTS:
            self._sink = test.open(tag, attributes)
        elif test and parent == "testcase" and tag in _ATTEMPTS:
            named = {k: v for k, v in test.attributes.items() if k in ("name", "classname")}
            test.attempts = [*test.attempts, _XmlTest(named)][-_MOST_ATTEMPTS:]
            self._sink = test.attempts[-1].open(_ATTEMPTS[tag], attributes)
        elif test and test.attempts and parent in _ATTEMPTS:  # its output, or its stackTrace
            self._sink = test.attempts[-1].open(tag if tag in _TEXTS else _ATTEMPTS[parent], {})
        elif tag == "property" and not test and len(self._properties) < _MOST_PROPERTIES:
            self._properties[attributes.get("name", "")[:200]] = attributes.get("value", "")[:2000]

    def _text(self, text: str) -> None:
        self.unparsed = 0
        if self._sink:
            self._sink.add(text)

    def _end(self, tag: str) -> None:
        self._open.pop()
        self._sink = None
        is_in_a_suite = bool(self._open) and self._open[-1] in ("testsuite", "testsuites")
        if self._test and (tag == "testcase" or (tag in _VERDICTS and is_in_a_suite)):
            case = _case(self._test, self._suites[-1].attributes, self._log)
            if _is_a_listing(self._suites[0].attributes, self._test.attributes):
                case.outcome, case.reason = Outcome.ERROR, "it was only listed, and never ran"
            self._suites[-1].held += 1
            self._bad += case.outcome.bad
            self.cases.append(case)
            self._test = None
        elif tag in ("testsuite", "testsuites"):
            self._end_suite(tag, self._suites.pop())
        self.done = not self._open

    def _end_suite(self, tag: str, suite: _XmlSuite) -> None:
        attributes = suite.attributes

        def declared(*keys: str) -> int:
            return sum(int(_number(attributes.get(key))) for key in keys)

        problem = ""
        # Some producers count the tests that did not run, and give them no element.
        tests = declared("tests") - declared("skipped", "skip", "skips", "disabled", "ignored")
        if (failures := declared("failures", "errors")) and self._bad == suite.bad_before:
            problem = f"{plural(failures, 'failure')} in none of its cases"
        elif suite.counts_cases and tests > suite.held:
            problem = f"{plural(declared('tests'), 'test')}, but holds {suite.held}"
        if problem:
            self._bad += 1
            name = attributes.get("name", "")
            self.cases.append(log_error(f'the suite "{name}" declares {problem}'))
        if self._suites:
            self._suites[-1].held += max(suite.held, declared("tests"), 1)
        if tag == "testsuite":
            origin, host = self._origin, attributes.get("hostname", "")
            origin.host = host if origin.host in (None, host) else ""
            known = self._properties if origin.properties is None else origin.properties
            origin.properties = {k: v for k, v in known.items() if self._properties.get(k) == v}
            self._properties = {}


def _counts_cases(suite: dict[str, str]) -> bool:
    """Say whether a suite's `tests` is its number of cases.

    pytest counts subtests too. Catch2 and doctest count assertions.
    """
    is_catch2 = suite.get("hostname") == "tbd"
    return not (suite.get("name") == "pytest" or is_catch2 or "doctest_version" in suite)


def after_tags(blocks: Iterator[str], count: int) -> Iterator[str]:
    """Yield the text from the line with the next `TAG` after the first `count` of them."""
    rest = ""
    for block in blocks:
        text, end = rest + block, 0
        while (at := text.find(TAG, end)) >= 0:
            if not count:
                yield text[max(end, text.rfind("\n", 0, at) + 1) :]
                yield from blocks
                return
            count, end = count - 1, at + len(TAG)
        rest = text[max(end, len(text) - 512) :]


def read_junit(
    blocks: Iterator[str], origin: JunitOrigin, log: str, outside: Callable[[str], object]
) -> Iterator[Case]:
    """Yield the cases of any number of documents, and pass the text between them to `outside`.

    Parsing starts at each root element, so that a DOCTYPE's entities are never read.
    """
    document = None
    for piece in _pieces(blocks):
        if not document and not _ROOT.match(piece):
            outside(piece)
            continue
        document = document or _XmlDocument(origin, log)
        document.unparsed += len(piece)
        try:
            if document.unparsed > _LARGEST_TAG:
                raise expat.ExpatError(f"one tag is larger than {_LARGEST_TAG >> 20} MiB")
            document.parser.Parse(piece)
        except expat.ExpatError as error:
            if not document.done:
                yield from (*document.cases, log_error(f"the XML is not well formed: {error}"))
                return
        yield from document.cases
        document.cases.clear()
        if document.done:
            document = None
            if not piece.endswith(("</testsuite>", "</testsuites>")):
                outside(piece.partition("/>")[2])
    if document:
        yield log_error("the log is cut short: its XML does not end")


def _pieces(blocks: Iterator[str]) -> Iterator[str]:
    """Yield text that the parser accepts, cut wherever a document may start or end."""
    rest, prefix, looked = "\n", None, False
    for block in itertools.chain(blocks, ["\n"]):
        text = rest + block
        end = max(text.rfind("\n"), text.rfind("<", -32), 0) or len(text)
        if len(text) - end > 4096:
            end = len(text)
        text, rest = text[:end], text[end:]
        if not looked and (root := _ROOT.search(text)):
            looked, line = True, text[text.rfind("\n", 0, root.start()) + 1 : root.end()]
            found = _PREFIXED_ROOT.match(line)
            prefix = (
                prefixes.matching_any_line(found["prefix"])
                if found and found["prefix"].strip()
                else None
            )
        text = printable(prefix.sub("\n", text) if prefix else text)
        if "&#" in text:
            text = _CONTROL_REFERENCE.sub(_allowed_reference, text)
        yield from _AROUND_SUITES.split(text) if "testsuite" in text else [text]


def _allowed_reference(found: re.Match[str]) -> str:
    digits = found[0][2:-1]
    code = int(digits[1:], 16) if digits[0] == "x" else int(digits)
    return found[0] if code in (9, 10, 13) else "\ufffd"


def _case(test: _XmlTest, suite: dict[str, str], log: str) -> Case:
    attributes, name = test.attributes, test.attributes.get("name") or "(no name)"
    class_name = (attributes.get("classname") or suite.get("name", ""))[:500]
    texts = {role: text for role, bounded in test.texts.items() if (text := bounded.excerpt())}
    tag = next((tag for tag in _VERDICTS if tag in test.messages), None)
    status = {attributes.get("status", "").lower(), attributes.get("result", "").lower()}
    if tag in (None, "skipped") and (problem := _why_it_has_no_result(test, status)):
        outcome, reason = Outcome.ERROR, problem
    elif tag:
        message = test.messages[tag] or texts.get(tag, "").strip().partition("\n")[0]
        outcome, reason = _VERDICTS[tag], message[:2000] or _VERDICTS[tag].value
    elif status & {"fail", "failed", "failure", "error"}:
        outcome, reason = Outcome.FAILED, "its status says that it failed"
    elif status & {"notrun", "disabled", "suppressed", "skipped"}:
        outcome, reason = Outcome.SKIPPED, "skipped" if "skipped" in status else "disabled"
    else:
        outcome, reason = Outcome.PASSED, ""
    is_gtest = attributes.get("status") in ("run", "notrun") and class_name == suite.get("name")
    earlier = [_case(attempt, suite, log) for attempt in test.attempts]
    return Case(
        f"{class_name}.{name}" if class_name else name,
        outcome,
        reason,
        _timestamp(attributes.get("timestamp", "")),
        _number(attributes.get("time")),
        [Output(role, log=log, excerpt=text) for role, text in texts.items()],
        infrastructure=test.infrastructure and outcome is Outcome.ERROR,
        class_name="" if is_gtest else class_name,
        earlier=earlier,
        flaky=outcome is Outcome.PASSED and not all(one.infrastructure for one in earlier),
    )


def _why_it_has_no_result(test: _XmlTest, status: set[str]) -> str:
    """Return why a test did not run to its end, or "".

    Some producers write a test that they could not run or finish as passed or skipped.
    """
    name, class_name = test.attributes.get("name"), test.attributes.get("classname")
    if not name and not class_name:  # pytest's element for the test that was running
        return "the run was interrupted or cut short: a test case has no name and no result"
    if words := status & _UNFINISHED_STATUSES:
        return f"it did not finish: its status is {min(words)}"
    # ctest counts a test as failed unless it was disabled, or skipped by a SKIP_ property.
    message = test.messages.get("skipped", "")
    is_ctest = "notrun" in status and bool(message) and name == class_name
    if message.startswith(_CTEST_COULD_NOT_RUN) or (
        is_ctest and not message.startswith(("SKIP_", "Disabled"))
    ):
        return f"ctest could not run it: {message[:2000]}"
    return ""


def _is_a_listing(root: dict[str, str], case: dict[str, str]) -> bool:
    """Recognise the XML of --gtest_list_tests, which lacks the attributes of a run."""
    is_bare = root.get("name") == "AllTests" and root.keys() == {"name", "tests"}
    return is_bare and not case.keys() & {"status", "time", "classname"}


def _number(text: str | None) -> float:
    """Parse a count or a time. Some producers write 1,234.5, and some 0,5."""
    text = (text or "").replace(",", "" if "." in (text or "") else ".")
    try:
        return number if math.isfinite(number := float(text)) and 0 < number < 1e9 else 0.0
    except ValueError:
        return 0.0


def _timestamp(text: str) -> float:
    if not text:
        return 0.0
    try:
        moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
        return max(0.0, moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp())
    except (ValueError, OverflowError):
        return 0.0


# Its lines may be of any length, so `content` reads it from the log again, not through the cursor.
JUNIT = register(Format("junit", (TAG,), _START, lambda *_: iter(())))
