"""How a task gets at AWS."""

from collections.abc import Collection
from pathlib import Path

from fabci.cloud.api import Aws, AwsTimeouts, Clock
from fabci.cloud.fleet import Fleet
from fabci.context.context import Context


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
