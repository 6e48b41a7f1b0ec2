"""Asks ctest for a project's tests, and turns their properties into tests that fabci starts.

So each has its own output, backtrace, stacks and wrapper, and the host needs no CMake.
"""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from fabci.execution.files import short_digest
from fabci.execution.short_commands import environment_with, run_command
from fabci.logs.names import UniqueNames
from fabci.model.commands import (
    ANY_EXIT,
    EVERY_CORE,
    NO_TIME_LIMIT,
    WRAPPER,
    CaseVerdict,
    Command,
    Expect,
    Side,
    Test,
)
from fabci.model.errors import FabciError
from fabci.model.results import Outcome
from fabci.suites.plan import Item, NotRun
from fabci.suites.project import googletest
from fabci.suites.project.launchers import launches_nothing, position_of_program
from fabci.suites.project.ordering import OrderedTest
from fabci.suites.project.under_test import ProjectUnderTest

_USUAL_TIMEOUT = 1500.0
_LISTING_TIMEOUT = 600.0
"""Listing runs the programs whose tests are discovered at that time."""
_SEPARATORS = {"string": "", "path_list": ":", "cmake_list": ";"}
_FILE_IS_MISSING = "one of its REQUIRED_FILES does not exist:"
_REQUIRE_FILES = f"""until [ "$1" = -- ]; do
    [ -e "$1" ] || {{ echo "{_FILE_IS_MISSING} $1"; exit 1; }}; shift
done; shift; exec "$@\""""
_SKIPPED_BY_CTEST = re.compile(r"Test +#\d+: .*\*\*\*Skipped")


class _Property(msgspec.Struct):
    name: str
    value: Any


class _Entry(msgspec.Struct):
    name: str
    command: list[str] = []
    """It is left out if ctest cannot find the program."""
    properties: list[_Property] = []


class _Listing(msgspec.Struct):
    tests: list[_Entry]


def list_ctest(project: ProjectUnderTest, *, is_wrapped: bool) -> list[OrderedTest]:
    """Return the tests in ctest's order."""
    tree, env = project.tree, project.environment()
    build_type = _value_in(tree / "CMakeCache.txt", r"CMAKE_BUILD_TYPE:\w+=(.+)")
    ctest = ["ctest", *(["-C", build_type] if build_type else [])]
    loaded = project.with_modules(env)
    done = run_command(
        [*ctest, "--show-only=json-v1"], cwd=tree, env=loaded, timeout=_LISTING_TIMEOUT
    )
    try:
        # The CMake code that defines the tests may print, too.
        text = done.stdout[max(done.stdout.find('{\n  "backtraceGraph"'), 0) :]
        entries = msgspec.json.decode(os.fsencode(text), type=_Listing).tests
    except (msgspec.DecodeError, UnicodeDecodeError):
        entries = None
    if done.status or entries is None:
        said = done.stderr.strip() or done.stdout.strip()
        raise FabciError(f"ctest cannot list the tests, for which it needs 3.14: {said[-2000:]}")
    usual = float(_value_in(tree / "DartConfiguration.tcl", r"TimeOut: (\d+)") or _USUAL_TIMEOUT)
    unique, names = UniqueNames(), defaultdict(list)
    named = [(unique.of(entry.name), entry) for entry in entries]
    for name, entry in named:
        names[entry.name].append(name)
    tests = []
    for number, (name, entry) in enumerate(named, 1):
        properties = {one.name: one.value for one in entry.properties}
        by_ctest = [*ctest, "-V", "-I", f"{number},{number}", "-FA", ".*", "--no-tests=error"]
        definition = _Definition(
            name, entry.command, properties, project, usual, by_ctest, is_wrapped
        )
        tests.append(
            OrderedTest(
                definition.item(),
                labels=properties.get("LABELS", ()),
                after=[one for need in properties.get("DEPENDS", ()) for one in names[need]],
                requires=properties.get("FIXTURES_REQUIRED", ()),
                sets_up=properties.get("FIXTURES_SETUP", ()),
                cleans_up=properties.get("FIXTURES_CLEANUP", ()),
            )
        )
    return tests


