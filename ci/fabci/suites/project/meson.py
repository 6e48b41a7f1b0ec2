"""Lists a Meson project's tests, and has `meson test` start each of them.

Meson's introspection leaves out `should_fail` and the test setups, so only Meson can apply them.
"""

import glob
import re
import shlex
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import msgspec
from packaging.version import Version

from fabci.context.context import Context
from fabci.execution.short_commands import run_command
from fabci.logs.names import UniqueNames
from fabci.model.commands import EVERY_CORE, NO_TIME_LIMIT, CaseVerdict, Command, Side, Test
from fabci.model.errors import FabciError
from fabci.model.results import Outcome
from fabci.suites.plan import Item, NotRun
from fabci.suites.project import googletest
from fabci.suites.project.launchers import position_of_program
from fabci.suites.project.ordering import OrderedTest
from fabci.suites.project.under_test import ProjectUnderTest
from fabci.suites.wrapper import Wrapper

_MARGIN = 100
"""Meson ends a test at its limit, which a setup may multiply. fabci's is this many times that."""
_TOTAL = re.compile(r"(?m)^(Ok|Expected Fail|Fail|Unexpected Pass|Skipped|Ignored|Timeout): +(\d+)")
_RESULT = re.compile(r"(?m)^ *\d+/\d+ .* (?:FAIL|ERROR) +[\d.]+s +(\S.*)")
_VERDICTS = {
    "Timeout": CaseVerdict(Outcome.FAILED, "timed out"),
    "Fail": CaseVerdict(Outcome.FAILED, "Meson says it failed"),
    "Unexpected Pass": CaseVerdict(Outcome.FAILED, "it passed, and has should_fail"),
    "Ok": CaseVerdict(Outcome.PASSED),
    "Expected Fail": CaseVerdict(Outcome.SKIPPED, "it failed, as should_fail expects"),
    "Skipped": CaseVerdict(Outcome.SKIPPED, "Meson says it was skipped"),
    "Ignored": CaseVerdict(Outcome.SKIPPED, "Meson ignored its result"),
}
"""The first of Meson's totals that is not zero decides."""


class _Entry(msgspec.Struct):
    name: str
    suite: list[str]
    is_parallel: bool
    timeout: int | None = None
    cmd: list[str] = []
    workdir: str | None = None


def list_meson_tests(context: Context, project: ProjectUnderTest, logs: Path) -> list[OrderedTest]:
    """Return the tests in Meson's order. `logs` is where the files of a wrapper go."""
    tree, env, limit = project.tree, project.environment(), project.choices.timeout
    # Without a log base, Meson writes no logs, which would hold the whole environment.
    meson = ["meson", "test", "--no-rebuild", "--logbase="]
    loaded = project.with_modules(env)
    listing = run_command([*meson, "--list"], cwd=tree, env=loaded)
    if listing.status:
        raise FabciError(f"Meson cannot list the tests: {listing.stdout}{listing.stderr}".strip())
    by_name: defaultdict[str, dict[str, list[_Entry]]] = defaultdict(lambda: defaultdict(list))
    info = tree / "meson-info"
    for entry in msgspec.json.decode((info / "intro-tests.json").read_bytes(), type=list[_Entry]):
        by_name[entry.name][entry.suite[0]].append(entry)
    version = msgspec.json.decode((info / "meson-info.json").read_bytes())["meson_version"]["full"]
    takes_globs = Version(version).release >= (1, 2)

    meson += ["--verbose", "--num-processes=1", *["--timeout-multiplier=0"] * bool(limit)]
    wrapper = Wrapper.of(context.settings)
    tests, unique = [], UniqueNames()
    for own_name, by_suite in by_name.items():
        for suite, entries in by_suite.items():
            is_ambiguous = len(by_suite) > 1
            name = unique.of(f"{suite} / {own_name}" if is_ambiguous else own_name)
            # A suite without a colon is a project's name, and includes that project's other suites.
            inner = [f"--no-suite={other}" for other in by_suite if other.startswith(f"{suite}:")]
            argv = [*meson, *[f"--suite={suite}", *inner] * is_ambiguous]
            if wrapper and not wrapper.debugged:
                argv.append(_wrapper_flag(wrapper.shell_code(logs), entries, project))
            argv.append(f":{glob.escape(own_name) if takes_globs else own_name}")
            seconds = sum(
                one.timeout if one.timeout and one.timeout > 0 else NO_TIME_LIMIT for one in entries
            )
            item: Item = Test(
                name,
                [Side("meson", Command(argv, env, tree))],
                limit or min(seconds * _MARGIN, NO_TIME_LIMIT),
                review=_review,
                cores_per_side=1 if all(one.is_parallel for one in entries) else EVERY_CORE,
            )
            if f"{own_name}\n" not in listing.stdout:
                item = NotRun(name, "the default test setup excludes its suite")
            suites = [one.partition(":")[2] or one for entry in entries for one in entry.suite]
            tests.append(OrderedTest(item, labels=suites))
    return tests


def _wrapper_flag(code: str, entries: Sequence[_Entry], project: ProjectUnderTest) -> str:
    """Return the flag that has Meson give these tests' programs to the wrapper's shell code."""
    build = project.entry.path.resolve()
    at, *others = {
        position_of_program(one.cmd, Path(one.workdir or project.tree), build) for one in entries
    }
    if at and not others:  # Meson puts its wrapper first, so this moves it behind the launcher
        saved = "".join(f"word{n}=$1; shift; " for n in range(at))
        launcher = " ".join(f'"$word{n}"' for n in range(at))
        code = f'{saved}exec {launcher} sh -c {shlex.quote(code)} sh "$@"'
    return f"--wrapper={shlex.join(['sh', '-c', code, 'sh'])}"


def _review(log: Path, verdict: CaseVerdict) -> CaseVerdict:
    output = log.read_text("utf-8", "replace")
    # The test's own output comes first, and may look like totals.
    totals = {word: int(count) for word, count in _TOTAL.findall(output[output.rfind("\nOk:") :])}
    found = next((one for word, one in _VERDICTS.items() if totals.get(word)), None)
    if not found or (verdict.outcome.bad and not found.outcome.bad):
        reason = "; ".join(filter(None, [verdict.reason, "Meson gave no result for it"]))
        return CaseVerdict(Outcome.ERROR, reason)
    if found.outcome.bad and (details := _RESULT.findall(output)):
        return CaseVerdict(found.outcome, f"{found.reason}: {details[-1].strip()}")
    return googletest.unless_nothing_ran(output, found)
