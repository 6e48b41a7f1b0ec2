"""Terminates instances and deletes placement groups, and sees that they are gone."""

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

from fabci.cloud import tags
from fabci.cloud.api import Aws, AwsError
from fabci.cloud.fleet import Fleet
from fabci.model.errors import InfrastructureError

GONE, NEVER_SEEN = "", "EC2 does not know it"
_UNKNOWN_ID = ("InvalidInstanceID.NotFound", "InvalidInstanceID.Malformed")
_UNKNOWN, _LEAVING = "unknown", ("shutting-down", "terminated")
_SLOWEST_POLL = 15.0


def ask_to_terminate(aws: Aws, ids: Collection[str]) -> dict[str, AwsError]:
    """Returns the refusals. One id that EC2 objects to would save all that are sent with it."""
    try:
        aws.call("terminate_instances", InstanceIds=list(ids))
    except AwsError as refusal:
        if len(ids) == 1 or not refusal.code:
            return dict.fromkeys(ids, refusal)
        return {name: why for one in ids for name, why in ask_to_terminate(aws, [one]).items()}
    return {}


def terminate(
    aws: Aws, ids: Iterable[str], *, patience: float = 0.0, asked: Iterable[str] = ()
) -> dict[str, str]:
    """By id, GONE or what is wrong. For `patience` seconds, an unknown one may yet turn up.

    EC2 has accepted a request for those that are `asked`.
    """
    clock, limit = aws.clock, aws.timeouts.shutdown_timeout
    began, results, accepted = clock.now(), dict.fromkeys(ids, GONE), set(asked)
    left = dict.fromkeys(results, _UNKNOWN)
    for _ in clock.tries(max(limit, patience), longest=_SLOWEST_POLL) if left else ():
        is_late = clock.now() - began >= patience
        # An instance that is still starting may take the request, and go on to run.
        wanted = [n for n in left if n not in accepted or left[n] in ("pending", "running")]
        refusals = ask_to_terminate(aws, wanted) if wanted else {}
        accepted |= set(wanted) - set(refusals)
        # A refusal alone says little: under a policy on tags, one that is gone is "unauthorized".
        states = _states(aws, left)
        for name in list(left):
            state = left[name] = states.get(name, _UNKNOWN)
            refusal = refusals.get(name) if state not in _LEAVING else None
            if state == "shutting-down":
                accepted.add(name)
            elif state == _UNKNOWN and is_late:
                results[name] = GONE if name in accepted else NEVER_SEEN
                del left[name]
            elif refusal and state != _UNKNOWN and (is_late or refusal.code not in _UNKNOWN_ID):
                results[name] = str(refusal)
                del left[name]
            elif state == "terminated":
                del left[name]
        if not left:
            break
    return results | {name: f"still {state} after {limit:g} s" for name, state in left.items()}


def delete_group(aws: Aws, name: str, *, patience: float = 0.0, wait: bool = True) -> bool:
    """Waits for its instances to go. False if it is unknown, even after `patience` seconds."""
    began, limit = aws.clock.now(), aws.timeouts.shutdown_timeout * wait
    for _ in aws.clock.tries(max(limit, patience), longest=_SLOWEST_POLL):
        try:
            aws.call("delete_placement_group", GroupName=name)
            return True
        except AwsError as refusal:
            if refusal.code == "InvalidPlacementGroup.InUse":
                continue
            is_unknown = refusal.code == "InvalidPlacementGroup.Unknown" or (
                refusal.code == "UnauthorizedOperation"
                and name not in groups(aws, {"group-name": [name]})
            )
            if not is_unknown:
                raise
            if refusal.may_have_acted or aws.clock.now() - began >= patience:
                return False
    raise InfrastructureError(f"the placement group {name} is still in use after {limit:g} s")


def groups(aws: Aws, filters: dict[str, list[str]]) -> dict[str, Any]:
    """By name."""
    listed = aws.find("describe_placement_groups", "PlacementGroups", filters)
    return {one["GroupName"]: one for one in listed if one.get("State") != "deleted"}


def remove_instances(aws: Aws, fleet: Fleet, asked: Iterable[str] = ()) -> None:
    """Those that it lists, and those that only their tag tells. Raises if any may be left."""
    if not (fleet.instances or fleet.is_unsure):
        return
    fleet.is_ready = False
    results = terminate(aws, fleet.instances, patience=_still_new(aws, fleet), asked=asked)
    # A launch is all or nothing, so once one of its instances shows, the rest soon do.
    for _ in aws.clock.tries(_still_new(aws, fleet) * fleet.is_unsure):
        tagged = aws.instances({f"tag:{tags.RUN}": [fleet.id]})
        # One that has ended may be of an earlier launch, and so says nothing about the last.
        alive = (name for name, one in tagged.items() if one["State"]["Name"] != "terminated")
        new = [name for name in alive if name not in results]
        if not new and results:
            break
        results |= terminate(aws, new, patience=_still_new(aws, fleet))
    if not results or NEVER_SEEN in results.values():
        _check_account(aws, fleet)
    left = {name: result for name, result in results.items() if result not in (GONE, NEVER_SEEN)}
    fleet.instances, fleet.is_unsure = {n: fleet.instances.get(n, "") for n in left}, False
    if left:
        raise InfrastructureError("; ".join(f"{name}: {why}" for name, why in left.items()))


def remove_group(aws: Aws, fleet: Fleet) -> None:
    """While it has instances that would not go, there is no point in waiting for it."""
    if fleet.group:
        is_held = bool(fleet.instances or fleet.is_unsure)
        patience = _still_new(aws, fleet) * (not is_held)
        if not delete_group(aws, fleet.group, patience=patience, wait=not is_held):
            _check_account(aws, fleet)
        fleet.group, fleet.is_group_made = "", False


def remove_all(aws: Aws, fleet: Fleet) -> None:
    try:
        remove_instances(aws, fleet)
    except InfrastructureError:
        with contextlib.suppress(InfrastructureError):
            remove_group(aws, fleet)
        raise
    remove_group(aws, fleet)


def running(aws: Aws, ids: Collection[str]) -> list[str]:
    """Those that are not on their way out."""
    return [name for name, state in _states(aws, ids).items() if state not in _LEAVING]


def _still_new(aws: Aws, fleet: Fleet) -> float:
    return max(0.0, fleet.asked + aws.timeouts.consistency - aws.clock.now())


def _states(aws: Aws, ids: Collection[str]) -> dict[str, str]:
    found = aws.instances({"instance-id": sorted(ids)}) if ids else {}
    return {name: one["State"]["Name"] for name, one in found.items()}


def _check_account(aws: Aws, fleet: Fleet) -> None:
    """To the credentials of another account, all that is there looks as if it were gone."""
    if fleet.security_group and aws.clock.now() < fleet.expires:
        wanted = {"group-id": [fleet.security_group]}
        with contextlib.suppress(AwsError):
            if not aws.find("describe_security_groups", "SecurityGroups", wanted):
                raise InfrastructureError(
                    f"these credentials see neither what was made nor {fleet.security_group}. "
                    "Are they those of another account?"
                )
