"""Gets a build to the run's hosts: shared, copied, or built there."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from fabci.builds.build_hosts import BuildHost, RemoteBuildHost
from fabci.builds.builder import BuildResult, build_at, build_project
from fabci.context.context import Context
from fabci.model.errors import MissingInput


def build_for_hosts(
    context: Context,
    project: str,
    given: Mapping[str, BuildResult] | None = None,
    *,
    on_hosts: bool = False,
) -> BuildResult:
    """One build per platform. Commands name the first one's prefix, and each host gets its own.

    `given` stands in for projects that this one needs. `on_hosts` is for a compiler that only
    they have.
    """
    hosts, here = context.hosts, context.hosts.local.facts.platform
    if context.dry_run or not hosts.names:
        return build_project(context, project, given=given)
    builds = {}
    for platform, host in {host.facts.platform: host for host in hosts.remote}.items():
        build_host = (
            BuildHost(context)
            if platform == here and not on_hosts
            else RemoteBuildHost(context, host)
        )
        builds[platform] = build_project(context, project, build_host, given)
    prefixes = {platform: build.prefix for platform, build in builds.items()}
    first = builds.get(here) or next(iter(builds.values()))
    hosts.provide(first.prefix, builds=prefixes)
    return dataclasses.replace(first, by_platform=prefixes)


def prefix_for_hosts(context: Context, prefix: Path, *, exact: bool = True) -> BuildResult:
    """An installation that the user names. If only the hosts have it, it is read from the first."""
    hosts = context.hosts
    if prefix.is_dir():
        if not context.dry_run:
            hosts.provide(prefix, exact=exact)
        return build_at(context, prefix)
    if context.dry_run or not hosts.names:
        raise MissingInput(f"the prefix {prefix} is not a directory")
    from fabci.execution.ssh import copies

    for host in hosts.remote:
        if host.check_output("test", "-d", prefix) is None:
            raise MissingInput(f"the prefix {prefix} is not a directory, here or on {host.name}")
    mirror = context.held.enter_context(context.supervisor.scratch()) / prefix.name
    copies.fetch(context.supervisor, hosts.remote[0], prefix, ["."], mirror)
    for host in hosts.remote:
        host.path_map[mirror] = prefix
    return BuildResult(mirror, {"prefix": str(prefix)})
