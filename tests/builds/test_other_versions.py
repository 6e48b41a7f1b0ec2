"""`--against` as a prefix or a git ref, through a task that only prints the result."""

import subprocess

import pytest

from fabci.builds.other_versions import prefix_named_by, version_label
from tests.lab.projects import HELLO, commit, git, quick_project

TASKS = '''
import os
from fabci.builds.builder import build_project
from fabci.builds.other_versions import other_version
from fabci.tasks.builds import BUILD_FLAGS, OUT, fabci_task

@fabci_task(*BUILD_FLAGS, OUT)
def other(call):
    """Build two versions."""
    build_project(call.context, "hello")
    call.answer = str(other_version(call.context, "hello", os.environ["AGAINST"]).prefix)
'''


@pytest.fixture
def other(ws, build):
    ws.write("tasks.py", TASKS)

    def run(version, source, **options):
        flags = ["--source", source]
        return ws.run("other", *flags, program="inv", env={"AGAINST": version}, **options)

    return run


def test_a_ref_is_a_build_of_its_own_in_the_report_and_is_shared_in_the_cache(ws, build, other):
    source = quick_project(ws, greeting="old")
    commit(source)
    git(source, "tag", "v1")
    (source / "hello.c").write_text(HELLO % "new")
    prefix = other("v1", source).stdout.strip()
    assert subprocess.check_output([f"{prefix}/bin/hello"], text=True) == "old\n"
    assert list(ws.suites()) == ["build(hello-gcc-reg)", "build(hello-gcc-reg v1)"]
    assert str(build("--source", source, "--ref", "v1")) == prefix
    assert build.count() == 2


def test_a_ref_needs_a_repository(ws, other):
    assert "has no git repository" in other("v1", quick_project(ws), code=2).stderr


def test_a_directory_without_libraries_does_not_hide_a_branch(tmp_path, monkeypatch):
    for directory in ("main", "a/ofi/lib64", "b/ofi/lib"):
        (tmp_path / directory).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert prefix_named_by("main") is None and version_label("main") == "main"
    assert prefix_named_by("./main") == tmp_path / "main"
    assert prefix_named_by("a/ofi") == tmp_path / "a/ofi"
    assert version_label("a/ofi") != version_label("b/ofi")
