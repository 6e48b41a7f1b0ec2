"""Parsers for the small notations that flags and settings use. They raise ValueError."""

import math
import re
import shlex
import signal
from collections.abc import Callable
from datetime import date

from fabci.model.commands import ANY_EXIT, PLACEHOLDERS, PORT, Command, Expect, Ready
from fabci.model.errors import nearest, unknown

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400}
_DURATION_PART = r"(\d+(?:\.\d*)?|\.\d+)\s*(ms|[smhd])\s*"
_ASSIGNMENT = re.compile(r"([A-Za-z_][A-Za-z0-9_]*)=(.*)", re.DOTALL)
_QUOTED = re.compile(r"""\\.|'[^']*'|"(?:\\.|[^"\\])*\"""", re.DOTALL)
_SHELL_OPERATOR = re.compile(r"[|&<>\n]+|;(?!ofi_)")
_MAX_CPU = 65535


def duration(value: object) -> float:
    """Parse seconds from a number, or from text such as `90`, `10m` or `1h30m`."""
    text = str(value).strip()
    seconds = math.nan
    if re.fullmatch(f"(?:{_DURATION_PART})+", text):
        seconds = sum(float(n) * _UNITS[unit] for n, unit in re.findall(_DURATION_PART, text))
    elif re.fullmatch(r"\d+(\.\d*)?|\.\d+", text):
        seconds = float(text)
    if not 0 < seconds <= 3650 * _UNITS["d"]:
        raise ValueError(f'"{value}" is not a positive duration such as 90, 30s, 10m or 2h')
    return seconds


def day(value: object) -> date:
    """Parse a date, which TOML gives as a string if it is quoted and as a date if it is not."""
    try:
        return date.fromisoformat(str(value).strip())
    except ValueError:
        raise ValueError(f'"{value}" is not a day such as 2027-03-31') from None


def boolean(text: str) -> bool:
    word = text.strip().lower()
    if word in ("1", "true", "yes", "y", "on"):
        return True
    if word in ("0", "false", "no", "n", "off"):
        return False
    raise ValueError(f'"{text}" is neither true nor false')


def integer(text: str) -> int:
    if not re.fullmatch(r"\s*[+-]?[0-9]{1,18}\s*", text):
        raise ValueError(f'"{text}" is not a whole number')
    return int(text)


def decimal(text: str) -> float:
    """Parse a number or a percentage: `5%` is 0.05."""
    number = text.strip().removesuffix("%")
    try:
        return float(number) / (100 if number != text.strip() else 1)
    except ValueError:
        raise ValueError(f'"{text}" is not a number') from None


def whole_number(text: str) -> int:
    if (number := integer(text)) < 0:
        raise ValueError(f"{number} is negative")
    return number


def positive_number(text: str) -> int:
    if (number := integer(text)) < 1:
        raise ValueError(f"must be at least 1, not {number}")
    return number


def host_name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9.:-]{0,99}", text):
        raise ValueError(f'"{text}" is not a host name or an address')
    return text


