"""How a task was called, so that a failure can say how to call it again."""

import glob
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import msgspec

from fabci.model.secrets import Secrets

_HOW_IT_RUNS = {"out", "retries", "jobs", "timeout", "fail_fast", "tap", "keep_cores"}
_HOW_IT_RUNS |= {"no_stream", "resume", "detach", "supersede", "repeat", "until_fail"}
_VARIABLES_OF_HOW_IT_RUNS = {"FABCI_CACHE", "FABCI_STATE", "FABCI_SSH_TIMEOUT"}
"""These do not change what is tested. Someone who has lost a host may raise ssh's time-out."""


@dataclass(frozen=True)
class Invocation:
    """One call of a task, with what is needed to repeat it."""

    program: str
    task: str
    flags: Mapping[str, Any]
    variables: Mapping[str, str]
    """The environment variables that changed a setting."""
    directory: str = ""

    def only_job(self, name: str) -> dict[str, object]:
        """Return the changes to the flags that run just one job of a pipeline again."""
        rest: dict[str, object] = {"detach": None, "supersede": None, "resume": None}
        return (
            {**rest, "job": glob.escape(name), "tag": None} if self.task == "run-pipeline" else rest
        )

    def masked(self, secrets: Secrets) -> "Invocation":
        """Return a copy without secrets, which may be stored."""
        return Invocation(**secrets.mask_all(msgspec.to_builtins(self, enc_hook=str)))

    @property
    def work(self) -> tuple[str, ...]:
        """The task and its flags, without those that change how it runs but not what it tests."""
        flags = {name: self.flags[name] for name in sorted(self.flags.keys() - _HOW_IT_RUNS)}
        return tuple(Invocation("", self.task, flags, {}).words())

    def is_like(self, other: "Invocation") -> bool:
        """Return True if the two calls test the same, by their flags and their variables."""
        names = {*self.variables, *other.variables} - _VARIABLES_OF_HOW_IT_RUNS
        return self.work == other.work and all(
            self.variables.get(name) == other.variables.get(name) for name in names
        )

    def command(self, **changes: object) -> str:
        """Return the command line with some flags changed. None or False drops a flag."""
        assignments = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " ".join([*assignments, shlex.join([self.program, *self.words(**changes)])])

    def words(self, **changes: object) -> list[str]:
        """Return the task's name and its flags as arguments, with changes as in `command`."""
        words = [self.task]
        for name, value in {**self.flags, **changes}.items():
            flag = "--" + name.replace("_", "-")
            if isinstance(value, Mapping):
                value = [f"{key}={item}" for key, item in value.items()]
            for item in value if isinstance(value, list | tuple) else [value]:
                if item is True:
                    words.append(flag)
                elif item is not None and item is not False:
                    words += [flag, str(item)]
        return words
