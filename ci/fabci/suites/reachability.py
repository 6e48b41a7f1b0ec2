"""The task `test-ssh`, which waits until the hosts accept commands."""

import time

from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.model.errors import HostError, UsageError
from fabci.model.results import BUILD, Case, Outcome


def wait_for_hosts(context: Context, timeout: float) -> None:
    """Record a case for each host. Like builds, these cases alone do not make a report pass."""
    names = list(dict.fromkeys(context.hosts.names))
    if not names:
        raise UsageError("--hosts is required")
    if context.dry_run:
        context.console.say(f"# wait up to {timeout:g} s for {', '.join(names)}")
        return
    with open_suite(context, "ssh", context.fleet_property(), len(names), kind=BUILD) as recorder:
        recorder.note_hosts()
        began, clock = time.time(), time.monotonic()

        def record_host(name: str, problem: HostError | None) -> None:
            case = Case(name, Outcome.PASSED, "", began, round(time.monotonic() - clock, 3))
            if problem:
                case.outcome, case.reason, case.infrastructure = Outcome.ERROR, str(problem), True
                case.reproduce = context.reproduce(hosts=name)
            recorder.add(case)

        context.hosts.wait_for_all(timeout, record_host)
