"""Finds what sanitizers, valgrind, launchers and other tools print when something has gone wrong.

This is the one detector for live runs and converted logs. Its patterns are in diagnostics.toml.
"""

import enum
import functools
import html
import re
import sys
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from fabci.config.settings import AcceptedDiagnostic
from fabci.logs import prefixes
from fabci.logs.decoding import BLOCK, clean_text
from fabci.logs.prefixes import opens_a_quotation, traced_command
from fabci.model.secrets import Secrets
from fabci.model.text import head_and_tail

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MOST_REPORTS = 2000
"""Different reports that are remembered of one log. Any more are only counted."""
_LONGEST_LINE = 16 << 10
_OVERLAP = 500
"""A longer line is scanned in parts, each of which repeats this much of the one before."""
_LONGEST_TEXT = 300
_MOST_LINES = 400
"""The most lines that are kept of one report."""
_MOST_OTHER_LINES = 12
"""Lines in a row that are not known to belong to a report, after which it counts as ended."""
_XML_TEXT = re.compile(r".*(?:<(?:system-out|system-err|failure|error)\b[^>]*>|<!\[CDATA\[)")
_SHORT_TEXT = 2000
_DIGITS = b"0123456789abcdef"
"""The hexadecimal ones are included, since debug logs are full of addresses."""
_SEPARATORS_TO_SPACES = bytes.maketrans(b"./_,:;", b"      ")


class DiagnosticKind(enum.Enum):
    """What a report is about, which decides where it counts."""

    LEAK = "leak"
    CHECKER = "checker"
    """Any other finding of a sanitizer or of valgrind."""
    SCHEDULER = "scheduler"
    """The scheduler ended the job."""
    LAUNCHER = "launcher"
    """An MPI launcher says that a rank died."""
    CRASH = "crash"
    BUILD = "build"
    """The verdict of make or ninja."""
    CI = "ci"
    """The verdict of a CI server."""
    RUNNER = "runner"
    """Another test runner's summary, with failures in it."""
    POSSIBLE_CRASH = "possible crash"
    """Good runs print these too. They count next to a table, and explain a missing result."""
    LIBRARY_ERROR = "library error"
    """A program may recover from these. They count where they end a benchmark's table."""
    SCRIPT_ERROR = "script error"
    """A script may go on after these. They count where they end its trace, or the log."""


IN_ANY_TEST = frozenset({DiagnosticKind.LEAK, DiagnosticKind.CHECKER, DiagnosticKind.SCHEDULER})
"""What fails even a test that provokes errors on purpose."""
IN_A_PROGRAM = IN_ANY_TEST | {DiagnosticKind.LAUNCHER, DiagnosticKind.CRASH}
"""What fails a program that is meant to run to its end."""
IN_A_LOG = IN_A_PROGRAM | {DiagnosticKind.BUILD, DiagnosticKind.CI, DiagnosticKind.RUNNER}
"""What fails a whole log, unless something accounts for it."""


