"""Suites with flaky cases and with comparisons, for the tests of every report."""

from fabci.analysis.statistics import Samples, metric_changes
from fabci.config.settings import Performance
from fabci.model.results import COMPARISON, Case, Outcome, Output, Suite, TrendPoint

START = 1_798_192_800.0
SIZES = (64, 256, 1024, 4096, 65536, 1 << 20)
WOBBLE = (1.0, 1.01, 0.99, 1.02, 0.98, 1.0, 1.01, 0.99)


def attempt(number, outcome, reason=""):
    output = Output("client", "fi_rdm", "exit 1", f"logs/s/{number}.log", f"output {number}")
    return Case("fi_rdm", outcome, reason, duration=2.0, outputs=[output])


def flaky(outcome=Outcome.PASSED):
    earlier = [attempt(1, Outcome.FAILED, "timed out"), attempt(2, Outcome.ERROR, "no port")]
    outputs = [Output("client", "fi_rdm", "exit 0", "logs/s/3.log")]
    reason = "flaky: failed twice"
    return Case("fi_rdm", outcome, reason, outputs=outputs, earlier=earlier, flaky=True)


def retried(*cases):
    """With a plain pass and a known failure that passes."""
    others = [Case("fi_msg", Outcome.PASSED), Case("fi_poll", Outcome.PASSED, known_failure="racy")]
    properties = {"compiler": "gcc", "mode": "reg", "provider": "tcp"}
    return Suite("tcp", "node1", START, [*others, *cases], properties)


def benchmark(name, factors, runs=8):
    """Latency against its history. `factors` has the change of each size."""
    before = [[(10 + size / 4096) * w for w in WOBBLE[:runs]] for size in SIZES]
    samples = [
        Samples("latency", size, "us", "lower", values, [values[0] * factor])
        for size, values, factor in zip(SIZES, before, factors, strict=True)
    ]
    found = metric_changes(samples, Performance())
    for shift in found:
        shift.trend = [
            TrendPoint(START + 86400 * n, f"{n + 1}" * 40, value)
            for n, value in enumerate(shift.before)
        ]
    if any(shift.verdict == "worse" for shift in found):
        return Case(name, Outcome.FAILED, "it is slower", shifts=found)
    return Case(name, Outcome.PASSED, shifts=found)


def comparison(*cases):
    cases = cases or (
        benchmark("slower", (1.25, 1.25, 1.25, 1.25, 1, 1)),
        benchmark("faster", (1, 1, 1, 0.8, 0.8, 0.8)),
        benchmark("new", (1.5,) * 6, runs=1),
    )
    properties = {"before": "main", "after": "topic"}
    return Suite("compare", "node1", START, list(cases), properties, COMPARISON)
