"""Submodules of a git ref, and those that a source directory has not fetched."""

import pytest

from tests.lab.projects import commit, git, quick_project

pytestmark = pytest.mark.slow
SOURCES = pytest.mark.parametrize("ref", [[], ["--ref", "main"]], ids=["directory", "ref"])


@pytest.fixture
def source(ws, build):
    """A checkout with the submodules `gone` and `part`, of which it has fetched neither."""
    ws.env["GIT_ALLOW_PROTOCOL"] = "file"
    source = quick_project(ws)
    modules = (f'[submodule "{n}"]\npath = sub dir/{n}\nurl = ../{n}\n' for n in ("gone", "part"))
    ws.write("hello/.gitmodules", "".join(modules))
    commit(source)
    point_at(source, "gone", "1" * 40)
    point_at(source, "part", commit(ws.write("part/version", "1").parent))
    return source


def point_at(source, name, sha):
    (source / "sub dir" / name).mkdir(parents=True, exist_ok=True)
    git(source, "update-index", "--add", "--cacheinfo", f"160000,{sha},sub dir/{name}")
    git(source, "commit", "-qm", f"update {name}")


@SOURCES
def test_one_in_reach_is_fetched_and_another_is_a_warning(ws, build, source, ref):
    said = ws.run("build", "--source", source, *ref).stderr
    assert "cannot fetch the submodule sub dir/gone" in said
    assert "submodule sub dir/part" not in said
    copy = build("--source", source, *ref).parent / "source"
    assert (copy / "sub dir/part/version").read_text() == "1"
    assert not any(source.glob("sub dir/*/*")) and not git(source, "status", "--short")
    assert ref or not any(copy.rglob(".git"))


@SOURCES
def test_a_submodule_at_another_commit_is_another_build(ws, build, source, ref):
    build("--source", source, *ref)
    point_at(source, "part", commit(ws.write("part/version", "2").parent))
    copy = build("--source", source, *ref).parent / "source"
    assert (copy / "sub dir/part/version").read_text() == "2"


def test_an_edit_keeps_the_submodule_without_fetching_it_again(ws, build, source):
    build("--source", source)
    (ws.path / "part").rename(ws.path / "moved")
    (source / "notes").write_text("new")
    copy = build("--source", source).parent / "source"
    assert (copy / "sub dir/part/version").read_text() == "1"


def test_a_submodule_that_the_user_has_fetched_is_taken_with_its_edits(ws, build, source):
    git(source, "-c", "protocol.file.allow=always", "submodule", "update", "--init", "sub dir/part")
    (source / "sub dir/part/version").write_text("edited")
    copy = build("--source", source).parent / "source"
    assert (copy / "sub dir/part/version").read_text() == "edited"


@SOURCES
def test_a_build_that_needs_the_missing_one_fails(ws, build, source, ref):
    with (source / "configure").open("a") as configure:
        configure.write('test -e "$(dirname "$0")/sub dir/gone/version"\n')
    git(source, "commit", "-qm", "need it", "configure")
    said = ws.run("build", "--source", source, *ref, code=1).text
    assert "Building without sub dir/gone" in said and "configure ended with exit 1" in said
