"""Makes an Invoke task of a task's definition."""

from __future__ import annotations

import atexit
import functools
import operator
import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from invoke.collection import Collection
from invoke.context import Context as InvokeContext
from invoke.exceptions import Exit
from invoke.parser.argument import Argument
from invoke.tasks import Task

from fabci.model.errors import UsageError, unknown
from fabci.runtime.definition import TASKS, TEST_SUITE, Flag, TaskDefinition, Trait
from fabci.tasks.core_flags import with_core_flags
from fabci.tasks.flags import DIAGNOSIS_FLAGS, SUITE_FLAGS
from fabci.tasks.parsing import FlagArgument, refusal_by_inv, take_flags

if TYPE_CHECKING:
    from fabci.runtime.call import Call
    from fabci.runtime.chain import Chain


Body = Callable[["Call"], None]
namespace = Collection()
"""Every task, as Invoke finds it. `register` fills it."""


class FabciTask(TaskDefinition, Task[Any]):
    """Takes its flags as keyword arguments. It returns its result, or raises `invoke.Exit`."""

    def __init__(
        self,
        body: Body,
        flags: Sequence[Flag],
        name: str | None,
        traits: Trait,
        inherits: str = "",
        project: str = "",
    ) -> None:
        Task.__init__(self, body, name=name, positional=(), auto_shortflags=False)
        TaskDefinition.__init__(self, flags, self.name, traits, inherits, project)

    def __eq__(self, other: object) -> bool:
        """Invoke would take tasks that a loop makes from one function for the same."""
        return self is other and not self.has(Trait.ALWAYS_RUNS)

    def __hash__(self) -> int:
        return id(self)

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        # Invoke would take --help for the value of a positional flag.
        asks_for_help = bool({"--help", "-h"} & set(sys.argv))
        return [
            FlagArgument(flag._replace(positional=False) if asks_for_help else flag)
            for flag in self.flags.values()
        ]

    def take(self, words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        return take_flags(self.flags, list(words))

    def __call__(self, *args: Any, **flags: Any) -> Any:
        if len(args) != 1 or not isinstance(args[0], InvokeContext):
            raise TypeError(f"{self.name} takes an Invoke context, then keyword arguments")
        if stray := sorted(flags.keys() - self.flags.keys()):
            raise TypeError(f"{self.name} has no flag {stray[0]}")
        result = _call(self, args[0], with_core_flags(self, args[0], flags))
        self.times_called += 1
        return result


class Switch(FabciTask):
    """One name for several tasks, of which a flag picks one. It takes the flags of all."""

    def __init__(self, description: str, flag: Flag, tasks: Mapping[str, FabciTask]) -> None:
        every = {one.name: one for task in [*tasks.values()][::-1] for one in task.flags.values()}
        first = next(iter(tasks.values()))
        traits = functools.reduce(operator.and_, (task.traits for task in tasks.values()))
        super().__init__(first.body, [*every.values(), flag], first.name, traits)
        self.__doc__ = description
        self._flag, self._tasks = flag, tasks

    def chosen_by(self, given: Mapping[str, Any]) -> FabciTask:
        option, choice = self._flag.option, given.get(self._flag.name)
        if choice is None:
            raise UsageError(f"{option} is required: {' or '.join(self._tasks)}")
        if not (task := self._tasks.get(choice)):
            raise UsageError(f"{option}: {unknown('value', choice, self._tasks)}")
        for name in given.keys() - task.flags.keys():
            raise UsageError(f"{self.flags[name].option} does not go with {option} {choice}")
        return task


def _call(task: FabciTask, invoke_context: InvokeContext, flags: Mapping[str, Any]) -> object:
    from fabci.runtime.chain import Chain
    from fabci.runtime.execute import execute_in_chain

    global _has_called_a_task
    _has_called_a_task = True
    # The tasks of one command line share their context's configuration.
    config = invoke_context.config
    if not (chain := _chains.get(id(config))):
        chain = _chains[id(config)] = Chain(sys.argv, is_dry=bool(config.run.dry))
        weakref.finalize(config, _chains.pop, id(config))
    ended = execute_in_chain(task, chain, flags)
    if ended.code:
        raise Exit(code=ended.code)
    return ended.result


_chains: dict[int, Chain] = {}
_has_called_a_task = False


def watch_for_refusal() -> None:
    """In a CI build, record a command line that `inv` refuses before it calls any task."""

    def record() -> None:
        is_ours = getattr(sys.modules.get("tasks"), "namespace", None) is namespace
        if not is_ours or _has_called_a_task:
            return
        if reason := refusal_by_inv(namespace, sys.argv[1:]):
            from fabci.runtime.refusals import record_unparsed_command

            record_unparsed_command(reason)

    if Path(sys.argv[0]).name in ("inv", "invoke"):
        import concurrent.futures.thread  # noqa: F401 (`record` needs it, and at exit it is too late)

        atexit.register(record)


def fabci_task(
    *flags: Flag,
    name: str | None = None,
    traits: Trait = Trait.NONE,
    inherits: str = "",
    project: str = "",
) -> Callable[[Body], FabciTask]:
    """Make a task of a function. `TaskDefinition` explains the arguments."""
    return lambda body: FabciTask(body, flags, name, traits, inherits, project)


def suite_task(
    *flags: Flag,
    name: str | None = None,
    traits: Trait = Trait.NONE,
    inherits: str = "",
    project: str = "",
) -> Callable[[Body], FabciTask]:
    """Make a task that runs tests. It gets the flags and traits that every suite has.

    One of its own `flags` takes the place of a common flag of the same name.
    """
    own = {flag.name for flag in flags}
    flags += tuple(flag for flag in (*DIAGNOSIS_FLAGS, *SUITE_FLAGS) if flag.name not in own)
    return lambda body: FabciTask(body, flags, name, TEST_SUITE | traits, inherits, project)


def register(*tasks: FabciTask | Collection) -> None:
    """Make tasks known to Invoke, and to the pipelines and reports that call them by name."""
    for task in tasks:
        if isinstance(task, Collection):
            namespace.add_collection(task)
            TASKS.update({f"{task.name}.{name}": task[name] for name in task.task_names})
        else:
            namespace.add_task(task)
            TASKS[task.typed_name] = task


def collection(name: str, *tasks: FabciTask) -> Collection:
    for task in tasks:
        task.collection = name
    return Collection(name, *tasks)
