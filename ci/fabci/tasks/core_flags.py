"""What Invoke's own flags, such as `--dry`, mean to fabci's tasks.

Invoke applies them in `Context.run`, which fabci does not use. They are read from Invoke's
configuration, so that they also hold for a task that the user's own task calls.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from invoke.context import Context
from invoke.exceptions import Exit

from fabci.model.errors import EXIT_USAGE
from fabci.runtime.definition import TaskDefinition

TIME_LIMITS = "Use the task's own --timeout, or a job's `timeout`"


def with_core_flags(
    task: TaskDefinition, context: Context, flags: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the task's flags, with `--dry` as its `--dry-run`. Refuse a task that has none."""
    config, name = context.config, task.typed_name
    if config.timeouts.command:
        _warn(f"Invoke's --command-timeout does not limit {name}. {TIME_LIMITS}")
    if config.run.warn:
        _warn(f"Invoke's --warn-only does not apply to {name}: a failure still ends the call")
    if not config.run.dry:
        return dict(flags)
    if "dry_run" not in task.flags:
        raise Exit(f"fabci: --dry: {name} has no dry run, so it was not started", EXIT_USAGE)
    return {**flags, "dry_run": True}


def _warn(text: str) -> None:
    print(f"warning: {text}", file=sys.stderr)
