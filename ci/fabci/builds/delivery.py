"""Gets a build to the run's hosts: by a shared file system, by copying, or by building."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from fabci.builds.build_hosts import RemoteBuildHost
from fabci.builds.builder import BuildResult, build_at, build_project
from fabci.builds.container_builds import local_build_host
from fabci.builds.under_test import note_build
from fabci.context.context import Context
from fabci.model.errors import MissingInput


def build_for_hosts(
    context: Context,
    project: str,
    given: Mapping[str, BuildResult] | None = None,
    *,
    on_hosts: bool = False,
    known_as: str = "",
) -> BuildResult:
    """Build a project once for each platform among the hosts.

    Commands name the prefix of the returned build, and each host gets its own in its place. `given`
    replaces projects that this one needs. `on_hosts` builds remotely even for the local platform,
    for a compiler that only the hosts have. `known_as` is as in `build_project`.
    """
    hosts, here = context.hosts, context.hosts.local.facts.platform
    if context.dry_run or not hosts.names:
        build = build_project(context, project, given=given, known_as=known_as)
        note_build(context, build)
        return build
    builds = {}
    for platform, host in {host.facts.platform: host for host in hosts.remote}.items():
        build_host = (
            local_build_host(context)
            if platform == here and not on_hosts
            else RemoteBuildHost(context, host)
        )
        builds[platform] = build_project(context, project, build_host, given, known_as=known_as)
    prefixes = {platform: build.prefix for platform, build in builds.items()}
    first = builds.get(here) or next(iter(builds.values()))
    hosts.provide(first.prefix, builds=prefixes)
    for build in (first, *(other for other in builds.values() if other is not first)):
        note_build(context, build)
    return dataclasses.replace(first, by_platform=prefixes)


def prefix_for_hosts(
    context: Context, prefix: Path, *, exact: bool = True, is_under_test: bool = True
) -> BuildResult:
    """Make an installation that the user names available to the hosts.

    If only the hosts have it, a copy is fetched from the first, so that it can be inspected here.
    In an instrumented mode, one that `is_under_test` must have that instrumentation.
    """
    build = _deliver(context, prefix, exact=exact)
    note_build(context, build, is_given=is_under_test)
    return build


def _deliver(context: Context, prefix: Path, *, exact: bool) -> BuildResult:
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
