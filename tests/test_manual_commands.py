"""The README's and the tutorial's commands, read from the Markdown and typed into a shell."""

import contextlib
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.lab.hosts import lab, require_lab
from tests.lab.pipelines import job, toml
from tests.lab.projects import commit, git
from tests.lab.workspace import lacking, peer, require
from tests.manual.commands import (
    ON_EC2,
    Shell,
    build_wheel,
    commands,
    commands_of,
    small_libfabric,
    words,
)
from tests.manual.pages import DOCS, README, ROOT, blocks

ACTIVATE = ". .venv/bin/activate"
HERE = [one for one in commands_of(README) if not one.startswith(ON_EC2)]
WAYS, SLOW = {}, set()
"""By how a command of the README starts: what prepares it, types it and checks what it did."""


def way(start, *, slow=False):
    def register(function):
        WAYS[start] = function
        SLOW.update([function] * slow)
        return function

    return register


def way_for(command):
    return next((WAYS[start] for start in WAYS if f"{command} ".startswith(f"{start} ")), None)


def in_readme(start):
    (command,) = (one for one in commands_of(README) if one.startswith(start))
    return command


def dry(command):
    return re.sub(r"(\s+#.*)?$", " --dry-run", command, count=1)


def passed(ws, kind):
    return list(ws.outcomes(kind).values()).count("passed")


@contextlib.contextmanager
def on_lab(shell, *flags):
    with lab(shell.ws.path.parent, 2, *flags) as hosts:
        shell.ws.env |= hosts.env
        shell.type(ACTIVATE)  # the lab has a PATH of its own
        yield


@way("make run")
def make_run(shell, ws, command):
    shell.type(command)
    assert passed(ws, "fabtests(gcc-reg-tcp)") and (ws.path / "fabci-out/report.html").exists()


@way("make test")
def make_test(shell, ws, command):
    """It would run this test."""
    shown = shell.type(dry(command)).stdout
    assert all(f".venv/bin/{tool}" in shown for tool in ("ruff", "mypy", "lint-imports", "pytest"))


@way(ACTIVATE)
def activate(shell, ws, command):
    assert shell.type("command -v inv").stdout.strip() == str(ws.path / ".venv/bin/inv")


@way("inv doctor")
def doctor(shell, ws, command):
    assert "gcc" in shell.type(command).stdout


@way("inv build")
def build(shell, ws, command):
    ws.env["HOME"] = str(Path(ws.env.pop("FABCI_SOURCE")).parent)
    shell.type(command)
    assert passed(ws, "fabtests(gcc-dbg-udp)")


@way("inv run-fabtests --source")
def edit_and_test(shell, ws, command):
    ws.env["HOME"] = str(Path(ws.env.pop("FABCI_SOURCE")).parent)
    shell.type(command)
    assert passed(ws, "fabtests(gcc-reg-tcp)")
    ws.write("libfabric/bin/fi_cq_data", "#!/bin/sh\nexit 1\n")
    shell.type(f"{command} # exits 1")


@way("inv run-client-server-app")
def client_server(shell, ws, command):
    require("ucx_perftest")
    ws.env["UCX_TLS"] = "posix,self"
    shell.type(command)
    assert "Final:" in ws.log(ws.only_case()["outputs"][-1])


@way("inv run-middleware")
def middleware(shell, ws, command):
    """It needs a real libfabric, which a slow test below gives it."""
    assert "mpirun" in shell.type(dry(command)).stdout


@way("inv check-fabric")
def fabric(shell, ws, command):
    """tests/rdma and tests/suites run it on real hosts."""
    assert "node16" in shell.type(dry(command)).stdout


@way("inv ucx.run-tests")
def ucx(shell, ws, command):
    """UCX's builds take most of an hour. tests/suites/ucx has them."""
    del ws.env["FABCI_SOURCE"]
    assert "test_ucp_tag*" in shell.type(dry(command)).stdout


@way("inv run-ctest", slow=True)
def ctest(shell, ws, command):
    require("cmake")
    project = "cmake_minimum_required(VERSION 3.14)\nproject(mylib NONE)\nenable_testing()\n"
    ws.write("mylib/CMakeLists.txt", f"{project}add_test(first true)\n")
    ws.env["HOME"] = str(ws.path)
    shell.type(command)
    assert ws.outcomes("ctest") == {"first": "passed"}


@way("inv run-gtest")
def gtest(shell, ws, command):
    require("g++")
    if not Path("/usr/include/gtest/gtest.h").exists():
        lacking("libgtest-dev")
    source = ws.write("build/tests.cc", "#include <gtest/gtest.h>\nTEST(Queue, Push) {}\n")
    libraries = ("-lgtest_main", "-lgtest", "-pthread")
    subprocess.run(["g++", source, "-o", source.with_name("unit_tests"), *libraries], check=True)
    ws.env["FABCI_GTEST_JOBS"] = "1"
    shell.type(command)
    assert ws.outcomes() == {"Queue.Push": "passed"}


@way("inv run-pipeline")
def pipeline(shell, ws, command):
    ws.write("fabci.toml", toml(job("queued", 'test "$SLURM_JOB_ID"')))
    with on_lab(shell, "--slurm"):
        shell.type(command)
    assert ws.outcomes() == {"queued": "passed"}


@way("inv run-fabtests --retries")
def compare(shell, ws, command):
    ws.run("run-fabtests", "--out", "earlier", env={"FABCI_HISTORY_BRANCH": "main"})
    shell.type(command)
    assert set(ws.outcomes("compare").values()) == {"passed"}


