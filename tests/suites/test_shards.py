import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fabci.suites.gtest.suite import plan_batches
from fabci.suites.shards import Shard

SECONDS = st.lists(st.none() | st.floats(0, 1000), max_size=60)


def named(seconds):
    names = [f"t{n}" for n in range(len(seconds))]
    return names, {name: s for name, s in zip(names, seconds, strict=True) if s is not None}


@given(st.integers(0, 40), st.integers(1, 9))
def test_every_item_runs_once_and_no_worker_idles_needlessly(count, workers):
    shares = [Shard(worker, workers).take(range(count), str) for worker in range(workers)]
    assert sorted(item for share in shares for item in share) == list(range(count))
    assert max(map(len, shares)) - min(map(len, shares)) <= 1


@given(SECONDS, st.integers(1, 9))
def test_every_item_goes_to_one_worker(seconds, workers):
    names, known = named(seconds)
    shares = [Shard(worker, workers, known).take(names, str) for worker in range(workers)]
    assert sorted(name for share in shares for name in share) == sorted(names)
    assert sum(map(bool, shares)) == min(workers, len(names))


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=60), st.integers(1, 9))
def test_known_durations_balance_the_workers(seconds, workers):
    names, known = named(seconds)
    loads = [sum(map(known.get, Shard(w, workers, known).take(names, str))) for w in range(workers)]
    assert max(loads) - min(loads) <= max(seconds) + 1e-6


@given(SECONDS, st.integers(1, 9), st.floats(0, 5))
def test_every_test_is_in_one_batch(seconds, workers, start_up):
    names, known = named(seconds)
    batches = plan_batches(names, known, workers, start_up)
    assert sorted(name for batch in batches for name in batch) == sorted(names) and all(batches)


def test_the_longest_tests_come_first_and_the_last_batches_are_short():
    names, known = named([n / 10 for n in range(1, 400)])
    batches = plan_batches(names, known, 4, 0.3)
    seconds = [sum(map(known.get, batch)) for batch in batches]
    assert "t398" in batches[0] and seconds[-1] < seconds[0] / 50 and len(batches) < 40


def test_no_worker_is_left_idle_and_the_scripts_variables_count(ws):
    def answer(worker, *arguments, code=0):
        env = {"worker": str(worker), "nworkers": "3"}
        return ws.run(*arguments, env=env, code=code).stdout.split()

    assert [answer(w, "shard.get-my-tasks", "a b,c d") for w in range(3)] == [
        ["a", "d"],
        ["b"],
        ["c"],
    ]
    assert answer(2, "shard.should-do-task", "2", "4") == ["yes"]
    assert answer(2, "shard.should-do-task", "--task", "3", "--ntasks", "4", code=1) == ["no"]
    answer(2, "shard.should-do-task", "4", "4", code=2)
    assert not answer(1, "shard.do-distributed-task", "0", "4", "false")
    assert "FAILED:" in answer(0, "shard.do-distributed-task", "0", "4", "false", code=1)


def test_a_durations_file_as_an_editor_saves_it(ws):
    (ws.path / "d.json").write_text(json.dumps({"a": 9, "b": 1, "c": 1}, indent=1), "utf-16")
    flags = ["--worker", "1", "--nworkers", "2", "--durations", "d.json"]
    assert ws.run("shard.get-my-tasks", "a b c", *flags).stdout.split() == ["b", "c"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        ("a 1", "not JSON"),
        ('{"a": -1}', "cannot take -1"),
        ('{"format": "fabci-durations", "version": 2}', "upgrade"),
    ],
)
def test_a_bad_durations_file_is_refused_since_workers_would_disagree(ws, content, message):
    if content:
        ws.write("d.json", content)
    assert message in ws.run("shard.get-my-tasks", "a", "--durations", "d.json", code=2).stderr
