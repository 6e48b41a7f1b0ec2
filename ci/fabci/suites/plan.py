"""What a suite's plan is made of: tests, and tests that will not run."""

import time
from collections.abc import Sequence
from dataclasses import dataclass

from fabci.model.commands import CLIENT, SERVER, SSH, Side, Test
from fabci.model.results import Case, Outcome


@dataclass(frozen=True)
class NotRun:
    name: str
    reason: str
    outcome: Outcome = Outcome.SKIPPED

    def case(self) -> Case:
        return Case(self.name, self.outcome, self.reason, time.time())


Item = Test | NotRun


def hosts_needed(tests: Sequence[Test]) -> int | None:
    """Return how many of the run's hosts the tests use. None means that a launcher may use all."""
    if any(test.uses(SSH) for test in tests):
        return None
    last = max((side.host or 0 for test in tests for side in test.sides), default=0)
    return max(last + 1, 2 if any(test.uses(CLIENT) for test in tests) else 1)


def preview(test: Item, hosts: Sequence[str] = ()) -> str:
    """Ports and the hosts' addresses stay placeholders: they are known when the test runs."""
    if isinstance(test, NotRun):
        return f"# {test.name}: {test.reason}"
    known = {} if hosts else {SERVER: "127.0.0.1", CLIENT: "127.0.0.1"}
    known |= {SERVER: test.server_address} if test.server_address else {}

    def line(side: Side, ending: str = "") -> str:
        place = f"  # on {hosts[side.host % len(hosts)]}" if hosts and side.host is not None else ""
        return f"{side.command.filled(known)}{ending}{place}"

    first, *clients = test.sides
    lines = [f"# {test.name}", line(first, " &" if clients else "")]
    if clients:
        lines += [f"# wait for {test.ready}", *map(line, clients)]
    return "\n".join(lines)
