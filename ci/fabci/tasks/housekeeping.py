"""`doctor` and `cleanup`."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag, Trait
from fabci.tasks.definition import fabci_task
from fabci.tasks.ec2 import OWNER, REGION
from fabci.tasks.flags import DRY_RUN, OUT

if TYPE_CHECKING:
    from fabci.runtime.call import Call


@fabci_task(Flag("all", "Also show the tools that only fabci's own tests need.", kind=bool))
def doctor(call: Call) -> None:
    """Show what this machine can run, and what each missing part needs."""
    from fabci.execution.machine.doctor import examine

    call.say(examine(call.context.settings, with_test_tools=bool(call.flags.get("all"))))


@fabci_task(
    REGION._replace(help="Also remove what has expired in EC2 in this region, by its tags."),
    OWNER._replace(help="Take only EC2 resources with this fabci:owner tag. Default: USER@HOST."),
    DRY_RUN,
    OUT._replace(help="Has no effect, since ledgers are in the state directory."),
    traits=Trait.NEEDS_ONLY_STATE,
)
def cleanup(call: Call) -> None:
    """Remove what killed runs left behind. Live runs are not touched."""
    from fabci.execution.cleanup import clean_up
    from fabci.model.errors import EXIT_INFRASTRUCTURE

    context = call.context
    steps = clean_up(Path(context.settings.state), dry_run=context.dry_run)
    if context.settings.ec2.region or context.settings.ec2.security_group:
        from fabci.cloud.teardown import remove_expired

        steps = itertools.chain(steps, remove_expired(context))
    step = None
    with context.signals.interruptible():  # what it has not seen gone stays in its ledger
        for step in steps:
            call.say([step.text])
            call.exit_code = call.exit_code or EXIT_INFRASTRUCTURE * step.failed
    call.say([] if step else ["nothing to clean up"])
