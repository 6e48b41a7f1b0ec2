"""The full account of one case, as every report in text shows it."""

import os
from pathlib import Path

from fabci.model.results import Case, Outcome
from fabci.model.text import prefix_lines
from fabci.reports.metric_changes import changes

NOW_PASSES = "passed, but is listed as a known failure"


def remarks(case: Case) -> list[str]:
    """What keeps a pass from being plain good news."""
    if case.outcome is not Outcome.PASSED:
        return []
    flaky = [case.reason or "flaky"] if case.flaky else []
    return flaky + ([NOW_PASSES] if case.known_failure else [])


def case_details(case: Case, out: Path | None = None, *, brief_attempts: bool = False) -> str:
    """With `out`, log paths lead there from the working directory.

    A flaky case's failures are in its earlier attempts, so their output is shown too.
    """
    lines = [line for line in changes(case) if line.partition(": ")[2] not in case.reason]
    attempts = len(case.earlier) + 1
    for number, attempt in enumerate(case.earlier, 1):
        heading = f"attempt {number} of {attempts}: {attempt.outcome.value}: {attempt.reason}"
        lines.append(heading.removesuffix(": "))
        if case.flaky and not brief_attempts:
            lines += [prefix_lines(line, "  ") for line in _outputs(attempt, out)]
        else:
            logs = dict.fromkeys(output.log for output in attempt.outputs if output.log)
            lines += [f"  log: {_log_path(log, out)}" for log in logs]
    if case.earlier:
        last = Outcome.PASSED if case.flaky else case.outcome
        lines.append(f"attempt {attempts} of {attempts}: {last.value}")
    lines += [prefix_lines(line, "  " if case.earlier else "") for line in _outputs(case, out)]
    if case.reproduce:
        lines.append(f"reproduce: {case.reproduce}")
    return "\n".join(lines)


def _log_path(log: str, out: Path | None) -> str:
    return short_path(out / log) if out else log


def _outputs(case: Case, out: Path | None) -> list[str]:
    lines = []
    for number, output in enumerate(case.outputs, 1):
        if output.role:
            lines.append(f"{output.role}: {output.status}".rstrip())
        if output.command:
            lines.append(f"  $ {output.command}")
        if output.excerpt:
            lines.append(prefix_lines(output.excerpt, "  | "))
        if output.backtrace:
            lines += ["  backtrace:", prefix_lines(output.backtrace, "  | ")]
        next_has_it = number < len(case.outputs) and case.outputs[number].log == output.log
        if output.log and not next_has_it:
            lines.append(f"{'  ' if output.role else ''}log: {_log_path(output.log, out)}")
    return lines


def short_path(path: Path) -> str:
    """Relative to the working directory when it lies below it."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative
