"""Judges a test by how its processes ended, and by the diagnostics in their output."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from fabci.logs.attribution import attribute_diagnostics
from fabci.logs.diagnostics import IN_A_LOG, IN_ANY_TEST, Diagnostic, DiagnosticKind
from fabci.model.commands import CaseVerdict, Exit, Side, Test
from fabci.model.results import Case, Outcome


@dataclass
class ObservedRun:
    """What the runner saw of a test's processes."""

    exits: list[Exit] = field(default_factory=list)
    """How the sides ended, in their order. It is shorter if the clients never started."""
    ready: bool = True
    """Whether the server became ready."""
    overdue: str = ""
    """A description of the time limit that was reached, if any was."""


def as_expected(side: Side, exit_: Exit) -> bool:
    """Tell whether a side ended as it should. One that fabci had to stop never has."""
    return not exit_.stopped and exit_.status in side.expect.statuses


def judge_exits(test: Test, observed: ObservedRun) -> CaseVerdict:
    """Give a test's verdict from how its sides ended."""
    if not observed.overdue and (reason := _unsupported(test, observed.exits)):
        return CaseVerdict(Outcome.SKIPPED, f"not supported ({reason})")
    problems = [observed.overdue] if observed.overdue else []
    for index, (side, exit_) in enumerate(zip(test.sides, observed.exits, strict=False)):
        if exit_.stopped and not exit_.crashed:
            if index == 0 and test.check_stop_status and exit_.status not in side.expect.statuses:
                problems.append(f"{side.role} was {exit_}, expected {side.expect}")
        elif index == 0 and not observed.ready:
            problems.append(f"{side.role} ended with {exit_} before it was ready")
        elif not as_expected(side, exit_):
            wanted = "" if side.expect.statuses == {0} else f", expected {side.expect}"
            problems.append(f"{side.role} ended with {exit_}{wanted}")
    if not problems:
        on_purpose = 1 if test.stop_server else 0
        finished = [not exit_.stopped for exit_ in observed.exits[on_purpose:]]
        if len(observed.exits) == len(test.sides) and all(finished):
            return CaseVerdict(Outcome.PASSED)
        problems.append("not every side ran to its end")
    return CaseVerdict(Outcome.FAILED, "; ".join(problems))


def apply_diagnostics(
    case: Case, test: Test, role: str, exit_: Exit | None, found: Sequence[Diagnostic]
) -> None:
    """Fail a test for the diagnostics in one side's output, whatever its exit codes say."""
    kinds = IN_A_LOG
    is_negative = any(side.expect.statuses != {0} for side in test.sides)
    if is_negative or case.outcome is Outcome.SKIPPED:  # "not supported" is an exit code too
        kinds = IN_ANY_TEST
    elif not exit_ or exit_.stopped:  # launchers and runners print errors when fabci stops them
        kinds = IN_ANY_TEST | {DiagnosticKind.CRASH}
    elif exit_.status:  # other diagnostics add nothing to a failure
        kinds = IN_ANY_TEST | {DiagnosticKind.LAUNCHER}
    if exit_ and exit_.stopped and exit_.status < 0:  # it had no chance to free its memory
        kinds -= {DiagnosticKind.LEAK}
    counted = [
        one for one in found if one.kind in kinds and not (is_negative and one.rule.may_be_provoked)
    ]
    has_failed = case.outcome.bad
    reason = attribute_diagnostics(case, counted, lead=role if len(test.sides) > 1 else "")
    is_the_tools_code = exit_ and any(exit_.status in one.rule.exit_codes for one in counted)
    if has_failed and is_the_tools_code and not reason:
        case.reason += (
            "; the tool's exit code hides the program's own, "
            "so run it with exitcode=0, or without valgrind's --error-exitcode"
        )


def _unsupported(test: Test, exits: Sequence[Exit]) -> str | None:
    """Return the reason for a skip if every side exited with the same "not supported" code."""
    if len(exits) == len(test.sides) and len(set(exits)) == 1 and not exits[0].stopped:
        return test.skip_codes.get(exits[0].status)
    return None
