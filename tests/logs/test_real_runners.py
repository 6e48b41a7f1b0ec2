"""What the real ctest, automake, meson and pytest print, against their exit codes."""

import os
import subprocess
import sys
from collections import Counter

import pytest

from tests.lab import samples
from tests.lab.logs import problem, read, verdicts
from tests.lab.workspace import require


def run(directory, *argv):
    """The output, which must fail exactly when the tool does."""
    done = call(directory, *argv)
    assert bool(problem(done.stdout)) == bool(done.returncode), done.stdout.decode()
    return done.stdout


def call(directory, *argv, check=False):
    env = {"PATH": os.environ["PATH"], "LC_ALL": "C.UTF-8", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "stdin": subprocess.DEVNULL}
    return subprocess.run(argv, cwd=directory, env=env, timeout=300, check=check, **pipes)


def write_scripts(directory, **bodies):
    directory.mkdir(exist_ok=True)
    for name, body in bodies.items():
        (directory / name).write_text(f"#!/bin/sh\n{body}\n")
        (directory / name).chmod(0o755)


SCRIPTS = {
    "good": f"cat <<'END'\n{samples.GTEST_PASSING}END",
    "bad": "printf 'rank 1 got 7'; exit 1",
    "skip": "exit 77",
    "hard": "exit 99",
    "xfail": "exit 1",
    "xpass": "exit 0",
}
CMAKE = """
cmake_minimum_required(VERSION 3.17)
project(ring NONE)
enable_testing()
foreach(name good bad skip missing)
  add_test(NAME ${name} COMMAND ${CMAKE_SOURCE_DIR}/${name})
endforeach()
add_test(NAME off COMMAND true)
add_test(NAME slow COMMAND sleep 60)
add_test(NAME killed COMMAND sh -c "kill -KILL $$")
add_test(NAME silent COMMAND true)
add_test(NAME flaky COMMAND sh -c "rm tried || { touch tried; exit 1; }")
set_tests_properties(skip PROPERTIES SKIP_RETURN_CODE 77)
set_tests_properties(off PROPERTIES DISABLED ON)
set_tests_properties(slow PROPERTIES TIMEOUT 0.05)
set_tests_properties(silent PROPERTIES PASS_REGULAR_EXPRESSION "yes;sure")
"""


def test_ctest(tmp_path):
    require("ctest")
    write_scripts(tmp_path, **SCRIPTS)
    (tmp_path / "CMakeLists.txt").write_text(CMAKE)
    call(tmp_path, "cmake", ".", check=True)
    expected = {"good": "passed", "skip": "skipped", "off": "skipped", "missing": "error"}
    expected |= dict.fromkeys(["bad", "slow", "killed", "silent"], "failed")
    for flags in ([], ["--output-on-failure", "-j3"], ["--repeat", "until-fail:2"]):
        assert dict(verdicts(run(tmp_path, "ctest", "-E", "flaky", *flags))) == expected
    log = run(tmp_path, "ctest", "-E", "flaky", "-V", "-j3", "--output-junit", "junit.xml")
    assert dict(verdicts(log)) == expected | {"Ring.wraps": "passed"}
    from_xml = verdicts((tmp_path / "junit.xml").read_bytes())
    assert {name.partition(".")[0]: outcome for name, outcome in from_xml} == expected
    (flaky,) = read(run(tmp_path, "ctest", "-R", "flaky", "--repeat", "until-pass:2"))
    assert flaky.flaky and [one.outcome.value for one in flaky.earlier] == ["failed"]
    assert len(read(run(tmp_path, "ctest", "-R", "good|skip|off"))) == 3
    assert "7 tests never ran" in problem(run(tmp_path, "ctest", "--stop-on-failure"))
    assert "ran no test" in problem(call(tmp_path, "ctest", "-R", "nothing").stdout)


