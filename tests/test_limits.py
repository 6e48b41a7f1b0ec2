"""Input past the limits that the manual states is refused, or ended, with the cause."""

import gzip
import json
import shlex
import subprocess

import pytest

from fabci.execution.log_files import LogSizeLimit
from fabci.model.secrets import Secrets
from tests.lab.pipelines import job, toml
from tests.lab.workspace import peer

SMALL = {"FABCI_MAX_LOG": "64K"}
FLOOD = "trap 'exit 0' TERM; echo first; yes & wait"


def axis(count):
    return [f"v{number}" for number in range(count)]


def test_a_server_that_prints_without_end_fails_whatever_it_exits_with(ws):
    pair = ["--server", shlex.join(["sh", "-c", FLOOD]), "--client", peer("serve", "tcp", "{port}")]
    ws.run("run-client-server-app", *pair, "--ready", "log:y", "--stop-server", env=SMALL, code=1)
    case = ws.only_case()
    assert case["reason"] == "server ended with too much output"
    log = ws.log(case["outputs"][0])
    assert log.startswith("first\ny\n") and log.endswith("see max_log]\n") and len(log) < 64 << 10


def test_a_job_that_prints_without_end_fails_and_the_next_runs(ws):
    ws.write("fabci.toml", toml(job("loud", FLOOD), job("next"), before="pipeline.stream = false"))
    ws.run("run-pipeline", "--jobs", 1, env=SMALL, code=1)
    assert ws.outcomes() == {"loud": "failed", "next": "passed"}


@pytest.mark.parametrize("offset", [250, 9740])
def test_a_cut_leaves_no_part_of_a_secret(tmp_path, offset):
    secrets, log = Secrets(), tmp_path / "log"
    secrets.learn({"API_TOKEN": "z" * 12})
    log.write_bytes((b"." * offset + b"z" * 12).ljust(10_000, b"."))
    LogSizeLimit(1024).cut(log, secrets)
    assert b"z" not in log.read_bytes() and b"*" in log.read_bytes()


def test_a_log_that_is_too_large_is_refused_unread(ws):
    with (ws.path / "huge.log").open("wb") as sparse:
        sparse.truncate(3 << 30)
    assert "larger than 2G" in ws.run("junit-xml", "--log", "huge.log", code=2).stderr
    assert not (ws.path / "fabci-out/results.json").exists()


def test_a_log_without_end_or_packed_small_is_no_pass(ws):
    (ws.path / "log.gz").write_bytes(gzip.compress(b"1..1\nok 1\n" + b"# more\n" * 1_000_000))
    assert "max_log" in ws.run("junit-xml", "--log", "log.gz", env=SMALL, code=1).stdout
    with subprocess.Popen(["yes", "ok"], stdout=subprocess.PIPE) as endless:
        done = ws.run("junit-xml", "--log", "-", stdin=endless.stdout, env=SMALL, code=1)
        endless.kill()
    assert "max_log" in done.stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        pytest.param("#" * (5 << 20), "larger than 4 MiB", id="size"),
        pytest.param("a = " + "[" * 100_000, "nested", id="depth"),
        pytest.param('max_log = "lots"', 'max_log: "lots" is not a size', id="max_log"),
        pytest.param(
            toml(job("a", matrix={f"x{n}": axis(10) for n in range(30)})),
            "more than 100,000 jobs",
            id="jobs",
        ),
        pytest.param(
            toml(
                job("a", matrix={"x": axis(2000)}), job("b", matrix={"y": axis(2000)}, needs=["a"])
            ),
            "more than 1,000,000 times",
            id="needs",
        ),
    ],
)
def test_settings_past_a_limit_are_refused(ws, settings, message):
    ws.write("fabci.toml", settings)
    assert message in ws.run("run-pipeline", code=2).stderr


@pytest.mark.parametrize(
    "settings",
    [
        f"matrix.compilers = {json.dumps(['gcc'] * 2000)}",
        f"matrix.compilers = {json.dumps(['gcc'] * 6)}\nmatrix.ucx_shards = 1000",
    ],
    ids=["libfabric", "ucx"],
)
def test_a_matrix_past_the_limit_is_refused(ws, settings):
    ws.write("fabci.toml", settings)
    assert "the most is 10,000" in ws.run("--list", program="nox", code=2).stderr
