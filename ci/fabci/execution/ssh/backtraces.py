"""Backtraces on an SSH host, by the gdb that it has."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.execution.backtraces import DUMP_STATUSES, GDB, without_chatter
from fabci.execution.ssh.process import RemoteProcess
from fabci.model.commands import Command

if TYPE_CHECKING:
    from fabci.execution.ssh.host import SshHost

CORE_GUARD = 'if [ -e core ]; then ulimit -c 0; else ulimit -c "$(ulimit -Hc)"; fi'
"""Before a command: it may dump core, unless that would overwrite a file."""
_QUIETLY = ("sh", "-c", 'DEBUGINFOD_URLS= "$@" 2>&1', "sh")
# Only an ELF file can be the core. Whether it is this process's, gdb's answer tells.
_FIND_CORE = """for name in "core.$1" core; do
    [ -f "$name" ] && [ "$(head -c 4 "$name" | tail -c 3)" = ELF ] && echo "$name" && exit
done"""


def backtrace(host: "SshHost", process: RemoteProcess, cwd: Path, *, keep_core: bool) -> str:
    if not process.exit or process.exit.status not in DUMP_STATUSES:
        return ""
    core = (host.ask("sh", "-c", _FIND_CORE, "sh", str(process.pid), cwd=cwd) or "").strip()
    if not core:
        return f"No backtrace: no core file on {host.name}."
    # A launcher, or libtool's script, has given way to another program.
    vector = host.ask("gdb", "-batch", "-nx", "-ex", "info auxv", "-c", core, cwd=cwd) or ""
    program = re.search(r'AT_EXECFN .*? "([^"\\]+)"$', vector, re.MULTILINE)
    text = host.ask(*_QUIETLY, *GDB, program[1] if program else process.program, core, cwd=cwd)
    if text and f"LWP {process.pid}" not in text:
        return f"No backtrace: a core file would have overwritten {core} on {host.name}."
    note = ""
    if keep_core or not text:
        kept = process.log.with_suffix(".core")
        with kept.open("wb") as copy:
            host.pipe(Command(["cat", core], cwd=cwd), None, copy)
        note = f"\nThe core file is {kept}"
    if text or host.directory in cwd.parents:
        host.ask("rm", "-f", core, cwd=cwd)
    return (without_chatter(text) if text else f"No backtrace: gdb failed on {host.name}.") + note


def stack_of_hung(host: "SshHost", pid: int) -> str:
    text = host.ask(*_QUIETLY, *GDB, "-p", str(pid)) or ""
    return without_chatter(text) if "#0 " in text else ""
