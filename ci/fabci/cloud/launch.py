"""Create instances and placement groups: `create-instance`, `ec2.create-pg` and related tasks."""

import contextlib
import secrets
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fabci.cloud import fleet as fleets
from fabci.cloud import recovery, removal, tags
from fabci.cloud.api import Aws, AwsError, Clock
from fabci.cloud.fleet import Fleet, connect, known_hosts_file, teardown_clock
from fabci.cloud.request import InstanceSpec, LaunchRequest
from fabci.cloud.teardown import STOPPED, TEARDOWN
from fabci.config.ec2 import Ec2
from fabci.config.references import selected_provider
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.execution.cleanup import local_time
from fabci.execution.ssh.shell import in_config
from fabci.model.errors import FabciError, InfrastructureError, Interrupted, UsageError, explain
from fabci.model.results import BUILD, Case, Outcome

_NO_CAPACITY = {
    *("InsufficientInstanceCapacity", "InsufficientFreeAddressesInSubnet", "Unsupported"),
    *("InsufficientCapacity", "ReservationCapacityExceeded"),
}
_GROUP_NOT_VISIBLE = "InvalidPlacementGroup.Unknown"
_START_TIMEOUT = 600.0


class _InstanceEnded(InfrastructureError):
    """An instance is shutting down or has stopped. `code` is the reason that EC2 gives."""

    def __init__(self, message: str, code: str) -> None:
        super().__init__(message)
        self.code = code.removeprefix("Server.")


@dataclass(frozen=True)
class FleetLauncher:
    """Creates a fleet's resources, and saves the fleet before and after each request."""

    aws: Aws
    fleet: Fleet
    save_fleet: Callable[[], None]
    """Writes the fleet to its file."""
    note: Callable[[str], None]

    def create_group(self, options: Ec2) -> None:
        fleet = self.fleet
        fleet.group, fleet.asked = f"fabci-{fleet.id}", self.aws.clock.now()
        self.save_fleet()
        resource_tags = tags.specifications(options, fleet.id, fleet.expires, "placement-group")
        try:
            self.aws.call(
                "create_placement_group",
                GroupName=fleet.group,
                Strategy="cluster",
                TagSpecifications=resource_tags,
            )
        except AwsError as refusal:
            # Only this run uses the name, so a duplicate comes from an earlier try of this call.
            if refusal.code != "InvalidPlacementGroup.Duplicate":
                fleet.group = fleet.group if refusal.may_have_acted else ""
                raise
        fleet.is_group_made = True
        self.save_fleet()

    def create_instances(self, request: LaunchRequest) -> str:
        """Launch all nodes or none, and return their subnet once they are running.

        While EC2 lacks capacity, the subnets are tried in turn until ec2.capacity_timeout.
        """
        limit, refusals = request.spec.options.capacity_timeout, {}
        for _ in self.aws.clock.tries(limit, first=5.0, longest=60.0):
            for subnet in request.subnets:
                try:
                    self._launch(request.parameters(self.fleet, subnet))
                    self._await_running()
                    return subnet
                except (AwsError, _InstanceEnded) as refusal:
                    if refusal.code not in _NO_CAPACITY:
                        raise
                    # EC2 may have accepted the request, or an earlier try whose reply was lost.
                    removal.remove_instances(self.aws, self.fleet)
                    refusals[subnet] = f"{subnet}: {refusal}"
                    self.note(f"   {subnet}: {refusal.code}")
        problem = f"EC2 had no capacity for {request.spec} in {limit:g} s"
        raise InfrastructureError("\n".join([problem, *refusals.values()]))

    def _await_running(self) -> None:
        fleet = self.fleet
        fleet.instances = addresses(self.aws, list(fleet.instances), running=True)
        fleet.is_ready = True
        self.save_fleet()

    def _launch(self, parameters: dict[str, Any]) -> None:
        """Call RunInstances. Retries reuse the token, so a lost reply launches nothing twice."""
        fleet, aws = self.fleet, self.aws
        token = _new_token(fleet)
        for _ in aws.clock.tries(aws.timeouts.consistency):
            aws.clock.check()
            was_unsure, fleet.is_unsure, fleet.asked = fleet.is_unsure, True, aws.clock.now()
            self.save_fleet()
            try:
                launched = aws.call("run_instances", **parameters, ClientToken=token)["Instances"]
            except AwsError as error:
                refusal, fleet.is_unsure = error, was_unsure or error.may_have_acted
                fleet.asked = aws.clock.now()
                if error.code != _GROUP_NOT_VISIBLE:
                    raise
                if not fleet.is_unsure:
                    token = _new_token(fleet)
            else:
                launched.sort(key=lambda one: (one.get("AmiLaunchIndex", 0), one["InstanceId"]))
                fleet.instances = {one["InstanceId"]: "" for one in launched}
                fleet.is_unsure, fleet.asked = was_unsure, aws.clock.now()
                self.save_fleet()
                return
        raise refusal


