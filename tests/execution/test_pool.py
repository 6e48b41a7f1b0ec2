import threading
import time
import uuid

import pytest

from fabci.execution.pool import Cores, Pool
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
    return Pool(Signals(), [Cores(range(9000, 9000 + cores))], jobs, print)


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
