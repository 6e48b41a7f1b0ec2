"""Diagnostics: what sanitizers, valgrind, launchers and other tools print about a failure.

This module defines their kinds, and loads the rules that recognise them from diagnostics.toml.
`scanner` applies the rules to a log. One diagnostic, which may have many lines, is a "report".
"""

import enum
import functools
import html
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

import msgspec

from fabci.config.settings import AcceptedDiagnostic

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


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
"""The kinds that fail even a test that provokes errors on purpose."""
IN_A_PROGRAM = IN_ANY_TEST | {DiagnosticKind.LAUNCHER, DiagnosticKind.CRASH}
"""The kinds that fail a program that is meant to run to its end."""
IN_A_LOG = IN_A_PROGRAM | {DiagnosticKind.BUILD, DiagnosticKind.CI, DiagnosticKind.RUNNER}
"""The kinds that fail a whole log, unless a failed test explains them."""


class DiagnosticRule(msgspec.Struct, frozen=True, eq=False, forbid_unknown_fields=True):
    """One `[[rule]]` of diagnostics.toml, which recognises some of one tool's messages."""

    tool: str
    kind: DiagnosticKind
    hints: list[str]
    """Strings of which every line that a pattern matches contains at least one."""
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
    """It is ignored if `set -x` shows a later command, since the script has then handled it."""
    follows_failed_tests: bool = False
    """A failed test causes this message, so the same known failure excuses both."""
    may_be_provoked: bool = False
    """A test that expects to crash causes it."""
    blames_the_cluster: bool = False
    """The machine is at fault, not the code under test."""
    exit_codes: list[int] = []
    """What the tool makes a program exit with, by default, once it has reported."""
    has_signature: bool = False
    """Its reports are a sanitizer's, which `signatures` sums up."""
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


class DiagnosticPatterns(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The content of diagnostics.toml."""

    rule: list[DiagnosticRule]
    after_table: AfterTable


@functools.cache
def diagnostic_patterns() -> DiagnosticPatterns:
    text = Path(__file__).with_suffix(".toml").read_text(encoding="utf-8")
    return msgspec.convert(tomllib.loads(text), DiagnosticPatterns)


@dataclass
class Diagnostic:
    """One report in a log."""

    rule: DiagnosticRule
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
    signature: str = ""
    """For a sanitizer's report, its kind and its top frames. It is the same in every run."""

    @property
    def kind(self) -> DiagnosticKind:
        return self.rule.kind

    @property
    def reason(self) -> str:
        return self.signature or self.headline

    @property
    def headline(self) -> str:
        """The first line, with the name of the tool."""
        tool = self.rule.tool
        return self.text if tool.lower() in self.text.lower() else f"{tool}: {self.text}"

    @property
    def identity(self) -> int:
        """A hash that is the same for one report in a whole log, in XML and in a test's output."""
        words = re.sub(r"\W", "", html.unescape(self.text.partition("</")[0]))[:100]
        return hash((self.rule.tool, words, *self.matching))

    def acceptance(self, test: str | None) -> AcceptedDiagnostic | None:
        """Return the entry that accepts it in this test. None stands for outside any test."""
        return next((entry for entry in self.matching if is_for_test(entry, test)), None)


def is_for_test(entry: AcceptedDiagnostic, test: str | None) -> bool:
    """Say whether an entry applies to a test. None stands for outside any test."""
    if entry.test is None:
        return True
    return test is not None and (entry.test == test or fnmatchcase(test, entry.test))
