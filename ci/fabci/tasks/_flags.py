"""Flags as data, and the Invoke task that is made from them."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from invoke.collection import Collection
from invoke.context import Context
from invoke.parser.argument import Argument
from invoke.tasks import Task

from fabci.model.errors import UsageError, unknown
from fabci.tasks._core_flags import with_core_flags

if TYPE_CHECKING:
    from fabci.tasks._call import Call


class Flag(NamedTuple):
    """Values stay text until fabci parses them: Invoke's own conversion gives tracebacks."""

    name: str
    help: str
    setting: str | None = None
    """The dotted key that it overrides."""
    kind: type = str
    """`bool` for a switch, `list` for a flag that can be repeated."""
    turns_off: bool = False
    """The switch makes its setting false."""
    positional: bool = False
    """It is required, and its name can be left out."""
    short: str = ""
    """A letter that also names it."""

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")


CONFIG = Flag("config", "Settings file. Default: the nearest fabci.toml.")
OUT = Flag("out", "Directory of the report. Default: an earlier task's, else fabci-out.", "out")


def table_flag(table: str, name: str, help: str, kind: type = str, key: str = "") -> Flag:
    """For a key of a table of settings: `key`, or else its own name less any `no_`."""
    setting = f"{table}.{key or name.removeprefix('no_')}"
    return Flag(name, help, setting, kind, turns_off=name.startswith("no_"))


DRY_RUN = Flag("dry_run", "Print what would be done, and do nothing.", kind=bool)
TAP = Flag("tap", "Also write the report as results.tap.", "tap", bool)
KEEP_CORES = Flag("keep_cores", "Keep core files beside the logs.", "keep_cores", bool)

FAIL_FAST = Flag("fail_fast", "Start no more tests after a failure.", "fail_fast", bool)
RETRIES = Flag("retries", "How often a test that fails is tried again. Default: 0.", "retries")
SHARD_FLAGS = (
    Flag("worker", "Take this worker's share, counting from 0.", "worker"),
    Flag("nworkers", "Number of workers that share the work.", "nworkers"),
    Flag("durations", "File of durations, the same on all workers, to balance by.", "durations"),
)
HOSTS = Flag(
    "hosts",
    "Run on these SSH hosts: a,b or node[01-04] or a host file. Default: this machine.",
    "hosts",
    list,
)
INTERFACE = Flag(
    "interface", "Interface whose address tests use on each host, such as ib0.", "ssh.interface"
)
HOST_FLAGS = (HOSTS, INTERFACE)

Body = Callable[["Call"], None]


class _Argument(Argument):
    def __deepcopy__(self, memo: dict[int, Any]) -> _Argument:
        """Invoke copies every flag of every task, whichever is called. Only lists can change."""
        twin = object.__new__(_Argument)
        twin.__dict__ = {k: v.copy() if type(v) is list else v for k, v in vars(self).items()}
        return twin


