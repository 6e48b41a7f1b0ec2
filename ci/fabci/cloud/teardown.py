"""The tasks that remove EC2 resources.

These are `terminate-instances`, `ec2.delete-pg`, `on-exit`, and the part of `cleanup` that finds
expired resources by their tags alone, for when their ledger is lost.
"""

import contextlib
import os
import re
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fabci.cloud import fleet as fleets
from fabci.cloud import recovery, removal, tags
from fabci.cloud.api import Aws, Clock
from fabci.cloud.fleet import Fleet, connect, known_hosts_file, teardown_clock
from fabci.cloud.recovery import run_tags_in_ledgers
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.execution.cleanup import CleanupMessage, local_time
from fabci.execution.files import mask_file
from fabci.model.errors import (
    EXIT_INFRASTRUCTURE,
    FabciError,
    InfrastructureError,
    Interrupted,
    UsageError,
    explain,
)
from fabci.model.results import BUILD, WHOLE_SUITE, Case, Outcome, Output

TEARDOWN, STOPPED = "ec2-teardown", "stopped-early"
"""The names of the suites that `on-exit` records."""


def terminate_instances(context: Context, ids: Sequence[str]) -> None:
    """Terminate the given instances, or by default those of the output directory."""
    _refuse_if_in_use(context, ids)
    with _fleet_for_removal(context, is_partial=bool(ids)) as fleet:
        names = list(dict.fromkeys(ids or (fleet.instances if fleet else ())))
        if context.dry_run:
            context.console.say(f"# terminate {', '.join(names) or 'no instance'}")
        elif ids:
            _terminate_named(context, fleet, names)
        elif fleet and (names or fleet.is_unsure):
            removal.remove_instances(fleet.connect(teardown_clock(context)), fleet)
            context.console.say(f"terminated {', '.join(names) or 'what was launched'}")
        else:
            context.console.say(f"{context.report.out.path} has no instances")


def delete_group(context: Context, name: str | None) -> None:
    """Delete the named placement group, or by default that of the output directory."""
    with _fleet_for_removal(context, is_partial=True) as fleet:
        own = fleet.group if fleet else ""
        if not (name := name or own):
            context.console.say(f"{context.report.out.path} has no placement group")
            return
        _refuse_if_in_use(context, [name])
        if context.dry_run:
            context.console.say(f"# delete the placement group {name}")
            return
        if fleet and name == own:
            aws = fleet.connect(teardown_clock(context))
            if running := removal.running(aws, fleet.instances):
                raise UsageError(
                    f"{name} holds {', '.join(running)}: run `terminate-instances` first"
                )
            removal.remove_all(aws, fleet)
        else:
            removal.delete_group(connect(context, teardown_clock(context)), name)
        context.console.say(f"the placement group {name} is gone")


def on_exit(context: Context, status: int, since: float, convert_logs: Callable[[], object]) -> int:
    """Convert the logs, remove the fleet and finish the report. Return the run's exit code.

    Each step is tried whether or not the others succeed, or the report can be written. Instances
    that were created before `since` belong to another run, as does the report, and both are left
    alone.
    """
    with contextlib.suppress(FabciError, OSError):
        other = fleets.load(fleets.fleet_file(context.settings))
        if other and not other.is_empty and other.began < since:
            context.console.note(
                "on-exit: the instances here are not this run's, and are left alone"
            )
            return status
    _refuse_if_in_use(context)
    if context.dry_run:
        terminate_instances(context, ())
        delete_group(context, None)
        return status
    steps = _TeardownSteps(context)
    with steps.attempt("instances", only_if_failed=True), _fleet_for_removal(context) as fleet:
        aws, asked = None, set()
        with steps.attempt("credentials", only_if_failed=True):
            aws = fleet.connect(teardown_clock(context)) if fleet and not fleet.is_empty else None
        if aws and fleet and fleet.instances:
            steps.fetch_consoles(aws, fleet, status)
            # The instances shut down while the logs are converted.
            asked = fleet.instances.keys() - removal.ask_to_terminate(aws, fleet.instances)
        with steps.attempt("logs", only_if_failed=True):
            convert_logs()
        if aws and fleet and (fleet.instances or fleet.is_unsure):
            with steps.attempt("instances"), context.console.running("terminating", announce=True):
                removal.remove_instances(aws, fleet, asked)
        if aws and fleet and fleet.group:
            with steps.attempt("placement group"):
                removal.remove_group(aws, fleet)
    return steps.report(status)