def comma_list(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def words(text: str) -> list[str]:
    try:
        return shlex.split(text)
    except ValueError as error:
        raise ValueError(f"cannot split {text!r} into words: {str(error).lower()}") from None


def pair(text: object) -> tuple[str, str]:
    """Parse NAME=VALUE with any name."""
    name, equals, value = str(text).partition("=")
    if not (name and equals):
        raise ValueError(f'"{text}" is not NAME=VALUE')
    return name, value


def assignment(text: str) -> tuple[str, str]:
    """Parse NAME=VALUE, where the name must be valid for an environment variable."""
    if not (found := _ASSIGNMENT.fullmatch(text)):
        # The text is not repeated: it may be a secret that lost its name.
        raise ValueError("a variable must be written NAME=VALUE")
    return found[1], found[2]


def regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except (re.error, OverflowError) as error:
        raise ValueError(f'"{text}" is not a valid regular expression: {error}') from None


def exactly(text: str) -> str:
    """Return a readable regular expression that matches only this text."""
    return "^" + re.sub(r"[][.^$*+?{}()|\\]", r"\\\g<0>", text) + "$"


def cpu_list(text: str) -> list[int]:
    """Parse CPU numbers in the kernel's notation, such as `0-3,17`."""
    cpus: list[int] = []
    for item in text.split(","):
        found = re.fullmatch(r"\s*(\d+)(?:-(\d+))?\s*", item)
        if not found or not int(found[1]) <= int(found[2] or found[1]) <= _MAX_CPU:
            raise ValueError(f'"{text}" is not a CPU list such as 0 or 0-3,17')
        cpus += range(int(found[1]), int(found[2] or found[1]) + 1)
    return list(dict.fromkeys(cpus))


def port_range(text: str) -> range:
    found = re.fullmatch(r"\s*(\d+)\s*-\s*(\d+)\s*", text)
    if not found or not 1024 <= int(found[1]) <= int(found[2]) <= 65535:
        raise ValueError(f'"{text}" is not a range within 1024-65535, such as 20000-29999')
    return range(int(found[1]), int(found[2]) + 1)


def command(text: str) -> Command:
    """Split a command line as a shell would, without running one.

    Leading NAME=VALUE words become the environment. Operators are refused: passed on as
    arguments, the half of `a && b` that never ran would look like a pass.
    """
    text = _QUOTED.sub(lambda found: "" if found[0] == "\\\n" else found[0], text.strip())
    argv = words(text)
    for written in re.findall(r"(?<!\$)\{\w+\}", text):
        if written not in PLACEHOLDERS and nearest(written, PLACEHOLDERS, cutoff=0.83):
            raise ValueError(unknown("placeholder", written, PLACEHOLDERS))
    if operator := _SHELL_OPERATOR.search(_QUOTED.sub("x", text)):
        raise ValueError(
            f"{operator[0]!r} needs a shell, and commands are run without one. "
            "Quote it, or write sh -c '...'"
        )
    env: dict[str, str | None] = {}
    while argv and (found := _ASSIGNMENT.fullmatch(argv[0])):
        env[found[1]] = found[2]
        del argv[0]
    if not argv:
        raise ValueError("names no program to run")
    return Command(argv, env)


def expectation(text: str) -> Expect:
    """Parse a list such as `0,3,SIGKILL`. `any` is any exit code, but no signal."""
    statuses: set[int] = set()
    signals = signal.Signals.__members__
    for item in comma_list(text):
        name = "SIG" + item.upper().removeprefix("SIG")
        if item == "any":
            statuses |= ANY_EXIT.statuses
        elif item.isdecimal() and int(item) <= 255:
            statuses.add(int(item))
        elif name in signals:
            statuses.add(-signals[name])
        elif item.isalpha():
            raise ValueError(unknown("signal", item, signals))
        else:
            raise ValueError(f'"{item}" is not an exit code (0 to 255), a signal name or "any"')
    if not statuses:
        raise ValueError("names no exit code or signal")
    return Expect(frozenset(statuses))


def readiness(text: str) -> Ready:
    """Parse `port`, `port:N`, `socket`, `log:REGEX`, `file:PATH` or `delay:DURATION`."""
    kind, _, detail = text.partition(":")
    if kind == "port":
        if detail and not 0 < integer(detail) <= 65535:
            raise ValueError(f"{detail} is not a port")
        return Ready(ports=[detail or PORT])
    if text == "socket":
        return Ready(any_socket=True)
    if kind == "log" and detail:
        return Ready(log=regex(detail).pattern)
    if kind == "file" and detail:
        return Ready(file=detail)
    if kind == "delay" and detail:
        return Ready(delay=duration(detail))
    forms = ["port", "port:N", "socket", "log:REGEX", "file:PATH", "delay:DURATION"]
    raise ValueError(unknown("sign of readiness", text, forms))


def size(text: str) -> int:
    """Parse a number of bytes, such as `500M` or `10GiB`."""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([KMGT]?)(?:i?B)?\s*", text, re.IGNORECASE)
    if not found:
        raise ValueError(f'"{text}" is not a size such as 500M or 10G')
    return int(float(found[1]) * 1024 ** " KMGT".index(found[2].upper() or " "))


def one_of(*choices: str) -> Callable[[str], str]:
    """Return a parser that accepts only these words."""

    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(unknown("value", text, choices))
        return text

    return parse
