"""The output of runfabtests.sh: a line for each test or, with -v, text that resembles YAML."""

import calendar
import codecs
import functools
import re
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from fabci.logs import prefixes
from fabci.logs.cursor import BoundedOutput, Cursor, line_starting
from fabci.logs.decoding import BLOCK, encoding_of_log
from fabci.logs.formats.fabtests_programs import measurements_in
from fabci.logs.registry import (
    Format,
    OpensOtherSection,
    exit_counts_failures,
    log_error,
    register,
)
from fabci.model.results import Case, Measurement, Outcome, Output
from fabci.model.text import head_and_tail, plural, without_marks, without_terminal_codes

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
# A test's own output is indented by four spaces, so it starts no match. For speed, one match takes
# as much of a test as is laid out as usual. The rest comes key by key.
_STRUCTURE = line_starting(
    r"(?m:(?!    )(?:"
    r"- name: +(?P<name>.*)"
    rf"(?:\n  timestamp: (.*))?(?:\n  result: +({_RESULT}) *$)?(?:\n  time: +(\d{{1,9}}) *$)?"
    r"(?:\n  server_cmd: +(.*)\n  server_stdout: \|$((?:\n    .*)*)"
    r"(?:\n  client_cmd: +(.*)\n  client_stdout: \|$((?:\n    .*)*))?)?(?=(\n- name: ))?"
    r"|  (?P<key>timestamp|result|time|(?:server|client)_(?:cmd|stdout(?: \d+)?)):(?P<value>.*)"
    rf"|(?P<total>{_TOTAL})|(?P<title>{_TITLE})"
    r"|\S[^\n]{0,200}: *(?P<exits>Server returns \d+, client returns \d+)"
    rf"|(?P<test>[^\s#].*): *(?P<verdict>{_RESULT}) *$"
    r"|(?P<foreign>\S.{0,200} (?:# Total Fail +[1-9]|\[  FAILED  \] \d+ tests?, listed).*)"
    r"))"
)
_STRAY = re.compile(r"\n(?:server finished|# -{20,}) *(?=\n|\Z)")
_INDENTED = re.compile(r"\n    .*")
_SHELL_MESSAGE = re.compile(r"\n\S*runfabtests\S*: line \d+: .*")
_STAMP = re.compile(r"(\d{4}-?\d\d-?\d\d)[-T ](\d\d):?(\d\d):?(\d\d)(?:Z|\+00:?00)?")
_MOST_SIDES = 64
_SHORTEST_RESULT_LINE = 70
"""A line of results is at least this long."""


class _FabtestsTest(Struct, gc=False):
    name: str
    stamp: str | None = None
    result: str | None = None
    time: str | None = None
    exits: str = ""
    shell_messages: str = ""
    commands: dict[str, str] = {}
    outputs: dict[str, BoundedOutput] = {}


