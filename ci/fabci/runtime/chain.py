"""What the tasks of one `inv` call have to know of each other.

Invoke does not tell a task which tasks follow it, and skips them if it fails. So this module reads
them from the command line, to store them in the plan and to make sure that `on-exit` runs.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fabci.config.loading import Override
from fabci.context.task_record import new_id
from fabci.model.errors import UsageError
from fabci.runtime.definition import TASKS, TaskDefinition, Trait
from fabci.runtime.planning import LaterTask
from fabci.runtime.teardown_guard import ON_EXIT, TeardownGuard

_INHERITED = ("out", "config")


class Chain:
    """The tasks of one command line, such as `inv build run-fabtests on-exit`."""

    def __init__(self, argv: Sequence[str], *, is_dry: bool = False) -> None:
        self.id, self._is_dry = new_id(), is_dry
        self._ahead = list(_calls(argv[1:]))
        self._inherited: dict[str, str] = {}
        self._launches = any(task.has(Trait.COSTS_MONEY) for task, _ in self._ahead)
        self._began = time.time()
        self._fleet: str | None = None
        """The output directory that records the EC2 instances which the chain has created."""
        self._guard: TeardownGuard | None = None

    @property
    def later(self) -> list[LaterTask]:
        """Return the later calls of the chain that would add to the same report."""
        planned = []
        for task, flags in self._ahead:
            if flags.get("out", self._inherited.get("out")) != self._inherited.get("out"):
                break
            planned.append((task, {**self._shared_with(task), **flags}))
        return planned

    def begin(self, task: TaskDefinition, given: Mapping[str, Any]) -> dict[str, Any]:
        """Note that a task starts. Return its flags, with those that it inherits from the chain."""
        names = [other.typed_name for other, _ in self._ahead]  # `inv` has copies of the tasks
        if task.typed_name in names:
            del self._ahead[: names.index(task.typed_name) + 1]
        self._inherited |= {name: str(given[name]) for name in _INHERITED if name in given}
        if task.typed_name != ON_EXIT:
            self._guard_teardown()
        return {**self._shared_with(task), **given}

    def settings_for(self, task: TaskDefinition) -> list[Override]:
        """Return settings that keep the chain's EC2 instances as hosts under any --out."""
        makes_more = task.has(Trait.COSTS_MONEY) and not self._guard
        return [Override("ec2.fleet", self._fleet, "")] if self._fleet and not makes_more else []

    def end(self, task: TaskDefinition, code: int, fleet: str | None) -> None:
        """Note that a task has ended. `fleet` is where it has recorded EC2 instances, if it has."""
        self._fleet = None if task.typed_name == ON_EXIT else fleet or self._fleet
        if task.typed_name == ON_EXIT and self._guard:
            self._guard.dismiss()
            self._guard = None
        elif fleet:
            self._guard_teardown()
        if self._guard and code:
            self._guard.status = code

    def _shared_with(self, task: TaskDefinition) -> dict[str, Any]:
        shared: dict[str, Any] = {k: v for k, v in self._inherited.items() if k in task.flags}
        if task.typed_name == ON_EXIT and self._launches and self._guard:
            shared["made_after"] = repr(self._began)
        return shared

    def _guard_teardown(self) -> None:
        own = next((flags for task, flags in self._ahead if task.typed_name == ON_EXIT), None)
        if own is None or self._is_dry:
            return
        made_after = repr(self._began) if self._launches else None
        flags = {**self._inherited, "fleet": self._fleet, "made_after": made_after, **own}
        if not (earlier := self._guard) or earlier.flags != flags:
            self._guard = TeardownGuard(flags)
            if earlier:
                earlier.dismiss()


def _calls(argv: Sequence[str]) -> Iterator[LaterTask]:
    """Return the calls of fabci's own tasks on the command line."""
    words = list(argv)
    while words:
        if task := TASKS.get(words.pop(0).replace("_", "-")):
            with contextlib.suppress(UsageError):  # a word of the user's own task
                flags, words = task.take(words)
                yield task, flags