def _new_token(fleet: Fleet) -> str:
    return f"fabci-{fleet.id}-{secrets.token_hex(8)}"


def addresses(aws: Aws, ids: Sequence[str], *, running: bool = False) -> dict[str, str]:
    """Wait for the instances' private addresses, and return them in the order of `ids`."""
    began, found = aws.clock.now(), {}
    for _ in aws.clock.tries(aws.timeouts.consistency + _START_TIMEOUT * running):
        try:
            found = aws.instances({"instance-id": list(ids)})
        except AwsError as error:
            if error.code != "InvalidInstanceID.NotFound":
                raise
        states = {name: one["State"]["Name"] for name, one in found.items()}
        for name in (name for name in found if states[name] not in ("pending", "running")):
            reason = found[name].get("StateReason", {})
            why = reason.get("Message") or "EC2 gives no reason"
            raise _InstanceEnded(
                f"the instance {name} is {states[name]}: {why}", reason.get("Code", "")
            )
        if len(found) < len(ids) and aws.clock.now() - began >= aws.timeouts.consistency:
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


_KEY_FILES = ("{}", "{}.pem", ".ssh/{}", ".ssh/{}.pem")


def create_instances(context: Context, *, is_kept: bool) -> list[str]:
    """Launch the instances that the settings ask for, and return their ids.

    With `is_kept`, they stay until they expire. Otherwise they count as leaked, and `cleanup`
    removes them, once this process has ended.
    """
    options, spec = context.settings.ec2, InstanceSpec.of(context.settings)
    identity = _ssh_key_file(context)
    if context.dry_run:
        where = ", ".join(options.subnets) or f"a subnet of {options.security_group}'s VPC"
        group = ", in a new cluster placement group" * options.placement_group
        context.console.say(f"# launch {spec} in {where}{group}, for {options.lifetime:g} s")
        return []
    properties = {"instance_type": spec.instance_type, "label": options.label, "arch": options.arch}
    with _locked_fleet(context, "instances") as earlier:
        context.report.out.remove((TEARDOWN, STOPPED))
        with open_suite(context, "ec2", properties, kind=BUILD) as recorder:
            began = time.time()
            with _launcher_with_rollback(context, earlier, is_kept=is_kept) as launcher:
                fleet, request = launcher.fleet, LaunchRequest.of(spec, launcher.aws)
                for warning in request.warnings:
                    context.console.warn(warning)
                fleet.settings = _host_settings(context, fleet, identity)
                if options.placement_group and request.can_use_placement_group and not fleet.group:
                    launcher.create_group(options)
                with context.console.running(f"launching {spec}", announce=True):
                    subnet = launcher.create_instances(request)
                recorder.suite.properties |= {"ami": request.image, "subnet": subnet}
                for name, address in fleet.instances.items():
                    took = round(time.time() - began, 3)
                    recorder.add(Case(name, Outcome.PASSED, address, began, took))
    if is_kept:
        context.console.note(
            f"They run until `on-exit` or `terminate-instances`, or {local_time(fleet.expires)}"
        )
    return list(fleet.instances)


def create_group(context: Context, *, is_kept: bool) -> str:
    """Create the placement group for this directory's next instances, and return its name."""
    if context.dry_run:
        context.console.say("# create a cluster placement group")
        return ""
    with _locked_fleet(context, "a placement group") as earlier:
        if earlier and earlier.group:
            return earlier.group
        with _launcher_with_rollback(context, None, is_kept=is_kept) as launcher:
            launcher.create_group(context.settings.ec2)
    return launcher.fleet.group


def instance_addresses(context: Context, ids: Sequence[str]) -> list[str]:
    """Return the private addresses of the given instances, or by default of the fleet's."""
    fleet = fleets.load(fleets.fleet_file(context.settings))
    if not (ids := list(dict.fromkeys(ids or (fleet.instances if fleet else ())))):
        raise UsageError(
            f"{context.report.out.path} has no instances: give --ids, or another --out"
        )
    aws = connect(context, Clock(context.signals.check), fleet, ids)
    return list(addresses(aws, ids).values())


