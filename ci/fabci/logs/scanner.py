"""Finds the diagnostics in a log. Live runs and converted logs both use this scanner."""

import functools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.settings import AcceptedDiagnostic
from fabci.logs import prefixes
from fabci.logs.decoding import BLOCK, clean_text
from fabci.logs.diagnostics import (
    IN_A_LOG,
    Diagnostic,
    DiagnosticKind,
    DiagnosticRule,
    diagnostic_patterns,
)
from fabci.logs.prefixes import opens_a_quotation, traced_command
from fabci.logs.signatures import signature
from fabci.model.secrets import Secrets
from fabci.model.text import head_and_tail

MOST_REPORTS = 2000
"""The most distinct reports that are kept from one log. Any more are only counted."""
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
"""The digits that `_words` removes. They are hexadecimal, as debug logs are full of addresses."""
_SEPARATORS_TO_SPACES = bytes.maketrans(b"./_,:;", b"      ")


@dataclass
class _OpenReport:
    """A report whose lines are still being collected, or that may yet be withdrawn."""

    diagnostic: Diagnostic
    process: str | None
    lines: list[str]
    other_lines: list[str] = field(default_factory=list)
    """The lines since the last one that is known to be part of the report."""


class DiagnosticScanner:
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
        self._shown: Counter[tuple[DiagnosticRule | str, str | None]] = Counter()
        """How many reports each process has printed, by rule and by tool."""
        self._summed_up: Counter[tuple[str, str | None]] = Counter()

    def add(self, piece: str) -> None:
        """Scan the next piece of the log, which may end in the middle of a line."""
        text, at = self._partial_line + piece, 0
        if "<" in text and "<std" in text:  # the search for one character is much quicker
            text = prefixes.OPEN_MPI_TAG.sub("", text)
        end = text.rfind("\n") + 1
        self._partial_line = text[end:]
        if len(self._partial_line) > _LONGEST_LINE:  # too long to hold until its end comes
            self._partial_line, text, end = text[-_OVERLAP:], f"{text}\n", len(text) + 1
        for start, hints in sorted(_lines_with_hints(text, end, self._kinds).items()):
            self._read_unhinted_lines(text, at, start)
            at = text.index("\n", start) + 1
            for part in range(start, max(start + 1, at - _OVERLAP), _LONGEST_LINE - _OVERLAP):
                self._read_hinted_line(text[part : min(at - 1, part + _LONGEST_LINE)], hints)
        self._read_unhinted_lines(text, at, end)

    def finish(self) -> list[Diagnostic]:
        """End the log, and return each different report once."""
        if self._partial_line:
            self.add("\n")
        self._close()
        for pending in self._provisional:
            self._keep(pending)
        self._provisional = []
        return [*self.found.values(), *filter(None, [self.overflow])]

    def _read_unhinted_lines(self, text: str, start: int, end: int) -> None:
        """Read lines without a hint, which can only continue a report or withdraw one."""
        while self._open and start < end:
            line_end = text.index("\n", start)
            if not self._continues(text[start:line_end]):
                break
            start = line_end + 1
        if self._provisional and start < end:
            self._withdraw(text[start:end])

    def _read_hinted_line(self, line: str, hints: tuple[str, ...]) -> None:
        if "<" in line and (markup := _XML_TEXT.match(line)):
            line = line[markup.end() :]
        matched = _match(line, _rules_with_hints(self._kinds, hints))
        if matched and self._is_summed_up(*matched):
            matched = None
        if matched or not (self._open and self._continues(line)):
            self._close()
        if self._provisional:
            self._withdraw(line)
        if matched:
            self._begin(line, *matched)

    def _is_summed_up(self, rule: DiagnosticRule, pattern: str, found: re.Match[str]) -> bool:
        """Return True for a summary line that only counts reports which were already found."""
        if pattern not in rule.totals:
            return False
        groups = found.groupdict()
        process = groups.get("process")
        self._summed_up[pattern, process] += int(groups.get("count") or 1)
        shown = self._shown[rule if rule.kind is DiagnosticKind.LEAK else rule.tool, process]
        if self._summed_up[pattern, process] <= shown:
            return True
        self._summed_up[pattern, process] = shown + 1  # it is about to count as one itself
        return False

    def _begin(self, line: str, rule: DiagnosticRule, _: str, found: re.Match[str]) -> None:
        groups = found.groupdict()
        text = " ".join((groups.get("text") or line[found.start() :]).split())[:_LONGEST_TEXT]
        diagnostic = Diagnostic(rule, text, failed_tests=int(groups.get("count") or 1))
        diagnostic.status = int(groups["status"]) if groups.get("status") else None
        self.has_reports, process = True, groups.get("process")
        if len(self._shown) > MOST_REPORTS:  # each process under valgrind has a count of its own
            self._shown.clear()
            self._summed_up.clear()
        self._shown.update([(rule, process), (rule.tool, process)])
        self._open = _OpenReport(diagnostic, process, [*filter(None, [rule.heading]), line])
        if not rule.body and not rule.end:
            self._close()

    def _continues(self, line: str) -> bool:
        """Add a line to the open report, or end the report if the line shows that it is over."""
        assert self._open
        pending, rule, line = self._open, self._open.diagnostic.rule, line[:_LONGEST_LINE]
        is_last = bool(rule.end and re.search(rule.end, line))
        if is_last or (rule.body and re.search(rule.body, line)):
            pending.lines += [*pending.other_lines, line]
            pending.other_lines = []
            if is_last or len(pending.lines) > _MOST_LINES:
                self._close()
            return True
        if rule.end and len(pending.other_lines) < _MOST_OTHER_LINES:
            pending.other_lines.append(line)
            return True
        self._close()
        return False

    def _close(self) -> None:
        pending, self._open = self._open, None
        if not pending:
            return
        diagnostic, rule = pending.diagnostic, pending.diagnostic.rule
        if rule.has_signature:
            diagnostic.signature = signature(diagnostic.text, pending.lines)
        lines = [diagnostic.reason, diagnostic.headline, diagnostic.text, *pending.lines]
        diagnostic.matching = [
            entry for entry in self._accepted if any(re.search(entry.pattern, x) for x in lines)
        ]
        diagnostic.report, pending.lines = head_and_tail("\n".join(pending.lines)), []
        may_be_withdrawn = rule.withdrawn_by or rule.is_forgiven_by_trace
        if may_be_withdrawn and len(self._provisional) < MOST_REPORTS:
            self._provisional.append(pending)
        else:
            self._keep(pending)

    def _withdraw(self, text: str) -> None:
        """Drop the provisional reports that this later text shows to be harmless."""
        for rule in {pending.diagnostic.rule for pending in self._provisional}:
            later = re.finditer(rule.withdrawn_by, text) if rule.withdrawn_by else ()
            processes = {found.groupdict().get("process") for found in later}
            if rule.is_forgiven_by_trace and "+" in text:
                processes |= {None} if any(map(traced_command, text.split("\n"))) else set()
            if processes:
                self._provisional = [
                    pending
                    for pending in self._provisional
                    if pending.diagnostic.rule is not rule or pending.process not in processes
                ]

    def _keep(self, pending: _OpenReport) -> None:
        diagnostic = pending.diagnostic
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
    scanner = DiagnosticScanner(accepted, frozenset(kinds))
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
def _rules_with_hints(
    kinds: frozenset[DiagnosticKind], hints: tuple[str, ...]
) -> list[DiagnosticRule]:
    """Return the rules of these kinds that have one of these hints."""
    rules = (rule for rule in diagnostic_patterns().rule if rule.kind in kinds)
    return [rule for rule in rules if any(hint in rule.hints for hint in hints)]


@functools.cache
def _hints(kinds: frozenset[DiagnosticKind]) -> list[tuple[str, bytes]]:
    """Return each hint, with its longest word."""
    hints = {
        hint for rule in diagnostic_patterns().rule if rule.kind in kinds for hint in rule.hints
    }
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


def _match(
    line: str, rules: list[DiagnosticRule]
) -> tuple[DiagnosticRule, str, re.Match[str]] | None:
    for rule in rules:
        if rule.unless and re.search(rule.unless, line):
            continue
        for pattern in (*rule.reports, *rule.totals):
            if not (found := re.search(pattern.removeprefix("^"), line)):
                continue
            before = line[: found.start()]
            if not opens_a_quotation(before, line[found.start() :]) and (
                pattern[0] != "^" or _is_prefix(before)
            ):
                return rule, pattern, found
    return None