class Family(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """Some of one tool's messages, as diagnostics.toml describes them."""

    tool: str
    kind: DiagnosticKind
    hints: list[str]
    """Plain text, of which every line that a pattern matches holds at least one piece."""
    reports: list[str]
    """Patterns for the first line of a report. The group `text` is what to show of it, `process`
    the process that printed it, `status` an exit code and `count` a number of failed tests."""
    unless: str = ""
    """A pattern for lines that only look like reports."""
    heading: str = ""
    """A line that the tool prints once, and that is part of each of these reports."""
    body: str = ""
    """A pattern for the further lines of a report."""
    end: str = ""
    """A pattern for its last line. If that comes, all the lines before it are part of it."""
    totals: list[str] = []
    """Patterns for lines that sum up `count` reports, or one. Such a line is a report itself only
    if the log has not shown that many."""
    withdrawn_by: str = ""
    """A pattern for a later line which shows that the report is to be ignored."""
    is_forgiven_by_trace: bool = False
    """A script that goes on to trace another command has dealt with it."""
    follows_failed_tests: bool = False
    """A failed test causes this message, so the same known failure excuses both."""
    may_be_provoked: bool = False
    """A test that expects to crash causes it."""
    blames_the_cluster: bool = False
    """The machine is at fault, not the code under test."""
    exit_codes: list[int] = []
    """What the tool makes a program exit with, by default, once it has reported."""
    format: str = ""
    """The log format whose failed cases account for a runner's summary, if there is one."""


class AfterTable(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Patterns for the lines after a benchmark's table. diagnostics.toml explains each list."""

    next_step: tuple[str, ...]
    harmless: tuple[str, ...]
    harmless_boxes: tuple[str, ...]
    routine: tuple[str, ...]
    alarming: str
    reassuring: str


class Patterns(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of diagnostics.toml."""

    family: list[Family]
    after_table: AfterTable


@functools.cache
def patterns() -> Patterns:
    text = Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), Patterns)


@dataclass
class Diagnostic:
    """One report in a log."""

    family: Family
    text: str
    """The first line, without the log's prefix."""
    report: str = ""
    """All the lines."""
    status: int | None = None
    """The exit code that it names."""
    failed_tests: int = 1
    """The number of failed tests, if it is a runner's summary."""
    matching: Sequence[AcceptedDiagnostic] = ()
    """The entries of accepted_diagnostics whose pattern matches it."""
    times: int = 1
    """How often the log holds it."""

    @property
    def kind(self) -> DiagnosticKind:
        return self.family.kind

    @property
    def reason(self) -> str:
        tool = self.family.tool
        return self.text if tool.lower() in self.text.lower() else f"{tool}: {self.text}"

    @property
    def identity(self) -> int:
        """A hash that is the same for one report in a whole log, in XML and in a test's output."""
        words = re.sub(r"\W", "", html.unescape(self.text.partition("</")[0]))[:100]
        return hash((self.family.tool, words, *self.matching))

    def acceptance(self, test: str | None) -> AcceptedDiagnostic | None:
        """Return the entry that accepts it in this test. None stands for outside any test."""
        return next((entry for entry in self.matching if is_for_test(entry, test)), None)


def is_for_test(entry: AcceptedDiagnostic, test: str | None) -> bool:
    """Say whether an entry applies to a test. None stands for outside any test."""
    if entry.test is None:
        return True
    return test is not None and (entry.test == test or fnmatchcase(test, entry.test))


@dataclass
class _OpenReport:
    """A report whose lines are still being collected, or that may yet be withdrawn."""

    diagnostic: Diagnostic
    process: str | None
    lines: list[str]
    other_lines: list[str] = field(default_factory=list)
    """The lines since the last one that is known to be part of the report."""


class Scanner:
    """Finds the reports in a log. It reads the log once, piece by piece, in bounded memory."""

    def __init__(
        self,
        accepted: Sequence[AcceptedDiagnostic] = (),
        kinds: frozenset[DiagnosticKind] = IN_A_LOG,
    ) -> None:
        self._accepted, self._kinds = accepted, kinds
        self.has_reports = False
        self.found: dict[int, Diagnostic] = {}
        """By identity. It is complete only after `finish`."""
        self.overflow: Diagnostic | None = None
        """Stands for the reports beyond MOST_REPORTS that not every test would accept."""
        self._partial_line = ""
        self._open: _OpenReport | None = None
        self._provisional: list[_OpenReport] = []
        self._shown: Counter[tuple[Family | str, str | None]] = Counter()
        """How many reports each process has printed, by family and by tool."""
        self._summed_up: Counter[tuple[str, str | None]] = Counter()

    def add(self, piece: str) -> None:
        """Scan the next piece of the log, which may end in the middle of a line."""
        text, at = self._partial_line + piece, 0
        if "<" in text and "<std" in text:  # the search for one character is much quicker
            text = prefixes.OPEN_MPI_TAG.sub("", text)
        end = text.rfind("\n") + 1
        self._partial_line = text[end:]
        if len(self._partial_line) > _LONGEST_LINE:  # it cannot wait for its end
            self._partial_line, text, end = text[-_OVERLAP:], f"{text}\n", len(text) + 1
        for start, hints in sorted(_lines_with_hints(text, end, self._kinds).items()):
            self._pass_over(text, at, start)
            at = text.index("\n", start) + 1
            for part in range(start, max(start + 1, at - _OVERLAP), _LONGEST_LINE - _OVERLAP):
                self._take(text[part : min(at - 1, part + _LONGEST_LINE)], hints)
        self._pass_over(text, at, end)

    def finish(self) -> list[Diagnostic]:
        """End the log, and return each different report once."""
        if self._partial_line:
            self.add("\n")
        self._close()
        for reading in self._provisional:
            self._keep(reading)
        self._provisional = []
        return [*self.found.values(), *filter(None, [self.overflow])]

    def _pass_over(self, text: str, start: int, end: int) -> None:
        """Read lines without a hint, which can only continue a report or withdraw one."""
        while self._open and start < end:
            line_end = text.index("\n", start)
            if not self._continues(text[start:line_end]):
                break
            start = line_end + 1
        if self._provisional and start < end:
            self._withdraw(text[start:end])

    def _take(self, line: str, hints: tuple[str, ...]) -> None:
        if "<" in line and (markup := _XML_TEXT.match(line)):
            line = line[markup.end() :]
        matched = _match(line, _families(self._kinds, hints))
        if matched and self._is_summed_up(*matched):
            matched = None
        if matched or not (self._open and self._continues(line)):
            self._close()
        if self._provisional:
            self._withdraw(line)
        if matched:
            self._begin(line, *matched)

    def _is_summed_up(self, family: Family, pattern: str, found: re.Match[str]) -> bool:
        """True for a total that the reports before it account for."""
        if pattern not in family.totals:
            return False
        groups = found.groupdict()
        process = groups.get("process")
        self._summed_up[pattern, process] += int(groups.get("count") or 1)
        shown = self._shown[family if family.kind is DiagnosticKind.LEAK else family.tool, process]
        if self._summed_up[pattern, process] <= shown:
            return True
        self._summed_up[pattern, process] = shown + 1  # it is about to count as one itself
        return False

    def _begin(self, line: str, family: Family, _: str, found: re.Match[str]) -> None:
        groups = found.groupdict()
        text = " ".join((groups.get("text") or line[found.start() :]).split())[:_LONGEST_TEXT]
        diagnostic = Diagnostic(family, text, failed_tests=int(groups.get("count") or 1))
        diagnostic.status = int(groups["status"]) if groups.get("status") else None
        self.has_reports, process = True, groups.get("process")
        if len(self._shown) > MOST_REPORTS:  # each process under valgrind has a count of its own
            self._shown.clear()
            self._summed_up.clear()
        self._shown.update([(family, process), (family.tool, process)])
        self._open = _OpenReport(diagnostic, process, [*filter(None, [family.heading]), line])
        if not family.body and not family.end:
            self._close()

    def _continues(self, line: str) -> bool:
        """Add a line to the open report, or end the report if the line shows that it is over."""
        assert self._open
        reading, family, line = self._open, self._open.diagnostic.family, line[:_LONGEST_LINE]
        is_last = bool(family.end and re.search(family.end, line))
        if is_last or (family.body and re.search(family.body, line)):
            reading.lines += [*reading.other_lines, line]
            reading.other_lines = []
            if is_last or len(reading.lines) > _MOST_LINES:
                self._close()
            return True
        if family.end and len(reading.other_lines) < _MOST_OTHER_LINES:
            reading.other_lines.append(line)
            return True
        self._close()
        return False

    def _close(self) -> None:
        reading, self._open = self._open, None
        if not reading:
            return
        diagnostic, family = reading.diagnostic, reading.diagnostic.family
        lines = [diagnostic.reason, diagnostic.text, *reading.lines]
        diagnostic.matching = [
            entry for entry in self._accepted if any(re.search(entry.pattern, x) for x in lines)
        ]
        diagnostic.report, reading.lines = head_and_tail("\n".join(reading.lines)), []
        may_be_withdrawn = family.withdrawn_by or family.is_forgiven_by_trace
        if may_be_withdrawn and len(self._provisional) < MOST_REPORTS:
            self._provisional.append(reading)
        else:
            self._keep(reading)

    def _withdraw(self, text: str) -> None:
        """Drop the provisional reports that this later text shows to be harmless."""
        for family in {reading.diagnostic.family for reading in self._provisional}:
            later = re.finditer(family.withdrawn_by, text) if family.withdrawn_by else ()
            processes = {found.groupdict().get("process") for found in later}
            if family.is_forgiven_by_trace and "+" in text:
                processes |= {None} if any(map(traced_command, text.split("\n"))) else set()
            if processes:
                self._provisional = [
                    reading
                    for reading in self._provisional
                    if reading.diagnostic.family is not family or reading.process not in processes
                ]

    def _keep(self, reading: _OpenReport) -> None:
        diagnostic = reading.diagnostic
        if known := self.found.get(identity := diagnostic.identity):
            known.times += 1
        elif len(self.found) < MOST_REPORTS:
            self.found[identity] = diagnostic
        elif not diagnostic.acceptance(None):
            diagnostic.times += self.overflow.times if self.overflow else 0
            diagnostic.matching, self.overflow = (), diagnostic


def scan_text(
    text: Iterable[str],
    accepted: Sequence[AcceptedDiagnostic] = (),
    kinds: Collection[DiagnosticKind] = IN_A_LOG,
) -> list[Diagnostic]:
    """Return the reports in a text, which is given as one string or in pieces."""
    scanner = Scanner(accepted, frozenset(kinds))
    for piece in [text] if isinstance(text, str) else text:
        scanner.add(piece)
    return scanner.finish()


def scan_file(
    log: Path,
    accepted: Sequence[AcceptedDiagnostic] = (),
    kinds: Collection[DiagnosticKind] = IN_A_LOG,
    secrets: Secrets | None = None,
) -> list[Diagnostic]:
    """Return the reports in the log of a process that fabci ran. It may be of any size."""
    return scan_text(text_of(log, secrets), accepted, kinds)


def text_of(log: Path, secrets: Secrets | None = None) -> Iterator[str]:
    """Yield a log as clean text, in blocks."""
    with log.open("rb") as file:
        yield from clean_text(iter(lambda: file.read(BLOCK), b""), secrets or Secrets(), "utf-8")


def _is_prefix(text: str) -> bool:
    return not text.strip() or any(_prefix().fullmatch(one) for one in (text, f"{text.rstrip()} "))


@functools.cache
def _prefix() -> re.Pattern[str]:
    return re.compile(prefixes.PREFIX)


@functools.lru_cache(maxsize=256)
def _families(kinds: frozenset[DiagnosticKind], hints: tuple[str, ...]) -> list[Family]:
    """Return the families of these kinds that have one of these hints."""
    families = (family for family in patterns().family if family.kind in kinds)
    return [family for family in families if any(hint in family.hints for hint in hints)]


@functools.cache
def _hints(kinds: frozenset[DiagnosticKind]) -> list[tuple[str, bytes]]:
    """Return each hint, with its longest word."""
    hints = {hint for family in patterns().family if family.kind in kinds for hint in family.hints}
    return [(hint, max(_words(hint), key=len, default=b"")) for hint in sorted(hints)]


def _words(text: str) -> set[bytes]:
    """Return the different words of a text, without their digits."""
    different_lines = set(text.encode("ascii", "ignore").translate(None, _DIGITS).split(b"\n"))
    return set(b" ".join(different_lines).translate(_SEPARATORS_TO_SPACES).split())


def _lines_with_hints(
    text: str, end: int, kinds: frozenset[DiagnosticKind]
) -> dict[int, tuple[str, ...]]:
    """Return the hints that each line holds, by where the line starts.

    Without their numbers, most lines of a log are repeats, and the rest have few different words.
    Searching those words first rules out most hints at little cost.
    """
    lines: dict[int, tuple[str, ...]] = {}
    vocabulary = b" ".join(_words(text)) if end > _SHORT_TEXT else None
    for hint, word in _hints(kinds):
        at = text.find(hint, 0, end) if vocabulary is None or word in vocabulary else -1
        while at >= 0:
            start = text.rfind("\n", 0, at) + 1
            lines[start] = (*lines.get(start, ()), hint)
            at = text.find(hint, text.index("\n", at), end)
    return lines


def _match(line: str, families: list[Family]) -> tuple[Family, str, re.Match[str]] | None:
    for family in families:
        if family.unless and re.search(family.unless, line):
            continue
        for pattern in (*family.reports, *family.totals):
            if not (found := re.search(pattern.removeprefix("^"), line)):
                continue
            before = line[: found.start()]
            if not opens_a_quotation(before, line[found.start() :]) and (
                pattern[0] != "^" or _is_prefix(before)
            ):
                return family, pattern, found
    return None
