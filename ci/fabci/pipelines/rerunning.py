"""`rerun-failed`: runs each task that has failed cases again, with its original flags."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fabci.config.loading import variables_in_effect
from fabci.context.context import Context
from fabci.execution.locks import FileLock
from fabci.execution.signals import POLL
from fabci.model.commands import Command, describe
from fabci.model.errors import FabciError, UsageError
from fabci.model.invocation import Invocation
from fabci.model.results import COMPARISON, TESTS, Suite, TaskState, tally_all
from fabci.model.secrets import MASK
from fabci.pipelines.lifecycle import refuse_if_detached
from fabci.results.attempts import is_suite_level, needs_rerun
from fabci.results.plan import NOT_STARTED
from fabci.results.report_file import INTERNAL_DIR
from fabci.results.verdict import judge

_SET_PARENT_DEATH_SIGNAL = 1
FlagsByTask = Mapping[str, Mapping[str, object]]
"""Extra flags for the tasks that are run again, by the task's name."""


def rerun_failed(context: Context, given: FlagsByTask) -> int:
    """Run the failed tasks, then those that never started, and then any comparisons again.

    Returns the exit code for the whole report.
    """
    if not context.report.out.exists:
        raise UsageError(f"there is no report in {context.report.out.path}")
    with _rerun_lock(context):
        report = context.report.out.read(of_any_build=True)
        failed = [suite for suite in report.suites if any(map(needs_rerun, suite.cases))]
        failed = [suite for suite in failed if suite.name != NOT_STARTED]
        _refuse_if_running(context, failed)
        waiting = [task for task in report.plan.tasks if task.state is TaskState.WAITING]
        first = [
            _command(context, task.call, given, resumes=False) for task in waiting if task.call
        ]
        due = _suites_to_rerun(context, failed, is_more_waiting=bool(first))
        again = _rerun_commands(context, due, given)
        outdated = [one for one in report.suites if one.kind == COMPARISON and (due or first)]
        last = _rerun_commands(context, outdated, given)
        if context.dry_run:
            _print_dry_run(context, due, [*again, *first, *last])
            return 0
        if not failed and not first:
            context.console.note(f"nothing has failed in {context.report.out.path}")
        context.report.out.continue_in_this_build()
        code = max((_run_child(context, command) for command in again), default=0)
        # As in a chain, a task that never started runs only once all before it have passed.
        while first and not (code := code or _exit_code_so_far(context)):
            code = _run_child(context, first.pop(0))
        code = max([code, *(_run_child(context, command) for command in last)])
        if first:
            context.console.note(
                f"{len(first)} tasks or cells that never started are still waiting"
            )
        context.report.out.publish(tap=context.settings.tap)
        return context.report.out.verdict().exit_code or code


def _exit_code_so_far(context: Context) -> int:
    """Return the report's exit code, leaving out comparisons and tasks that never started."""
    suites = [
        s
        for s in context.report.out.read().suites
        if s.kind != COMPARISON and s.name != NOT_STARTED
    ]
    return judge(suites).exit_code if tally_all(suites).bad else 0


def _rerun_commands(context: Context, suites: Sequence[Suite], given: FlagsByTask) -> list[Command]:
    """Return one command for each distinct call that produced these suites' failures."""
    calls: dict[str, Invocation] = {}
    for suite in suites:
        # A failure that was kept from an earlier run of the suite has a call of its own.
        own = [case.invocation or suite.invocation for case in suite.cases if needs_rerun(case)]
        calls |= {str(call): call for call in own or [suite.invocation] if call}
    return [_command(context, call, given, resumes=True) for call in calls.values()]


def _suites_to_rerun(
    context: Context, failed: Sequence[Suite], *, is_more_waiting: bool
) -> list[Suite]:
    """Return the failed suites that can be run again, and warn about the others.

    A failed build has no call of its own: the task that needed it builds it again.
    """
    due = [one for one in failed if one.kind != COMPARISON and not re.search(r" #\d+$", one.name)]
    due = [suite for suite in due if suite.invocation or suite.job]
    for suite in (one for one in failed if one not in due):
        if suite.kind == COMPARISON:
            if not due and not is_more_waiting:
                context.console.warn(f"{suite.name}: only a fresh run can clear these findings")
        elif suite.kind == TESTS or not due:
            context.console.warn(f"{suite.name} cannot be run again from the report")
    return due


@contextlib.contextmanager
def _rerun_lock(context: Context) -> Iterator[None]:
    with FileLock(context.report.out.path / INTERNAL_DIR / "rerun") as lock:
        if not lock.acquire(wait=False):
            raise UsageError(f"another `rerun-failed` is running in {context.report.out.path}")
        yield


def _refuse_if_running(context: Context, suites: Sequence[Suite]) -> None:
    refuse_if_detached(context)
    for suite in suites:
        if context.report.out.is_running(suite.name):
            raise UsageError(f"{suite.name} is still running")
    context.report.out.refuse_if_in_use()


def _command(context: Context, call: Invocation, given: FlagsByTask, *, resumes: bool) -> Command:
    """Return the command that repeats a stored call. With `resumes`, it skips the passed cases.

    fabci's variables in the present environment are unset, since they could select another cell.
    """
    if MASK in str([call.flags, call.variables]):
        raise UsageError(f"this held a secret, which was not stored: {call.command()}")
    if not Path(call.directory).is_dir():
        raise UsageError(f"`{call.task}` ran in {call.directory}, which does not exist")
    places = {"FABCI_CACHE": context.settings.cache, "FABCI_STATE": context.settings.state}
    env: dict[str, str | None] = dict.fromkeys(variables_in_effect(on_ec2=True))
    env |= {**call.variables, **places, "FABCI_RERUN": str(resumes).lower()}
    changes = {
        "out": context.report.out.path.absolute(),
        "detach": None,
        "resume": None,
        "supersede": None,
    }
    words = call.words(**changes, **given.get(call.task, {}))
    return Command([sys.executable, "-m", "fabci", *words], env, Path(call.directory))


def _print_dry_run(context: Context, suites: Sequence[Suite], commands: Sequence[Command]) -> None:
    for suite in suites:
        names = [
            case.name for case in suite.cases if needs_rerun(case) and not is_suite_level(case)
        ]
        context.console.say(f"# {suite.name}: {', '.join(names) or 'what has not passed'}")
    for command in commands:
        context.console.say(f"cd {Command([str(command.cwd)])} && {command}")


def _run_child(context: Context, command: Command) -> int:
    """Run a fabci command, pass signals on to it, and return its exit code.

    It gets SIGTERM and never SIGKILL, because it cleans up after itself, which can take long.
    """
    signals, signals_sent, prctl = context.signals, 0, ctypes.CDLL(None).prctl
    signals.check()
    env = {**os.environ, **command.env, "GITHUB_STEP_SUMMARY": None}
    with subprocess.Popen(
        command.argv,
        cwd=command.cwd,
        env={name: value for name, value in env.items() if value is not None},
        stdin=subprocess.DEVNULL,
        stdout=sys.stderr,
        start_new_session=True,
        preexec_fn=lambda: prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGTERM),
    ) as child:
        while child.returncode is None:
            if signals_sent < bool(signals.received) + signals.repeated:
                child.terminate()
                signals_sent += 1
            with contextlib.suppress(subprocess.TimeoutExpired):
                child.wait(POLL)
    signals.check()
    if child.returncode < 0:
        raise FabciError(f"`{command.argv[3]}` ended with {describe(child.returncode)}")
    return child.returncode
