"""Makes a fleet's placement group and instances, and waits for their addresses."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from fabci.cloud import removal, tags
from fabci.cloud.api import Aws, AwsError
from fabci.cloud.fleet import Fleet
from fabci.cloud.request import Request
from fabci.config.ec2 import Ec2
from fabci.model.errors import InfrastructureError

_NO_ROOM = {
    *("InsufficientInstanceCapacity", "InsufficientFreeAddressesInSubnet", "Unsupported"),
    *("InsufficientCapacity", "ReservationCapacityExceeded"),
}
_NOT_YET_KNOWN = "InvalidPlacementGroup.Unknown"
_TO_START = 600.0


class _Ended(InfrastructureError):
    """An instance is on its way out, for the reason that EC2 gives as `code`."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code.removeprefix("Server.")


@dataclass(frozen=True)
class Launcher:
    aws: Aws
    fleet: Fleet
    write_down: Callable[[], None]
    """Stores the fleet."""
    note: Callable[[str], None]

    def create_group(self, options: Ec2) -> None:
        fleet = self.fleet
        fleet.group, fleet.asked = f"fabci-{fleet.id}", self.aws.clock.now()
        self.write_down()
        marks = tags.specifications(options, fleet.id, fleet.expires, "placement-group")
        try:
            self.aws.call(
                "create_placement_group",
                GroupName=fleet.group,
                Strategy="cluster",
                TagSpecifications=marks,
            )
        except AwsError as refusal:
            if refusal.code != "InvalidPlacementGroup.Duplicate":  # the name is this run's alone
                fleet.group = fleet.group if refusal.may_have_acted else ""
                raise
        fleet.is_group_made = True
        self.write_down()

    def create_instances(self, request: Request) -> str:
        """All nodes or none. Returns their subnet, once they run."""
        limit, refusals = request.wish.options.capacity_timeout, {}
        for _ in self.aws.clock.tries(limit, first=5.0, longest=60.0):
            for subnet in request.subnets:
                try:
                    self._launch(request.parameters(self.fleet, subnet))
                    self._await_running()
                    return subnet
                except (AwsError, _Ended) as refusal:
                    if refusal.code not in _NO_ROOM:
                        raise
                    # EC2 may have taken the request, or a try of it whose reply was lost.
                    removal.remove_instances(self.aws, self.fleet)
                    refusals[subnet] = f"{subnet}: {refusal}"
                    self.note(f"   {subnet}: {refusal.code}")
        problem = f"EC2 had no room for {request.wish} in {limit:g} s"
        raise InfrastructureError("\n".join([problem, *refusals.values()]))

    def _await_running(self) -> None:
        fleet = self.fleet
        fleet.instances = addresses(self.aws, list(fleet.instances), running=True)
        fleet.is_ready = True
        self.write_down()

    def _launch(self, parameters: dict[str, Any]) -> None:
        """`call` repeats the same token, so a lost reply brings back the same instances."""
        fleet, aws = self.fleet, self.aws
        token = _new_token(fleet)
        for _ in aws.clock.tries(aws.patience.consistency):
            aws.clock.check()
            was_unsure, fleet.is_unsure, fleet.asked = fleet.is_unsure, True, aws.clock.now()
            self.write_down()
            try:
                launched = aws.call("run_instances", **parameters, ClientToken=token)["Instances"]
            except AwsError as error:
                refusal, fleet.is_unsure = error, was_unsure or error.may_have_acted
                fleet.asked = aws.clock.now()
                if error.code != _NOT_YET_KNOWN:
                    raise
                if not fleet.is_unsure:
                    token = _new_token(fleet)
            else:
                launched.sort(key=lambda one: (one.get("AmiLaunchIndex", 0), one["InstanceId"]))
                fleet.instances = {one["InstanceId"]: "" for one in launched}
                fleet.is_unsure, fleet.asked = was_unsure, aws.clock.now()
                self.write_down()
                return
        raise refusal


def _new_token(fleet: Fleet) -> str:
    return f"fabci-{fleet.id}-{secrets.token_hex(8)}"


def addresses(aws: Aws, ids: Sequence[str], *, running: bool = False) -> dict[str, str]:
    """The private ones, in the order of `ids`, whichever order EC2 answers in."""
    began, found = aws.clock.now(), {}
    for _ in aws.clock.tries(aws.patience.consistency + _TO_START * running):
        try:
            found = aws.instances({"instance-id": list(ids)})
        except AwsError as error:
            if error.code != "InvalidInstanceID.NotFound":
                raise
        states = {name: one["State"]["Name"] for name, one in found.items()}
        for name in (name for name in found if states[name] not in ("pending", "running")):
            reason = found[name].get("StateReason", {})
            why = reason.get("Message") or "EC2 gives no reason"
            raise _Ended(f"the instance {name} is {states[name]}: {why}", reason.get("Code", ""))
        if len(found) < len(ids) and aws.clock.now() - began >= aws.patience.consistency:
            break
        ready = [name for name in found if states[name] == "running" or not running]
        known = {name: found[name].get("PrivateIpAddress") for name in ready}
        if all(map(known.get, ids)):
            return {name: known[name] for name in ids}
    waited = f"after {aws.clock.now() - began:.0f} s"
    if missing := [name for name in ids if name not in found]:
        raise InfrastructureError(f"{waited}, EC2 knows no {', '.join(missing)} in {aws.region}")
    late = ", ".join(name for name in ids if not known.get(name))
    raise InfrastructureError(f"{waited}, {late} is still pending, or has no private address")
