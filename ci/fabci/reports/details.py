"""The full account of one case, as every report in text shows it."""

import os
from pathlib import Path

from fabci.model.results import Case
from fabci.readers.text import prefix_lines


def case_details(case: Case, out: Path | None = None) -> str:
    """With `out`, log paths lead there from the working directory."""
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
            path = short_path(out / output.log) if out else output.log
            lines.append(f"{'  ' if output.role else ''}log: {path}")
    if case.reproduce:
        lines.append(f"reproduce: {case.reproduce}")
    return "\n".join(lines)


def short_path(path: Path) -> str:
    """Relative to the working directory when it lies below it."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative
