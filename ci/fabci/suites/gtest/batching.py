"""Groups tests into processes, so that workers start few and finish together."""

from collections.abc import Iterator, Mapping, Sequence

from fabci.suites.shards import balance, estimates

_MOST_TESTS = 500
"""googletest tries each name in a filter against each of its tests."""
_MOST_BYTES = 100_000
"""Linux takes 128 KiB in one argument."""
_GUESS = 0.05
_WORTH_A_ROUND = 30
"""A worker's share is not divided further once it is less than this many start-ups."""
_ROUNDS_IN_THE_DARK = 3
_SLOW_START_UP = 2.0


def plan_batches(
    names: Sequence[str], durations: Mapping[str, float], workers: int, start_up: float
) -> list[list[str]]:
    """Batches in the order in which free workers should take them.

    Each round deals the longer half of the remaining time to the workers. The short batches of
    the last rounds make up for estimates that were wrong.
    """
    weighed = zip(estimates(names, durations, max(_GUESS, start_up / 4)), names, strict=True)
    left = sorted(weighed, key=lambda test: -test[0])
    mostly_unknown = sum(name in durations for name in names) < 0.9 * len(names)
    is_cheap = start_up < _SLOW_START_UP
    extra_rounds = _ROUNDS_IN_THE_DARK if mostly_unknown and is_cheap else 0
    batches: list[list[str]] = []
    while left:
        total = sum(seconds for seconds, _ in left)
        is_long = total / workers > _WORTH_A_ROUND * max(start_up, _GUESS)
        count = len(left)
        if workers > 1 and (is_long or (extra_rounds > 0 and count > 2 * workers)):
            count = max(workers, _making_up(left, total / 2))
        now, left, extra_rounds = left[:count], left[count:], extra_rounds - 1
        for indexes in balance([seconds for seconds, _ in now], workers):
            batches += _within_limits([now[index][1] for index in indexes])
    return batches


def _making_up(tests: Sequence[tuple[float, str]], wanted: float) -> int:
    for count, (seconds, _) in enumerate(tests, 1):
        if (wanted := wanted - seconds) <= 0:
            return count
    return len(tests)


def _within_limits(names: Sequence[str]) -> Iterator[list[str]]:
    batch: list[str] = []
    size = 0
    for name in names:
        size += (length := len(name.encode()) + 1)
        if batch and (len(batch) == _MOST_TESTS or size > _MOST_BYTES):
            yield batch
            batch, size = [], length
        batch.append(name)
    yield batch