@way("inv bisect", slow=True)
def bisect(shell, ws, command):
    source = Path(ws.env.pop("FABCI_SOURCE"))
    ws.env["HOME"] = str(source.parent)
    commit(source)
    git(source, "tag", "v2.1.0")
    ws.write("libfabric/bin/fi_rdm", "#!/bin/sh\nexit 1\n")
    culprit = commit(source)
    ws.write("libfabric/NEWS", "")
    commit(source)
    assert shell.type(command).stdout.splitlines()[-1] == culprit


@way("inv junit-xml")
def convert(shell, ws, command):
    ws.write("console.txt", "make: Entering directory\n1..1\nok 1 - first\n")
    shell.type(command)
    assert passed(ws, "log(") == 1


@way("nox -s")
def cell(shell, ws, command):
    shell.type(command)
    assert passed(ws, "fabtests(gcc-dbg-tcp)") and all("rdm" in one for one in ws.cases("fabtests"))


@pytest.mark.parametrize(
    "command",
    [
        pytest.param(
            one, id=" ".join(words(one)[:2]), marks=[pytest.mark.slow] * (way_for(one) in SLOW)
        )
        for one in HERE
    ],
)
def test_the_readme(ws, command):
    assert way_for(command), "add a way to run this command"
    shell = Shell(ws)
    small_libfabric(ws)
    shell.type(ACTIVATE)
    way_for(command)(shell, ws, command)


def test_every_way_is_in_use():
    assert set(map(way_for, HERE)) == set(WAYS.values())


@pytest.mark.slow
def test_make_run_installs_fabci_and_tests_real_libfabric(real):
    make_run(Shell(real, installed=False), real, in_readme("make run"))
    assert passed(real, "fabtests") == 74


@pytest.mark.slow
def test_the_readmes_mpi_on_real_libfabric(real):
    require("mpirun", "mpicc")
    shell = Shell(real)
    with on_lab(shell):
        shell.type(in_readme("inv run-middleware"))
    assert "2 hosts used the libfabric under test" in real.cases()["ring"]["reason"]


def _shape(text):
    return " ".join(re.sub(r"\d[\d.]*", "N", text).split())


def follow_the_tutorial(ws, *, is_real):
    """Start with nothing of fabci but its wheel, which the tutorial's own commands install."""
    require_lab("--slurm")
    shell, printed = Shell(ws, checkout=False), ""
    build_wheel(dist := ws.path.parent / "dist")
    ws.env["PIP_CONSTRAINT"] = str(ROOT / "constraints.txt")
    tutorial = (DOCS / "tutorial.md").read_text().replace("~/dist", shlex.quote(str(dist)))
    try:
        for language, content in blocks(tutorial):
            if language == "sh":
                printed = "".join(shell.type(command).text for command in commands(content))
            elif language == "text":
                # The stand-in has no exclude file, and so no skips.
                shown = content if is_real else re.sub(r", \d+ skipped", "", content)
                for line in shown.splitlines():
                    assert _shape(line) in _shape(printed), printed
            else:
                name = {"toml": "fabci.toml", "python": "noxfile.py"}[language]
                assert content.startswith(f"# {name}\n"), content
                with Path(shell.directory, name).open("a") as file:
                    file.write(content)
        where = shell.type("python -c 'import fabci; print(fabci.__file__)'").stdout
        assert where.startswith(str(ws.path / "tutorial/.venv/lib"))
        assert shell.type("command -v fabci").stdout.strip().endswith("tutorial/.venv/bin/fabci")
        assert not list(ws.state.glob("labs/*/lab.json"))
    finally:
        ws.run("lab.down")
    jobs = ws.outcomes("pipeline", "tutorial/fabci-out")
    assert jobs == dict.fromkeys(["build", "test(tcp)", "test(shm)"], "passed")


def test_the_tutorial(ws):
    small_libfabric(ws)
    follow_the_tutorial(ws, is_real=False)
    assert len(list(ws.cache.glob("builds/libfabric-*"))) == 2  # before and after the edit


@pytest.mark.slow
def test_the_tutorial_on_real_libfabric(real):
    follow_the_tutorial(real, is_real=True)


def use_the_plug_in(ws, decorator):
    (code,) = (code for _, code in blocks((DOCS / "extending.md").read_text()) if decorator in code)
    ws.write("checks.py", code)
    ws.write("fabci.toml", 'plugins = ["checks.py"]\n')


def test_the_example_of_a_suite(ws):
    use_the_plug_in(ws, "@suite")
    serve, call = peer("serve", "tcp"), peer("call", "tcp")
    roles = f'--version) ;; --listen) {serve} "$2" ;; *) {call} "$2" && echo "latency $3" ;;'
    ws.write("echo", f"#!/bin/sh\ncase $1 in {roles} esac\n", 0o755)
    ws.run("run-echo", "--size", 64)
    assert ws.outcomes() == {"version": "passed", "latency": "passed"}
    assert [one["value"] for one in ws.cases()["latency"]["measurements"]] == [64]


def test_the_example_of_a_log_format(ws):
    use_the_plug_in(ws, "@log_format")
    log = ws.write("console.txt", "== tally ==\nconnect: good\nreconnect: bad\n== end ==\n")
    ws.run("junit-xml", "--log", log, code=1)
    assert ws.outcomes() == {"connect": "passed", "reconnect": "failed"}


def test_the_example_of_the_public_interface(ws):
    ((_, code),) = blocks((DOCS / "interface.md").read_text())
    ws.write("tasks.py", code)
    small_libfabric(ws)
    ws.run("smoke", program="inv")
    assert set(ws.outcomes("fabtests(gcc-dbg-udp", "smoke").values()) == {"passed"}
