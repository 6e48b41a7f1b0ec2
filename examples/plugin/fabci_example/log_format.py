"""A log format for `fabci junit-xml`. It reads the output of an imaginary program, tally:

== tally ==
connect: good
round trip: good, 2.5 us
rdma read: skipped, no device
reconnect: bad, the peer never answered
== end ==
"""

import re
from collections.abc import Iterator

from fabci.api import Case, Measurement, Outcome, log_format

OUTCOMES = {"good": Outcome.PASSED, "skipped": Outcome.SKIPPED, "bad": Outcome.FAILED}


@log_format("tally", starts=r"^== tally ==", ends=r"^== end ==")
def tally(lines: Iterator[str]) -> Iterator[Case]:
    """Yield a case for each result, with a measurement if the result has a time."""
    for line in lines:
        if found := re.fullmatch(r"([\w ]+): (good|skipped|bad)(?:, (.+))?", line):
            name, word, detail = found.groups()
            case = Case(name, OUTCOMES[word], reason="" if word == "good" else detail or word)
            if time := re.fullmatch(r"([\d.]+) us", detail or ""):
                case.measurements = [Measurement("latency", None, float(time[1]), "us", "lower")]
            yield case
