"""Gets backtraces from gdb, for a local process that has crashed."""

import dataclasses
import glob
import os
import re
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.supervisor import Process, Supervisor
from fabci.model.commands import Command
from fabci.model.text import excerpt

_GDB_TIMEOUT = 60.0
_GDB_NOISE = re.compile(
    r"^(\[New LWP|\[Thread debugging|Using host libthread_db|warning: Section|$).*\n", re.MULTILINE
)
_CORE_SIGNALS = {"SEGV", "ABRT", "BUS", "FPE", "ILL", "QUIT", "TRAP", "SYS", "XCPU"}
GDB = ("gdb", "-batch", "-nx", "-ex", "thread apply all bt 60")
DUMP_STATUSES = {-signal.Signals[f"SIG{name}"] for name in _CORE_SIGNALS}


@dataclass(frozen=True)
class CoreFile:
    """A core file, with the session and the program of the process that dumped it."""

    path: Path
    session: int
    program: str


def _read_core_file(path: Path) -> CoreFile | None:
    """Read a core's ELF notes. Return None if it is not a core, or is truncated before them."""
    # Slow to import, and needed only after a crash.
    from elftools.common.exceptions import ELFError
    from elftools.elf.elffile import ELFFile
    from elftools.elf.segments import NoteSegment

    session, program = None, ""
    try:
        with path.open("rb") as file:
            for segment in ELFFile(file).iter_segments():
                for note in segment.iter_notes() if isinstance(segment, NoteSegment) else ():
                    if note["n_type"] == "NT_PRPSINFO":
                        session = note["n_desc"]["pr_sid"]
                    elif note["n_type"] == "NT_FILE":
                        program = os.fsdecode(note["n_desc"]["filename"][0])
    except (OSError, ELFError):
        return None
    return None if session is None else CoreFile(path, session, program)


def core_pattern() -> str:
    """Return the kernel's pattern for the names of core files."""
    try:
        return Path("/proc/sys/kernel/core_pattern").read_text().strip()
    except OSError:
        return "core"


def protect_from_core_dump(command: Command) -> Command:
    """Forbid a core dump that would overwrite a file in the command's directory."""
    if command.cwd and (command.cwd / core_pattern()).is_file():
        return dataclasses.replace(command, may_dump_core=False)
    return command


def discard_cores(pid: int, cwd: Path, since: float) -> None:
    """Delete the cores that a process's children left on purpose, as death tests do."""
    for core in _cores_of(pid, cwd, since):
        core.path.unlink(missing_ok=True)


def backtrace(
    supervisor: Supervisor, process: Process, cwd: Path, since: float, *, keep_core: bool
) -> str:
    """Return the backtrace of a core that `process` or its children left, or why there is none.

    Cores are large and hold the whole environment, so one that gdb has read is deleted unless
    `keep_core` is set.
    """
    pattern = core_pattern()
    piped = pattern.startswith(("|", "@"))
    if ours := _cores_of(process.pid, cwd, since):
        return "\n\n".join(
            _trace(supervisor, core.path, core.program, process.log, keep_core) for core in ours
        )
    if process.exit and process.exit.status in DUMP_STATUSES:
        cause = f"the kernel hands cores to {pattern.split()[0][1:]}" if piped else "no core file"
        if not piped and (cwd / pattern).is_file():
            cause = f"a core file would have overwritten {cwd / pattern}"
        return f"No backtrace: {cause}."
    return ""


def without_gdb_noise(text: str) -> str:
    return _GDB_NOISE.sub("", text)


def _cores_of(pid: int, cwd: Path, since: float) -> list[CoreFile]:
    pattern = core_pattern()
    if pattern.startswith(("|", "@")) or not (files := _fresh_files(pattern, cwd, since)):
        return []
    return [core for path in files if (core := _read_core_file(path)) and core.session == pid]


def _run_gdb(supervisor: Supervisor, log: Path, *target: str) -> tuple[str, bool]:
    """Return the stacks of all threads, and whether gdb succeeded."""
    ended = supervisor.run(Command([*GDB, *target], {"DEBUGINFOD_URLS": ""}), log, _GDB_TIMEOUT)
    return without_gdb_noise(excerpt(log)), not ended.status


def _fresh_files(pattern: str, cwd: Path, since: float) -> list[Path]:
    wildcard = re.sub(r"%.", "*", glob.escape(pattern or "core")) + "*"  # core_uses_pid adds .PID
    names = glob.glob(re.sub(r"\*+", "*", wildcard), root_dir=cwd)  # noqa: PTH207
    paths = [cwd / name for name in sorted(names)]
    return [path for path in paths if path.is_file() and path.stat().st_mtime >= since - 2]


def _trace(supervisor: Supervisor, core: Path, program: str, log: Path, keep_core: bool) -> str:
    text, read = "No backtrace: gdb is not installed.", False
    if shutil.which("gdb"):
        text, read = _run_gdb(supervisor, log.with_suffix(".backtrace"), program, str(core))
    if read and not keep_core:
        core.unlink(missing_ok=True)
        return text
    kept = shutil.move(core, log.with_suffix(f".{core.name}"))
    return f"{text}\nThe core file is {kept}"
