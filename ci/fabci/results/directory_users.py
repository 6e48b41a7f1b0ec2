"""Tracks who uses an output directory: its running tasks, and the CI builds that wrote to it."""

import contextlib
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from fabci.execution.files import file_name, replace_atomically, short_digest
from fabci.execution.locks import FileLock
from fabci.model.invocation import Invocation
from fabci.model.results import PlannedTask, TaskState

_BUILDS_REMEMBERED = 50
_MARKERS = ("task", "pledge")
"""How the names of `mark_unstored` files start. Release 0.1 wrote a `pledge` for every task."""


@dataclass
class _Running:
    lock: FileLock
    tasks: set[str] = field(default_factory=set)


_running: dict[Path, _Running] = {}
"""This process's tasks, by directory. A pipeline's own steps run within its process."""


class DirectoryUsers:
    """The lock and marker files that record this. Change them only under the report's lock."""

    def __init__(self, directory: Path) -> None:
        """`directory` is the output directory's `.fabci`."""
        self._directory = directory
        self._key = directory.resolve()

    @property
    def own_tasks(self) -> set[str]:
        """The ids of this process's running tasks."""
        return _running[self._key].tasks if self._key in _running else set()

    def enter(self, task: str) -> None:
        """Hold a shared lock while the task runs. The kernel frees it if fabci is killed."""
        if self._key not in _running:
            _running[self._key] = _Running(FileLock(self._directory / "running"))
            _running[self._key].lock.acquire(shared=True)
        self.own_tasks.add(task)

    def leave(self, task: str) -> None:
        self.own_tasks.discard(task)
        if not self.own_tasks and (running := _running.pop(self._key, None)):
            running.lock.__exit__()

    def others_are_running(self) -> bool:
        """Return True if another process has a task running in the directory."""
        with contextlib.ExitStack() as held:
            if running := _running.get(self._key):
                lock = running.lock
                held.callback(lock.acquire, shared=True)
            else:
                lock = held.enter_context(FileLock(self._directory / "running"))
            return not lock.acquire(wait=False)

    def builds(self) -> list[str]:
        """Return digests of the CI builds that have used this directory, the latest last.

        They have a file of their own, so they can be read even if results.json is damaged.
        """
        try:
            return (self._directory / "builds").read_text("utf-8", "replace").splitlines()
        except (FileNotFoundError, NotADirectoryError):
            return []

    def record_handover(self, previous: str, ci_build: str) -> None:
        """Record that the directory passes from the CI build `previous` to `ci_build`."""
        known = dict.fromkeys(
            filter(None, [*self.builds(), previous and short_digest(previous, 16)])
        )
        own = short_digest(ci_build, 16)
        if ci_build or known:
            lines = [*(one for one in known if one != own), own][-_BUILDS_REMEMBERED:]
            replace_atomically(self._directory / "builds", "\n".join(lines).encode(), durable=True)

    def was_used_by(self, ci_build: str) -> bool:
        return short_digest(ci_build, 16) in self.builds()

    def mark_unstored(self, task: PlannedTask, ci_build: str) -> None:
        """Record a task that could not be added to the plan. An empty file fits on a full disk."""
        parts = (_MARKERS[0], short_digest(ci_build), task.id, file_name(task.cell))
        call = task.call if task.can_rerun else None
        with contextlib.suppress(OSError):
            (self._directory / ".".join(parts)).write_bytes(msgspec.json.encode(call))

    def unstored_tasks(self, ci_build: str) -> dict[Path, PlannedTask | None]:
        """Map each file from `mark_unstored` to its task, or to None if it is of another build."""
        found: dict[Path, PlannedTask | None] = {}
        for path in (one for kind in _MARKERS for one in self._directory.glob(f"{kind}.*.*.*")):
            _, build, identifier, cell = path.name.split(".", 3)
            task = PlannedTask(identifier, TaskState.BROKE_OFF, None, cell, any_flags=True)
            with contextlib.suppress(OSError, msgspec.DecodeError):
                task.started = path.stat().st_mtime
                task.call = msgspec.json.decode(path.read_bytes(), type=Invocation)
                task.can_rerun = True
            found[path] = None if ci_build and build != short_digest(ci_build) else task
        return found
