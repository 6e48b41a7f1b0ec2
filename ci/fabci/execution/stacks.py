"""The command that prints the stacks of hung processes on any host, and how to read its output."""

import re
from collections.abc import Iterable
from pathlib import Path

from fabci.model.commands import Command
from fabci.model.results import Output
from fabci.model.text import head_and_tail, printable

SCRIPT = Path(__file__).with_name("stacks.sh")
TIMEOUT = 600.0
"""Seconds for all the processes of one host. The script has a limit for each."""
_HEADING = re.compile(r"^(?=Process \d+: )", re.MULTILINE)
_NOISE = re.compile(r"^(\[Inferior \d+ .* detached\]|)\n", re.MULTILINE)
_HEAD, _TAIL = 12_000, 4_000


def stacks_command(pids: Iterable[int]) -> Command:
    return Command(["sh", "-c", SCRIPT.read_text(), "sh", *map(str, pids)])


def stand_in_for_timeout(directory: Path, path: str) -> dict[str, str]:
    """Put a `timeout` into a local directory that prints stacks before it ends its command.

    Return the variables with which a script that has this `path` uses it.
    """
    (stand_in := directory / "timeout").write_text(SCRIPT.with_name("timeout.sh").read_text())
    stand_in.chmod(0o755)
    return {"PATH": f"{directory}:{path}", "STACKS_SCRIPT": str(SCRIPT)}


def stacks_by_pid(output: Path) -> dict[int, str]:
    text = _NOISE.sub("", printable(output.read_text("utf-8", "replace")))
    return {int(part.split()[1][:-1]): part.rstrip() for part in _HEADING.split(text)[1:]}


def save_stacks(parts: Iterable[str], log: Path) -> str:
    """Write the stacks of a command's processes beside its log, and return them for its case."""
    if not (text := "\n\n".join(parts)):
        return ""
    file = log.with_suffix(".stacks")
    file.write_text(f"{text}\n", "utf-8")
    shown = head_and_tail(text, head=_HEAD, tail=_TAIL)
    return shown if shown == text else f"{shown}\nAll the stacks are in {file}"


def stacks_output(role: str, log: Path, stacks: str, out: Path) -> Output:
    """Return the part of a case for a hung command that is not one of the test's own sides."""
    file = log.with_suffix(".stacks").relative_to(out)
    return Output(role, status="timed out", log=str(file), backtrace=stacks)
