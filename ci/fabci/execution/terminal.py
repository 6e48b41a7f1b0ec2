"""Runs a command, such as gdb, that the user works with at fabci's own terminal.

util-linux's `script` gives the command a pseudo-terminal on its host. fabci sends the user's keys
there, and shows the log as it grows. So the command is supervised like any other, on any host.
"""

import contextlib
import dataclasses
import os
import select
import shlex
import shutil
import sys
import termios
import threading
from collections.abc import Iterator
from pathlib import Path

from fabci.execution.host import Host, RunningProcess
from fabci.model.commands import Command
from fabci.model.errors import FabciError, Interrupted

PROGRAM = "script"
_POLL = 0.02
_LOCAL_MODES, _CHARACTERS = 3, 6
"""Places in the list that `termios.tcgetattr` returns."""


@contextlib.contextmanager
def start_on_terminal(host: Host, command: Command, log: Path) -> Iterator[RunningProcess]:
    """Like `Host.start`. Until the command ends, it gets all that is typed, even Ctrl-C."""
    size = shutil.get_terminal_size()
    code = f"stty rows {size.lines} cols {size.columns}; exec {shlex.join(command.argv)}"
    with host.scratch() as directory:
        host.check_output("mkfifo", "keys", cwd=directory)
        keys = directory / "keys"
        scripted = dataclasses.replace(
            command,
            argv=["sh", "-c", f'exec {PROGRAM} -qefc "$1" /dev/null <>"$0"', str(keys), code],
            env={**command.env, "SHELL": "/bin/sh", "TERM": os.environ.get("TERM", "dumb")},
        )
        with host.start(scripted, log) as process:
            process.await_start()
            is_over = threading.Event()
            thread = threading.Thread(target=_connect, args=(host, process, keys, is_over))
            thread.start()
            try:
                yield process
            finally:
                is_over.set()
                thread.join()


def _connect(host: Host, process: RunningProcess, keys: Path, is_over: threading.Event) -> None:
    with (
        contextlib.suppress(FabciError, Interrupted, OSError, termios.error),  # the caller notices
        _raw_keys(),
        process.log.open("rb") as log,
    ):
        while True:
            has_ended = process.exit or is_over.is_set()  # read first, to show its last output
            sys.stdout.buffer.write(log.read())
            sys.stdout.flush()
            if has_ended:
                return
            if select.select([0], [], [], _POLL)[0]:
                if not (typed := os.read(0, 4096)):
                    return  # the terminal has hung up
                host.check_output("sh", "-c", 'cat 1<>"$0"', keys, data=typed)


@contextlib.contextmanager
def _raw_keys() -> Iterator[None]:
    """Turn off line editing, echo and signals. Output is left alone, as fabci goes on printing."""
    usual, raw = termios.tcgetattr(0), termios.tcgetattr(0)
    raw[_LOCAL_MODES] &= ~(termios.ICANON | termios.ECHO | termios.ISIG | termios.IEXTEN)
    raw[_CHARACTERS][termios.VMIN], raw[_CHARACTERS][termios.VTIME] = 1, 0
    termios.tcsetattr(0, termios.TCSANOW, raw)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSANOW, usual)