class _FabtestsRun:
    """Reads one provider's tests, up to their totals."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._test: _FabtestsTest | None = None
        self._sink: BoundedOutput | None = None
        self._seen = dict.fromkeys(_OUTCOMES, 0)
        self._exits = ""
        self._shell_messages = BoundedOutput()
        """The shell's notices, such as "Killed", for the test whose result is printed next."""

    def add(self, piece: str) -> None:
        """Take the lines between the script's own. Only a log with diagnostics needs this."""
        if self._sink:
            self._sink.add(piece)
        self._shell_messages.add("".join(_SHELL_MESSAGE.findall(piece)))

    def cases(self) -> Iterator[Case]:
        cursor, verbose = self._cursor, False
        totals: dict[str, int] = {}
        has_reports = cursor.diagnostics.has_reports
        while "Fail" not in totals and (
            found := cursor.find(_STRUCTURE, self if has_reports else self._sink)
        ):
            if found["name"] is not None and not totals:
                verbose = True
                yield from self._read_test(*found.groups()[:9])
            elif found["key"]:
                yield from self._field(found["key"], found["value"].strip())
            elif found["total"]:
                *_, word, count = found["total"].split()
                totals[word.partition("/")[0]] = int(count)
            elif found["exits"]:
                self._exits = found["exits"]
            elif found["foreign"]:
                yield log_error(
                    f"another run's failure is mixed into this one: {cursor.line[:300]}"
                )
            elif totals or (found["title"] and self._test):
                cursor.back()  # the next run has begun
                break
            elif found["test"] and not verbose and _is_result_line(cursor.line):
                yield from self._begin(found["test"], None, found["verdict"], None)
        is_unfinished = self._test and not self._test.result
        yield from self._end()
        if "Fail" in totals:
            yield from self._check(totals)
        elif not is_unfinished:
            done = plural(sum(self._seen.values()), "test")
            yield log_error(
                f"the log is cut short: runfabtests.sh's totals are missing after {done}"
            )

    def _read_test(
        self,
        name: str,
        stamp: str | None,
        result: str | None,
        time: str | None,
        server: str | None,
        server_text: str,
        client: str | None,
        client_text: str,
        is_followed_by_a_name: str | None,
    ) -> list[Case]:
        """Read a test from its `- name:` line on, and return the cases that are now complete."""
        is_plain = not (self._test or self._exits or self._cursor.diagnostics.has_reports)
        if result and is_followed_by_a_name and is_plain:
            log, case = self._cursor.log, self._count_case(name.strip(), stamp, result, time)
            if server is not None:
                case.outputs.append(_output("server", server, server_text, log))
                if client is not None:
                    case.outputs.append(_output("client", client, client_text, log))
                case.measurements = _measurements([server_text, client_text or ""])
            return [case]
        ended = self._begin(name, stamp, result, time)
        if server is not None:
            self._open("server", server, server_text)
        if client is not None:
            self._open("client", client, client_text)
        return ended + self._end() if result and is_followed_by_a_name else ended

    def _begin(
        self, name: str, stamp: str | None, result: str | None, time: str | None
    ) -> list[Case]:
        ended = self._end()
        self._test = _FabtestsTest(name.strip(), stamp, result, time, self._exits)
        self._exits = ""
        if self._cursor.diagnostics.has_reports:
            self._test.shell_messages, self._shell_messages = (
                self._shell_messages.text,
                BoundedOutput(),
            )
        return ended

    def _open(self, role: str, command: str | None, text: str = "") -> None:
        if (test := self._test) and len(test.outputs) < _MOST_SIDES:
            if command:
                test.commands[role] = command.strip()
            self._sink = test.outputs[role] = BoundedOutput(text)

    def _field(self, key: str, value: str) -> list[Case]:
        ended = []
        if key in ("timestamp", "result") and (not self._test or self._test.result):
            ended = self._begin(self._split_off("- name: ") or "(no name)", None, None, None)
        if not (test := self._test):
            return ended
        if key == "timestamp":
            test.stamp = value
        elif key == "result":
            test.result = value
        elif key == "time":
            test.time = value if re.fullmatch(r"\d{1,9}", value) else None
        elif key.endswith("_cmd"):
            test.commands[key[:6]] = value
        else:
            role = key.replace("_stdout", "")
            shares_a_line = role == "client" and role not in test.commands
            self._open(role, self._split_off("  client_cmd: ") if shares_a_line else None)
        return ended

    def _split_off(self, key: str) -> str:
        """Return the value of a key that the script printed at the end of a test's last line.

        That happens when the test's output lacks its final newline.
        """
        text = self._sink.text if self._sink else ""
        at = text.rfind(key, text.rfind("\n") + 1)
        if at < 0 or not self._sink:
            return ""
        self._sink.keep(at)
        return text[at + len(key) :].strip()

    def _end(self) -> list[Case]:
        test, self._test, self._sink = self._test, None, None
        if not test:
            return []
        case = self._count_case(test.name, test.stamp, test.result or "", test.time)
        case.reason += f": {test.exits}" if test.exits else ""
        texts = [_STRAY.sub("", bounded.text) for bounded in test.outputs.values()]
        for (role, bounded), text in zip(test.outputs.items(), texts, strict=True):
            command = test.commands.get(role[:6], "")
            case.outputs.append(_output(role, command, text, self._cursor.log, bounded.left_out))
        case.measurements = _measurements(texts)
        if self._cursor.diagnostics.has_reports:
            own = "".join(line for text in texts for line in _INDENTED.findall(text))
            self._cursor.diagnostics.attribute_to_test(
                case, own + test.shell_messages * case.outcome.bad
            )
        return [case]

    def _count_case(self, name: str, stamp: str | None, result: str, time: str | None) -> Case:
        """Make a test's case, and count it for the check against the totals."""
        word, outcome, reason = _verdict(result)
        if word:
            self._seen[word] += 1
        duration = float(time or 0)
        ended = _timestamp(stamp) if stamp else 0
        return Case(name, outcome, reason, ended - duration if ended > duration else 0, duration)

    def _check(self, totals: dict[str, int]) -> Iterator[Case]:
        self._seen["Notrun"] += self._seen["Excluded"]
        seen = {word: self._seen[word] for word in totals}
        if seen != totals:
            yield log_error(
                f"part of the log is missing: its totals are {_listed(totals)}, "
                f"but it shows {_listed(seen)}"
            )


