"""Simulated benchmark runs. `python -m tests.lab.noise` gives the rates in docs/regressions.md."""

import math
import random
from dataclasses import dataclass

from fabci.analysis.statistics import Samples, metric_changes
from fabci.config.settings import Performance


@dataclass(frozen=True)
class Noise:
    size: float = 0.03
    """Of each value. Each size has between half and one and a half times this."""
    run: float = 0.02
    """Shared by all sizes of a run."""
    spikes: float = 0.02
    """The share of values that are slower by 10% and an exponential tail, 35% on average."""
    slow_runs: float = 0.01
    """The share of runs that are so as a whole."""
    drift: float = 0.005
    """The step of a random walk. In A/B it is six times this, and both sides share it."""


def _outlier(rng, share):
    return 0.1 + rng.expovariate(1 / 0.2) if rng.random() < share else 0.0


def comparison(rng, noise, runs, paired, slowdown=0.0, where="all"):
    """Latency and bandwidth of a ping-pong at 6 to 22 sizes, rounded as its table is."""
    sizes = [2**power for power in range(rng.randint(6, 22))]
    spreads = [noise.size * rng.uniform(0.5, 1.5) for _ in sizes]
    slowed = {"all": sizes, "half": sizes[: len(sizes) // 2], "one": [rng.choice(sizes)]}[where]

    def run(level, factor):
        level += rng.gauss(0, noise.run) + _outlier(rng, noise.slow_runs)
        return [
            (1.2 + size / 5000)
            * (factor if size in slowed else 1)
            * math.exp(level + rng.gauss(0, spread) + _outlier(rng, noise.spikes))
            for size, spread in zip(sizes, spreads, strict=True)
        ]

    level, before, after = 0.0, [], []
    for _ in range(runs):
        before.append(run(level, 1))
        if paired:
            after.append(run(level, 1 + slowdown))
        level += rng.gauss(0, noise.drift * (6 if paired else 1))
    after = after or [run(level, 1 + slowdown)]
    return [
        Samples(
            name,
            size,
            unit,
            better,
            *([round(figure(size, one[at]), 2) for one in side] for side in (before, after)),
        )
        for at, size in enumerate(sizes)
        for name, unit, better, figure in (
            ("latency", "us", "lower", lambda _, time: time),
            ("bandwidth", "MB/s", "higher", lambda size, time: size / time),
        )
    ]


def alarms(trials, runs, paired, slowdown=0.0, where="all", noise=None, others=0):
    """The share of comparisons in which something is worse. `others` have not changed."""
    rng = random.Random(1)
    noise, raised = noise or Noise(), 0
    for _ in range(trials):
        samples = comparison(rng, noise, runs, paired, slowdown, where)
        rest = [one for _ in range(others) for one in comparison(rng, noise, runs, paired)]
        found = metric_changes(samples + rest, Performance(), paired=paired)
        found = found[: len(samples)] if slowdown else found
        raised += any(shift.verdict == "worse" for shift in found)
    return raised / trials


def main(trials=1000):
    rows = [
        *(("usual", Noise(), False, runs) for runs in (3, 5, 10, 20)),
        *(("usual", Noise(), True, runs) for runs in (3, 5, 10)),
        *(("double", Noise(0.06, 0.04), paired, 10) for paired in (False, True)),
        *(("five times", Noise(0.15, 0.1), paired, 15) for paired in (False, True)),
        *(("slow runs", Noise(slow_runs=0.1), paired, 10) for paired in (False, True)),
    ]
    for name, noise, paired, runs in rows:
        changes = (0.0, "all"), (0.15, "all"), (0.15, "half"), (0.15, "one")
        shares = (f"{alarms(trials, runs, paired, *change, noise):.1%}" for change in changes)
        print(name, f"{runs} {'rounds' if paired else 'earlier runs'}", *shares, sep=" | ")
    for paired in (False, True):
        shares = (f"{alarms(trials // 4, 10, paired, by, others=9):.1%}" for by in (0.0, 0.15))
        print("ten benchmarks", "10 rounds" if paired else "10 earlier runs", *shares, sep=" | ")


if __name__ == "__main__":
    main()
