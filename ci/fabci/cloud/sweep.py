"""Finds what has expired by its tags alone, for when the ledger is lost."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fabci.cloud import removal, tags
from fabci.cloud.access import connect
from fabci.cloud.api import Aws, Clock
from fabci.cloud.recovery import seen_to
from fabci.context.context import Context
from fabci.execution.cleanup import Step, local_time
from fabci.model.errors import FabciError, explain

_TO_ANSWER = 15.0
"""Seconds. What has expired is in no hurry, and the next `cleanup` looks again."""
_NOT_GONE = ["pending", "running", "stopping", "stopped", "shutting-down"]


def sweep_settings(context: Context) -> Iterator[Step]:
    """In the region, and for the owner, that the settings name."""
    try:
        aws = connect(context, Clock(context.signals.check))
    except FabciError as error:
        yield _step("what has expired in EC2", explain(error))
        return
    listed = seen_to(Path(context.settings.state), aws.clock.now())
    aws.patience = replace(aws.patience, outage=min(aws.patience.outage, _TO_ANSWER))
    yield from sweep(aws, tags.owner(context.settings.ec2), listed, dry_run=context.dry_run)


def sweep(aws: Aws, owner: str, in_ledgers: Collection[str], *, dry_run: bool) -> Iterator[Step]:
    """`in_ledgers` are the run tags that ledgers still list. Those are for them to decide."""

    def due(kind: str, found: Mapping[str, Any], names: list[str]) -> Iterator[Step]:
        for name, resource in sorted(found.items()):
            marks = tags.of(resource)
            expiry, context = tags.expiry(marks), marks.get(tags.RUN)
            if marks.get(tags.OWNER) != owner or not context or context in in_ledgers:
                continue
            if expiry is None:
                yield Step(f"{kind} {name}: left alone, its tag {tags.EXPIRES} is no time")
            elif aws.clock.now() < expiry:
                yield Step(f"{kind} {name}: left alone, it expires at {local_time(expiry)}")
            elif dry_run:
                yield Step(f"would remove {kind} {name}, which expired at {local_time(expiry)}")
            else:
                names.append(name)

    ours = {f"tag:{tags.OWNER}": [owner]}
    instances: list[str] = []
    groups: list[str] = []
    try:
        found = aws.instances({**ours, "instance-state-name": _NOT_GONE})
        yield from due("instance", found, instances)
        for name, problem in removal.terminate(aws, instances).items():
            yield _step(f"instance {name}", "" if problem == removal.NEVER_SEEN else problem)
    except FabciError as error:
        yield _step("expired instances", explain(error))
    try:
        yield from due("placement group", removal.groups(aws, ours), groups)
    except FabciError as error:
        yield _step("expired placement groups", explain(error))
    for name in groups:
        try:
            removal.delete_group(aws, name)
        except FabciError as error:
            yield _step(f"placement group {name}", explain(error))
        else:
            yield _step(f"placement group {name}", "")


def _step(what: str, problem: str) -> Step:
    return Step(f"cannot remove {what}: {problem}", True) if problem else Step(f"removed {what}")