class FabciTask(Task[Any]):
    """Takes its flags as keyword arguments, and raises `invoke.Exit` unless it succeeds."""

    def __init__(
        self, body: Body, flags: Sequence[Flag], name: str | None, inherits: str, project: str
    ) -> None:
        super().__init__(body, name=name, positional=(), auto_shortflags=False)
        self.flags = {flag.name: flag for flag in (*flags, CONFIG)}
        self.inherits = inherits
        self.project = project
        self.collection = ""
        self.reads_settings_file = True
        self.must_run = False
        """Neither a broken settings file nor having run already keeps it from running."""
        self.needs_only_state = False
        """With broken settings, it runs with its flags and the state directory alone."""
        self.converts_results = False
        """It adds results to the report without running tests, and is in the stored plan too."""
        self.stores_plan_itself = False
        """It may first have to start a fresh report, or wait for another run to end."""
        self.may_be_called = True
        """False spares the parser this task's flags."""

    def __eq__(self, other: object) -> bool:
        """Invoke would take tasks that a loop makes from one function for the same."""
        return self is other and not self.must_run

    def __hash__(self) -> int:
        return id(self)

    @property
    def typed_name(self) -> str:
        return ".".join(filter(None, [self.collection, self.name.replace("_", "-")]))

    @property
    def can_rerun(self) -> bool:
        """`rerun-failed` may call it."""
        retries = self.flags.get("retries")  # that of `rerun-failed` is no setting
        return bool(retries and retries.setting) or self.typed_name in ("build", "compare")

    @property
    def adds_results(self) -> bool:
        """It goes into the stored plan before it starts. Other tasks do when they open a suite."""
        return self.can_rerun or self.converts_results

    @property
    def is_on_ec2(self) -> bool:
        """It reads the variables of libfabric's AWS jobs."""
        return any(flag.setting == "ec2.label" for flag in self.flags.values())

    def chosen_by(self, given: Mapping[str, Any]) -> FabciTask:
        """The task that does the work."""
        return self

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        # Invoke would take --help for the value of a positional flag.
        asks_for_help = bool({"--help", "-h"} & set(sys.argv))
        return [
            _Argument(
                names=list(filter(None, [flag.option[2:], flag.short])),
                attr_name=flag.name if "_" in flag.name else None,
                kind=flag.kind,
                default=[] if flag.kind is list else None,
                help=flag.help,
                positional=flag.positional and not asks_for_help,
            )
            for flag in (self.flags.values() if self.may_be_called else ())
        ]

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """Flags from a command line. Unlike in Invoke's parser, a later flag beats an earlier."""
        rest = deque(words)
        given = self.take(rest)
        if rest:
            options = (flag.option for flag in self.flags.values())
            raise UsageError(unknown("flag", rest[0].partition("=")[0], options))
        return given

    def take(self, words: deque[str]) -> dict[str, Any]:
        """Its flags, from the front of `words`."""
        by_option = {flag.option: flag for flag in self.flags.values()}
        by_option |= {f"-{flag.short}": flag for flag in self.flags.values() if flag.short}
        given: dict[str, Any] = {}
        while words and (flag := by_option.get(words[0].partition("=")[0])):
            option, equals, attached = words.popleft().partition("=")
            if flag.kind is bool:
                if equals:
                    raise UsageError(f"{option} takes no value")
                given[flag.name] = True
            elif not (equals or words):
                raise UsageError(f"{option} needs a value")
            elif flag.kind is list:
                given.setdefault(flag.name, []).append(attached if equals else words.popleft())
            else:
                given[flag.name] = attached if equals else words.popleft()
        return given

    def __call__(self, *args: Any, **flags: Any) -> None:
        from fabci.tasks._execute import call_task

        if len(args) != 1 or not isinstance(args[0], Context):
            raise TypeError(f"{self.name} takes an Invoke context, then keyword arguments")
        if stray := sorted(flags.keys() - self.flags.keys()):
            raise TypeError(f"{self.name} has no flag {stray[0]}")
        call_task(self, args[0], with_core_flags(self, args[0], flags))
        self.times_called += 1


class Switch(FabciTask):
    """One name for several tasks, of which a flag picks one. It takes the flags of all."""

    def __init__(self, description: str, flag: Flag, tasks: Mapping[str, FabciTask]) -> None:
        every = {one.name: one for task in [*tasks.values()][::-1] for one in task.flags.values()}
        first = next(iter(tasks.values()))
        super().__init__(first.body, [*every.values(), flag], first.name, "", "")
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


def fabci_task(
    *flags: Flag, name: str | None = None, inherits: str = "", project: str = ""
) -> Callable[[Body], FabciTask]:
    """`inherits` names the state in the output directory that supplies flags left out.

    `project` is the one that the task is about, whichever the settings name.
    """
    return lambda body: FabciTask(body, flags, name, inherits, project)


def collection(name: str, *tasks: FabciTask) -> Collection:
    for task in tasks:
        task.collection = name
    return Collection(name, *tasks)
