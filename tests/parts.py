"""Which tests `make test` runs, and in which part of `make test-full` each of the others is.

A pattern is a test's id without the leading `tests/`, or the start of one.
Run as a program, this prints the names of the parts of `make test-full`.
"""

from tests import slow

FAST = "fast"
"""The part that `make test` runs: every test that is neither marked `slow` nor listed in SLOW."""

SLOW = tuple(f"{file}::{name}" for file, names in slow.SLOW.items() for name in names)

_CAMPAIGN = "campaign/test_campaign.py::test_a_run_with_a_fault"
PARTS = {
    "fabtests": ("suites/test_fabtests_real", "suites/test_multinode.py"),
    "runners": ("suites/test_pytest_runner.py", "suites/test_upstream_runner.py"),
    "incremental": ("builds/test_incremental.py",),
    "instrumented": ("suites/test_sanitizers.py", "analysis/test_coverage.py"),
    "schedulers": ("pipelines/",),
    "cloud": ("cloud/",),
    "ab": ("analysis/test_ab.py",),
    "bisect": ("analysis/test_bisect.py",),
    "manual": ("test_manual", "test_adoption_"),
    "ci-recipes": ("test_ci_recipes.py", "test_sessions.py"),
    "container": ("test_container.py",),
    "mpich": ("builds/test_middleware.py",),
    "mpi": ("suites/middleware/",),  # after mpich, whose build it finds in the cache
    "ucx": ("suites/ucx/test_from_source.py::test_the_devel_",),
    "ucx-release": ("suites/ucx/test_from_source.py::test_the_release_",),
    "rdma-ucx": ("rdma/test_ucx.py",),
    "rdma-mpi": ("rdma/test_mpi.py",),
    "rdma-rxm": ("rdma/test_fabtests.py::test_the_verdicts_are_upstreams[verbs-rxm",),
    "rdma-rxd": ("rdma/test_fabtests.py::test_the_verdicts_are_upstreams[verbs-rxd",),
    "rdma-verbs": ("rdma/test_fabtests.py",),
    "rdma": ("rdma/",),
    "faults-local": (f"{_CAMPAIGN}[local-",),
    "faults-ssh": (f"{_CAMPAIGN}[ssh-",),
    "faults-cluster": (f"{_CAMPAIGN}[slurm-", f"{_CAMPAIGN}[moto-"),
}
"""The slow tests of each part. A part should take at most 20 minutes on 2 cores."""

OTHER = "other"
"""The part for the slow tests that PARTS does not list."""

FULL = (OTHER, *PARTS)


def matches(test_id, patterns):
    return test_id.removeprefix("tests/").startswith(patterns)


def part_of(test_id, is_marked_slow):
    if not is_marked_slow and not matches(test_id, SLOW):
        return FAST
    return next((name for name, patterns in PARTS.items() if matches(test_id, patterns)), OTHER)


if __name__ == "__main__":
    print(*FULL)
