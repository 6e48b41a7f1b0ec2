"""Prepares a user's shell code to run: fills in values safely, and turns on pipefail.

Values come from a job's matrix or a `%(NAME)s` template. Each is quoted to suit its place in the
code, so that the shell never reads it as code.
"""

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
# With these options bash behaves like dash: it reads no BASH_ENV, expands no braces, knows escapes
# in echo, and keeps -e in $(...). `--posix` is not used, because its echo then prints a -n.
_BASH_LIKE_DASH = "bash -p +B -O xpg_echo -O expand_aliases -O inherit_errexit"
_CHOOSE_SHELL = (
    '(set -o pipefail) 2>/dev/null && exec sh -o pipefail "$@"; '
    f'command -v bash >/dev/null && exec {_BASH_LIKE_DASH} -o pipefail "$@" sh; '
    'echo "fabci: sh has no pipefail here. Install bash, or set pipefail = false" >&2; '
    f"exit {EXIT_INFRASTRUCTURE}"
)


class FillValue(NamedTuple):
    """A value to put into shell code."""

    placeholder: str
    """The placeholder as the user wrote it, for messages."""
    text: str
    is_words: bool = False
    """The text is several words, which are quoted already."""


def escape_template(text: str) -> str:
    """Escape shell code so that it can be part of a template."""
    return text.replace("%", "%%")


def check(template: str) -> None:
    """Raise UsageError if a template has an unknown or malformed placeholder."""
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
        filled += _quoted_value(value, slot, filled, variables) + rest
    ends = [end - len(rest) for end, rest in zip([*starts[1:], len(filled)], rests, strict=False)]
    for slot, value, start, end in zip(slots, values, starts, ends, strict=False):
        _check_documents(value, slot, filled, start, end)
    return "".join(f"{name}={shlex.quote(text)}; " for text, name in variables.items()) + filled


def always_quoted(text: str) -> str:
    """Put text in single quotes, even where `shlex.quote` would leave it bare."""
    return "'" + text.replace("'", "'\\''") + "'"


def _quoted_value(value: FillValue, slot: Slot, before: str, variables: dict[str, str]) -> str:
    """Return the code for a value. If that refers to a variable, add it to `variables`."""
    text, quoting = value.text, slot.quoting
    if shlex.quote(text) == text:  # no shell gives any of its characters a meaning
        return text
    if quoting is Quoting.COMMENT:
        return value.placeholder
    if slot.obstacle:
        raise _quoting_error(value, f"cannot be quoted {slot.obstacle}")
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
            raise _quoting_error(value, f"would end the here-document {document.delimiter}")
        if document.strips_tabs and re.search(r"(?m)^\t", code[start:end]):
            raise _quoting_error(value, "would lose a tab in a here-document that begins with <<-")


def _quoting_error(value: FillValue, problem: str) -> ValueError:
    return ValueError(
        f"the value {value.text!r} of {value.placeholder} {problem}. "
        f"Set a variable first, as in value={value.placeholder}, and use that"
    )


def shell_command(code: str, *, pipefail: bool) -> list[str]:
    """Return the arguments that run this code in `sh -e`, to be passed to `with_pipefail_shell`.

    With `pipefail`, a failure anywhere in a shell pipeline fails that pipeline.
    """
    needs_it = pipefail and shell_syntax.read(code).may_pipe
    return [*(_WITH_PIPEFAIL if needs_it else ["sh"]), "-ec", code]


def with_pipefail_shell(argv: Sequence[str]) -> list[str]:
    """Rewrite a command that needs pipefail so that the job's own host picks a shell that has it.

    Debian 12's sh, for one, does not.
    """
    if list(argv[: len(_WITH_PIPEFAIL)]) != _WITH_PIPEFAIL:
        return list(argv)
    return ["sh", "-c", _CHOOSE_SHELL, "sh", *argv[len(_WITH_PIPEFAIL) :]]
