import json
import signal

import pytest

from tests.lab.projects import stand_in_libfabric
from tests.lab.workspace import eventually, require


@pytest.fixture
def nox(ws):
    ws.env |= {"FABCI_SOURCE": str(stand_in_libfabric(ws)), "TALLY": str(ws.tmp / "tally")}
    return lambda *arguments, **options: ws.run(*arguments, program="nox", **options)


def listed(nox, *arguments):
    return [one["session"] for one in json.loads(nox("-l", "--json", *arguments).stdout)]


def test_sessions_have_readable_ids_and_tags(ws, nox):
    ws.write("fabci.toml", '[[matrix.exclude]]\nmode = "dl"\n[[matrix.exclude]]\nprovider = "shm"')
    assert len(listed(nox)) == 8
    assert listed(nox, "-t", "clang", "-k", "udp") == [
        f"fabtests(clang-{m}-udp)" for m in ("reg", "dbg")
    ]


def test_parallel_cells_share_six_builds_and_merge_into_one_report(ws, nox):
    require("clang")
    nox("-j", "4", "--report", "nox.json", env={"BROKEN": "udp"}, code=1)
    assert len((ws.tmp / "tally").read_text().splitlines()) == 6
    assert len(ws.suites()) == 6 + 18
    assert (ws.junit().get("tests"), ws.junit().get("failures")) == (str(6 + 18 * 2), "6")
    sessions = json.loads((ws.path / "nox.json").read_text())["sessions"]
    assert sum(one["result"] == "failed" for one in sessions) == 6
    ws.run("exit-status", code=1)


def test_arguments_after_the_dashes_and_a_variants_environment_reach_the_task(ws, nox):
    ws.write("fabci.toml", '[[matrix.include]]\nvariant = "odd"\nenv = { BROKEN = "tcp" }')
    nox("-s", "fabtests(gcc-dbg-tcp-odd)", "--", "--filter", "second", "--out", "there", code=1)
    assert ws.outcomes("fabtests(gcc-dbg-tcp-odd)", "there") == {"fi_second": "failed"}
    assert 'Did you mean "--filter"' in nox("--", "--fliter", "x", code=2).stderr
    assert "not a valid regular" in nox("--", "--filter", "(", code=2).stderr


def test_a_missing_compiler_or_device_is_a_visible_skip_or_an_error(ws, nox):
    ws.write(
        "fabci.toml", '[matrix]\ncompilers = "gcc,gcc-0"\nmodes = "reg"\nproviders = "tcp,lpp"'
    )
    result = nox()
    assert "fabtests(gcc-0-reg-tcp) skipped: the compiler gcc-0 is not installed" in result.stderr
    assert "fabtests(gcc-reg-lpp) skipped: lpp needs" in result.stderr
    assert len(ws.junit().findall("*/testcase/skipped")) == 3
    nox("--", "--missing", "error", code=1)
    ws.run("exit-status", code=65)


def test_bad_settings_stop_nox_before_anything_starts(ws, nox):
    ws.write("fabci.toml", '[matrix]\nproviders = ["tpc"]')
    assert 'fabci.toml: matrix.providers: unknown provider "tpc"' in nox("-l", code=2).stderr


@pytest.mark.parametrize(
    ("jobs", "number"),
    [(1, signal.SIGTERM), (2, signal.SIGTERM), (2, signal.SIGKILL), (2, signal.SIGINT)],
)
def test_a_signal_to_nox_ends_its_cells(ws, nox, jobs, number):
    run = ws.start("-j", jobs, "-t", "gcc", program="nox", env={"NAP": "600"})
    eventually((ws.tmp / "napping").exists)
    run.send_signal(number)
    assert ws.finish(run, None).returncode != 0
    eventually(lambda: not ws.leftovers())
    assert len(ws.suites()) <= 1 + jobs
    ws.run("exit-status", code=1)


def test_cells_that_bad_usage_kept_from_running_are_no_pass(ws, nox):
    nox("-s", "fabtests(gcc-reg-tcp)")
    nox("-s", "fabtests(gcc-reg-udp)", "--", "--suite", "quik", code=2)
    ws.run("exit-status", code=1)
    nox("-s", "fabtests(gcc-reg-udp)")
    ws.run("exit-status")
