"""`run-tests`, `run-ctest` and `run-meson-tests`: the tests of any project."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag
from fabci.tasks.builds import BUILD_FLAGS
from fabci.tasks.definition import suite_task
from fabci.tasks.flags import FAIL_FAST, KEEP_CORES, SHARD_FLAGS

if TYPE_CHECKING:
    from fabci.builds.checkouts import BuildSystem
    from fabci.runtime.call import Call

_FLAGS = (
    Flag("filter", "Run only the tests whose names match this regular expression."),
    Flag("exclude", "Skip the tests whose name matches this. Can be repeated.", kind=list),
    Flag("label", "Run only the tests that have a ctest label or Meson suite that matches this."),
    Flag(
        "against",
        "NAME=VERSION: a git ref or a prefix of a needed project. Can be repeated.",
        kind=list,
    ),
    Flag("env", "NAME=VALUE for every process. Can be repeated.", kind=list),
    Flag("timeout", "Time limit of each test, such as 90 or 5m. Default: the test's own."),
    Flag("jobs", "Most tests that run at once. Default: as many as there are cores for."),
    Flag("variant", "Tells this run from others in the report. Default: a digest of --env."),
    Flag("missing", "What a missing compiler is: error (default) or skip."),
    Flag("allow_empty", "Pass even if no test runs.", kind=bool),
    *(*SHARD_FLAGS, FAIL_FAST, KEEP_CORES, *BUILD_FLAGS),
)


def _run(call: Call, system: BuildSystem | None) -> None:
    from fabci.model import values
    from fabci.model.errors import UsageError, unknown
    from fabci.suites.project.driver import run_project_tests
    from fabci.suites.project.under_test import ProjectChoices

    if (missing := call.flags.get("missing", "error")) not in ("error", "skip"):
        raise UsageError(f"--missing: {unknown('value', missing, ('error', 'skip'))}")
    choices = ProjectChoices(
        filter=next(iter(call.values("filter", values.regex)), None),
        exclude=call.values("exclude", values.regex),
        label=next(iter(call.values("label", values.regex)), None),
        against=dict(call.values("against", values.pair)),
        env=dict(call.values("env", values.assignment)),
        timeout=next(iter(call.values("timeout", values.duration)), None),
        jobs=next(iter(call.values("jobs", values.positive_number)), None),
        variant=call.flags.get("variant"),
        may_skip=missing == "skip",
    )
    run_project_tests(call.context, choices, system)


@suite_task(*_FLAGS)
def run_tests(call: Call) -> None:
    """Build your project, and run the tests of its build system and those under [tests]."""
    _run(call, None)


@suite_task(*_FLAGS)
def run_ctest(call: Call) -> None:
    """Build a CMake project through the cache, and run its tests with a case for each."""
    _run(call, "cmake")


@suite_task(*_FLAGS)
def run_meson_tests(call: Call) -> None:
    """Build a Meson project through the cache, and run its tests with a case for each."""
    _run(call, "meson")