def test_automake(tmp_path):
    require("automake")
    tests = f"TESTS = {' '.join(SCRIPTS)}\nXFAIL_TESTS = xfail xpass\n"
    makefiles = {
        "parallel": tests,
        "serial": f"AUTOMAKE_OPTIONS = serial-tests\n{tests}",
        "tap": "LOG_DRIVER = env AM_TAP_AWK=awk sh $(top_srcdir)/tap-driver.sh\nTESTS = t\n",
    }
    for name, text in makefiles.items():
        write_scripts(tmp_path / name, **SCRIPTS, t="echo '1..3\nok 1 - a\nok 2 # SKIP no'")
        (tmp_path / name / "Makefile.am").write_text(text)
    (tmp_path / "Makefile.am").write_text(f"SUBDIRS = {' '.join(makefiles)}\n")
    (tmp_path / "configure.ac").write_text(
        "AC_INIT([ring], [1])\nAM_INIT_AUTOMAKE([foreign])\nAC_REQUIRE_AUX_FILE([tap-driver.sh])\n"
        "AC_CONFIG_FILES([Makefile parallel/Makefile serial/Makefile tap/Makefile])\nAC_OUTPUT\n"
    )
    call(tmp_path, "sh", "-c", "aclocal && automake -a && autoconf && ./configure", check=True)
    outcomes = ["passed", "failed", "skipped", "failed", "skipped", "failed"]
    expected = {
        f"{directory}/{name}": outcome
        for directory in ("parallel", "serial")
        for name, outcome in zip(SCRIPTS, outcomes, strict=True)
    }
    expected |= {"parallel/hard": "error", "Ring.wraps": "passed"}
    expected |= {"tap/t 1 - a": "passed", "tap/t 2": "skipped", "tap/t": "error"}
    assert dict(verdicts(run(tmp_path, "make", "-k", "check"))) == expected
    cases = {case.name: case for case in read(run(tmp_path, "make", "-k", "check", "VERBOSE=1"))}
    assert {name: case.outcome.value for name, case in cases.items()} == expected
    assert "rank 1 got 7" in cases["parallel/bad"].outputs[0].excerpt
    for directory in ("parallel", "serial"):
        log = run(tmp_path / directory, "make", "-s", "check", "TESTS=good skip xfail")
        assert verdicts(log)[-3:] == [("good", "passed"), ("skip", "skipped"), ("xfail", "skipped")]


def test_meson(tmp_path):
    require("meson")
    write_scripts(tmp_path, **SCRIPTS)
    (tmp_path / "meson.build").write_text(
        f"project('ring')\nforeach name : {list(SCRIPTS)}\n"
        "test(name, find_program('./' + name), should_fail: name.startswith('x'))\nendforeach\n"
    )
    call(tmp_path, "meson", "setup", "build", check=True)
    meson = (tmp_path / "build", "meson", "test", "--no-rebuild")
    outcomes = ["passed", "failed", "skipped", "error", "skipped", "failed"]
    expected = dict(zip(SCRIPTS, outcomes, strict=True))
    for flags, inner in (("--print-errorlogs", {}), ("-v", {"Ring.wraps": "passed"})):
        found = verdicts(run(*meson, flags))
        assert {name.removeprefix("ring:"): outcome for name, outcome in found} == expected | inner
    quiet = verdicts(run(*meson, "-q", "good", "skip"))
    assert sorted(outcome for _, outcome in quiet) == ["passed", "skipped"]


PYTEST_FILES = {
    "test_all.py": """
import pytest
def test_good(): print("some output")
@pytest.mark.parametrize("text", ["a - b"])
def test_bad(text): print("PASSED"); assert not "rank 1 got 7"
def test_skip(): pytest.skip("no device")
def test_xfail(): pytest.xfail("not yet")
def test_hard(no_such_fixture): pass
""",
    "test_stop.py": "def test_a(): pass\ndef test_b(): raise KeyboardInterrupt\n",
    "test_dies.py": "import os\ndef test_a(): pass\ndef test_b(): os._exit(1)\n",
    "test_import.py": "import no_such_module\n",
}


@pytest.fixture
def run_pytest(tmp_path):
    for name, text in PYTEST_FILES.items():
        (tmp_path / name).write_text(text)
    return lambda flags: run(tmp_path, sys.executable, "-m", "pytest", *flags.split())


@pytest.mark.parametrize(
    "flags",
    ["", "-v -rA", "-q", "-vs", "-qs", pytest.param("-v -p xdist -n1", marks=pytest.mark.slow)],
)
def test_pytest(run_pytest, flags):
    cases = read(run_pytest(f"test_all.py {flags}"))
    counts = Counter(case.outcome.value for case in cases)
    assert counts == {"passed": 1, "failed": 1, "skipped": 2, "error": 1}
    (failed,) = (case for case in cases if case.outcome.value == "failed")
    assert failed.name == "test_all.py::test_bad[a - b]"
    assert "rank 1 got 7" in failed.outputs[0].excerpt


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("test_stop.py -qs", "KeyboardInterrupt"),
        ("test_dies.py -v", "crashed"),
        ("test_all.py test_import.py -q", "1 error during collection"),
        ("test_all.py -x", "stopping after 1 failures"),
        ("test_all.py -k nothing", "ran no test"),
    ],
)
def test_pytest_that_does_not_run_every_test(run_pytest, flags, reason):
    assert reason in problem(run_pytest(flags))


def test_junit_of_an_interrupted_pytest(run_pytest, tmp_path):
    run_pytest("test_stop.py --junitxml junit.xml")
    assert "interrupted" in problem((tmp_path / "junit.xml").read_bytes())
