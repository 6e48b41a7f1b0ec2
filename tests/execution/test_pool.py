import subprocess
import sys
import threading
import time
import uuid

import pytest

from fabci.execution.pool import HostCores, Pool
from fabci.execution.signals import Signals
from fabci.model import commands

SIDE = commands.Side("side", commands.Command(["true"]))


class Probe:
    """Plays tests, holding each until `together` of them run at once."""

    def __init__(self, together):
        self.barrier = threading.Barrier(together, timeout=30)
        self.active, self.most, self.clashes = [], 0, 0
        self.lock = threading.Lock()

    def play(self, test, cpus):
        with self.lock:
            self.clashes += any(set(cpus) & set(other) for other in self.active)
            self.active.append(cpus)
            self.most = max(self.most, len(self.active))
        self.barrier.wait()
        time.sleep(0.02)
        with self.lock:
            self.active.remove(cpus)
        return True


def pool(cores, jobs=None):
    """The CPU numbers are only names here, chosen so that no real run claims them."""
    return Pool(Signals(), [HostCores(range(9000, 9000 + cores))], jobs, print)


def pairs(count, **options):
    return [commands.Test(str(n), [SIDE, SIDE], 1, **options) for n in range(count)]


@pytest.mark.parametrize(
    ("cores", "jobs", "options", "together"),
    [
        (1, None, {}, 1),
        (2, None, {}, 1),
        (7, None, {}, 3),
        (8, None, {"cores_per_side": 2}, 2),
        (2, 3, {}, 3),
        (8, None, {"exclusive": [uuid.uuid4().hex]}, 1),
    ],
)
def test_as_many_run_side_by_side_as_the_cores_allow(cores, jobs, options, together):
    probe = Probe(together)
    assert pool(cores, jobs).run(pairs(6, **options), probe.play) == []
    assert (probe.most, probe.clashes) == (together, 0)


def test_separate_pools_share_the_cores():
    probe = Probe(1)
    threads = [threading.Thread(target=pool(2).run, args=(pairs(4), probe.play)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (probe.most, probe.clashes) == (1, 0)


@pytest.mark.parametrize("jobs", [None, 1])
def test_nothing_starts_after_a_test_says_stop(jobs):
    tests = pairs(5)
    assert pool(2, jobs).run(tests, lambda test, _: test.name != "1") == tests[2:]


@pytest.mark.parametrize(
    ("lock", "exclusive", "what"), [("cpu/0", [], "cores"), ("exclusive/port", ["port"], "a port")]
)
def test_a_long_wait_names_the_process_that_is_waited_for(
    monkeypatch, tmp_path, lock, exclusive, what
):
    monkeypatch.setattr("fabci.execution.pool._LONG_WAIT_SECONDS", 0)
    scope, notes = f"{uuid.uuid4().hex}/", []
    hold = "from fabci.execution.locks import claim; held = claim(input()); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    argv = [sys.executable, "-uc", hold, "--password=hunter22"]
    with subprocess.Popen(argv, cwd=tmp_path, bufsize=0, **pipes) as holder:

        def note_and_release(text):
            notes.append(text)
            holder.stdin.write(b"\n")

        holder.stdin.write(f"{scope}{lock}\n".encode())
        holder.stdout.readline()
        waiting = Pool(Signals(), [HostCores([0], scope, scope)], None, note_and_release)
        assert waiting.run(pairs(1, exclusive=exclusive), lambda *_: True) == []
    (note,) = notes
    assert note.startswith(f"waiting for {what}") and "hunter22" not in note
    assert f"pid {holder.pid} (" in note and str(tmp_path) in note
