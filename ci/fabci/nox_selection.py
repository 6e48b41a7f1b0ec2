"""Which sessions a Nox run has selected, as seen from one of them, also under `nox -j`."""

import argparse
import functools
import itertools
import json
import os
import sys
from pathlib import Path

from fabci.execution.short_commands import NO_TIMEOUT, run_command
from fabci.model.errors import UsageError

_WORKER = "--parallel-worker"


class NoxRun:
    def __init__(self) -> None:
        self.is_worker = _WORKER in sys.argv
        """This process runs one session for `nox -j`."""
        self.pid = os.getppid() if self.is_worker else os.getpid()

    @functools.cached_property
    def id(self) -> str:
        """An id of the Nox run, which is the same in all of its workers."""
        start = Path(f"/proc/{self.pid}/stat").read_bytes().rpartition(b")")[2].split()[19]
        return f"nox-{os.uname().nodename}-{self.pid}-{start.decode()}"

    @property
    def asks_for_ec2(self) -> bool:
        """Return True if EC2 sessions were asked for, and not just matched, as by `nox -k tcp`."""
        given = self._options
        chosen = [*given.sessions, *given.tags, *filter(None, [given.keywords])]
        return "ec2" in " ".join(chosen or [os.environ.get("NOXSESSION", "")])

    def selected(self, own: str, directory: str) -> list[tuple[str, str]]:
        """The function and the `cell` of each selected session, of which `own` is one.

        Nox tells a session nothing of the others, so this asks `nox --list`.
        """
        given = self._options
        if given.sessions == [own]:
            return []
        command = [sys.executable, "-m", "nox", "--list", "--json"]
        command += ["--noxfile", given.noxfile] if given.noxfile else []
        command += ["--keywords", given.keywords] if given.keywords else []
        command += ["--sessions", *given.sessions] if given.sessions else []
        command += ["--tags", *given.tags] if given.tags else []
        listing = run_command(command, cwd=Path(directory), timeout=NO_TIMEOUT)
        try:
            # The list is the last line: a noxfile may print something when it is imported.
            sessions = json.loads(listing.stdout.strip().rpartition("\n")[2])
        except ValueError:
            raise UsageError(f"Nox could not list its sessions: {listing.stderr}") from None
        if not any(one["session"] == own for one in sessions):  # another session has started it
            return []
        cells = ((one["name"], one.get("call_spec", {}).get("cell")) for one in sessions)
        return [(name, cell) for name, cell in cells if isinstance(cell, str)]

    @functools.cached_property
    def _options(self) -> argparse.Namespace:
        argv = sys.argv
        if self.is_worker:  # it is given the name of its session, whatever the user typed
            argv = os.fsdecode(Path(f"/proc/{self.pid}/cmdline").read_bytes()).split("\0")[:-1]
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("-s", "-e", "--sessions", "--session", nargs="*", default=[])
        parser.add_argument("-t", "--tags", nargs="*", default=[])
        parser.add_argument("-k", "--keywords")
        parser.add_argument("-f", "--noxfile")
        return parser.parse_known_args(list(itertools.takewhile("--".__ne__, argv[1:])))[0]