class _TeardownSteps:
    """Collects the steps of `on-exit` as cases, and records them once all have been tried."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._cases: list[Case] = []
        self._consoles: dict[str, str] = {}

    @contextlib.contextmanager
    def attempt(self, name: str, *, only_if_failed: bool = False) -> Iterator[None]:
        """Run a step, and turn any exception into an error case, so that later steps still run."""
        case = Case(name, Outcome.PASSED, started=time.time())
        try:
            yield
        except (Exception, Interrupted) as problem:  # whatever it is, the instances have to go
            case.outcome, case.reason, case.infrastructure = Outcome.ERROR, explain(problem), True
            case.reproduce = self._context.invocation.command(status=None)
        case.duration = round(time.time() - case.started, 3)
        if case.outcome.bad or not only_if_failed:
            self._cases.append(case)

    def fetch_consoles(self, aws: Aws, fleet: Fleet, status: int) -> None:
        """After a failure, fetch the consoles. Nothing else may show why a host went down."""
        with contextlib.suppress(FabciError, OSError, Interrupted):
            if status or self._context.report.out.verdict().exit_code:
                for name in fleet.instances:
                    text = aws.call("get_console_output", once=True, InstanceId=name)
                    self._consoles[name] = text.get("Output", "")

    def report(self, status: int) -> int:
        """Record the steps, and return `status`, or the report's exit code if that is 0."""
        context, verdict = self._context, EXIT_INFRASTRUCTURE
        try:
            if status and not context.report.out.verdict().exit_code:
                self._record_stop(status)
            if self._cases:
                self._record_steps()
            whole = context.report.out.verdict()
            if whole.suites and not context.report.task.is_started:
                context.report.out.publish(tap=context.settings.tap)
            verdict = whole.exit_code if whole.suites else 0
        except (FabciError, OSError) as problem:
            for case in (case for case in self._cases if case.outcome.bad):
                context.console.warn(f"{case.name}: {case.reason}")
            context.console.warn(f"the report is not complete: {explain(problem)}")
        return status or verdict

    def _record_stop(self, status: int) -> None:
        reason = f"the run ended with exit {status}, and nothing else in the report says why"
        case = Case(WHOLE_SUITE, Outcome.ERROR, reason, time.time())
        case.infrastructure = status == EXIT_INFRASTRUCTURE
        with open_suite(self._context, STOPPED, {}, kind=BUILD) as recorder:
            recorder.add(case)

    def _record_steps(self) -> None:
        context = self._context
        with open_suite(context, TEARDOWN, {}, len(self._cases), kind=BUILD) as recorder:
            for name, text in self._consoles.items():
                log = recorder.logs / f"{name}.console.log"
                log.parent.mkdir(parents=True, exist_ok=True)
                log.write_text(text, errors="replace")
                mask_file(log, context.supervisor.secrets)
                output = Output(
                    f"console of {name}", log=str(log.relative_to(context.report.out.path))
                )
                self._cases[0].outputs.append(output)
            for case in self._cases:
                recorder.add(case)


def _refuse_if_in_use(context: Context, names: Sequence[str] = ()) -> None:
    """Raise if another live run holds the resources, since it will remove them itself.

    `names` are instances and groups of any output directory. By default, this directory's fleet is
    meant.
    """
    import psutil

    ours = {os.getpid(), *(parent.pid for parent in psutil.Process().parents())}
    path = None if names else fleets.fleet_file(context.settings)
    for fleet, holder in recovery.in_ledgers(Path(context.settings.state), path):
        is_affected = not names or {*fleet.instances, fleet.group} & set(names)
        if is_affected and holder and holder not in ours:
            raise UsageError(f"a run that is still going (pid {holder}) has these instances")


def _load_fleet(context: Context, path: Path) -> Fleet | None:
    """Load the fleet, from the ledger's copy if its file is gone or damaged."""
    try:
        if fleet := fleets.load(path):
            return fleet
    except (FabciError, OSError) as problem:
        context.console.warn(explain(problem))
    copies = [copy for copy, _ in recovery.in_ledgers(Path(context.settings.state), path)]
    return max(copies, key=lambda copy: copy.began, default=None)


@contextlib.contextmanager
def _fleet_for_removal(context: Context, *, is_partial: bool = False) -> Iterator[Fleet | None]:
    """Lock and yield the fleet for removal, and afterwards store what is left of it.

    Whatever the block fails to remove is handed to `cleanup` at once. With `is_partial`, the rest
    keeps its ledger entry, and so its owner and expiry, instead. Write errors are ignored, because
    a full disk must not prevent a removal.
    """
    path, state = fleets.fleet_file(context.settings), Path(context.settings.state)
    with fleets.locked(path, teardown_clock(context)):
        if not (fleet := _load_fleet(context, path)) or context.dry_run:
            yield fleet
            return

        def note_in_ledger(fleet: Fleet) -> None:
            if fleet.is_empty or not is_partial:
                with contextlib.suppress(OSError):
                    recovery.add_to_ledger(state, path, fleet, is_kept=False)

        note_in_ledger(fleet)
        try:
            yield fleet
        finally:
            with contextlib.suppress(OSError):
                if fleet.is_empty:
                    known_hosts_file(path, fleet).unlink(missing_ok=True)
                    path.unlink(missing_ok=True)
                else:
                    fleets.save(path, fleet)
            note_in_ledger(fleet)