def _value_in(file: Path, pattern: str) -> str:
    found = file.is_file() and re.search(f"(?m)^{pattern}", file.read_text("utf-8", "replace"))
    return found[1] if found else ""


@dataclass(frozen=True)
class _Definition:
    """One test as CMake defines it."""

    name: str
    argv: Sequence[str]
    properties: Mapping[str, Any]
    project: ProjectUnderTest
    usual_timeout: float
    by_ctest: Sequence[str]
    """The command with which ctest runs this test alone."""
    is_wrapped: bool

    def item(self) -> Item:
        if self.properties.get("DISABLED"):
            return NotRun(self.name, "disabled")
        if not self.argv:
            return NotRun(self.name, "ctest cannot find its program", Outcome.ERROR)
        try:
            rules = _Rules.of(self.properties)
            if rules.expect is ANY_EXIT and self._launcher_lacks_its_program():
                return NotRun(
                    self.name, "its launcher is given no program that exists", Outcome.ERROR
                )
            return self._test(rules)
        except (ValueError, re.error) as problem:
            return NotRun(self.name, f"its properties are not valid: {problem}", Outcome.ERROR)

    @property
    def _directory(self) -> Path:
        return Path(self.properties.get("WORKING_DIRECTORY") or self.project.tree)

    def _launcher_lacks_its_program(self) -> bool:
        """A test that waits for others is not checked, since one of those may make its program."""
        if self.properties.keys() & {"DEPENDS", "FIXTURES_REQUIRED"}:
            return False
        env = self.project.with_modules(self._environment())
        return launches_nothing(self.argv, self._directory, env.get("PATH"))

    def _test(self, rules: "_Rules") -> Test:
        get, project = self.properties.get, self.project
        timeout = get("TIMEOUT", self.usual_timeout) or NO_TIME_LIMIT
        if after_match := get("TIMEOUT_AFTER_MATCH"):
            # Only ctest follows the output while a test runs. Its own limits come before this one.
            side = Side("ctest", Command(self.by_ctest, project.environment(), project.tree))
            timeout, review = timeout + after_match["timeout"] + 60, _review_of_ctest
        else:
            argv, directory, build = list(self.argv), self._directory, project.entry.path.resolve()
            if self.is_wrapped and (at := position_of_program(argv, directory, build)):
                argv.insert(at, WRAPPER)
            if files := get("REQUIRED_FILES"):  # a fixture may make them, so look only at the start
                argv = [*[WRAPPER] * (WRAPPER not in argv), *argv]
                argv = ["sh", "-c", _REQUIRE_FILES, "sh", *files, "--", *argv]
            side = Side("test", Command(argv, self._environment(), directory), rules.expect)
            review = rules.review
        return Test(
            self.name,
            [side],
            project.choices.timeout or timeout,
            review=review,
            cores_per_side=EVERY_CORE if get("RUN_SERIAL") else get("PROCESSORS", 1),
            exclusive=[f"ctest/{short_digest(lock)}" for lock in get("RESOURCE_LOCK", ())],
        )

    def _environment(self) -> dict[str, str | None]:
        env: dict[str, str | None] = {**self.project.environment()}
        for assignment in self.properties.get("ENVIRONMENT", ()):
            name, equals, value = assignment.partition("=")
            env[name] = value if equals else None
        before = environment_with(self.project.with_modules(env))
        for modification in self.properties.get("ENVIRONMENT_MODIFICATION", ()):
            name, _, rest = modification.partition("=")
            operation, _, value = rest.partition(":")
            env[name] = _modified(
                env.get(name, before.get(name)), before.get(name), operation, value
            )
        return env


