"""Checks --wrapper, --gdb, --repeat and --until-fail before a task starts."""

import os

from fabci.context.context import Context
from fabci.model.errors import UsageError


def checked(context: Context, *, runs_tests: bool) -> Context:
    """Return the task's context. One that runs no tests gets none of these settings."""
    settings = context.settings
    given = {
        "--wrapper": settings.wrapper,
        "--repeat": settings.repeat,
        "--until-fail": settings.until_fail,
    }
    if not settings.gdb and not any(given.values()):
        return context
    if not runs_tests:
        return context.with_settings(wrapper=None, gdb=None, repeat=None, until_fail=False)
    from fabci.suites.wrapper import Wrapper

    Wrapper.of(settings)  # a mistake in it is refused before any build
    is_unattended = bool(context.console.transcript)
    if is_unattended and settings.until_fail and not settings.repeat:
        raise UsageError("--until-fail would never end where the test passes. Add --repeat")
    if settings.gdb:
        if others := [flag for flag, value in given.items() if value]:
            raise UsageError(f"--gdb runs the test once, in gdb alone: drop {' and '.join(others)}")
        if not context.dry_run and (is_unattended or not (os.isatty(0) and os.isatty(1))):
            raise UsageError("--gdb needs a terminal as standard input and output")
        context.console.turn_off_live_display()
        return context.with_settings(retries=0)
    return context
