"""Reads the Test Anything Protocol, versions 12 to 14."""

import re
from collections.abc import Callable, Iterator

from fabci.logs.cursor import BoundedOutput, Cursor
from fabci.logs.registry import (
    Format,
    OpensOtherSection,
    exit_counts_failures,
    log_error,
    register,
)
from fabci.model.results import WHOLE_SUITE, Case, Outcome, Output
from fabci.model.text import plural

_VERSION = re.compile(r"TAP version \d+ *$")
_PLAN = re.compile(r"1\.\.(\d{1,12})(?: *#(.*))? *$")
_RESULT = re.compile(r"(not )?ok(?: +(\d{1,12}))?(?:\s+(?:- *)?(.*)|)$")
_BAIL_OUT = re.compile(r"(?:    )*Bail out! *(?:(\d{1,12}) +(?=\S))?(.*)", re.IGNORECASE)
_DIRECTIVE = re.compile(r"(?:^|(?<=\s))# *(?:(skip|todo)\S*\s*(.*)|time=.*)", re.IGNORECASE)
_TIME = re.compile(r"# *time=(\d{1,12}(?:\.\d+)?)(ms)?|\n  duration_ms: (\d{1,12}(?:\.\d+)?)")
_MESSAGE = re.compile(r"\n  message: +(?![|> ])(.*)")
_SURE_START = re.compile(r"TAP version|1\.\.|(?:not )?ok +1\b|Bail out!")
_LATER = re.compile(r"\n(?:TAP version|1\.\.(\d{1,12})|(?:not )?ok(?=\s)( +1\b)?)")
_LOOK_AHEAD, _MOST_UNPLANNED = 64 << 10, 1000
_HIGHEST_TEST_NUMBER = 50_000_000


class _TapDocument:
    """Reads one plan with its results."""

    def __init__(self, cursor: Cursor) -> None:
        self._cursor = cursor
        self._plan: int | None = None
        self._closed = False
        """A plan came after the results, or the tests bailed out."""
        self._bailed_out = False
        self._count = 0
        self._is_numbered = False
        self._used = bytearray()
        self._problem = ""
        self._case: Case | None = None
        self._output, self._for_next = BoundedOutput(), BoundedOutput()
        self._printed, self._printed_for_next = BoundedOutput(), BoundedOutput()
        """What to scan for diagnostics: the output before a result, and its comments and YAML."""
        self._in_yaml = self._in_subtest = False

    def cases(self, opens_other: OpensOtherSection) -> Iterator[Case]:
        begun = False
        while (line := self._cursor.next_line()) is not None:
            if self._in_yaml and (line.startswith("  ") or not line):
                self._in_yaml = line.rstrip() != "  ..."
                self._output.add_line(line)
                self._printed.add_line(line)
                continue
            self._in_yaml = False
            result, plan = _RESULT.match(line), _PLAN.match(line)
            if (begun and self._is_over(line, result, plan)) or (self._complete and opens_other()):
                self._cursor.back()
                break
            begun = True
            if self._bailed_out:
                continue
            if result:
                yield from self._next(result[2], _case(result, self._count + 1))
            elif plan:
                yield from self._take_plan(int(plan[1]), plan[2] or "")
            elif bail_out := _BAIL_OUT.match(line):
                yield from self._bail_out(line, bail_out[1], bail_out[2])
            elif not _VERSION.match(line):
                self._note(line)
        yield from self._flush()
        if problem := not self._bailed_out and (self._problem or self._plan_mismatch()):
            yield log_error(problem)

    @property
    def _complete(self) -> bool:
        return self._closed or (self._plan is not None and self._count >= self._plan)

    def _is_over(self, line: str, result: re.Match[str] | None, plan: re.Match[str] | None) -> bool:
        if result:
            # prove and `go test` print an `ok` of their own.
            is_foreign = self._is_numbered and not result[1] and not result[2]
            return self._complete and (is_foreign or (result[2] == "1" and self._count > 0))
        if plan:
            return self._plan is not None
        return bool(_VERSION.match(line))

    def _next(self, number: str | None, case: Case) -> Iterator[Case]:
        yield from self._flush()
        self._count += 1
        self._case, self._output, self._for_next = case, self._for_next, BoundedOutput()
        self._printed, self._printed_for_next = self._printed_for_next, BoundedOutput()
        self._in_subtest, self._is_numbered = False, bool(number)
        at = int(number) if number else self._count
        if self._closed:
            self._problem = "the TAP plan is in the middle of the results"
        elif not 0 < at <= _HIGHEST_TEST_NUMBER:
            self._problem = f"the TAP test number {at} is out of range"
        else:
            self._used.extend(bytes(max(0, at - len(self._used))))
            if self._used[at - 1]:
                self._problem = f"the TAP test number {at} occurs twice"
            self._used[at - 1] = True

    def _take_plan(self, count: int, comment: str) -> Iterator[Case]:
        self._plan, self._closed = count, self._count > 0
        if not count and not self._count:
            reason = re.sub(r"(?i)^\s*(skip\S*)?", "", comment).strip() or "no reason is given"
            yield Case(WHOLE_SUITE, Outcome.SKIPPED, f"everything was skipped: {reason}")

    def _bail_out(self, line: str, number: str | None, text: str) -> Iterator[Case]:
        if number and int(number) == self._count + 1 and not line.startswith(" "):
            # UCX before 1.13 reports a fatal failure like this, and goes on.
            yield from self._next(number, Case(text, Outcome.FAILED, "fatal failure"))
            return
        yield from self._flush()
        self._bailed_out = self._closed = True
        yield log_error(f"the tests gave up: {line.strip()}")

    def _note(self, line: str) -> None:
        """Assign a line to a test. Subtests come before their test's line, and comments after."""
        self._in_yaml = line.rstrip() == "  ---" and not self._in_subtest
        self._in_subtest |= line.startswith(("# Subtest", "    "))
        # After the last result, only YAML is sure to be that test's. All else is outside any test.
        is_remark = line.startswith("#") and not self._complete and not self._in_subtest
        is_own = self._case and (is_remark or self._in_yaml)
        (self._printed if is_own else self._printed_for_next).add_line(line)
        if self._in_subtest or not self._case:
            self._for_next.add_line(line)
        elif not self._complete or line.startswith(("#", "  ---")):
            self._output.add_line(line)

    def _flush(self) -> Iterator[Case]:
        case, self._case = self._case, None
        if not case:
            return
        if text := self._output.text:
            case.outputs = [Output("test", log=self._cursor.log, excerpt=self._output.excerpt())]
            case.duration = case.duration or _duration(text)
            if case.outcome is Outcome.FAILED and (message := _MESSAGE.search(text)):
                case.reason = re.sub(r"^['\"]|['\"]$", "", message[1].rstrip()) or case.reason
        if self._cursor.diagnostics.has_reports:
            self._cursor.diagnostics.attribute_to_test(case, self._printed.text)
        yield case

    def _plan_mismatch(self) -> str:
        """Return how the results differ from the plan, or ""."""
        results = plural(self._count, "result")
        if self._plan is None:
            return f"the log is cut short: there is no TAP plan for its {results}"
        if self._count < self._plan:
            return f"the log is cut short: the TAP plan is 1..{self._plan}, and it has {results}"
        if self._count > self._plan or len(self._used) > self._plan:
            return f"the TAP plan is 1..{self._plan}, but the tests go up to {len(self._used)}"
        return ""


