"""Errors that end a task with a message and an exit code instead of a traceback."""

import difflib
import signal
from collections.abc import Iterable

EXIT_FAILED = 1
EXIT_USAGE = 2
EXIT_INFRASTRUCTURE = 65


class FabciError(Exception):
    """An expected failure, whose message is shown to the user as it is."""

    exit_code = EXIT_FAILED


class UsageError(FabciError):
    """A flag, variable or settings file is wrong."""

    exit_code = EXIT_USAGE


class MissingInput(UsageError):
    """A program to run or a log to read does not exist. This is recorded in the report too."""


class InfrastructureError(FabciError):
    """The machine or a service failed, which says nothing about the code under test."""

    exit_code = EXIT_INFRASTRUCTURE


class HostError(InfrastructureError):
    """A host cannot be reached, or has been lost."""


class MissingPart(InfrastructureError):
    """This machine lacks a compiler or a device. A matrix may skip the cell."""


class Interrupted(BaseException):
    """A signal ended the run. Like KeyboardInterrupt, `except Exception` lets it through."""

    def __init__(self, number: int, detail: str = "") -> None:
        super().__init__(f"interrupted by {signal_name(number)}{detail}")
        self.exit_code = 128 + number


def exit_code_for(error: BaseException) -> int:
    if isinstance(error, FabciError | Interrupted):
        return error.exit_code
    return EXIT_INFRASTRUCTURE if isinstance(error, OSError) else EXIT_FAILED


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


def explain(error: BaseException) -> str:
    """Return an error's message without Python's `[Errno N]`."""
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error) or type(error).__name__


def nearest(word: str, choices: Iterable[str], cutoff: float = 0.5) -> str | None:
    """Return the choice that is most like `word`, ignoring case, or None if none is close."""
    by_case = {choice.lower(): choice for choice in choices}
    matches = difflib.get_close_matches(word.lower(), by_case, n=1, cutoff=cutoff)
    return by_case[matches[0]] if matches else None


def unknown(what: str, word: str, choices: Iterable[str]) -> str:
    """Say that `word` is not a valid `what`, and name the nearest valid one."""
    valid = sorted(set(choices))
    message = f'unknown {what} "{word}".'
    if guess := nearest(word, valid):
        return f'{message} Did you mean "{guess}"?'
    return f"{message} Choose from: {', '.join(valid)}." if valid else message
