from tests.lab.changes import project, put
from tests.lab.projects import git


def test_both_are_cloned_afresh_and_a_failure_keeps_the_last(step, ws, upstream, tmp_path):
    git(upstream, "checkout", "--quiet", "-b", "stable")
    put(upstream, {"stable": ""})
    git(upstream, "checkout", "--quiet", "main")
    root, site = tmp_path / "job", project(tmp_path / "site", {"site.toml": ""})
    env = {"WORKSPACE": root, "UPSTREAM": upstream, "CI_RESOURCES": site, "CHANGE_TARGET": "stable"}
    resources, clone = root / "ci_resources", root / "upstream/libfabric"
    step("checkout-external-resources", "--dry-run", env=env)
    assert not root.exists()
    assert step("checkout-external-resources", env=env).lines == [str(resources), str(clone)]
    assert (resources / "site.toml").exists() and (clone / "stable").exists()

    (resources / "stale").touch()
    step("checkout-ci-resources", env=env)
    assert not (resources / "stale").exists()

    assert "gone" in step("checkout-upstream", "--target", "gone", env=env, code=65).stderr
    assert (clone / "stable").exists() and list(clone.parent.iterdir()) == [clone]


def test_what_is_not_its_own_clone_stays(step, ws, upstream, tmp_path):
    mine = ws.write("ci_resources/mine", "")
    done = step("checkout-ci-resources", "--ci-resources", upstream, code=2)
    assert "not a clone that fabci made" in done.stderr and mine.exists()
    (ws.path / "upstream").symlink_to(tmp_path)
    assert "symbolic link" in step("checkout-upstream", "--upstream", upstream, code=2).stderr
    assert "set UPSTREAM" in step("checkout-upstream", code=2).stderr