@contextlib.contextmanager
def _locked_fleet(context: Context, what: str) -> Iterator[Fleet | None]:
    """Lock the fleet's file, and yield its fleet if that is only a placement group so far.

    What is left of a stale fleet is removed first. Raise UsageError if there are instances.
    """
    path, clock = fleets.fleet_file(context.settings), Clock(context.signals.check)
    context.report.out.create()
    path.parent.mkdir(parents=True, exist_ok=True)
    with fleets.locked(path, clock):
        fleet = fleets.load(path)
        if fleet and _is_stale(context, path, fleet, clock):
            removal.remove_all(fleet.connect(clock), fleet)
            recovery.remove_from_ledger(Path(context.settings.state), fleet)
        if fleet and (fleet.instances or fleet.is_unsure):
            raise UsageError(
                f"{path.parents[1]} has instances already. Run `on-exit` before asking for {what}, "
                "or choose another --out"
            )
        yield fleet if fleet and fleet.group else None


def _is_stale(context: Context, path: Path, fleet: Fleet, clock: Clock) -> bool:
    """Return whether a fleet has expired, has a half-created group, or has lost its instances."""
    if fleet.expires <= clock.now() or (fleet.group and not fleet.is_group_made):
        return True
    # A fleet that no ledger lists may have been removed while its file could not be written.
    is_in_ledger = any(recovery.in_ledgers(Path(context.settings.state), path.absolute()))
    may_be_gone = fleet.is_ready and bool(fleet.instances) and not is_in_ledger
    return may_be_gone and not removal.running(fleet.connect(clock), fleet.instances)


@contextlib.contextmanager
def _launcher_with_rollback(
    context: Context, earlier: Fleet | None, *, is_kept: bool
) -> Iterator[FleetLauncher]:
    """Yield a launcher, and remove whatever it has created if the block raises.

    The run's ledger has an entry for the worst case before the block starts, in case this process
    is killed. Afterwards, the fleet has a ledger of its own.
    """
    options, state = context.settings.ec2, Path(context.settings.state)
    path = fleets.fleet_file(context.settings)
    aws = connect(context, Clock(context.signals.check), earlier)
    now = aws.clock.now()
    fleet = earlier or Fleet(
        fleets.VERSION, context.supervisor.run_id, aws.region, aws.endpoint, aws.timeouts, now
    )
    fleet.began, fleet.expires = now, now + options.lifetime
    fleet.security_group = options.security_group or ""
    worst_case = replace(fleet, group=f"fabci-{fleet.id}", is_unsure=True, asked=now)
    entry, ledger = recovery.ledger_entry_for(path, worst_case), context.supervisor.ledger
    fleets.save(path, fleet)
    context.supervisor.start_watchdog()
    ledger.add(entry)
    recovery.remove_from_ledger(state, fleet)
    try:
        yield FleetLauncher(aws, fleet, lambda: fleets.save(path, fleet), context.console.note)
        context.signals.check()
        recovery.add_to_ledger(state, path, fleet, is_kept=is_kept)
    except BaseException:
        aws.clock = teardown_clock(context)
        try:
            removal.remove_all(aws, fleet)
        except (FabciError, Interrupted) as problem:
            context.console.warn(f"{explain(problem)}. `cleanup` will remove what is left")
        with contextlib.suppress(OSError):
            fleets.save(path, fleet)
        recovery.add_to_ledger(state, path, fleet, is_kept=False)
        ledger.remove(entry)
        raise
    ledger.remove(entry)


def _ssh_key_file(context: Context) -> str | None:
    """Return the private key's file: ssh.identity, or one that is named after the key pair."""
    settings = context.settings
    if given := settings.ssh.identity:
        if not Path(given).is_file():
            raise UsageError(f"ssh's file {given} does not exist")
        return given
    places = [Path.home() / name.format(settings.ec2.keypair) for name in _KEY_FILES]
    if found := next((str(path) for path in places if path.is_file()), None):
        return found
    context.console.warn(f"{places[0]} does not exist, so ssh's agent or config must have that key")
    return None


def _host_settings(context: Context, fleet: Fleet, identity: str | None) -> dict[str, Any]:
    """Return the settings for tasks that run on the fleet.

    The fleet has its own known_hosts file, because other machines have had its addresses before.
    """
    settings, path = context.settings, fleets.fleet_file(context.settings)
    image = settings.ec2.known_images.get(settings.ec2.label)
    known_hosts = f"UserKnownHostsFile={in_config(known_hosts_file(path, fleet).absolute())}"
    ssh = {
        "user": settings.ssh.user or (image.user if image else "ec2-user"),
        "options": [*settings.ssh.options, known_hosts],
        "trust_new": True,
        "disposable": True,
        **({"identity": identity} if identity else {}),
    }
    target = {name: getattr(settings.ec2, name) for name in ("label", "arch", "gdr")}
    return {"provider": selected_provider(settings).label, "ssh": ssh, "ec2": target}
