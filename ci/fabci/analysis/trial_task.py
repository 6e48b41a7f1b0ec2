"""The task that a trial runs, and the flags that point it at one build and at some tests."""

import dataclasses
import re
import shlex
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fabci.analysis.revisions import Revision
from fabci.context.context import Context
from fabci.execution.files import short_digest
from fabci.logs.gtest_list import filter_for
from fabci.model.values import exactly

Flags = Mapping[str, Any]
PREFIX, TREE = "{prefix}", "{tree}"
_COMMANDS = ("server", "client", "command")
_GTEST_NAME = re.compile(r"[\w/]+\.[^\s\[\]]+")


@dataclass(frozen=True)
class TrialTask:
    name: str
    flags: Flags
    takes: Collection[str]
    """The names of all the flags that it has."""
    call: Callable[[Flags, Path], int]
    """Runs it with these flags, printing to this file, and returns its exit code."""

    def mentions(self, *placeholders: str) -> bool:
        return mentions(self.flags, *placeholders)

    @property
    def is_command(self) -> bool:
        """It runs the user's own programs as one case, and reads no figures from them."""
        return any(name in self.takes for name in _COMMANDS)

    @property
    def has_many_tests(self) -> bool:
        return "filter" in self.takes

    def label(self, tests: str | None) -> str:
        """For a suite's name, so that runs of different things do not replace each other."""
        own = {name: value for name, value in self.flags.items() if name not in ("config", "jobs")}
        return "-".join(
            [tests or self.name, *([short_digest(str([self.name, own]))] if own else [])]
        )

    def command(self, context: Context, revision: Revision, narrowing: Flags) -> str:
        """What a trial comes to, for a dry run."""
        call = dataclasses.replace(
            context.invocation, task=self.name, flags={**self.flags, **narrowing}
        )
        if not self.mentions():
            return call.command(**revision.flags)
        return f"# build {revision.short} of {context.settings.project}\n{call.command()}"

    def filled(self, places: Mapping[str, object]) -> dict[str, Any]:
        def fill(name: str, value: Any) -> Any:
            if isinstance(value, list):
                return [fill(name, item) for item in value]
            for placeholder, place in places.items() if isinstance(value, str) else ():
                text = shlex.quote(str(place)) if name in _COMMANDS else str(place)
                value = value.replace(placeholder, text)
            return value

        return {name: fill(name, value) for name, value in self.flags.items()}

    def only(self, test: str | None) -> Flags:
        """The flags that leave out other tests, as far as the task can."""
        if self.is_command:  # its usual name would change with the prefix
            return {"name": test or self.flags.get("name") or "command"}
        if test is None:
            return {}
        if "only" in self.takes and (self.flags.get("binary") or _GTEST_NAME.fullmatch(test)):
            return {"filter": filter_for([test]), **self._gtest_suites()}
        return self.matching(exactly(test))

    def matching(self, regex: str) -> Flags:
        if self.is_command or self.flags.get("binary"):
            return self.only(None)
        flag = "only" if "only" in self.takes else "filter"
        return {flag: regex} if flag in self.takes else {}

    def _gtest_suites(self) -> Flags:
        """UCX's other suites know nothing of a googletest filter, and would all run."""
        from fabci.suites.ucx.catalogue import BY_TASK

        if self.flags.get("binary") or "only" in self.flags:
            return {}
        names = (one.name for task in BY_TASK.values() for one in task if one.needs_gtest)
        return {"only": "|".join(map(exactly, names))}


def mentions(flags: Flags, *placeholders: str) -> bool:
    """Without arguments, any placeholder. Such a task is handed a build instead of making it."""
    return any(one in str(flags) for one in placeholders or (PREFIX, TREE))
