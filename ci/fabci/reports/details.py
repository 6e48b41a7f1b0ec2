"""The full account of one case, as the terminal and JUnit both show it."""

import os
import textwrap
from pathlib import Path

from fabci.model.results import Case


def case_details(case: Case, out: Path | None = None) -> str:
    """With `out`, log paths lead there from the working directory."""
    lines = []
    for output in case.outputs:
        lines += [f"{output.role}: {output.status}", f"  $ {output.command}"]
        if output.excerpt:
            lines.append(textwrap.indent(output.excerpt, "  | ", lambda _: True))
        if output.backtrace:
            lines += ["  backtrace:", textwrap.indent(output.backtrace, "  | ", lambda _: True)]
        if output.log:
            lines.append(f"  log: {short_path(out / output.log) if out else output.log}")
    if case.reproduce:
        lines.append(f"reproduce: {case.reproduce}")
    return "\n".join(lines)


def short_path(path: Path) -> str:
    """Relative to the working directory when it lies below it."""
    relative = os.path.relpath(path)
    return str(path) if relative.startswith("..") else relative
