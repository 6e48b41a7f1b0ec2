"""The instances and the placement group of an output directory, as its tasks know them."""

import contextlib
import time
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from fabci.cloud.api import Aws, AwsTimeouts, Clock
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.execution.cleanup import local_time
from fabci.execution.files import replace_atomically
from fabci.execution.locks import FileLock
from fabci.execution.signals import POLL
from fabci.model.errors import HostError, UsageError
from fabci.reports.directory import FLEET

VERSION = 1


class Fleet(Struct, omit_defaults=True):
    """Each thing is written here before EC2 is asked for it, and stays until it is seen gone."""

    version: int
    id: str
    """The value of the run tag."""
    region: str
    endpoint: str
    patience: AwsTimeouts
    expires: float
    began: float = 0.0
    """When the last task that made something of it did so."""
    security_group: str = ""
    group: str = ""
    is_group_made: bool = False
    instances: dict[str, str] = {}
    """Their private addresses by id, in the order of launch. Empty while one is not known."""
    asked: float = 0.0
    """When EC2 was last asked to make something."""
    is_unsure: bool = False
    """That request has no answer, so there may be more than is listed."""
    is_ready: bool = False
    """All instances that were asked for have run, and none is known to have gone."""
    settings: dict[str, Any] = {}
    """For tasks on its instances, in the shape of fabci.toml."""

    @property
    def is_empty(self) -> bool:
        return not (self.instances or self.group or self.is_unsure)

    def connect(self, clock: Clock) -> Aws:
        return Aws(self.region, self.patience, clock, self.endpoint)


class _FleetVersion(Struct):
    version: int


def fleet_file(settings: Settings) -> Path:
    return Path(settings.ec2.fleet or settings.out, FLEET)


def load(path: Path) -> Fleet | None:
    try:
        data = path.read_bytes()
        if (version := msgspec.json.decode(data, type=_FleetVersion).version) > VERSION:
            raise UsageError(f"{path} has format version {version}: upgrade fabci")
        return msgspec.json.decode(data, type=Fleet)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(
            f"{path} is damaged ({error}). `cleanup` removes its instances when they expire"
        ) from None


def save(path: Path, fleet: Fleet) -> None:
    replace_atomically(path, msgspec.json.encode(fleet), durable=True)


@contextlib.contextmanager
def locked(path: Path, clock: Clock) -> Iterator[None]:
    """One task at a time changes a fleet. A directory that is gone or read-only has no lock."""
    with contextlib.ExitStack() as held:
        with contextlib.suppress(OSError):
            if path.parent.is_dir():
                lock = held.enter_context(FileLock(path.with_suffix(".lock")))
                while not lock.acquire(wait=False):
                    clock.sleep(POLL)
        yield


def host_settings(
    path: Path, named: Collection[str] | None, *, is_required: bool
) -> tuple[list[str], dict[str, Any]] | None:
    """The hosts, and the settings that go with them. None if other hosts are `named`.

    Raises HostError where they are gone: their addresses may be someone else's by now, and to
    test this machine in their place would be no test of them.
    """
    fleet, where = load(path), path.parents[1]
    addresses = list(fleet.instances.values()) if fleet else []
    if named is not None and not (named and set(named) <= set(addresses)):
        return None
    if not fleet or not fleet.settings:
        if is_required:
            raise HostError(f"{where} has no instances to run on")
        return None
    if time.time() >= fleet.expires:
        raise HostError(
            f"the instances of {where} expired at {local_time(fleet.expires)}. "
            "`on-exit` forgets them"
        )
    if not fleet.is_ready:
        raise HostError(
            f"the instances of {where} are not all there: their launch failed, or they were "
            "removed. `on-exit` forgets them"
        )
    return addresses, fleet.settings


def add_host_settings(context: Context, layer: Mapping[str, Any]) -> None:
    """Leave settings for later tasks, if this one's hosts are the instances."""
    path = fleet_file(context.settings)
    with locked(path, Clock(context.signals.check)):
        if (fleet := load(path)) and set(context.hosts.names) <= set(fleet.instances.values()):
            fleet.settings |= layer
            save(path, fleet)


def connect(
    context: Context, clock: Clock, fleet: Fleet | None = None, ids: Collection[str] = ()
) -> Aws:
    """Where the fleet is, unless `ids` are not its own. Otherwise where the settings say."""
    options = context.settings.ec2
    if fleet and set(ids) <= set(fleet.instances):
        return fleet.connect(clock)
    patience = AwsTimeouts(options.outage, options.consistency, options.shutdown_timeout)
    return Aws(options.region, patience, clock)


def calm_clock(context: Context) -> Clock:
    """For removing things, which only a second signal ends."""
    signals = context.signals
    return Clock(lambda: signals.check() if signals.repeated else None)


def known_hosts_of(path: Path, fleet: Fleet) -> Path:
    return path.with_name(f"known_hosts-{fleet.id}")
