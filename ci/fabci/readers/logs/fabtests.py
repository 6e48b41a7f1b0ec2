"""What runfabtests.sh prints: a line per test, or with -v something that resembles YAML."""

import calendar
import functools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from fabci.model.results import Case, Outcome, Output
from fabci.readers.logs.capture import Capture
from fabci.readers.logs.cursor import Cursor, line_starting
from fabci.readers.logs.section import Elsewhere, Format, broken, plural
from fabci.readers.logs.tables.fabtests import measurements_in

_RESULT = r"(?:Pass|Fail|Notrun|Excluded)(?: \[\d*/\d*\])?"
_OUTCOMES = {
    "Pass": Outcome.PASSED,
    "Fail": Outcome.FAILED,
    "Notrun": Outcome.SKIPPED,
    "Excluded": Outcome.SKIPPED,
}
_REASONS = {
    "Pass": "",
    "Fail": "runfabtests.sh says Fail",
    "Notrun": "Notrun: not supported",
    "Excluded": "Excluded",
}
_TITLE = r"# Test +Result *$"
_TOTAL = r"# Total (?:Pass|Fail|Notrun|Notrun/Excluded) +\d{1,9} *$"
# A test's own output is indented by four spaces, so it matches none of these.
_STRUCTURE = line_starting(
    r"(?m:(?!    )(?:"
    r"- name: +(?P<name>.*)"
    rf"(?:\n  timestamp: (?P<stamp>.*))?(?:\n  result: +(?P<result>{_RESULT}) *$)?"
    r"(?:\n  time: +(?P<time>\d{1,9}) *$)?"
    r"|  (?P<key>timestamp|result|time|(?:server|client)_(?:cmd|stdout(?: \d+)?)):(?P<value>.*)"
    rf"|(?P<total>{_TOTAL})|(?P<title>{_TITLE})"
    r"|\S[^\n]{0,200}: *(?P<exits>Server returns \d+, client returns \d+)"
    rf"|(?P<test>[^\s#].*): *(?P<verdict>{_RESULT}) *$"
    r"))"
)
_STRAY = re.compile(r"\n(?:server finished|# -{20,}) *(?=\n|\Z)")
_STAMP = re.compile(r"(\d{4})-?(\d\d)-?(\d\d)[-T ](\d\d):?(\d\d):?(\d\d)(?:Z|\+00:?00)?")
_PADDED = 70
"""A line of results is at least this long."""


@dataclass
class _Test:
    name: str
    stamp: str | None = None
    result: str | None = None
    time: str | None = None
    exits: str = ""
    commands: dict[str, str] = field(default_factory=dict)
    outputs: dict[str, Capture] = field(default_factory=dict)


