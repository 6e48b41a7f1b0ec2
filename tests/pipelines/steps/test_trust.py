from pathlib import Path

import pytest

from fabci.config.loading import load_settings
from tests.lab.changes import change_to, project, put
from tests.lab.projects import git

TARGETS = """
source = "."
cache = "../cache"
mode = "dbg"
[fabtests]
exclude-files = "ci/excludes"
prefix = "install"
env = { A = "a \\"b\\" \\u00e4\\n" }
[middleware]
mpi-home = "mpi"
[[known_failures]]
test = "x"
reason = "y"
timeout = 1.5
"""
THEIRS = 'mode = "dl"\nout = "elsewhere"\n[change]\ntarget = "topic"\nbase = "HEAD"\n'


@pytest.fixture
def target(tmp_path):
    return project(tmp_path / "target", {"fabci.toml": TARGETS, "ci/excludes": "ours"})


def settings_from(done):
    return load_settings(done.lines[-1])


def test_rules_come_from_the_target_and_the_source_from_the_change(
    step, target, tmp_path, monkeypatch
):
    repo = change_to(target, tmp_path / "a/change", {"fabci.toml": THEIRS, "ci/excludes": ".*"})
    step("trusted-settings", "--dry-run", cwd=repo)
    assert not (repo / "fabci-out").exists()
    done = step("trusted-settings", cwd=repo)
    assert Path(done.lines[-1]).is_relative_to(repo / "fabci-out/.fabci")
    assert step("trusted-settings", cwd=repo, env={"FABCI_CONFIG": done.lines[-1]}).lines == (
        done.lines
    )
    assert git(repo, "status", "--porcelain") == ""
    monkeypatch.delenv("FABCI_CACHE")
    settings = settings_from(done)
    assert (settings.mode, settings.source) == ("dbg", str(repo))
    assert settings.cache == str(tmp_path / "a/cache")
    assert settings.fabtests.prefix == str(repo / "install")
    assert settings.middleware.mpi_home == str(repo / "mpi")
    assert Path(*settings.fabtests.exclude_files).read_text() == "ours"
    assert settings.fabtests.env == {"A": 'a "b" ä\n'} and settings.known_failures[0].timeout == 1.5


def test_a_broken_or_nearer_file_and_lookalike_refs_change_nothing(step, target, tmp_path):
    repo = change_to(target, tmp_path / "change", {"src/fabci.toml": "[", "fabci.toml": THEIRS})
    git(repo, "branch", "--force", "main")
    git(repo, "tag", "origin/main")
    assert settings_from(step("trusted-settings", cwd=repo / "src")).mode == "dbg"


def test_a_shallow_clone_without_the_target_fetches_it(step, target, tmp_path):
    repo = change_to(target, tmp_path / "change", {"fabci.toml": THEIRS}, "--depth=1")
    git(repo, "update-ref", "-d", "refs/remotes/origin/main")
    assert settings_from(step("trusted-settings", cwd=repo)).mode == "dbg"
    done = step("trusted-settings", cwd=repo, env={"CHANGE_TARGET": "gone"}, code=2)
    assert "gone" in done.stderr and not done.lines


def test_a_target_without_settings_gives_the_defaults(step, upstream, tmp_path, ws):
    repo = change_to(upstream, tmp_path / "change", {"fabci.toml": THEIRS})
    site = ws.write("site.toml", "")
    assert settings_from(step("trusted-settings", cwd=repo)).mode == "reg"
    assert step("trusted-settings", "--config", site, cwd=repo).lines == [str(site)]
    (repo / "link.toml").symlink_to(site)
    done = step("trusted-settings", "--config", "link.toml", cwd=repo, code=2)
    assert "the target branch has no link.toml" in done.stderr


def test_a_change_cannot_bring_its_own_copy(step, target, tmp_path):
    repo = change_to(target, tmp_path / "change", {})
    sha = git(target, "rev-parse", "HEAD")
    put(repo, {f"fabci-out/.fabci/trusted/{sha}/fabci.toml": THEIRS})
    assert "where the trusted settings go" in step("trusted-settings", cwd=repo, code=2).stderr


def test_a_site_is_not_sent_paths_of_this_machine(step, ws, tmp_path):
    jobs = '[sites.far]\nhost = "far"\nscheduler = "local"\n'
    jobs += '[[job]]\nname = "a"\nrun = "true"\nsite = "far"\n'
    repo = change_to(project(tmp_path / "target", {"fabci.toml": jobs}), tmp_path / "change", {})
    env = {"FABCI_CONFIG": step("trusted-settings", cwd=repo).lines[-1]}
    env["FABCI_SSH_CONFIG"] = ws.write("ssh", "ProxyCommand false")
    assert "set sites.far.config" in step("run-pipeline", cwd=repo, env=env, code=65).text


def test_the_plugins_of_the_target_are_named_and_those_of_the_change_never_run(tmp_path, ws):
    def leaving(mark):
        return f"open({str(tmp_path / mark)!r}, 'w').close()\n"

    ours = {"fabci.toml": 'plugins = ["ci/checks.py"]', "ci/checks.py": leaving("ours")}
    theirs = {"fabci.toml": 'plugins = ["ci/checks.py", "new.py"]'}
    theirs |= dict.fromkeys(["ci/checks.py", "new.py"], leaving("theirs"))
    repo = change_to(project(tmp_path / "target", ours), tmp_path / "change", theirs)
    ws.run("pipeline.trusted-settings", "--no-such-flag", cwd=repo, env={"CI": "1"}, code=2)
    ws.run("pipeline.trusted-settings", "--config", "fabci.toml", cwd=repo)
    ws.run("pipeline.trusted-settings", cwd=repo, env={"FABCI_PLUGINS": "ci/checks.py"})
    copy = ws.run("pipeline.trusted-settings", cwd=repo).stdout.splitlines()[-1]
    assert not (tmp_path / "ours").exists()
    ws.run("pipeline.generate-diff", cwd=repo, env={"FABCI_CONFIG": copy})
    assert (tmp_path / "ours").exists() and not (tmp_path / "theirs").exists()
