import gzip
import signal
import subprocess
from xml.etree import ElementTree

import pytest

from tests.lab import samples

PASSING = samples.fabtests_lines(("fi_rdm", "Pass")) + samples.fabtests_totals(1, 0, 0)


def test_a_log_becomes_a_report_and_its_failure_the_exit_code(ws, schema):
    ws.write("tcp.log", samples.FABTESTS_VERBOSE)
    assert "Input/output error" in ws.run("parse-fabtests", "--log", "tcp.log", code=1).stdout
    schema((ws.path / "fabci-out/junit.xml").read_bytes())
    failure = ws.junit().find("testsuite/testcase/failure").text
    assert "log: logs/" in failure and "fi_cq_read" in failure
    rdm = ws.cases()['fi_rdm -p "tcp"']
    assert ws.log(rdm["outputs"][0]) == samples.FABTESTS_VERBOSE
    assert ws.cases()['fi_msg_pingpong -I 5 -p "tcp"']["measurements"][0] == {
        "name": "bandwidth",
        "size": 64,
        "value": 2.5,
        "unit": "MB/s",
        "better": "higher",
    }
    assert "fi_cq_read" in (ws.path / "fabci-out/report.html").read_text()
    ws.run("exit-status", code=1)


def test_a_log_replaces_its_own_results_and_no_others(ws):
    ws.write("a/run.log", samples.TAP)
    ws.write("b/run.log", PASSING)
    ws.run("junit-xml", "--log", "a/run.log", code=1)
    ws.run("junit-xml", "--log", "b/run.log")
    for _ in range(2):
        with (ws.path / "b/run.log").open() as log:
            ws.run("junit-xml", "--log", "-", stdin=log)
    assert list(ws.suites()) == ["log(run)", "log(b/run)", "log(stdin)", "log(stdin 2)"]
    ws.run("exit-status", code=1)
    ws.write("a/run.log", PASSING)
    assert "stay in the report" in ws.run("junit-xml", "--log", "a/run.log").stderr
    ws.run("exit-status", code=1)
    ws.write("a/run.log", samples.TAP.replace("not ok", "ok"))
    ws.run("junit-xml", "--log", "a/run.log", "exit-status")


def test_merging_keeps_classes_hosts_and_verdicts(ws):
    ws.write("one.xml", samples.JUNIT)
    ws.write("two.log", samples.FABTESTS_SHORT)
    ws.run("junit-xml", "--log", "two.log", "--out", "worker", code=1)
    ws.run("junit-xml", "--log", "one.xml", "--log", "worker/junit.xml", code=1)
    first, second = ws.junit()

    def cases(suite):
        return [
            (c.get("classname"), c.get("name"), c.find("failure") is None)
            for c in suite.iter("testcase")
        ]

    assert cases(first)[1] == ("pkg.Queue", "pop", False) and first.get("hostname") == "node9"
    assert cases(second) == cases(ElementTree.parse(ws.path / "worker/junit.xml"))
    assert ws.suites()["log(one)"]["properties"]["provider"] == "tcp"


def test_known_failures_apply_to_logs(ws):
    ws.write("a.log", samples.GTEST)
    ws.write("fabci.toml", '[[known_failures]]\ntest = "*.peek/*"\nreason = "racy"\n')
    assert "known failure: racy" in ws.run("junit-xml", "--log", "a.log").stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "--log is required"),
        (("--log", "gone.log"), "gone.log: No such file"),
        (("--log", "."), "is a directory"),
        (("--log", "tasks.py", "--format", "gtets"), 'Did you mean "gtest"'),
        (("--log", "tasks.py", "--status", "x"), "--status"),
    ],
)
def test_bad_usage(ws, arguments, message):
    assert message in ws.run("junit-xml", *arguments, code=2).stderr


def test_secrets_reach_neither_the_copy_nor_a_report(ws):
    secrets = ["s3cr<t&value", "hunter2pass", "ghp_0123abcd4567", "plainwords"]
    ws.write(
        "a.log",
        "+ export GH_TOKEN=ghp_0123abcd4567 DB_PASSWORD='plainwords'\n"
        "+ git clone https://bot:hunter2pass@example.com/x\n"
        "+ curl -H 'Bearer ghp_0123abcd4567'\ns3cr<t\x1b[0m&value\n+ exit 1\n",
    )
    ws.write("b.xml", samples.JUNIT.replace("at line 9", "s3cr&lt;t&amp;value"))
    env = {"MY_API_KEY": secrets[0]}
    said = ws.run("junit-xml", "--log", "a.log", "--log", "b.xml", "--tap", env=env, code=1).text
    said += ws.run("split-files", "--log", "a.log", env=env).text
    files = [path.read_text() for path in (ws.path / "fabci-out").rglob("*") if path.is_file()]
    for secret in [*secrets, "s3cr&lt;t"]:
        assert not any(secret in text for text in [said, *files]), secret
    assert "git clone https://***@example.com/x" in ws.cases()


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_conversion_that_is_ended_leaves_no_pass(ws, number):
    ws.write("a.log", PASSING)
    ws.run("junit-xml", "--log", "a.log")
    process = ws.start("junit-xml", "--log", "-", stdin=subprocess.PIPE)
    ws.await_junit(errors="1")
    process.send_signal(number)
    process.wait(60)
    ws.finish(process, code=143 if number == signal.SIGTERM else -9)
    assert (ws.path / "fabci-out/report.html").exists() == (number == signal.SIGTERM)
    ws.run("exit-status", code=1)


