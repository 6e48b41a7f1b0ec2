"""Records in the report that a task could not start, as with a wrong flag or broken settings.

That is done only in a CI build and for a cell of Nox. At a terminal, the user corrects the command.
"""

import argparse
import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fabci.model.errors import FabciError, UsageError, explain
from fabci.model.invocation import Invocation
from fabci.model.secrets import Secrets
from fabci.reports.ci_systems import ci_build
from fabci.reports.directory import OutputDirectory
from fabci.runtime.conclusion import keep_resumable_report
from fabci.runtime.definition import TASKS
from fabci.runtime.planning import TaskGroup, program_name, task_record
from fabci.runtime.task_settings import usual_out


def record_refusal(
    name: str,
    flags: Mapping[str, Any],
    problem: BaseException,
    group: TaskGroup | None = None,
    secrets: Secrets | None = None,
    *,
    cell: str = "",
    is_parsed: bool = True,
) -> None:
    """Record the error that kept a task from starting.

    `is_parsed` is False if the command line could not be parsed, so `flags` may be incomplete.
    """
    group, secrets = group or TaskGroup(), secrets or Secrets()
    is_in_ci = bool(ci_build(os.environ))
    if not (is_in_ci or group.records_refusals):
        return
    secrets.learn(os.environ)
    with contextlib.suppress(FabciError, OSError):  # the refusal itself has been printed
        out = OutputDirectory(Path(flags.get("out") or usual_out(flags.get("config"))))
        invocation = Invocation(program_name(), name, flags, {}, str(Path.cwd()))
        record = task_record(name, flags, invocation, group, out, secrets)
        record.task.cell = cell or ("" if is_in_ci else name)
        try:
            keep_resumable_report(out, invocation)
            if not is_parsed and is_in_ci:
                record.task.call = record.as_typed = None
                record.task.cell = cell or name
            record.break_off(secrets.mask_all(explain(problem)), any_flags=not is_in_ci)
            out.publish()
        finally:
            record.leave()


def record_unparsed_command(reason: str) -> None:
    """Record this process's command line, which Invoke's parser has refused."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for option in ("--out", "--config"):
        parser.add_argument(option, nargs="?")
    for option in ("--dry-run", "--resume"):
        parser.add_argument(option, nargs="?", const=True)
    flags, words = parser.parse_known_args(sys.argv[1:])
    if not flags.dry_run and "--dry" not in words:
        name = next((word for word in words if word in TASKS), "fabci")
        given = {flag: value for flag, value in vars(flags).items() if value}
        record_refusal(name, given, UsageError(reason), is_parsed=False)
