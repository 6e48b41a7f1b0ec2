"""Every report says what was tested."""

import pytest

from tests.lab.projects import commit, stand_in_libfabric

APP = ("run-loopback-app", "--command", "true")


def properties(ws, kind):
    """Those of a suite in results.json, which junit.xml has to repeat."""
    (suite,) = (one for name, one in ws.suites().items() if name.startswith(kind))
    element = ws.junit().find(f"testsuite[@name='{suite['name']}']")
    in_junit = {one.get("name"): one.get("value") for one in element.iter("property")}
    assert in_junit == suite["properties"]
    return in_junit


def headline(ws):
    return (ws.path / "fabci-out/report.html").read_text().split("<header")[1].split("</header")[0]


def test_a_program_is_reported_with_the_commit_of_its_checkout(ws):
    sha = commit(ws.path)
    ws.run(*APP)
    assert {"commit": sha, "uncommitted_changes": "no"}.items() <= properties(ws, "loop").items()
    ws.write("tasks.py", "")
    ws.run(*APP)
    assert properties(ws, "loop")["uncommitted_changes"] == "yes"
    assert f"commit {sha[:12]}" in headline(ws) and "with uncommitted changes" in headline(ws)


@pytest.mark.parametrize("ref", [(), ("--ref", "main")])
def test_a_build_and_its_tests_name_the_sources_commit_and_the_builds_key(ws, ref):
    source = stand_in_libfabric(ws)
    commit(source)
    ws.run("run-fabtests", "--source", source, *ref)
    ws.write("libfabric/NEWS", "")
    sha = commit(source)
    ws.run("run-fabtests", "--source", source, *ref)
    build, tests = properties(ws, "build"), properties(ws, "fabtests")
    assert (build["commit"], tests["commit"]) == (sha, sha)
    assert tests["build_key"] in build["prefix"] and tests["build_key"] in headline(ws)


@pytest.mark.parametrize(
    ("env", "url"),
    [
        (
            {"BUILD_NUMBER": "7", "BUILD_URL": "https://ci.example/job/7/"},
            "https://ci.example/job/7/",
        ),
        (
            {"CI_PIPELINE_ID": "7", "CI_PIPELINE_URL": "https://ci.example/7"},
            "https://ci.example/7",
        ),
        (
            {
                "GITHUB_RUN_ID": "7",
                "GITHUB_SERVER_URL": "https://g.example",
                "GITHUB_REPOSITORY": "a/b",
            },
            "https://g.example/a/b/actions/runs/7",
        ),
    ],
)
def test_the_ci_build_is_linked(ws, env, url):
    ws.run(*APP, env=env)
    assert properties(ws, "loop")["ci_url"] == url and f'<a href="{url}">' in headline(ws)


def test_a_builds_address_stays_text(ws):
    ws.run(*APP, env={"BUILD_URL": 'javascript:"><b>'})
    assert "<a " not in headline(ws) and "<b>" not in headline(ws)


def test_a_converted_report_keeps_the_commit_that_it_names(ws):
    first = commit(ws.path)
    ws.run(*APP, "--out", "worker")
    ws.write("more", "")
    commit(ws.path)
    ws.run("junit-xml", "--log", "worker/junit.xml")
    assert properties(ws, "log")["commit"] == first