def _modified(now: str | None, before: str | None, operation: str, value: str) -> str | None:
    """Return a variable's value after one step of ENVIRONMENT_MODIFICATION."""
    plain = {"set": value, "unset": None, "reset": before}
    if operation in plain:
        return plain[operation]
    kind, _, end = operation.rpartition("_")
    if kind not in _SEPARATORS or end not in ("append", "prepend"):
        raise ValueError(f'ENVIRONMENT_MODIFICATION has no operation "{operation}"')
    parts = [now, value] if end == "append" else [value, now]
    return _SEPARATORS[kind].join(filter(None, parts))


@dataclass(frozen=True)
class _Rules:
    """The properties that decide a test's result."""

    passes: Sequence[re.Pattern[str]]
    fails: Sequence[re.Pattern[str]]
    skips: Sequence[re.Pattern[str]]
    skip_code: int | None
    will_fail: bool

    @classmethod
    def of(cls, properties: Mapping[str, Any]) -> "_Rules":
        passes, fails, skips = (
            [python_pattern(text) for text in properties.get(f"{kind}_REGULAR_EXPRESSION", ())]
            for kind in ("PASS", "FAIL", "SKIP")
        )
        will_fail = bool(properties.get("WILL_FAIL"))
        return cls(passes, fails, skips, properties.get("SKIP_RETURN_CODE"), will_fail)

    @property
    def expect(self) -> Expect:
        """A test whose exit code need not be 0 may print errors on purpose."""
        return ANY_EXIT if self.passes or self.will_fail else Expect()

    def review(self, log: Path, verdict: CaseVerdict) -> CaseVerdict:
        if not verdict.exits or (status := verdict.exits[0].status) < 0:
            return verdict  # no property excuses a crash
        output = log.read_text("utf-8", "replace")
        if output.startswith(_FILE_IS_MISSING):
            return CaseVerdict(Outcome.ERROR, output.strip())
        if status == self.skip_code:
            return CaseVerdict(Outcome.SKIPPED, f"exit {status} is its SKIP_RETURN_CODE")
        # One skipped test of a googletest program must not hide another's failure.
        if (line := _first_match(self.skips, output)) and not googletest.FAILED_TEST.search(output):
            return CaseVerdict(Outcome.SKIPPED, f"it printed: {line}")
        problem = "" if self.passes or not status else f"test ended with exit {status}"
        if line := _first_match(self.fails, output):
            problem = f"its FAIL_REGULAR_EXPRESSION matches: {line}"
        elif self.passes and not _first_match(self.passes, output):
            problem = "its PASS_REGULAR_EXPRESSION does not match its output"
        if self.will_fail:
            problem = "" if problem else "it succeeded, and has the property WILL_FAIL"
        result = CaseVerdict(Outcome.FAILED if problem else Outcome.PASSED, problem)
        return googletest.unless_nothing_ran(output, result)


def _first_match(patterns: Sequence[re.Pattern[str]], output: str) -> str:
    """Return the line in which one of the patterns starts to match, or "" if none does."""
    for found in filter(None, (pattern.search(output) for pattern in patterns)):
        line = output[output.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
        return line.strip()[:300] or "(an empty line)"
    return ""


def _review_of_ctest(log: Path, verdict: CaseVerdict) -> CaseVerdict:
    output = log.read_text("utf-8", "replace")
    if verdict.outcome is Outcome.PASSED and _SKIPPED_BY_CTEST.search(output):
        return CaseVerdict(Outcome.SKIPPED, "ctest says Skipped")
    return googletest.unless_nothing_ran(output, verdict)


def python_pattern(text: str) -> re.Pattern[str]:
    """Compile one of CMake's regular expressions, which apply to the whole output at once.

    They have no counts in braces and no classes such as `\\d`: a backslash only quotes the next
    character, and is an ordinary one between brackets.
    """

    def translate(found: re.Match[str]) -> str:
        token = found[0]
        if token.startswith("\\"):
            return re.escape(token[1])
        if token.startswith("["):
            return "[" + re.sub(r"[\\\[&~|]", lambda one: f"\\{one[0]}", token[1:])
        return r"\Z" if token == "$" else re.escape(token)

    return re.compile(re.sub(r"(?s)\\.|\[\^?\]?[^\]]*\]|[${}]", translate, text), re.DOTALL)
