import subprocess

import pytest

from tests.lab.changes import content_of
from tests.lab.workspace import lacking


@pytest.fixture
def root(ws):
    for name in ("job/build/deep/a.o", "job/out/results.json", "job/source/a.c", "outside/keep"):
        ws.write(name, "")
    (ws.path / "job/link").symlink_to(ws.path / "outside")
    (ws.path / "job/build/deep").chmod(0o500)
    yield ws.path / "job"
    assert (ws.path / "outside/keep").exists()


def names(directory):
    return sorted(str(path.relative_to(directory)) for path in directory.rglob("*"))


def test_the_report_stays_unless_it_is_told_otherwise(step, root):
    env, before = {"WORKSPACE": root, "FABCI_OUT": root / "out"}, content_of(root)
    assert f"would remove {root}" in step("clean-workspace", "--dry-run", env=env).lines
    assert content_of(root) == before
    step("clean-workspace", env=env)
    assert names(root) == ["out", "out/results.json"]
    step("clean-workspace", "--no-keep-report", env=env)
    assert not root.exists()
    assert "gone already" in step("clean-workspace", env=env).text


def test_the_ledgers_the_working_directory_and_the_way_to_the_report_stay(step, ws, root):
    ws.write("job/state/ledgers/x", "")
    env = {"WORKSPACE": root, "FABCI_STATE": root / "state", "FABCI_OUT": root / "link/out"}
    step("clean-workspace", env=env, cwd=root / "source")
    assert names(root) == ["link", "source", "state", "state/ledgers", "state/ledgers/x"]


def test_parts(step, root):
    parts = [f"--part={name}" for name in ("build/deep", "link/", "out/results.json", "none")]
    step("clean-workspace", "--workspace", root, "--out", root / "out", *parts)
    assert names(root) == ["build", "out", "out/results.json", "source", "source/a.c"]


@pytest.mark.parametrize("part", ["../outside", "build/../..", "link/keep", "", "./", "{}/outside"])
def test_a_part_must_lie_inside(step, ws, root, part):
    flags = ["--workspace", root, "--part", "source", "--part", part.format(ws.path)]
    step("clean-workspace", *flags, code=2)
    assert (root / "source/a.c").exists()


@pytest.mark.parametrize(
    ("workspace", "message"),
    [
        ("", "no workspace"),
        (" ", "no workspace"),
        ("/", "cannot be a workspace"),
        ("/usr", "cannot be a workspace"),
        ("job/source", "cannot be a workspace"),
        ("job/build/..", "cannot be a workspace"),
        ("job/link/", "symbolic link"),
        ("outside/keep", "not a directory"),
    ],
)
def test_what_cannot_be_a_workspace(step, root, workspace, message):
    env = {"WORKSPACE": workspace, "HOME": root / "source"}
    assert message in step("clean-workspace", "--dry-run", env=env, code=2).stderr


def test_a_mount_is_not_entered(ws, root):
    mounted = root / "build/a mount"
    mounted.mkdir()
    bind = 'mount --bind "$1" "$2" && shift 2 && exec "$@"'
    within = ["unshare", "-rm", "sh", "-c", bind, "sh", str(ws.path / "outside"), str(mounted)]
    if subprocess.run([*within, "true"], capture_output=True).returncode:
        lacking("mount namespaces")
    done = ws.run("pipeline.clean-workspace", "--workspace", root, within=within)
    assert f"keeping {mounted}: a mount point" in done.stdout
    assert names(root) == ["build", "build/a mount"]
