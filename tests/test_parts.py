"""`make test` and the parts of `make test-full` run every test once."""

import re
import subprocess
import sys

import pytest

from tests import parts
from tests.lab.workspace import BIN, ROOT

PATTERNS = (*parts.SLOW, *(pattern for listed in parts.PARTS.values() for pattern in listed))
COLLECT = """
import sys, pytest

class Show:
    def pytest_collection_finish(self, session):
        for item in session.items:
            print("test", part, item.nodeid, sep="\\t")

for part in sys.argv[1].split():
    chosen = [] if part == "all" else ["--part", part]
    pytest.main(["--collect-only", "-qqq", *chosen, *sys.argv[2:]], [Show()])
"""


def collect(names, *files):
    """The ids of the tests in each part, by pytest itself. The name `all` gives every test."""
    argv = [sys.executable, "-c", COLLECT, " ".join(names), *files]
    found = {name: [] for name in names}
    for line in subprocess.check_output(argv, cwd=ROOT, text=True).splitlines():
        if line.startswith("test\t"):
            _, name, test_id = line.split("\t", 2)
            found[name].append(test_id)
    return found


def parts_run_by(*make):
    shown = subprocess.check_output(["make", "-s", *make], cwd=ROOT, text=True)
    return re.findall(r"--part (\S+)", shown)


@pytest.mark.slow
def test_every_test_belongs_to_exactly_one_part():
    found = collect(["all", parts.FAST, *parts.FULL])
    every = found.pop("all")
    assert sorted(test_id for listed in found.values() for test_id in listed) == sorted(every)
    assert all(found.values()), "a part is empty"
    unused = [one for one in PATTERNS if not any(parts.matches(test, one) for test in every)]
    assert not unused


def test_a_file_with_fast_and_slow_tests_is_divided_between_two_parts():
    found = collect(["all", parts.FAST, parts.OTHER], "tests/test_parts.py")
    assert found[parts.FAST] and found[parts.OTHER]
    assert sorted(found[parts.FAST] + found[parts.OTHER]) == sorted(found["all"])


def test_make_runs_each_part_once():
    installed = ["-o", "packages-full", "-o", ".venv/.test", f"BIN={BIN}", "PYTEST=echo"]
    assert parts_run_by("--dry-run", "test") == [parts.FAST]
    assert parts_run_by(*installed, "test-full") == list(parts.FULL)
    assert parts_run_by(*installed, "test-full", "PART=ucx") == ["ucx"]


def test_a_part_that_fails_is_named_after_the_others_have_run():
    installed = ["-o", "packages-full", "-o", ".venv/.test", "PYTEST=sh -c 'test $$1 != ab'"]
    argv = ["make", "-s", *installed, "test-full", "PART=ab ucx"]
    done = subprocess.run(argv, cwd=ROOT, text=True, capture_output=True)
    assert done.returncode and done.stdout.endswith("PART=ucx\nThese parts failed: ab\n")


def test_the_listed_tests_exist():
    """A slow test that is renamed would return to `make test` unnoticed."""
    for pattern in PATTERNS:
        path, _, name = pattern.partition("::")
        files = list((ROOT / "tests").glob(f"{path}*"))
        wanted = "def " + name.partition("[")[0]
        assert files and (not name or wanted in files[0].read_text()), f"tests/parts.py: {pattern}"
