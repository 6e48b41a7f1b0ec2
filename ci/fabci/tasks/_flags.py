"""Flags as data, and the Invoke task that is made from them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from invoke.context import Context
from invoke.exceptions import ParseError
from invoke.parser.argument import Argument
from invoke.tasks import Task

from fabci.model.errors import nearest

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

    @property
    def option(self) -> str:
        return "--" + self.name.replace("_", "-")


CONFIG = Flag("config", "Settings file. Default: the nearest fabci.toml.")
OUT = Flag("out", "Directory of the report. Default: an earlier task's, else fabci-out.", "out")
DRY_RUN = Flag("dry_run", "Print what would be done, and do nothing.", kind=bool)
KEEP_CORES = Flag("keep_cores", "Keep core files beside the logs.", "keep_cores", bool)

Body = Callable[["Call"], None]


class FabciTask(Task[Any]):
    """Takes its flags as keyword arguments, and raises `invoke.Exit` unless it succeeds."""

    def __init__(self, body: Body, flags: Sequence[Flag], name: str | None, inherits: str) -> None:
        super().__init__(body, name=name, positional=(), auto_shortflags=False)
        self.flags = {flag.name: flag for flag in (*flags, CONFIG)}
        self.inherits = inherits

    def get_arguments(self, ignore_unknown_help: bool | None = None) -> list[Argument]:
        return [
            Argument(
                name=flag.option[2:],
                attr_name=flag.name if "_" in flag.name else None,
                kind=flag.kind,
                default=[] if flag.kind is list else None,
                help=flag.help,
            )
            for flag in self.flags.values()
        ]

    def __call__(self, *args: Any, **flags: Any) -> None:
        from fabci.tasks._call import call_task

        if len(args) != 1 or not isinstance(args[0], Context):
            raise TypeError(f"{self.name} takes an Invoke context, then keyword arguments")
        if stray := sorted(flags.keys() - self.flags.keys()):
            raise TypeError(f"{self.name} has no flag {stray[0]}")
        call_task(self, args[0], flags)
        self.times_called += 1


def fabci_task(
    *flags: Flag, name: str | None = None, inherits: str = ""
) -> Callable[[Body], FabciTask]:
    """`inherits` names the state in the output directory that supplies flags left out."""
    return lambda body: FabciTask(body, flags, name, inherits)


def explain_parse_error(error: ParseError, tasks: Sequence[str]) -> str:
    """Invoke's message, with the nearest task or flag where it rejects a word."""
    message = str(error)
    if not message.startswith("No idea what '"):
        return message
    word = message.removeprefix("No idea what '").removesuffix("' is!")
    flag = word.startswith("-")
    choices = list(error.context.flags) if flag and error.context else tasks
    guess = nearest(word, choices, cutoff=0.6)
    hint = f'Did you mean "{guess}"?' if guess else "See fabci --help."
    return f'unknown {"flag" if flag else "task"} "{word}". {hint}'
