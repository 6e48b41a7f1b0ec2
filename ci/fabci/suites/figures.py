"""Makes a user's test give measurements: by metrics, or by a log format that reads its table."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from fabci.logs.content import known_formats
from fabci.logs.sections import measurements_of, tables_of
from fabci.model.commands import CaseVerdict, Test
from fabci.model.errors import unknown
from fabci.model.metrics import Metric
from fabci.model.results import Measurement, Outcome, tally


def with_figures(test: Test, metrics: Sequence[Metric], reader: str | None = None) -> Test:
    """Return the test with these metrics. With `reader`, its last side must print such a table.

    Raises ValueError.
    """
    for name, count in Counter(metric.name for metric in metrics).items():
        if count > 1:
            raise ValueError(f'two metrics are named "{name}"')
    test = dataclasses.replace(test, metrics=list(metrics))
    if not reader:
        return test
    if not (log_format := known_formats().get(reader)):
        raise ValueError(unknown("log format", reader, known_formats()))

    def measure(log: Path) -> list[Measurement]:
        results = tables_of(log, log_format)
        return results[0].measurements if len(results) == 1 else measurements_of(results, "")

    def review(log: Path, verdict: CaseVerdict) -> CaseVerdict:
        results = tables_of(log, log_format)
        if failure := next((case for case in results if case.outcome.bad), None):
            reasons = filter(None, [verdict.reason, f"{failure.name}: {failure.reason}"])
            return CaseVerdict(Outcome.FAILED, "; ".join(reasons))
        if verdict.outcome is Outcome.PASSED and not tally(results).passed:
            return CaseVerdict(Outcome.FAILED, f"its output holds no {reader} result")
        return verdict

    return dataclasses.replace(test, measure=measure, review=review)
