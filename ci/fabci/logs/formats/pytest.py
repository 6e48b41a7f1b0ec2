"""Reads pytest's console output: a letter or a line for each test, with or without xdist."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from fabci.logs.diagnostics import DiagnosticKind
from fabci.logs.registry import (
    Format,
    NothingRan,
    log_error,
    register,
)
from fabci.logs.runners import MOST_UNNAMED, FullOutput, RunnerReader, format_counts
from fabci.model.results import WHOLE_SUITE, Case, Outcome
from fabci.model.text import plural

# Results are counted under the words that the totals use.
_OUTCOMES = {
    "passed": Outcome.PASSED,
    "failed": Outcome.FAILED,
    "error": Outcome.ERROR,
    "skipped": Outcome.SKIPPED,
    "xfailed": Outcome.SKIPPED,
    "xpassed": Outcome.PASSED,
    "rerun": Outcome.FAILED,
}
_LETTERS = dict(zip(".FEsxXR", _OUTCOMES, strict=True))
_WORDS = dict(
    zip(("PASSED", "FAILED", "ERROR", "SKIPPED", "XFAIL", "XPASS", "RERUN"), _OUTCOMES, strict=True)
)
_REPORT_SECTIONS = {
    "passed": "PASSES",
    "failed": "FAILURES",
    "error": "ERRORS",
    "xfailed": "XFAILURES",
    "xpassed": "XPASSES",
}
_WORD = "|".join(_WORDS)
_NODE = r"[^\s:]+\.\w+::[^\s\[]+(?:\[.*?\](?= |$))?"
_PROGRESS = r"\[ *(?:\d+%|\d+/\d+)\]"
_LETTER = r"[.FEsxXRuy,-]"
_HEADER = r"=+ test session starts =+ *$"
_DURATION = r" in \d+\.\d+(?:s| seconds)(?: \([^()]*\))?"
_COUNTS = r"no tests ran|\d+ (?:x?passed|x?failed|skipped|deselected)(?:, \d+ [a-z ]+)*"
_TOTALS = (
    rf"(=+ )?(no tests ran|\d+ [a-z ]+?(?:, \d+ [a-z ]+?)*|(?:no|[\d/]+) tests? collected.*)"
    rf"{_DURATION}(?: =+)? *$"
)
_STOPPED = (
    r"!+ ((?:[\w.]+\.)?(?:Interrupted: |KeyboardInterrupt|Exit: |stopping after \d).*?) !+ *$"
)
_SECTION = (
    r"=+ (ERRORS|X?FAILURES|X?PASSES|short test summary info|warnings summary.*|slowest .*) =+ *$"
)
_HEADING = r"_+ (?!_ )(?:ERROR (?:at \w+ of|collecting) )?(.+?) _+ *$"
_COLLECTED = r"(?:collecting \.\.\. )?collected (\d{1,9}) items?(?:.* (\d{1,9}) deselected)?"
_WORKERS = r"(?:\d+ workers?|gw0) \[(\d{1,9})(?: items?)?\]"
_LETTER_LINE = rf"(?:(\S+\.\w+) )?({_LETTER}+) *({_PROGRESS})? *$"
_RESULT = rf"(?:<- \S+ )?({_WORD})(?: \((.*)\))?(?: +{_PROGRESS}| +[\d.]+[mu]?s| \(.*)? *$"
_XDIST_RESULT = rf"\[gw\d+\] (?:{_PROGRESS} )?({_WORD}) (\S.*?) *$"
_SUMMARY_LINE = rf"(?:SUB(?=FAILED))?({_WORD})(?:[(\[].*?[)\]])? ({_NODE}|[^\s\[]+)(?: - (.*))?"
_OWN_FAILURE = r"INTERNALERROR> |FAIL Required test coverage|ERROR: Coverage failure"


class _PytestReader(RunnerReader):
    """Reads one session. Tests that the log does not name get a case each from the totals."""

    def cases(self) -> Iterator[Case]:
        self._named: list[tuple[str, Case]] = []
        self._running = ""
        """The test that the latest line of -v names."""
        self._has_result = False
        self._files: dict[str, list[str]] = defaultdict(list)
        """For each kind of result, the file of each of its letters."""
        self._file = ""
        self._selected: int | None = None
        self._has_begun = self._reached_the_end = False
        self._is_exact = True
        """Nothing is mixed into the progress lines, so they must add up to the totals."""
        self._summary: list[tuple[str, str, str]] = []
        self._reports: dict[tuple[str, str], list[FullOutput]] = defaultdict(list)
        self._other = FullOutput()
        self._stopped = self._own_failure = ""
        totals = self._read()
        counts = _counts(totals) if totals is not None else None
        shown = Counter(word for word, _ in self._named)
        shown.update({word: len(files) for word, files in self._files.items()})
        yield from self._results(shown if counts is None else counts)
        yield from self._nested(self._other)
        if counts is None:
            yield from self._cut_short(shown.total())
            return
        if self._cursor.diagnostics.has_reports:  # with -s, tests show the crashes they provoke
            self._cursor.diagnostics.claim(
                self._other.blocks(), {DiagnosticKind.CRASH, DiagnosticKind.LAUNCHER}
            )
        if "collected" not in (totals or "") or self._stopped:  # --collect-only runs nothing
            yield from self._check(counts, shown, totals or "")

    def _read(self) -> str | None:
        """Read up to the totals, and return them."""
        has_header, inner_sessions, section, sink = False, 0, "", self._other
        for number, line in enumerate(self._lines()):
            totals = re.match(_TOTALS, line) if " in " in line else None
            is_header = bool(re.match(_HEADER, line))
            if inner_sessions or (is_header and number):
                inner_sessions += is_header - bool(totals and totals[1])
                sink.add_line(line)
            elif is_header:
                has_header = True
            elif totals and (totals[1] or not has_header):
                # With -q and -s, the totals are the first line that is recognised.
                self._is_exact &= bool(totals[1]) or self._has_begun
                return totals[2]
            elif stopped := re.match(_STOPPED, line):
                self._stopped, sink = stopped[1], self._other
            elif title := re.match(_SECTION, line):
                section, sink = title[1], self._other
            elif re.match(_OWN_FAILURE, line):
                self._own_failure = line
            elif not section:
                self._take_progress(line)
            elif section.isupper() and (heading := re.match(_HEADING, line)):
                self._reports[section, heading[1]].append(sink := FullOutput())
            elif section.startswith("short") and (found := re.match(_SUMMARY_LINE, line)):
                self._summary.append((_WORDS[found[1]], found[2], found[3] or ""))
            else:
                sink.add_line(line)
        return None

    def _take_progress(self, line: str) -> None:
        if not line.strip() or line.startswith("scheduling tests via"):
            return
        self._reached_the_end |= bool(re.search(r"\[(?:100%|(\d+)/\1)\]", line))
        if not self._has_begun and (count := re.match(_COLLECTED, line)):
            self._selected = int(count[1]) - int(count[2] or 0)
        elif not self._has_begun and (count := re.match(_WORKERS, line)):
            self._selected = int(count[1])
        elif found := re.match(_XDIST_RESULT, line):
            self._running = ""
            self._named.append((_WORDS[found[1]], _case(found[2], _WORDS[found[1]])))
        elif found := re.match(rf"({_NODE})(?: (.*)|$)", line):
            self._running, self._has_result = found[1], False
            if (rest := found[2] or "").strip() and not self._take_word(rest):
                self._take_output(rest)
        elif self._running and self._take_word(line):
            pass
        elif (found := re.match(_LETTER_LINE, line)) and (found[1] or found[3]):
            self._file = found[1] or self._file
            self._is_exact &= bool(found[3])
            for letter in filter(_LETTERS.__contains__, found[2]):
                self._files[_LETTERS[letter]].append(self._file)
        else:
            self._take_output(re.sub(r"^\S+\.py \.*", "", line))
            return
        self._has_begun = True

    def _take_word(self, text: str) -> bool:
        """Under -s a test may print such a word itself, so the last one counts."""
        if not (found := re.match(_RESULT, text)):
            return text.startswith("SUB")
        if self._has_result:
            self._named.pop()
        self._has_result, word = True, _WORDS[found[1]]
        self._named.append((word, _case(self._running, word, found[2] or "")))
        return True

    def _take_output(self, line: str) -> None:
        self._is_exact &= not self._has_begun
        self._other.add_line(line)

    def _results(self, counts: Counter[str]) -> Iterator[Case]:
        known = {(word, case.name): case for word, case in self._named}
        for word, name, message in self._summary:
            if case := known.get((word, name)):
                case.reason = _case(name, word, message).reason if message else case.reason
            else:
                known[word, name] = case = _case(name, word, message)
                self._named.append((word, case))
        reruns: dict[str, list[Case]] = defaultdict(list)
        for word, case in self._named:
            if word == "rerun":
                reruns[case.name].append(case)
            elif word != "passed" or ("error", case.name) not in known:  # its teardown failed
                case.earlier = reruns.pop(case.name, [])
                case.flaky = word == "passed" and bool(case.earlier)
                yield from self._with_report(word, case)
        for word in _OUTCOMES:
            if word != "rerun":
                yield from self._unnamed(word, counts[word])
        for (section, _), reports in self._reports.items():
            for report in reports if section != "XFAILURES" else ():
                yield from self._nested(report)

    def _with_report(self, word: str, case: Case) -> Iterator[Case]:
        """Its report is headed `Class.test[a::b]` where the test is `file::Class::test[a::b]`."""
        name, bracket, parameters = case.name.partition("[")
        heading = name.split("::", 1)[-1].replace("::", ".") + bracket + parameters
        if reports := self._reports.get((_REPORT_SECTIONS.get(word, ""), heading)):
            self._attach(case, report := reports.pop(0))
            if word != "xfailed":
                yield from self._nested(report, case)
        yield case

    def _unnamed(self, word: str, total: int) -> Iterator[Case]:
        """Yield the cases that the total counts beyond those that have a name."""
        named = Counter(case.name.partition("::")[0] for kind, case in self._named if kind == word)
        left = min(total, MOST_UNNAMED) - named.total()
        if _OUTCOMES[word].bad:
            for (section, heading), reports in self._reports.items():
                while left > 0 and reports and section == _REPORT_SECTIONS[word]:
                    left, case = left - 1, _case(heading, word)
                    self._attach(case, report := reports.pop(0))
                    yield from self._nested(report, case)
                    yield case
        files = Counter(self._files.get(word, ())) - named
        for file, count in files.items() if files.total() == left else [("", left)]:
            for number in range(1, count + 1):
                yield _case(f"{file}::({word} test {number})".removeprefix("::"), word)

    def _cut_short(self, results: int) -> Iterator[Case]:
        if self._running and not self._has_result:
            reason = "no result: it crashed or hung, or the log is cut short"
            yield Case(self._running, Outcome.ERROR, reason)
        cause = self._own_failure or self._stopped or "-qq prints none"
        done = plural(results, "test")
        yield log_error(f"the log is cut short: pytest's totals are missing after {done} ({cause})")

    def _check(self, counts: Counter[str], shown: Counter[str], totals: str) -> Iterator[Case]:
        """Compare the results with pytest's totals.

        Errors and skips in collection, and failed subtests, are counted but have no letter.
        """
        ran = sum(counts[word] for word in _OUTCOMES if word != "rerun")
        left = 0 if self._reached_the_end else (self._selected or 0) - ran
        is_at_the_last_test = "stopping after" in self._stopped and self._reached_the_end
        if self._own_failure:
            yield Case(WHOLE_SUITE, Outcome.FAILED, f"pytest says {self._own_failure}"[:500])
        elif self._stopped and not is_at_the_last_test:
            yield log_error(f"pytest was interrupted, so its run is cut short: {self._stopped}")
        elif left > 0:
            yield log_error(f"pytest stopped early: {plural(left, 'test')} never ran")
        elif not ran:
            yield NothingRan.reported_by("pytest", totals)
        elif any(shown[word] > counts[word] for word in ("failed", "error")) or (
            self._is_exact and shown["passed"] != counts["passed"]
        ):
            yield log_error(
                f"part of the log is missing: pytest's totals are {totals}, "
                f"but it shows {format_counts(shown)}"
            )


def _counts(totals: str) -> Counter[str]:
    found = re.findall(r"(\d{1,9}) ([a-z ]+)", totals)
    return Counter({word.removesuffix("s"): int(count) for count, word in found})


def _case(name: str, word: str, message: str = "") -> Case:
    if word in ("xfailed", "xpassed"):
        message = f"{word}: {message}".rstrip(": ")
    reason = message or ("" if word == "passed" else f"pytest says {word}")
    return Case(name, _OUTCOMES[word], reason)


# With -q there is no header, so the lines that may come first then open a run too.
PYTEST = register(
    Format(
        "pytest",
        (
            *("= test session starts", "= ERRORS =", "= FAILURES =", "= short test summary", "%]"),
            *("!! ", " passed", " failed", " skipped", " deselected", "no tests ran"),
        ),
        rf"{_HEADER}|=+ (?:ERRORS|FAILURES|short test summary info) =+ *$|{_STOPPED}"
        rf"|(?:\S+\.py )?{_LETTER}+ +\[ *\d+%\] *$|{_NODE} (?:{_WORD})\b.*\[ *\d+%\] *$"
        rf"|(?:=+ )?(?:{_COUNTS}){_DURATION}(?: =+)? *$",
        lambda cursor, opens_other: _PytestReader(cursor, opens_other).cases(),
        is_runner=True,
    )
)