def _terminate_named(context: Context, fleet: Fleet | None, ids: Sequence[str]) -> None:
    valid = [name for name in ids if re.fullmatch(r"i-[0-9a-f]+", name)]
    own = [name for name in valid if fleet and name in fleet.instances]
    aws = connect(context, teardown_clock(context), fleet if own else None)
    results = dict.fromkeys(ids, removal.NEVER_SEEN) | removal.terminate(aws, valid)
    for name in (name for name in ids if results[name] == removal.GONE):
        context.console.say(f"terminated {name}")
        if fleet and name in own:
            fleet.is_ready = False
            del fleet.instances[name]
    if problems := {name: result for name, result in results.items() if result != removal.GONE}:
        kind = UsageError if set(problems.values()) == {removal.NEVER_SEEN} else InfrastructureError
        raise kind("; ".join(f"{name}: {problem}" for name, problem in problems.items()))


_SWEEP_OUTAGE = 15.0
"""Seconds to wait for AWS. What has expired is not urgent, and the next `cleanup` tries again."""
_NOT_GONE = ["pending", "running", "stopping", "stopped", "shutting-down"]


def remove_expired(context: Context) -> Iterator[CleanupMessage]:
    """Remove the expired resources of the region and the owner that the settings name."""
    try:
        aws = connect(context, Clock(context.signals.check))
    except FabciError as error:
        yield _removal_message("what has expired in EC2", explain(error))
        return
    listed = run_tags_in_ledgers(Path(context.settings.state), aws.clock.now())
    aws.timeouts = replace(aws.timeouts, outage=min(aws.timeouts.outage, _SWEEP_OUTAGE))
    yield from sweep(aws, tags.owner(context.settings.ec2), listed, dry_run=context.dry_run)


def sweep(
    aws: Aws, owner: str, in_ledgers: Collection[str], *, dry_run: bool
) -> Iterator[CleanupMessage]:
    """Remove an owner's expired resources, except those whose run tag is `in_ledgers`.

    `cleanup` deals with those through their ledgers.
    """

    def check_expiry(
        kind: str, found: Mapping[str, Any], names: list[str]
    ) -> Iterator[CleanupMessage]:
        for name, resource in sorted(found.items()):
            resource_tags = tags.of(resource)
            expiry, run_tag = tags.expiry(resource_tags), resource_tags.get(tags.RUN)
            if resource_tags.get(tags.OWNER) != owner or not run_tag or run_tag in in_ledgers:
                continue
            if expiry is None:
                yield CleanupMessage(
                    f"{kind} {name}: left alone, its tag {tags.EXPIRES} is not a valid time"
                )
            elif aws.clock.now() < expiry:
                yield CleanupMessage(
                    f"{kind} {name}: left alone, it expires at {local_time(expiry)}"
                )
            elif dry_run:
                yield CleanupMessage(
                    f"would remove {kind} {name}, which expired at {local_time(expiry)}"
                )
            else:
                names.append(name)

    ours = {f"tag:{tags.OWNER}": [owner]}
    instances: list[str] = []
    groups: list[str] = []
    try:
        found = aws.instances({**ours, "instance-state-name": _NOT_GONE})
        yield from check_expiry("instance", found, instances)
        for name, problem in removal.terminate(aws, instances).items():
            yield _removal_message(
                f"instance {name}", "" if problem == removal.NEVER_SEEN else problem
            )
    except FabciError as error:
        yield _removal_message("expired instances", explain(error))
    try:
        yield from check_expiry("placement group", removal.groups(aws, ours), groups)
    except FabciError as error:
        yield _removal_message("expired placement groups", explain(error))
    for name in groups:
        try:
            removal.delete_group(aws, name)
        except FabciError as error:
            yield _removal_message(f"placement group {name}", explain(error))
        else:
            yield _removal_message(f"placement group {name}", "")


def _removal_message(what: str, problem: str) -> CleanupMessage:
    if problem:
        return CleanupMessage(f"cannot remove {what}: {problem}", True)
    return CleanupMessage(f"removed {what}")
