"""Terminate instances and delete placement groups, and confirm that they are gone.

EC2 is eventually consistent, so a new resource may be unknown to it for a while. `grace` is how
many seconds an unknown resource may still turn up.
"""

import contextlib
from collections.abc import Collection, Iterable
from typing import Any

from fabci.cloud import tags
from fabci.cloud.api import Aws, AwsError
from fabci.cloud.fleet import Fleet
from fabci.model.errors import InfrastructureError

GONE, NEVER_SEEN = "", "EC2 does not know it"
"""Results of `terminate`. Any other result describes a problem."""
_UNKNOWN_ID = ("InvalidInstanceID.NotFound", "InvalidInstanceID.Malformed")
_UNKNOWN, _TERMINATING = "unknown", ("shutting-down", "terminated")
_SLOWEST_POLL = 15.0


def ask_to_terminate(aws: Aws, ids: Collection[str]) -> dict[str, AwsError]:
    """Request termination without waiting, and return the errors by instance id.

    One id that EC2 rejects fails the whole call, so the ids are then sent one at a time.
    """
    try:
        aws.call("terminate_instances", InstanceIds=list(ids))
    except AwsError as refusal:
        if len(ids) == 1 or not refusal.code:
            return dict.fromkeys(ids, refusal)
        return {name: why for one in ids for name, why in ask_to_terminate(aws, [one]).items()}
    return {}


def terminate(
    aws: Aws, ids: Iterable[str], *, grace: float = 0.0, asked: Iterable[str] = ()
) -> dict[str, str]:
    """Terminate instances and wait. Return, by id, GONE, NEVER_SEEN or what went wrong.

    `asked` are the instances for which EC2 has already accepted a request.
    """
    clock, limit = aws.clock, aws.timeouts.shutdown_timeout
    began, results, accepted = clock.now(), dict.fromkeys(ids, GONE), set(asked)
    left = dict.fromkeys(results, _UNKNOWN)
    for _ in clock.tries(max(limit, grace), longest=_SLOWEST_POLL) if left else ():
        grace_is_over = clock.now() - began >= grace
        # An instance that is still starting may accept the request and still go on to run.
        wanted = [n for n in left if n not in accepted or left[n] in ("pending", "running")]
        refusals = ask_to_terminate(aws, wanted) if wanted else {}
        accepted |= set(wanted) - set(refusals)
        # An error alone proves little: under an IAM policy on tags, an instance that is gone gives
        # "unauthorized". So the states decide.
        states = _states(aws, left)
        for name in list(left):
            state = left[name] = states.get(name, _UNKNOWN)
            refusal = refusals.get(name) if state not in _TERMINATING else None
            if state == "shutting-down":
                accepted.add(name)
            elif state == _UNKNOWN and grace_is_over:
                results[name] = GONE if name in accepted else NEVER_SEEN
                del left[name]
            elif (
                refusal and state != _UNKNOWN and (grace_is_over or refusal.code not in _UNKNOWN_ID)
            ):
                results[name] = str(refusal)
                del left[name]
            elif state == "terminated":
                del left[name]
        if not left:
            break
    return results | {name: f"still {state} after {limit:g} s" for name, state in left.items()}


def delete_group(aws: Aws, name: str, *, grace: float = 0.0, wait: bool = True) -> bool:
    """Delete a group once its instances have gone. Return False if EC2 does not know it."""
    began, limit = aws.clock.now(), aws.timeouts.shutdown_timeout * wait
    for _ in aws.clock.tries(max(limit, grace), longest=_SLOWEST_POLL):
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
            if refusal.may_have_acted or aws.clock.now() - began >= grace:
                return False
    raise InfrastructureError(f"the placement group {name} is still in use after {limit:g} s")


def groups(aws: Aws, filters: dict[str, list[str]]) -> dict[str, Any]:
    """Return the placement groups that match the filters and are not deleted, by name."""
    listed = aws.find("describe_placement_groups", "PlacementGroups", filters)
    return {one["GroupName"]: one for one in listed if one.get("State") != "deleted"}


def remove_instances(aws: Aws, fleet: Fleet, asked: Iterable[str] = ()) -> None:
    """Terminate a fleet's instances, also those known only by their tag. Raise if any is left."""
    if not (fleet.instances or fleet.is_unsure):
        return
    fleet.is_ready = False
    results = terminate(aws, fleet.instances, grace=_grace_left(aws, fleet), asked=asked)
    # A launch is all or nothing, so once one of its instances shows, the rest soon do.
    for _ in aws.clock.tries(_grace_left(aws, fleet) * fleet.is_unsure):
        tagged = aws.instances({f"tag:{tags.RUN}": [fleet.id]})
        # A terminated instance may be from an earlier launch, and says nothing about the last.
        alive = (name for name, one in tagged.items() if one["State"]["Name"] != "terminated")
        new = [name for name in alive if name not in results]
        if not new and results:
            break
        results |= terminate(aws, new, grace=_grace_left(aws, fleet))
    if not results or NEVER_SEEN in results.values():
        _check_account(aws, fleet)
    left = {name: result for name, result in results.items() if result not in (GONE, NEVER_SEEN)}
    fleet.instances, fleet.is_unsure = {n: fleet.instances.get(n, "") for n in left}, False
    if left:
        raise InfrastructureError("; ".join(f"{name}: {why}" for name, why in left.items()))


def remove_group(aws: Aws, fleet: Fleet) -> None:
    """Delete a fleet's placement group. Do not wait for it if instances failed to terminate."""
    if fleet.group:
        is_in_use = bool(fleet.instances or fleet.is_unsure)
        grace = _grace_left(aws, fleet) * (not is_in_use)
        if not delete_group(aws, fleet.group, grace=grace, wait=not is_in_use):
            _check_account(aws, fleet)
        fleet.group, fleet.is_group_made = "", False


def remove_all(aws: Aws, fleet: Fleet) -> None:
    """Remove a fleet's instances and its group. The group is tried even if instances remain."""
    try:
        remove_instances(aws, fleet)
    except InfrastructureError:
        with contextlib.suppress(InfrastructureError):
            remove_group(aws, fleet)
        raise
    remove_group(aws, fleet)


def running(aws: Aws, ids: Collection[str]) -> list[str]:
    """Return the instances that exist and are neither shutting down nor terminated."""
    return [name for name, state in _states(aws, ids).items() if state not in _TERMINATING]


def _grace_left(aws: Aws, fleet: Fleet) -> float:
    return max(0.0, fleet.asked + aws.timeouts.consistency - aws.clock.now())


def _states(aws: Aws, ids: Collection[str]) -> dict[str, str]:
    found = aws.instances({"instance-id": sorted(ids)}) if ids else {}
    return {name: one["State"]["Name"] for name, one in found.items()}


def _check_account(aws: Aws, fleet: Fleet) -> None:
    """Raise if the credentials seem to be another account's, to which everything looks gone."""
    if fleet.security_group and aws.clock.now() < fleet.expires:
        wanted = {"group-id": [fleet.security_group]}
        with contextlib.suppress(AwsError):
            if not aws.find("describe_security_groups", "SecurityGroups", wanted):
                raise InfrastructureError(
                    f"these credentials see neither what was made nor {fleet.security_group}. "
                    "Are they those of another account?"
                )
