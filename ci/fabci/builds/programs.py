"""Makes single programs in a cached build tree, for suites too large to compile up front."""

import os
import time
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from fabci.builds.builder import Build
from fabci.builds.cache import Cache
from fabci.context.context import Context
from fabci.execution.files import file_name
from fabci.execution.machine.cpus import usable_cpus
from fabci.logs.build_log import first_error
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, MissingPart, UsageError
from fabci.model.text import excerpt


def make_programs(
    context: Context, build: Build, programs: Iterable[str], logs: Path
) -> dict[str, str]:
    """Make the programs, given as paths below the build tree, that are not there yet.

    Returns the error of each one that does not compile. The others are made all the same.
    """
    entry, configuration, options = build.entry, build.configuration, context.settings.build
    if not entry or not configuration:
        raise UsageError(f"cannot make programs in {build.prefix}, which this run did not build")
    if not configuration.toolchain.is_local:
        raise MissingPart("programs are made on demand, which a host cannot do. Give --home")
    tree, jobs = configuration.tree(entry), options.jobs or len(usable_cpus())
    env = configuration.environment(entry, jobs, ccache=options.ccache)
    wanted = _missing(tree, programs)
    if context.dry_run:
        for directory, names in wanted.items():
            command = Command(["make", "-k", f"-j{jobs}", *names], env)
            context.console.say(f"cd {tree / directory} && {command}")
    if context.dry_run or not wanted:
        return {}

    logs.mkdir(parents=True, exist_ok=True)
    errors = {}
    cache = Cache(Path(context.settings.cache))
    with cache.filling(
        context, entry.path, f"the programs of {entry.path.name}", "programs"
    ) as lock:
        deadline = time.monotonic() + options.timeout

        def make(directory: PurePosixPath, names: list[str], label: PurePosixPath) -> Path:
            log = logs / f"make-{file_name(str(label))}.log"
            command = Command(["make", "-k", f"-j{jobs}", *names], env, tree / directory)
            with context.console.running(f"make {label}"):
                left = deadline - time.monotonic()
                ended = context.supervisor.run(command, log, left, keep_fds=[lock.fd])
            if ended.stopped:
                raise InfrastructureError(f"make {label} timed out after {options.timeout:g} s")
            if ended.status and "No space left on device" in excerpt(log):
                raise InfrastructureError(f"make {label} ran out of disk space in {tree}")
            return log

        for directory, names in wanted.items():
            make(directory, names, directory)
            for name in names:
                if not os.access(tree / directory / name, os.X_OK):
                    # Once more and alone, since the shared log mixes the errors of all.
                    log = make(directory, [name], directory / name)
                    if not os.access(tree / directory / name, os.X_OK):
                        error = first_error(log)
                        errors[str(directory / name)] = error.line if error else excerpt(log)
    return errors


def _missing(tree: Path, programs: Iterable[str]) -> dict[PurePosixPath, list[str]]:
    """By directory. The linker makes a file executable last, so one that is, is complete."""
    missing: dict[PurePosixPath, list[str]] = {}
    for program in map(PurePosixPath, dict.fromkeys(programs)):
        if not os.access(tree / program, os.X_OK):
            missing.setdefault(program.parent, []).append(program.name)
    return missing
