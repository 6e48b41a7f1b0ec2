"""A fleet: the instances and the placement group of one output directory, stored in fleet.json."""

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
from fabci.execution.files import read_versioned, replace_atomically
from fabci.execution.locks import FileLock
from fabci.execution.signals import POLL
from fabci.model.errors import HostError, UsageError
from fabci.reports.directory import FLEET

VERSION = 1


class Fleet(Struct, omit_defaults=True):
    """The stored state of a fleet.

    Each resource is recorded here before EC2 is asked for it, and stays until it is seen to be
    gone.
    """

    version: int
    id: str
    """The value of the tag fabci:run on its resources."""
    region: str
    endpoint: str
    timeouts: AwsTimeouts = msgspec.field(name="patience")
    """The timeouts for calls about this fleet, also when no settings are at hand."""
    expires: float
    began: float = 0.0
    """When a task last began to create resources for it."""
    security_group: str = ""
    group: str = ""
    """The name of the placement group, from the moment that it is requested."""
    is_group_made: bool = False
    instances: dict[str, str] = {}
    """Private addresses by instance id, in launch order. An address is empty until it is known."""
    asked: float = 0.0
    """When EC2 was last asked to create something."""
    is_unsure: bool = False
    """Whether a launch request got no answer, so that there may be unlisted instances."""
    is_ready: bool = False
    """Whether all requested instances have started, and none is known to have gone since."""
    settings: dict[str, Any] = {}
    """Settings for the tasks that run on its instances, in the shape of fabci.toml."""

    @property
    def is_empty(self) -> bool:
        return not (self.instances or self.group or self.is_unsure)

    def connect(self, clock: Clock) -> Aws:
        return Aws(self.region, self.timeouts, clock, self.endpoint)


def fleet_file(settings: Settings) -> Path:
    return Path(settings.ec2.fleet or settings.out, FLEET)


def load(path: Path) -> Fleet | None:
    """Return the stored fleet, or None if there is none. Raise UsageError if it is unreadable."""
    try:
        return read_versioned(path, Fleet, VERSION)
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
    """Let one task at a time change a fleet. A missing or read-only directory is not locked."""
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
    """Return the fleet's addresses and the settings for them, or None if the fleet does not apply.

    It does not apply if `named` has other hosts. Raise HostError if the instances are gone: their
    addresses may belong to someone else by now, and testing this machine in their place would be a
    false pass.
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
            "Run `on-exit` to clear them"
        )
    if not fleet.is_ready:
        raise HostError(
            f"the instances of {where} are not all there: their launch failed, or they were "
            "removed. Run `on-exit` to clear them"
        )
    return addresses, fleet.settings


def add_host_settings(context: Context, layer: Mapping[str, Any]) -> None:
    """Store settings for later tasks in the fleet, if this task's hosts are its instances."""
    path = fleet_file(context.settings)
    with locked(path, Clock(context.signals.check)):
        if (fleet := load(path)) and set(context.hosts.names) <= set(fleet.instances.values()):
            fleet.settings |= layer
            save(path, fleet)


def connect(
    context: Context, clock: Clock, fleet: Fleet | None = None, ids: Collection[str] = ()
) -> Aws:
    """Connect to the fleet's region if `ids` are all in it, and otherwise to the configured one."""
    options = context.settings.ec2
    if fleet and set(ids) <= set(fleet.instances):
        return fleet.connect(clock)
    timeouts = AwsTimeouts(options.outage, options.consistency, options.shutdown_timeout)
    return Aws(options.region, timeouts, clock)


def teardown_clock(context: Context) -> Clock:
    """Return a clock for removing resources, whose waits only a second signal interrupts."""
    signals = context.signals
    return Clock(lambda: signals.check() if signals.repeated else None)


def known_hosts_file(path: Path, fleet: Fleet) -> Path:
    return path.with_name(f"known_hosts-{fleet.id}")
