"""Output directories that the release wrote, with results.json in version 1."""

from xml.etree import ElementTree

import pytest

UNIT_TESTS = ["fi_a", "fi_b", "fi_c", "fi_d"]


def ran(ws):
    """The tests and jobs that have run since the sample was restored."""
    path = ws.path / "ran"
    return path.read_text().split() if path.exists() else []


def junit_problems(ws):
    cases = ElementTree.parse(ws.path / "fabci-out/junit.xml").iter("testcase")
    return [c.get("name") for c in cases if {"failure", "error"} & {part.tag for part in c}]


def lost_from(old, new, where="results.json"):
    """The public values of `old` that `new` lacks or has changed. It may have more."""
    if isinstance(old, dict):
        # Fields that are empty, zero or false may be left out.
        public = (key for key in old if old[key] and key not in ("state", "invocation", "version"))
        return [
            one for k in public for one in lost_from(old[k], (new or {}).get(k), f"{where}/{k}")
        ]
    if isinstance(old, list) and len(old) == len(new or ()):
        pairs = enumerate(zip(old, new, strict=True))
        return [one for index, pair in pairs for one in lost_from(*pair, f"{where}/{index}")]
    return [] if old == new else [f"{where}: {old!r} became {new!r}"]


def test_a_report_that_passed_still_passes_and_is_shown_whole(ws, restore, call):
    restore("passed")
    call("exit-status")
    summary = call("summarize", verbose=True).stdout
    assert "flaky" in summary and "loses datagrams" in summary
    junit = {(case.get("classname"), case.get("name")) for case in ws.junit().iter("testcase")}
    assert len(junit) == 13 and junit_problems(ws) == []
    assert (ws.path / "fabci-out/report.html").exists()


@pytest.mark.parametrize(("sample", "verdict"), [("passed", 0), ("failed", 1)])
def test_a_task_adds_to_a_report_and_loses_nothing_of_it(ws, restore, call, sample, verdict):
    restore(sample)
    ws.env["BUILD_NUMBER"] = "41"  # the CI build that wrote it
    before = ws.suites()
    call("run-loopback-app", command="true", name="added")
    assert lost_from(before, ws.suites()) == [] and ws.outcomes()["added"] == "passed"
    call("exit-status", code=verdict)


def test_a_later_ci_build_starts_a_fresh_report(ws, restore, call):
    restore("failed")
    ws.env["BUILD_NUMBER"] = "42"
    call("run-loopback-app", command="true", name="added")
    assert ws.outcomes() == {"added": "passed"}


@pytest.mark.parametrize(
    ("sample", "shown", "due"),
    [
        # With --fail-fast and --retries 1, fi_b failed twice.
        ("failed", "fi_b went wrong", ["fi_b", "fi_c", "fi_d"]),
        # fi_c failed in the job `tests`, which kept the job `last` from running.
        ("failed-pipeline", "fi_c went wrong", ["fi_c", "last"]),
        # SIGKILL came while fi_c ran.
        ("killed", "fabtests(gcc-reg-tcp-unit)", ["fi_c", "fi_d"]),
        # A chain ended at its first task, which has passed since. The second never started.
        ("never-started", "step two", ["two"]),
        # SIGKILL came between two suites, and left a file .fabci/pledge.* behind.
        ("abandoned", "run-fabtests", UNIT_TESTS),
    ],
)
def test_what_was_no_pass_stays_so_until_it_is_run_again(ws, restore, call, sample, shown, due):
    restore(sample)
    call("exit-status", code=1)
    assert shown in call("summarize").stdout
    assert junit_problems(ws)
    call("exit-status", code=1)
    call("rerun-failed")
    assert ran(ws) == due
    call("exit-status")
    assert junit_problems(ws) == []


@pytest.mark.parametrize("sample", ["killed", "never-started", "abandoned"])
def test_another_tasks_pass_does_not_complete_an_unfinished_report(ws, restore, call, sample):
    restore(sample)
    call("run-loopback-app", command="true", name="added")
    call("exit-status", code=1)
    assert ws.outcomes()["added"] == "passed" and junit_problems(ws)


def test_a_report_serves_as_a_baseline(ws, restore, call):
    restore("passed")
    (ws.path / "fabci-out").rename(ws.path / "baseline")
    call("junit-xml", log=["osu_latency.log"])
    findings = call("compare", baseline=["baseline"], verbose=True, code=1).stdout
    assert "fabtests(gcc-reg-shm-unit)" in findings and "fabtests(gcc-reg-udp-unit" in findings
    call("compare", baseline=["baseline"], partial=True)