class _Run:
    """One provider's tests, up to their totals."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._test: _Test | None = None
        self._sink = Capture()
        self._seen: Counter[Outcome] = Counter()
        self._verbose = False
        self._exits = ""

    def cases(self) -> Iterator[Case]:
        cursor = self._cursor
        totals: dict[str, int] = {}
        while "Fail" not in totals and (found := cursor.find(_STRUCTURE, self._sink)):
            if found["key"]:
                yield from self._field(found["key"], found["value"].strip())
            elif found["total"]:
                *_, word, count = found["total"].split()
                totals[word.partition("/")[0]] = int(count)
            elif found["exits"]:
                self._exits = found["exits"]
            elif totals or (found["title"] and (self._test or self._seen)):
                break  # the next run has begun
            elif found["name"] is not None:
                self._verbose = True
                yield from self._begin(*found.group("name", "stamp", "result", "time"))
            elif found["test"] and not self._verbose and _is_result_line(cursor.line):
                yield from self._begin(found["test"], None, found["verdict"], None)
        else:
            found = None
        if found:
            cursor.back()
        unfinished = self._test if self._test and not self._test.result else None
        yield from self._end()
        if "Fail" in totals:
            yield from self._check(totals)
        elif not unfinished:
            done = plural(self._seen.total(), "test")
            yield broken(f"the log is cut short: runfabtests.sh's totals are missing after {done}")

    def _begin(
        self, name: str, stamp: str | None, result: str | None, time: str | None
    ) -> list[Case]:
        ended = self._end()
        self._test = _Test(name.strip(), stamp, result, time, self._exits)
        self._exits = ""
        return ended

    def _field(self, key: str, value: str) -> list[Case]:
        test, ended = self._test, []
        is_repeat = not test or (test.result and key in ("timestamp", "result"))
        if is_repeat and key in ("timestamp", "result"):
            ended = self._begin(self._unglue("- name: ") or "(no name)", None, None, None)
            test = self._test
        if not test:
            return ended
        if key == "timestamp":
            test.stamp = value
        elif key == "result":
            test.result = value
        elif key == "time":
            test.time = value
        elif key.endswith("_cmd"):
            test.commands[key[:6]] = value
        elif len(test.outputs) < 64:
            role = key.replace("_stdout", "")
            if role == "client" and role not in test.commands:
                test.commands[role] = self._unglue("  client_cmd: ")
            self._sink = test.outputs.setdefault(role, Capture())
        return ended

    def _unglue(self, key: str) -> str:
        """After output without a final newline, the script's next line starts in mid-line."""
        text = self._sink.text
        at = text.rfind(key, text.rfind("\n") + 1)
        if at < 0:
            return ""
        self._sink.keep(at)
        return text[at + len(key) :].strip()

    def _end(self) -> list[Case]:
        test, self._test, self._sink = self._test, None, Capture()
        if not test:
            return []
        case = _case(test, self._cursor.log)
        self._seen[case.outcome] += 1
        return [case]

    def _check(self, totals: dict[str, int]) -> Iterator[Case]:
        seen = {word: self._seen[_OUTCOMES[word]] for word in totals}
        if seen != totals:
            yield broken(
                f"part of the log is missing: its totals are {_listed(totals)}, "
                f"but it shows {_listed(seen)}"
            )


def _is_result_line(line: str) -> bool:
    return line.startswith("fi_") or len(line) >= _PADDED


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {word}" for word, count in counts.items())


def _case(test: _Test, log: str) -> Case:
    word, _, fraction = (test.result or "").partition(" ")
    if word in _OUTCOMES:
        outcome, reason = _OUTCOMES[word], _REASONS[word]
        if fraction.strip("[/]"):
            reason = f"{reason} {fraction}" if reason else f"{word} {fraction}"
        if test.exits:
            reason = f"{reason}: {test.exits}"
    elif word:
        outcome, reason = Outcome.ERROR, f'the result "{test.result}" is unknown or cut short'
    else:
        outcome, reason = Outcome.ERROR, "the log is cut short: this test has no result"
    duration = float(test.time) if test.time and re.fullmatch(r"\d{1,9}", test.time) else 0.0
    ended = _moment(test.stamp) if test.stamp else 0
    case = Case(test.name, outcome, reason, ended and ended - duration, duration)
    for role, capture in test.outputs.items():
        text = capture.text
        if "\nserver finished" in text or "\n# ---" in text:
            text = _STRAY.sub("", text)
        text = text.replace("\n    ", "\n")
        command = test.commands.get(role[:6], "")
        case.outputs.append(Output(role, command, "", log, capture.excerpt(text)))
    # Both sides print the table. The client's is the last.
    for capture in reversed(test.outputs.values()):
        if measurements := measurements_in(capture.text):
            case.measurements = measurements
            break
    return case


@functools.lru_cache(maxsize=16)
def _moment(stamp: str) -> int:
    found = _STAMP.fullmatch(stamp.strip())
    try:
        return max(0, calendar.timegm(tuple(map(int, found.groups())))) if found else 0
    except ValueError:
        return 0


def _read(cursor: Cursor, _: Elsewhere) -> Iterator[Case]:
    return _Run(cursor).cases()


FABTESTS = Format(
    "fabtests",
    ("- name: ", "Pass", "Fail", "Notrun", "Excluded", "Result"),
    rf"- name:(?:   \S| +fi_)|{_TITLE}|# Total Pass +\d{{1,9}} *$|fi_\w.*: *{_RESULT} *$",
    _read,
)