def test_a_smaller_report_removes_its_later_junit_files_and_no_others(ws):
    ws.write("a.log", PASSING)
    ws.run("junit-xml", "--log", "a.log")
    ours = ws.write("fabci-out/junit-2.xml", (ws.path / "fabci-out/junit.xml").read_text())
    theirs = ws.write("fabci-out/junit-3.xml", samples.JUNIT)
    ws.run("summarize")
    assert not ours.exists() and theirs.exists()


def aws_job(ws, tests=samples.FABTESTS_VERBOSE):
    def log(name, text):
        lines = [b"192.0.2.9 " + line for line in text.encode().splitlines(keepends=True)]
        (ws.path / f"temp_execute_{name}.txt").write_bytes(data := b"".join(lines) + b"\xff\r\0")
        return data

    log("ring_c_ompi", "+ mpirun ring_c\nTest Passed\n")
    log("osu_impi", "+ mpirun osu_bcast\n" + samples.OSU)
    return log("runfabtests", samples.TRACE + tests)


def parts(ws):
    return {path.name: path.read_bytes() for path in sorted(ws.path.glob("fabci-out/split/*"))}


def test_split_files_numbers_the_parts_loses_no_byte_and_survives_missing_logs(ws):
    whole = aws_job(ws)
    assert "temp_execute_osu_ompi.txt does not exist" in ws.run("split-files").stderr
    assert list(parts(ws)) == [
        "2_192.0.2.9_install_libfabric_or_fabtests_parameters.txt",
        "3_192.0.2.9_fabtests.txt",
        "4_192.0.2.9_ring_c_ompi.txt",
        "7_192.0.2.9_osu_impi.txt",
    ]
    installation, tests, *_ = parts(ws).values()
    assert installation + tests == whole and tests.startswith(b"192.0.2.9 - name:")
    ws.run("exit-status")
    ws.run("split-files", "--strict", code=1)


@pytest.mark.parametrize("encode", [lambda t: t.encode("utf-16"), lambda t: t.encode("utf-8-sig")])
def test_split_files_on_one_packed_log(ws, encode):
    whole = encode("caf\u00e9\r\n" + samples.FABTESTS_SHORT)
    (ws.path / "job.gz").write_bytes(gzip.compress(whole))
    ws.run("split-files", "--log", "job.gz", "--host", "n1", "--first", "8")
    assert b"".join(parts(ws).values()) == whole
    ws.run("parse-fabtests", "--log", "fabci-out/split/9_n1_fabtests.txt", code=1)
    assert len(ws.cases("log")) == 5


@pytest.mark.parametrize("to", [(), ("--to", ".")])
def test_the_whole_aws_chain(ws, to):
    aws_job(ws)
    ws.run("split-files", *to, "parse-txt-junit-xml", *(to and ("--dir", ".")), code=1)
    suites = {name: suite for name, suite in ws.suites().items() if name != "split-files"}
    bad = {
        name.split("_", 2)[2]: [c["reason"] for c in suite["cases"] if c["outcome"] == "failed"]
        for name, suite in suites.items()
    }
    assert {name: len(reasons) for name, reasons in bad.items()} == {
        "install_libfabric_or_fabtests_parameters)": 0,
        "fabtests)": 2,
        "ring_c_ompi)": 0,
        "osu_impi)": 1,
    }
    assert {suite["host"] for suite in suites.values()} == {"192.0.2.9"}


def test_an_installation_that_never_reached_fabtests_is_no_pass(ws):
    aws_job(ws)
    ws.run("split-files")
    aws_job(ws, tests="")
    assert "fabtests never ran" in ws.run("split-files", "parse-txt-junit-xml", code=1).stdout
    assert "3_192.0.2.9_ring_c_ompi.txt" in parts(ws) and len(parts(ws)) == 3


def test_no_log_at_all_is_an_error(ws):
    assert "nothing to split" in ws.run("split-files", code=1).text
    assert "holds no .txt" in ws.run("parse-txt-junit-xml", "--dir", ".", code=1).text


def test_a_flaky_case_stays_so_from_one_junit_file_to_the_next(ws):
    ws.write(
        "a.xml",
        '<testsuite><testcase name="t"><flakyFailure message="slow"/></testcase></testsuite>',
    )
    for log, out in (("a.xml", "first"), ("first/junit.xml", "second")):
        said = ws.run("junit-xml", "--log", log, "--out", out).stdout
        assert "1 passed (1 flaky)" in said and "after: slow" in said
    ws.run("junit-xml", "--log", "a.xml", env={"FABCI_FLAKY": "fail"}, code=1)
