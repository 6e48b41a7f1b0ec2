"""What a suite's plan is made of: tests, and tests that will not run."""

from dataclasses import dataclass

from fabci.model.commands import Test
from fabci.model.results import Outcome


@dataclass(frozen=True)
class NotRun:
    name: str
    reason: str
    outcome: Outcome = Outcome.SKIPPED


Item = Test | NotRun
