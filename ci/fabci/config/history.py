"""The part of the settings about the history of results, and comparing with it."""

from msgspec import Struct

from fabci.config.notations import Count, Duration, Text


class History(Struct, frozen=True):
    record: bool = True
    """A pipeline turns it off for its jobs, whose results it records itself."""
    project: Text | None = None
    """The project under test, where fabci cannot tell."""
    branch: Text | None = None
    """Its branch, where fabci cannot tell."""
    commit: Text | None = None
    """Its commit, where fabci cannot tell."""
    keep: Duration = 90 * 86400.0
    megabytes: Count = 256
    """Beyond this size, the oldest runs are removed."""
    most_cases: Count = 250_000
    """How many cases of one suite are recorded. A suite that has more is no whole baseline."""
    wait: Duration = 10.0
    """For another process to unlock the history."""
    runs: Count = 20
    """How many runs of the baseline give a measurement's noise."""
    accept: list[Text] = []
    """Patterns for the tests and suites that are lost, or slower, on purpose."""
