"""Command templates: shell code with `%(NAME)s` in it."""

import re
import shlex
from collections.abc import Collection, Mapping

from fabci.model.errors import UsageError, unknown

_PATHS, _SHELL_TEXT = ("spec", "output_dir"), ("options", "add_opts")
_TOKEN = re.compile(r"%\((?P<name>[^()]*)\)(?P<kind>\w?)|%%|\$\(|.", re.DOTALL)


def literal(text: str) -> str:
    """Shell code as a part of a template."""
    return text.replace("%", "%%")


def check(template: str) -> None:
    for token in (one for one in _TOKEN.finditer(template) if one["name"] is not None):
        if token["name"] not in (names := (*_PATHS, *_SHELL_TEXT)):
            raise UsageError(f"--template: {unknown('placeholder', token['name'], names)}")
        if token["kind"] != "s":
            raise UsageError(f"--template: write %({token['name']})s, not {token[0]}")


def fill(template: str, values: Mapping[str, str], code: Collection[str] = _SHELL_TEXT) -> str:
    """A value stays text, whether its placeholder is bare or within either kind of quotes.

    Those named in `code` are several words, which are quoted already.
    """
    opened, parts, is_escaped = [""], [], False
    for token in _TOKEN.finditer(template):
        text, name, inside = token[0], token["name"], opened[-1]
        if name is not None:
            if is_escaped:  # the backslash would take the value's opening quote
                raise UsageError(f"--template: {text} cannot follow a backslash")
            text = _quoted(values[name], inside, is_word=name not in code)
        elif text == "%%":
            text = "%"
        elif is_escaped:
            pass
        elif text == {"(": ")"}.get(inside, inside):
            opened.pop()
        elif text == "$(" and inside != "'":
            opened.append("(")
        elif text in "'\"(" and inside in ("", "("):
            opened.append(text)
        is_escaped = token[0] == "\\" and inside != "'" and not is_escaped
        parts.append(text)
    return "".join(parts)


def always_quoted(text: str) -> str:
    return "'" + _quoted(text, "'", is_word=True) + "'"


def _quoted(value: str, inside: str, *, is_word: bool) -> str:
    if inside == "'":
        return value.replace("'", "'\\''")
    if inside == '"':
        return re.sub(r'[\\"$`]', r"\\\g<0>", value)
    return shlex.quote(value) if is_word else value
