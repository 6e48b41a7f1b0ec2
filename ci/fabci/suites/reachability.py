"""`test-ssh`: waits until hosts take commands."""

import time

from fabci.model.errors import HostError, UsageError
from fabci.model.results import BUILD, Case, Outcome
from fabci.run import Run


def wait_for_hosts(run: Run, patience: float) -> None:
    """A case for each host. Like a build, they alone do not make a run of tests pass."""
    names = list(dict.fromkeys(run.hosts.names))
    if not names:
        raise UsageError("--hosts is required")
    if run.dry_run:
        run.console.say(f"# wait up to {patience:g} s for {', '.join(names)}")
        return
    with run.suite("ssh", {}, len(names), kind=BUILD) as recorder:
        recorder.note_hosts()
        began, clock = time.time(), time.monotonic()

        def settled(name: str, problem: HostError | None) -> None:
            case = Case(name, Outcome.PASSED, "", began, round(time.monotonic() - clock, 3))
            if problem:
                case.outcome, case.reason, case.infrastructure = Outcome.ERROR, str(problem), True
                case.reproduce = run.reproduce(hosts=name)
            recorder.add(case)

        run.hosts.wait_for_all(patience, settled)