def _is_result_line(line: str) -> bool:
    return line.startswith("fi_") or len(line) >= _SHORTEST_RESULT_LINE


def _listed(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {word}" for word, count in counts.items())


@functools.lru_cache(maxsize=16)
def _verdict(result: str) -> tuple[str | None, Outcome, str]:
    """Return the script's word for a result, and the outcome and reason that it stands for."""
    word, _, fraction = result.partition(" ")
    if not word:
        return None, Outcome.ERROR, "the log is cut short: this test has no result"
    if word not in _OUTCOMES:
        return None, Outcome.ERROR, f'the result "{result}" is unknown or cut short'
    reason = f"{_REASONS[word] or word} {fraction}" if fraction.strip("[/]") else _REASONS[word]
    return word, _OUTCOMES[word], reason


def _output(role: str, command: str, text: str, log: str, left_out: int = 0) -> Output:
    text = text.replace("\n    ", "\n").lstrip("\n").rstrip()
    return Output(role, command.strip(), "", log, head_and_tail(text, left_out))


def _measurements(outputs: list[str]) -> list[Measurement]:
    """Return the client's measurements if it has any. Both sides print the table."""
    for output in reversed(outputs):
        if found := measurements_in(output):
            return found
    return []


def _timestamp(stamp: str) -> int:
    """Return seconds since the epoch, or 0 if the text is not a time in UTC."""
    if not (found := _STAMP.fullmatch(stamp.strip())) or not (midnight := _midnight(found[1])):
        return 0
    return midnight + int(found[2]) * 3600 + int(found[3]) * 60 + int(found[4])


@functools.lru_cache(maxsize=4)
def _midnight(day: str) -> int:
    day = day.replace("-", "")
    try:
        return max(0, calendar.timegm((int(day[:4]), int(day[4:6]), int(day[6:]), 0, 0, 0)))
    except ValueError:
        return 0


def _read(cursor: Cursor, _: OpensOtherSection) -> Iterator[Case]:
    return _FabtestsRun(cursor).cases()


FABTESTS = register(
    Format(
        "fabtests",
        ("- name: ", "Pass", "Fail", "Notrun", "Excluded", "Result"),
        rf"- name:(?:   \S| +fi_)|{_TITLE}|# Total Pass +\d{{1,9}} *$|fi_\w.*: *{_RESULT} *$",
        _read,
        signature=r"# Total Fail +\d+ *$|(?<!\S)fi_\w.{0,300}: +Fail(?: \[\d*/\d*\])? *$",
        check_hints=("Fail",),
        attributes_diagnostics=True,
        explains_exit=exit_counts_failures,
    )
)


_HOST = re.compile(r"(?<!\S)\[?(\d+(?:\.\d+){3}|[A-Za-z][A-Za-z0-9.-]*)\]?:?\s+(?:\| )?$")
_TRACED_BY = re.compile(r"(\d+(?:\.\d+){3} )\+")


def host_and_start_of_tests(log: Path) -> tuple[str | None, int | None]:
    """Return the host that a log's lines name, and the byte at which fabtests' results start."""
    with log.open("rb") as file:
        encoding = encoding_of_log(file.read(BLOCK))
    # Each line is encoded again to count its bytes, so invalid ones have to be kept.
    errors = "replace" if encoding.startswith(("utf_16", "utf_32")) else "surrogateescape"
    encoder = codecs.getincrementalencoder(encoding)(errors)
    opening = re.compile(rf"{prefixes.PREFIX}(?:{FABTESTS.start})")
    hint = re.compile("|".join(map(re.escape, FABTESTS.hints)))
    at, prefix = 0, ""
    with log.open(encoding=encoding, errors=errors, newline="") as lines:
        while line := lines.readline(BLOCK):
            clean = without_terminal_codes(without_marks(line))
            if hint.search(clean) and (found := opening.match(clean)):
                return _host(found["prefix"]), at
            if not prefix and (traced := _TRACED_BY.match(clean)):
                prefix = traced[1]
            at += len(encoder.encode(line))
    return _host(prefix), None


def _host(prefix: str) -> str | None:
    return found[1] if (found := _HOST.search(prefix)) else None
