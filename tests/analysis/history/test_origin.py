import pytest

from fabci.reports.ci_systems import ci_trigger
from tests.lab.history import suite
from tests.lab.projects import commit, git, quick_project

JENKINS = {"JENKINS_URL": "j"}
MAIN = {"GITHUB_REF": "refs/heads/main"}


@pytest.mark.parametrize(
    ("environ", "branch", "is_request"),
    [
        (MAIN, "main", False),
        ({"GITHUB_REF": "refs/tags/main"}, "", False),
        ({"GITHUB_REF": "refs/pull/1/merge", "GITHUB_HEAD_REF": "main"}, "main", True),
        ({**MAIN, "GITHUB_EVENT_NAME": "pull_request_target"}, "main", True),
        ({**MAIN, "GITHUB_EVENT_NAME": "issue_comment"}, "main", True),
        ({"CI_COMMIT_REF_NAME": "v2.x"}, "v2.x", False),
        ({"CI_COMMIT_REF_NAME": "v2", "CI_COMMIT_TAG": "v2"}, "", False),
        ({"CI_COMMIT_REF_NAME": "main", "CI_MERGE_REQUEST_IID": "4"}, "main", True),
        ({"BUILD_SOURCEBRANCH": "refs/heads/a/b"}, "a/b", False),
        ({"BUILD_SOURCEBRANCH": "refs/pull/3/merge"}, "refs/pull/3/merge", True),
        ({**JENKINS, "GIT_BRANCH": "origin/main"}, "main", False),
        ({**JENKINS, "GIT_BRANCH": "origin/pr/7/merge"}, "pr/7/merge", True),
        ({**JENKINS, "BRANCH_NAME": "PR-7", "CHANGE_ID": "7", "CHANGE_BRANCH": "x"}, "x", True),
    ],
)
def test_what_ci_systems_say(environ, branch, is_request):
    assert ci_trigger(environ) == (branch, "", is_request)


def origin(desk, source="", **env):
    desk.report(suite("s", "a", **({"source": str(source)} if source else {})), **env)
    return desk.sql("SELECT branch, revision, standing FROM suites ORDER BY id DESC")[0]


def test_a_checkout_speaks_for_its_branch_only_as_it_was_committed(desk):
    assert origin(desk) == ("", "", "clean")
    source = quick_project(desk.ws)
    sha = commit(source)[:12]
    desk.ws.write("hello/untracked.log", "")
    assert origin(desk, source) == ("main", sha, "clean")
    assert origin(desk, source, **MAIN, GITHUB_BASE_REF="main") == ("main", sha, "request")
    desk.ws.write("hello/hello.c", "changed")
    assert origin(desk, source) == ("main", sha, "dirty")
    assert origin(desk, source, branch="v2") == ("v2", sha, "clean")
    assert origin(desk, source, branch="main", **MAIN, GITHUB_BASE_REF="main")[2] == "request"
    running = suite("s", "a", days_ago=0.001, source=str(source))
    git(source, "stash")
    desk.report(running)
    assert desk.sql("SELECT standing FROM suites ORDER BY id DESC")[0] == ("dirty",)
    git(source, "worktree", "add", "-b", "side", "../side")
    assert origin(desk, desk.ws.path / "side") == ("side", sha, "clean")


def test_ci_names_the_branch_only_of_the_commit_that_it_was_asked_for(desk):
    sha = commit(desk.ws.path)
    assert origin(desk, **MAIN, GITHUB_SHA="f" * 40) == ("", sha[:12], "clean")
    git(desk.ws.path, "checkout", "--detach")
    assert origin(desk) == ("", sha[:12], "clean")
    assert origin(desk, **MAIN, GITHUB_SHA=sha) == ("main", sha[:12], "clean")


def test_another_ref_is_not_the_branch_that_is_checked_out(desk):
    source = quick_project(desk.ws)
    desk.ws.write("fabci.toml", "[recipes.hello]\n")
    sha = commit(source)[:12]
    commit(desk.ws.path)
    for ref in ("old", "pr/7"):
        git(source, "update-ref", "refs/pull/7/head" if "/" in ref else "refs/heads/old", sha)
    for ref in ("old", "pr/7", "HEAD"):
        desk.ws.run("build", "--project", "hello", "--source", source, "--ref", ref, "--out", ref)
    assert desk.sql("SELECT project, branch, revision, standing FROM suites") == [
        ("hello", "old", sha, "clean"),
        ("hello", "pr/7", sha, "request"),
        ("hello", "main", sha, "clean"),
    ]
    assert origin(desk, "Debian's libfabric.tar.xz")[0] == "main"
    assert origin(desk, "https://x.invalid/a.tgz", FABCI_SOURCE="https://x.invalid/a.tgz")[0] == ""
