"""The argument of a task's function: its context, its flags, and how it prints a result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from fabci.config.loading import Override
from fabci.context.context import Context
from fabci.context.recorder import Reported
from fabci.model.errors import UsageError
from fabci.reports.summary import problems, summary
from fabci.results.verdict import Verdict
from fabci.runtime.definition import Flag
from fabci.runtime.task_result import TaskResult

Value = TypeVar("Value")


@dataclass
class Call:
    context: Context
    flags: Mapping[str, Any]
    """Only the flags that were given."""
    overrides: Sequence[Override] = ()
    """The settings that its flags and its caller override, to pass on to tasks that it calls."""
    answer: str | None = None
    """Printed as the last line, in place of a summary, when the task succeeds."""
    result: object = None
    """What the task returns to Python. The default is its answer, or else its results."""
    exit_code: int = 0
    failed_step: Reported | None = None
    """The first failure of a task that this one called, such as a pipeline's `after` step."""
    fleet: str | None = None
    """The output directory that records the EC2 resources which the task has created, if any."""

    def value(self, name: str, parse: Callable[[str], Value], default: str | None = None) -> Value:
        """Parse a flag that is not a setting. Without a default, it is required."""
        text = self.flags.get(name, default)
        if text is None:
            raise UsageError(f"{_option(name)} is required")
        return _parsed(name, parse, text)

    def values(self, name: str, parse: Callable[[str], Value]) -> list[Value]:
        """Parse each use of a flag that can be left out or repeated."""
        given = self.flags.get(name, [])
        if isinstance(given, Mapping):
            given = [f"{key}={value}" for key, value in given.items()]
        return [
            _parsed(name, parse, one) for one in (given if isinstance(given, list) else [given])
        ]

    def remember(self, state: str, flags: Iterable[Flag]) -> None:
        """Store the given `flags` under the key `state`, for later tasks to inherit."""
        kept = {flag.name: self.flags[flag.name] for flag in flags if flag.name in self.flags}
        if "source" in kept:
            kept["source"] = self.context.settings.source  # absolute, for tasks run from elsewhere
        plain = msgspec.to_builtins(kept, enc_hook=str)
        self.context.report.out.remember(state, self.context.supervisor.secrets.mask_all(plain))

    def say(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.context.console.say(line)

    def print_answers(self, answers: Iterable[object]) -> None:
        """Print lines exactly as they are, for a script to read. Python gets them as a list."""
        lines = self.result = self.result if isinstance(self.result, list) else []
        for answer in map(str, answers):
            self.context.console.answer(answer)
            lines.append(answer)

    def summarize(self, verdict: Verdict, *, verbose: bool = False) -> None:
        self.result = self.result or TaskResult(verdict, self.context.report.out.path)
        for annotation in problems(verdict):
            self.context.console.annotate(*annotation)
        self.say(summary(verdict, self.context.report.out.path, verbose=verbose))


def _parsed(name: str, parse: Callable[[str], Value], text: object) -> Value:
    try:
        return parse(str(text))
    except ValueError as problem:
        raise UsageError(f"{_option(name)}: {problem}") from None


def _option(name: str) -> str:
    return "--" + name.replace("_", "-")
