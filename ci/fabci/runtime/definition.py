"""What a task is: its name, its flags and its body. Nothing here depends on Invoke."""

from __future__ import annotations

import abc
import enum
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fabci.model.errors import UsageError, unknown


class Flag(NamedTuple):
    """A flag of a task. Its value stays text, as Invoke's own conversion gives tracebacks."""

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
    chooses_build: bool = False
    """It says which source to build, or how."""

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")


CONFIG = Flag("config", "Settings file. Default: the nearest fabci.toml.")


class Trait(enum.Flag):
    """What a task declares about itself."""

    NONE = 0
    ADDS_RESULTS = enum.auto()
    """It goes into the stored plan before it starts. Other tasks do when they open a suite."""
    STORES_PLAN_ITSELF = enum.auto()
    """It may first have to start a fresh report, or wait for another run to end."""
    CAN_RERUN = enum.auto()
    """`rerun-failed` may call it for the failures in its suites."""
    KEEPS_PASSES = enum.auto()
    """When `rerun-failed` calls it, it runs only what has not passed."""
    RETRIES_TESTS = enum.auto()
    """It is run again for its failed tests, as often as the setting `retries` says."""
    ON_HOSTS = enum.auto()
    """It uses the hosts of the settings, of a Slurm allocation, or of the report's EC2 fleet."""
    ON_EC2 = enum.auto()
    """It reads the variables of libfabric's AWS jobs, such as NODES."""
    COSTS_MONEY = enum.auto()
    """It creates something in EC2, so `on-exit` has to follow."""
    USES_MIDDLEWARE = enum.auto()
    """It needs the shipped definitions of MPIs and their suites, which take time to read."""
    IGNORES_SETTINGS_FILE = enum.auto()
    """It must not read fabci.toml or load its plug-ins, as those may be missing or untrusted."""
    ALWAYS_RUNS = enum.auto()
    """It runs even if the settings file is broken, or if it has run already."""
    NEEDS_ONLY_STATE = enum.auto()
    """With broken settings, it runs with its flags and the state directory alone."""


REPEATABLE = Trait.ADDS_RESULTS | Trait.CAN_RERUN
RUNS_JOBS = REPEATABLE | Trait.KEEPS_PASSES
TEST_SUITE = REPEATABLE | Trait.KEEPS_PASSES | Trait.RETRIES_TESTS | Trait.ON_HOSTS
"""The traits of a task that runs tests. `ab` and `bisect` can call any that has them all."""


class TaskDefinition(abc.ABC):
    """A task, independent of Invoke. Its `body` is a function that takes a `Call`.

    `inherits` is the key under which an earlier task stored its flags in the report. They fill in
    the flags that this task is not given. `project` is the project that the task always works on,
    whatever the settings say.
    """

    body: Any

    def __init__(
        self, flags: Sequence[Flag], name: str, traits: Trait, inherits: str, project: str
    ) -> None:
        self.short_name = name.replace("_", "-")
        self.flags = {flag.name: flag for flag in (*flags, CONFIG)}
        self.traits, self.inherits, self.project = traits, inherits, project
        self.collection = ""

    @property
    def typed_name(self) -> str:
        """The name as it is typed on a command line, such as `ucx.run-tests`."""
        return ".".join(filter(None, [self.collection, self.short_name]))

    def has(self, traits: Trait) -> bool:
        """Return True if the task has any of these traits."""
        return bool(self.traits & traits)

    def chosen_by(self, given: Mapping[str, Any]) -> TaskDefinition:
        """Return the task that does the work, which for most is the task itself."""
        return self

    def parse(self, words: Sequence[str]) -> dict[str, Any]:
        """Parse the flags of a job or a cell. A later flag overrides an earlier one."""
        given, rest = self.take(words)
        if rest:
            options = (flag.option for flag in self.flags.values())
            raise UsageError(unknown("flag", rest[0].partition("=")[0], options))
        return given

    @abc.abstractmethod
    def take(self, words: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
        """Return this task's flags from the front of `words`, and the words that follow them."""


TASKS: dict[str, TaskDefinition] = {}
"""Every task by the name that is typed. `fabci.tasks` fills it."""
