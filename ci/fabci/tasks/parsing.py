"""Uses Invoke's parser outside Invoke's program, and explains what it refuses."""

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from invoke.collection import Collection
from invoke.exceptions import ParseError
from invoke.parser.argument import Argument
from invoke.parser.context import ParserContext
from invoke.parser.parser import Parser
from invoke.program import Program

from fabci.model.errors import UsageError, nearest
from fabci.runtime.definition import Flag


class FlagArgument(Argument):
    """A flag as Invoke's parser takes it."""

    def __init__(self, flag: Flag) -> None:
        super().__init__(
            names=list(filter(None, [flag.option[2:], flag.short])),
            attr_name=flag.name if "_" in flag.name else None,
            kind=flag.kind,
            default=[] if flag.kind is list else None,
            help=flag.help,
            positional=flag.positional,
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "FlagArgument":
        """Invoke copies every flag of every task, whichever is called. Only lists can change."""
        twin = object.__new__(FlagArgument)
        twin.__dict__ = {k: v.copy() if type(v) is list else v for k, v in vars(self).items()}
        return twin


def take_flags(flags: Mapping[str, Flag], words: list[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the flags at the front of `words`, and the rest. A later flag overrides an earlier.

    Invoke lets only a list be repeated, so every flag with a value is parsed as one.
    """
    single = {name for name, flag in flags.items() if flag.kind is str and not flag.positional}
    listed = (flag._replace(kind=list) if name in single else flag for name, flag in flags.items())
    context = ParserContext(args=map(FlagArgument, listed))
    end = words.index("--") if "--" in words else len(words)
    try:
        parsed = Parser(initial=context, ignore_unknown=True).parse_argv(words[:end])
    except ParseError as error:
        raise UsageError(explain_refusal(error, words)) from None
    # Invoke overlooks a value that is missing at a flag's second use, and splits one off a switch.
    taken = words[: end - len(parsed.unparsed) + 1]
    for word, after in itertools.zip_longest(taken, words[1:end][: len(taken)]):
        option, has_value, attached = word.partition("=")
        if option not in context.flags:
            continue
        if has_value and not context.flags[option].takes_value:
            raise UsageError(f"{option} takes no value")
        value = attached if has_value else after
        if context.flags[option].takes_value and (value is None or value in context.flags):
            raise UsageError(f"{option} needs a value")
    given = {name: value for name, value in parsed[0].as_kwargs.items() if value not in (None, [])}
    last = {name: given[name][-1] for name in single & given.keys()}
    return given | last, [*parsed.unparsed, *words[end:]]


def refusal_by_inv(namespace: Collection, words: list[str]) -> str | None:
    """Return why `inv` cannot parse this command line, or None if it can."""
    own = ParserContext(args=[*Program().core_args(), *Program().task_args()])
    try:
        calls = Parser(initial=own, ignore_unknown=True).parse_argv(words).unparsed
        if calls:
            Parser(namespace.to_contexts(), initial=own).parse_argv(calls)
    except ParseError as error:
        return explain_refusal(error, words, namespace.task_names)
    return None


def explain_refusal(error: ParseError, words: Sequence[str], task_names: Iterable[str] = ()) -> str:
    """Put Invoke's message plainly, with the nearest task or flag where it rejects a word."""
    message = str(error)
    if lacking := re.match(r"Flag <\w+: (\w+).* needed value", message):
        return f"--{lacking[1].replace('_', '-')} needs a value"
    if not message.startswith("No idea what '"):
        return message
    word = message.removeprefix("No idea what '").removesuffix("' is!")
    known = error.context.flags if error.context else {}
    options = [one.partition("=")[0] for one in words]
    used = [known[option] for option in options if option in known]
    for option, whole, after in zip(options, words, [*words[1:], None], strict=True):
        if option not in known:
            continue
        if not known[option].takes_value and whole == f"{option}={word}":
            return f"{option} takes no value"
        # Invoke takes a value only at a flag's first use, by either of its names.
        is_repeated = known[option].kind is str and used.count(known[option]) > 1
        if is_repeated and (after == word or whole == f"{option}={word}"):
            return f"--{known[option].names[0]} is given twice"
    is_flag = word.startswith("-")
    guess = nearest(word, list(known if is_flag and known else task_names), cutoff=0.6)
    hint = f'Did you mean "{guess}"?' if guess else "See fabci --help."
    shown = re.sub("=.+", "=...", word, flags=re.DOTALL)  # it may be a secret that lost its --env
    return f'unknown {"flag" if is_flag else "task"} "{shown}". {hint}'