def _case(result: re.Match[str], position: int) -> Case:
    failed, text = bool(result[1]), result[3] or ""
    directive = _DIRECTIVE.search(text) if "#" in text else None
    name = (text[: directive.start()] if directive else text).strip()
    name = re.sub(r"\\([#\\])", r"\1", name) if "\\" in name else name
    if directive and not directive[1]:  # a directive may follow the time
        directive = _DIRECTIVE.search(text, directive.start() + 1)
    word = ((directive and directive[1]) or "").upper()
    why = directive[2].strip() if directive and word else ""
    if word == "SKIP":
        outcome, reason = Outcome.SKIPPED, why or "skipped"
    elif word == "TODO":
        outcome, reason = Outcome.SKIPPED if failed else Outcome.PASSED, f"TODO {why}".strip()
    else:
        outcome, reason = (Outcome.FAILED, "not ok") if failed else (Outcome.PASSED, "")
    duration = _duration(text) if "time=" in text else 0.0
    return Case(name or f"test {result[2] or position}", outcome, reason, 0, duration)


def _duration(text: str) -> float:
    if not (found := _TIME.search(text)):
        return 0.0
    return float(found[1]) / (1000 if found[2] else 1) if found[1] else float(found[3]) / 1000


def _noise_length(line: str, ahead: Callable[[int], str]) -> int:
    """Builds print a bare `ok` too, so it counts as a result only if a later plan counts it."""
    if _SURE_START.match(line):
        return 0
    results, later = [0], _LATER.finditer(ahead(2 * _LOOK_AHEAD))
    for found in later:
        if found[1] or found[2] or "TAP" in found[0]:
            planned, following = int(found[1] or 0), next(later, None)
            if line == "ok" and len(results) == 1 and following and following[2]:
                planned = 0  # the plan is that of the results after it
            return results[-planned] if 0 < planned <= len(results) else max(1, found.start())
        results.append(max(1, found.start()))
        if len(results) > _MOST_UNPLANNED and found.start() < _LOOK_AHEAD:
            return 0
    return _LOOK_AHEAD


def _read(cursor: Cursor, opens_other: OpensOtherSection) -> Iterator[Case]:
    return _TapDocument(cursor).cases(opens_other)


TAP = register(
    Format(
        "tap",
        ("ok", "1..", "TAP version", "Bail out!"),
        r"TAP version \d+ *$|1\.\.\d{1,12}(?: *#.*)? *$|(?:not )?ok(?: +\d| +[^\s]|$)|Bail out!",
        _read,
        _noise_length,
        signature=r"(?:^not ok \d+\b|(?<=\S )not ok \d+(?: - | *$))(?!.*# *(?i:todo|skip))",
        check_hints=("not ok",),
        attributes_diagnostics=True,
        explains_exit=exit_counts_failures,
    )
)
