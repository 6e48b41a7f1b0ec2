"""Fills values into shell code so that they stay text: a job's `run`, and `%(NAME)s` templates."""

import itertools
import re
import shlex
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from fabci.model.errors import EXIT_INFRASTRUCTURE, UsageError, unknown
from fabci.pipelines import shell_syntax
from fabci.pipelines.shell_syntax import SLOT, Quoting, Slot

_PATHS, _SHELL_TEXT = ("spec", "output_dir"), ("options", "add_opts")
_TOKEN = re.compile(r"%\((?P<name>[^()]*)\)(?P<kind>\w?)|%%")
_ENDS_IN_VARIABLE = re.compile(r"\$\w+\Z")
_REFERENCES = {Quoting.BARE: '"${%s}"', Quoting.SINGLE: "'\"${%s}\"'", Quoting.DOUBLE: "${%s}"}

_WITH_PIPEFAIL = ["sh", "-o", "pipefail"]
# With these options bash keeps dash's ways: it reads no BASH_ENV, expands no braces, knows escapes
# in echo, and keeps -e in $(...). `--posix` will not do, as its echo then prints a -n.
_BASH_LIKE_DASH = "bash -p +B -O xpg_echo -O expand_aliases -O inherit_errexit"
_CHOOSE_SHELL = (
    '(set -o pipefail) 2>/dev/null && exec sh -o pipefail "$@"; '
    f'command -v bash >/dev/null && exec {_BASH_LIKE_DASH} -o pipefail "$@" sh; '
    'echo "fabci: sh has no pipefail here. Install bash, or set pipefail = false" >&2; '
    f"exit {EXIT_INFRASTRUCTURE}"
)


class FillValue(NamedTuple):
    placeholder: str
    """As the user wrote it."""
    text: str
    is_words: bool = False
    """The text is several words, which are quoted already."""


def literal(text: str) -> str:
    """Shell code as a part of a template."""
    return text.replace("%", "%%")


def check(template: str) -> None:
    for token in (one for one in _TOKEN.finditer(template) if one["name"] is not None):
        if token["name"] not in (names := (*_PATHS, *_SHELL_TEXT)):
            raise UsageError(f"--template: {unknown('placeholder', token['name'], names)}")
        if token["kind"] != "s":
            raise UsageError(f"--template: write %({token['name']})s, not {token[0]}")


def fill(template: str, values: Mapping[str, str]) -> str:
    """Turn a template into shell code."""
    found: list[FillValue] = []

    def slot(token: re.Match[str]) -> str:
        if (name := token["name"]) is None:
            return "%"
        found.append(FillValue(token[0], values[name], name in _SHELL_TEXT))
        return SLOT

    try:
        return fill_slots(_TOKEN.sub(slot, template), found)
    except ValueError as problem:
        raise UsageError(f"--template: {problem}") from None


def fill_slots(code: str, values: Sequence[FillValue]) -> str:
    """Put a value in the place of each `SLOT`. Raises ValueError where it would not stay text.

    Where quoting is not the same in every shell, the value goes into a variable that is set at
    the start of the code. A shell never reads a variable's value as code.
    """
    if code.count(SLOT) != len(values):
        raise ValueError("shell code cannot hold a NUL character")
    slots, (filled, *rests) = shell_syntax.read(code).slots, code.split(SLOT)
    variables: dict[str, str] = {}
    starts = []
    for slot, value, rest in zip(slots, values, rests, strict=True):
        starts.append(len(filled))
        filled += _written(value, slot, filled, variables) + rest
    ends = [end - len(rest) for end, rest in zip([*starts[1:], len(filled)], rests, strict=False)]
    for slot, value, start, end in zip(slots, values, starts, ends, strict=False):
        _check_documents(value, slot, filled, start, end)
    return "".join(f"{name}={shlex.quote(text)}; " for text, name in variables.items()) + filled


def always_quoted(text: str) -> str:
    return "'" + text.replace("'", "'\\''") + "'"


def _written(value: FillValue, slot: Slot, before: str, variables: dict[str, str]) -> str:
    """Return the code for a value. `variables` gets the names of those that it refers to."""
    text, quoting = value.text, slot.quoting
    if shlex.quote(text) == text:  # no shell gives any of its characters a meaning
        return text
    if quoting is Quoting.COMMENT:
        return value.placeholder
    if slot.obstacle:
        raise _refusal(value, f"cannot be quoted {slot.obstacle}")
    if quoting is Quoting.LITERAL:
        return text
    are_words = value.is_words and quoting is Quoting.BARE
    if slot.is_nested:
        return " ".join(
            _REFERENCES[quoting] % variables.setdefault(word, f"_fabci_{len(variables)}")
            for word in (shlex.split(text) if are_words else [text])
        )
    if quoting is Quoting.SINGLE:
        return always_quoted(text)[1:-1]
    if quoting is Quoting.DOUBLE:
        end_of_name = '""' if _ENDS_IN_VARIABLE.search(before) else ""
        return end_of_name + re.sub(r'[\\"$`]', r"\\\g<0>", text)
    return text if are_words else shlex.quote(text)


def _check_documents(value: FillValue, slot: Slot, code: str, start: int, end: int) -> None:
    """Refuse a value that would end a here-document, or lose its tabs in one."""
    if not slot.documents:
        return
    lines = code[code.rfind("\n", 0, start) + 1 : code.find("\n", end) % (len(code) + 1)]
    for document, line in itertools.product(slot.documents, lines.split("\n")):
        if document.ends_at(line):
            raise _refusal(value, f"would end the here-document {document.delimiter}")
        if document.strips_tabs and re.search(r"(?m)^\t", code[start:end]):
            raise _refusal(value, "would lose a tab in a here-document that begins with <<-")


def _refusal(value: FillValue, problem: str) -> ValueError:
    return ValueError(
        f"the value {value.text!r} of {value.placeholder} {problem}. "
        f"Set a variable first, as in value={value.placeholder}, and use that"
    )


def shell_command(code: str, *, pipefail: bool) -> list[str]:
    """Return the arguments of a job that runs this code. `portable` makes them fit to run."""
    needs_it = pipefail and shell_syntax.read(code).may_pipe
    return [*(_WITH_PIPEFAIL if needs_it else ["sh"]), "-ec", code]


def portable(argv: Sequence[str]) -> list[str]:
    """Have the job's own host choose the shell: Debian 12's sh, for one, has no pipefail."""
    if list(argv[: len(_WITH_PIPEFAIL)]) != _WITH_PIPEFAIL:
        return list(argv)
    return ["sh", "-c", _CHOOSE_SHELL, "sh", *argv[len(_WITH_PIPEFAIL) :]]
