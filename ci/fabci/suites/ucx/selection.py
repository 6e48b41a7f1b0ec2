"""Which suites run, and on which build, under the switches of test_jenkins.sh."""

from collections.abc import Sequence

from fabci.context.context import Context
from fabci.model.errors import UsageError
from fabci.suites.ucx import catalogue, facts
from fabci.suites.ucx.catalogue import DEVEL, GTEST, RELEASE, VALGRIND, UcxSuite
from fabci.suites.ucx.job import UcxJob

ASAN = "asan"
_SWITCHES = {"ASAN_CHECK": ("yes", "no"), "VALGRIND_CHECK": ("yes", "no"), "TEST_PERF": ("1", "0")}
"""The values that turn each on and off."""


def mode_for(context: Context, job: UcxJob, mode: str | None) -> str | None:
    """Return the build that all suites run on, given the one that --mode asks for, if any."""
    for name, (on, off) in _SWITCHES.items():
        if (value := job.environ.get(name)) and value not in (on, off):
            context.console.warn(f"{name}={value} counts as {off}. Only {name}={on} turns it on")
    if not job.checks_with_asan:
        return mode
    if mode not in (None, DEVEL, ASAN):
        raise UsageError(f"ASAN_CHECK=yes asks for the asan build, but --mode asks for {mode}")
    return ASAN


def of_run_tests(job: UcxJob, mode: str | None) -> list[UcxSuite]:
    """Return the suites that the script would run, of which `mode` chooses a part."""
    switch = (
        (job.checks_with_asan and "ASAN_CHECK")
        or (job.checks_with_valgrind and "VALGRIND_CHECK")
        or (job.protocols and "PROTO_ENABLE")
    )
    if switch and mode == RELEASE:
        raise UsageError(f"{switch} selects suites of the devel build, but --mode is {mode}")
    if job.checks_with_valgrind:
        return [VALGRIND]
    everything = [one for task in catalogue.IN_RUN_TESTS.values() for one in task]
    suites = [one for one in (catalogue.RUN_GTEST if switch else everything) if one.exists_in(job)]
    is_instrumented = mode not in (None, DEVEL, RELEASE)
    has_own_job = job.environ.get("VALGRIND_CHECK") or job.script.has(facts.SEPARATE_VALGRIND)
    if is_instrumented or has_own_job:
        suites = [one for one in suites if one.tests != VALGRIND.tests]
    if is_instrumented:
        return [one for one in suites if one.family == DEVEL and not one.has_its_own_build]
    return [one for one in suites if mode in (None, one.family)]


def of_a_task(context: Context, job: UcxJob, suites: Sequence[UcxSuite]) -> Sequence[UcxSuite]:
    """Apply ASAN_CHECK and VALGRIND_CHECK to a task's suites. Neither is ever ignored."""
    if job.checks_with_asan:
        possible = [one for one in suites if one is not VALGRIND and not one.has_its_own_build]
        if suites and not possible:
            raise UsageError(f"ucx.{suites[0].name} cannot run with ASAN_CHECK=yes. Unset that")
        return possible
    if job.checks_with_valgrind:
        if GTEST in suites or VALGRIND in suites:
            return [VALGRIND]
        context.console.warn("VALGRIND_CHECK=yes is for gtest. This task runs without valgrind")
    return suites


def why_absent(job: UcxJob, suite: UcxSuite) -> str:
    """Say why the UCX under test does not have a suite."""
    assert suite.only_if
    if job.script.functions:
        return f"the CI scripts of this UCX have no {suite.only_if.function}"
    unknown = "" if job.script.version else ", and the version is not known"
    return f"{suite.only_if.function} needs UCX {suite.only_if.since} or later{unknown}"
