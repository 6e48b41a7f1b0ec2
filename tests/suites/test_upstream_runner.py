"""runfabtests.sh itself, on real libfabric."""

import re
import shutil
import signal
import subprocess
from collections import Counter

import pytest

from tests.lab import samples
from tests.lab.logs import read
from tests.lab.projects import stand_in_fabtests
from tests.lab.runfabtests import isolated
from tests.lab.workspace import eventually, lacking

SOME = r"^fi_(av_test|dgram$|dgram g00n13s|msg$|rdm_pingpong -I 5$)"


@pytest.fixture(autouse=True)
def _only_where_it_can_kill_nothing_else():
    if subprocess.run(isolated("true"), capture_output=True).returncode:
        lacking("PID namespaces")


def test_both_runners_give_the_same_cases_and_a_bystander_survives(real):
    bystander = subprocess.Popen([shutil.copy(shutil.which("sleep"), real.path / "fi_x"), "600"])
    try:
        real.run("run-fabtests", "--filter", SOME, "--out", "native")
        said = real.run("run-fabtests", "--filter", SOME, "--runner", "upstream").stderr
        assert bystander.poll() is None
    finally:
        bystander.kill()
        bystander.wait()
    assert "warning: runfabtests.sh kills every process named fi_*" in said
    assert real.outcomes("fabtests") == real.outcomes("fabtests", "native")
    assert Counter(real.outcomes("fabtests").values()) == {"passed": 3, "skipped": 3}
    sizes = [
        {
            (m["name"], m["size"])
            for m in real.cases(out=out)["fi_rdm_pingpong -I 5"]["measurements"]
        }
        for out in ("fabci-out", "native")
    ]
    assert sizes[0] == sizes[1] and ("latency", 64) in sizes[0]


def test_a_failure_under_the_script_has_both_outputs(real):
    flags = ["--filter", "^fi_msg$", "--runner", "upstream", "--client-args=-Z 'a b;c'"]
    real.run("run-fabtests", *flags, "--timeout", "5", code=1)
    case = real.cases("fabtests")["fi_msg"]
    assert case["outcome"] == "failed" and "--runner upstream" in case["reproduce"]
    assert [output["role"] for output in case["outputs"]] == ["server", "client"]


def test_a_test_that_the_script_leaves_out_is_no_pass(ws):
    prefix = stand_in_fabtests(ws, unit={"fi_a": "true", "fi_b": "true"})
    said = samples.fabtests_lines(("fi_a", "Pass")) + samples.fabtests_totals(1, 0, 0)
    with (prefix / "bin/runfabtests.sh").open("a") as script:
        script.write(f"cat <<'END'\n{said}END\n")
    flags = ["run-fabtests", "--prefix", prefix, "--runner", "upstream"]
    ws.run(*flags, "--filter", "fi_a")
    assert "no result for 1 of its 2 tests, such as fi_b" in ws.run(*flags, code=1).text


def test_a_signal_keeps_what_the_script_had_done(real):
    process = real.start("run-fabtests", "--runner", "upstream")
    logs = real.path / "fabci-out/logs"
    eventually(lambda: any(p.read_text().count("result:") > 1 for p in logs.glob("*/runfab*.log")))
    process.send_signal(signal.SIGTERM)
    real.finish(process, code=143)
    assert {"passed", "error"} <= set(real.outcomes("fabtests").values())


@pytest.mark.parametrize("verbosity", [[], ["-v"], ["-vv"], ["-vvv"]])
@pytest.mark.slow
def test_the_scripts_output_gives_its_own_totals(real, verbosity):
    prefix = real.run("build").stdout.strip()
    script = [f"{prefix}/bin/runfabtests.sh", *verbosity, "-p", f"{prefix}/bin", "-t", "unit"]
    env = {**real.env, "LD_LIBRARY_PATH": f"{prefix}/lib"}
    argv = isolated(*script, "-e", "mr_test")  # with no provider it runs tcp, then udp
    log = subprocess.run(argv, env=env, cwd=real.path, capture_output=True, text=True).stdout
    own = Counter()
    for word, count in re.findall(r"^# Total (\w+)\S* +(\d+)", log, re.MULTILINE):
        own[{"Pass": "passed", "Fail": "failed", "Notrun": "skipped"}[word]] += int(count)
    assert log.count("# Total Pass") == 2 and own["passed"] and own["skipped"]
    assert Counter(case.outcome.value for case in read(log)) == own


@pytest.mark.slow
def test_a_time_out_under_the_script_has_stacks(real):
    name, endless = "fi_rdm_pingpong -I 5", "-args=-S 1 -I 999999999"
    flags = ["run-fabtests", "--filter", f"^{name}$", "--runner", "upstream", "--jobs", "1"]
    real.run(*flags, f"--client{endless}", f"--server{endless}", "--timeout", "4", code=1)
    server = real.cases("fabtests")[name]["outputs"][0]
    assert server["excerpt"].count(" in main (") == 2
    assert "Use --runner native" in real.run(*flags, "--wrapper", "nice", code=2).stderr
