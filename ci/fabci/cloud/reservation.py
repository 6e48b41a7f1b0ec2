"""Look up a capacity reservation, which decides where and how instances are launched into it."""

from dataclasses import dataclass
from typing import Any

from fabci.cloud.api import Aws
from fabci.model.errors import InfrastructureError, UsageError

_CAPACITY_BLOCK = "capacity-block"


@dataclass(frozen=True)
class Reservation:
    """An On-Demand Capacity Reservation or a Capacity Block."""

    id: str
    zone: str
    market: str | None
    """The MarketType that RunInstances needs for it, if any."""

    @classmethod
    def look_up(cls, name: str, instance_type: str, aws: Aws) -> "Reservation":
        """Return the reservation, or raise if instances of this type cannot start in it now.

        EC2 itself reports a reservation that has not begun as a lack of capacity, for which the
        launch would wait in vain.
        """
        reply = aws.call("describe_capacity_reservations", CapacityReservationIds=[name])
        if not reply["CapacityReservations"]:
            raise UsageError(f"there is no capacity reservation {name} in {aws.region}")
        found = reply["CapacityReservations"][0]
        if found["InstanceType"] != instance_type:
            raise UsageError(
                f"the capacity reservation {name} is for {found['InstanceType']}, not "
                f"{instance_type}. Give --instance-type {found['InstanceType']}"
            )
        if (state := found["State"]) not in ("active", "pending"):
            start = f". It begins at {found['StartDate']}" if state == "scheduled" else ""
            raise InfrastructureError(f"the capacity reservation {name} is {state}{start}")
        market = "interruptible-capacity-reservation" if found.get("Interruptible") else None
        if found.get("ReservationType") == _CAPACITY_BLOCK:
            market = _CAPACITY_BLOCK
        return cls(name, found["AvailabilityZone"], market)

    @property
    def is_capacity_block(self) -> bool:
        return self.market == _CAPACITY_BLOCK

    @property
    def parameters(self) -> dict[str, Any]:
        """Its part of the parameters of RunInstances."""
        target = {"CapacityReservationTarget": {"CapacityReservationId": self.id}}
        market = {"InstanceMarketOptions": {"MarketType": self.market}} if self.market else {}
        return {"CapacityReservationSpecification": target, **market}
