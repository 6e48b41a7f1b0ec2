"""What a task is: its name, its flags and its body. Nothing here depends on Invoke."""

from __future__ import annotations

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from fabci.model.errors import UsageError, unknown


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
    chooses_build: bool = False
    """It says which source to build, or how."""

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")


CONFIG = Flag("config", "Settings file. Default: the nearest fabci.toml.")


class TaskDefinition:
    body: Any

    def __init__(self, flags: Sequence[Flag], name: str, inherits: str, project: str) -> None:
        self.short_name = name.replace("_", "-")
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

    @property
    def typed_name(self) -> str:
        return ".".join(filter(None, [self.collection, self.short_name]))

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

    def chosen_by(self, given: Mapping[str, Any]) -> TaskDefinition:
        """The task that does the work."""
        return self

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


TASKS: dict[str, TaskDefinition] = {}
"""Every task by the name that is typed. `fabci.tasks` fills it."""
