"""Take a passing run of each kind, damage it at random, and require that no report is green.

The runs are real. Their tests are shell scripts that print googletest's output, one of which is
told to do the damage. TEST_FABCI_SEED chooses other damage.
"""

import json
import os
import random
import signal

import pytest

from tests.lab.pipelines import job, toml
from tests.lab.verdicts import greens, is_green
from tests.lab.workspace import eventually

SEED = os.environ.get("TEST_FABCI_SEED", "1")
ROUNDS = int(os.environ.get("TEST_FABCI_ROUNDS", "1"))
TESTS = [f"Ring.t{number}" for number in range(6)]
DIAGNOSTICS = [
    "ring.c:41:9: runtime error: signed integer overflow: 2147483647 + 1",
    "==12==ERROR: AddressSanitizer: heap-buffer-overflow on address 0x602000000014",
    "==12==ERROR: LeakSanitizer: detected memory leaks",
    "WARNING: ThreadSanitizer: data race (pid=12)",
    "==12== ERROR SUMMARY: 3 errors from 1 contexts (suppressed: 0 from 0)",
]
PROGRAM = r"""#!/bin/sh
case "$*" in *--gtest_list_tests*) echo Ring.; printf '  t%s\n' 0 1 2 3 4 5; exit ;; esac
for word; do case $word in --gtest_filter=*) tests=$(echo "${word#*=}" | tr : ' ') ;; esac; done
set -- $tests
echo "[==========] Running $# tests from 1 test suite."
for test; do
    [ "$test" = "$VICTIM" ] && damage=$DAMAGE || damage=
    [ "$damage" = drop ] && continue
    echo "[ RUN      ] $test"
    case $damage in
        cut) exit 0 ;;
        diagnostic) echo "$DIAGNOSTIC" ;;
        kill) touch "$TMPDIR/victim"; exec sleep 600 ;;
    esac
    echo "[       OK ] $test (0 ms)"
done
echo "[==========] $# tests from 1 test suite ran. (0 ms total)"
echo "[  PASSED  ] $# tests."
"""
GTEST = "run-gtest --binary ./tests"
SHARDS = [f"{GTEST} --worker {worker} --nworkers 2" for worker in range(2)]


def commands(ws, kind):
    """The programs and arguments that make a run of this kind, one after the other."""
    ws.write("tests", PROGRAM, 0o755)
    if kind == "suite":
        return [("fabci", GTEST.split())]
    if kind == "shards":
        return [("fabci", words.split()) for words in SHARDS]
    ws.write("fabci.toml", toml(*(job(f"t{n}", task=words) for n, words in enumerate(SHARDS))))
    return [("fabci", ["run-pipeline"])] if kind == "pipeline" else [("nox", ["-s", "job"])]


@pytest.mark.parametrize("kind", ["suite", "shards", "pipeline", "nox"])
def test_an_undamaged_run_is_green_until_any_result_is_dropped_from_it(ws, kind):
    for program, words in commands(ws, kind):
        ws.run(*words, program=program)
    assert is_green(ws)
    file, dice = ws.path / "fabci-out/results.json", random.Random(f"{SEED} {kind}")
    whole = file.read_text()
    for what in ("cases", "suites") * ROUNDS:
        report = json.loads(whole)
        items = report["suites"] if what == "suites" else dice.choice(report["suites"])["cases"]
        items.pop(dice.randrange(len(items)))
        file.write_text(json.dumps(report))
        ws.run("summarize")
        said = greens(ws)
        del said["json"]  # this test wrote that verdict
        assert not any(said.values()), (what, said)


@pytest.mark.parametrize("round_", range(ROUNDS))
@pytest.mark.parametrize("damage", ["drop", "cut", "diagnostic", "kill"])
@pytest.mark.parametrize("kind", ["suite", "shards", "pipeline", "nox"])
def test_a_damaged_run_is_not_green_in_any_report(ws, kind, damage, round_):
    dice = random.Random(f"{SEED} {kind} {damage} {round_}")
    env = {"DAMAGE": damage, "VICTIM": dice.choice(TESTS), "DIAGNOSTIC": dice.choice(DIAGNOSTICS)}
    ws.run("run-loopback-app", "--command", "true")
    ended = []
    for program, words in commands(ws, kind):
        if damage != "kill":
            ended.append(ws.run(*words, program=program, env=env, code=None))
            continue
        process, victim = ws.start(*words, program=program, env=env), ws.tmp / "victim"
        eventually(lambda: process.poll() is not None or victim.exists())  # noqa: B023
        process.send_signal(dice.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGINT]))
        ended.append(ws.finish(process, code=None))
        eventually(lambda: not ws.leftovers())
        victim.unlink(missing_ok=True)
    failed = [done for done in ended if done.returncode]
    assert failed, env
    if kind != "nox":  # its standard output ends with the last cell's own summary
        assert not failed[0].stdout.rstrip().rpartition("\n")[2].startswith("PASSED")
    assert not is_green(ws), env


@pytest.mark.parametrize("round_", range(4 * ROUNDS))
@pytest.mark.parametrize("damage", ["drop", "cut", "diagnostic"])
def test_a_damaged_log_is_not_green_in_any_report(ws, damage, round_):
    dice = random.Random(f"{SEED} {damage} {round_}")
    lines = [f"[==========] Running {len(TESTS)} tests from 1 test suite."]
    for test in TESTS:
        lines += [f"[ RUN      ] {test}", f"[       OK ] {test} (0 ms)"]
    lines += ["[==========] 6 tests from 1 test suite ran. (0 ms total)", "[  PASSED  ] 6 tests."]
    if round_ % 2:
        lines = [f"1..{len(TESTS)}", *(f"ok {n} - {test}" for n, test in enumerate(TESTS, 1))]
    ws.run("junit-xml", "--log", ws.write("run.log", "\n".join(lines) + "\n"))
    results = [at for at, line in enumerate(lines) if "OK" in line or line.startswith("ok")]
    if damage == "drop":
        del lines[dice.choice(results)]
    elif damage == "cut":
        del lines[dice.randint(1, results[-1]) :]
    else:
        lines.insert(dice.randint(0, len(lines)), dice.choice(DIAGNOSTICS))
    done = ws.run("junit-xml", "--log", ws.write("run.log", "\n".join(lines) + "\n"), code=1)
    assert done.stdout.splitlines()[-1].startswith("FAILED") and not is_green(ws), lines
