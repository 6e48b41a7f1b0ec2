"""Finds out whether what a task tests is instrumented, proves it, and prepares the run for it."""

from __future__ import annotations

import mmap
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.builds.cache import BUILDS, CacheEntry
from fabci.config.instrumentation import INSTRUMENTED, Instrumentation
from fabci.context.context import Context
from fabci.execution.files import is_elf
from fabci.execution.host import Host, on_each
from fabci.model.commands import Command
from fabci.model.errors import FabciError, InfrastructureError, UsageError

if TYPE_CHECKING:
    from fabci.builds.builder import BuildResult

_SANITIZED = [mode for mode, tool in INSTRUMENTED.items() if not tool.counts]
_START_OF_FILE = 64 << 20
"""The names of an ELF file's dynamic symbols come before its code, and so within this size."""
_SUPPRESSIONS_IN = (".", "contrib")
_NO_SUCH_FILE = "/dev/null/fabci"
_LACKS_OTHER_LIBRARY = re.compile(r"error while loading shared libraries: (?!\S*san[.-])")


def note_build(context: Context, build: BuildResult, *, is_given: bool = False) -> None:
    """Prepare the task's suites for a build that they use. For a plain build this does nothing.

    Raise if the build lacks the instrumentation of its mode. One that the user has given must also
    have that of the settings' mode.
    """
    wanted = context.settings.mode if is_given and context.settings.mode in INSTRUMENTED else None
    if context.dry_run:
        return
    mode = build.properties.get("mode")
    if not mode and (files := _main_files(context, build)):
        mode = next(
            (one for one in _SANITIZED if all(is_instrumented(f, one) for f in files)), None
        )
    if wanted and wanted != mode:
        raise UsageError(_mismatch(context, build, wanted))
    if mode not in INSTRUMENTED:
        return
    assert mode
    programs = _instrumented_files(context, build, mode)
    tool, state = INSTRUMENTED[mode], context.supervisor.instrumented
    if tool.variable and mode not in state.modes and (program := _first_program(programs)):
        on_each(dict.fromkeys(context.hosts), lambda h: _prove_loaded(h, tool, program, build))
    state.modes.add(mode)
    for one in (build, *_needs(context, build)):
        if one.entry and one.properties.get("mode") == mode:
            _note_entry(context, one, one.entry, tool)


def note_commands(context: Context, commands: Iterable[Command]) -> None:
    """Prepare the task's suites for the user's own commands.

    Those may name files of fabci's builds, or programs that were built with a sanitizer elsewhere.
    """
    settings, state = context.settings, context.supervisor.instrumented
    if context.dry_run:
        return
    in_cache = re.compile(re.escape(str(Path(settings.cache, BUILDS))) + r"/[\w.+@=-]+")
    entries: dict[str, None] = {}
    for command in commands:
        programs = list(_programs_in(command))
        words = " ".join(filter(None, [*map(str, programs), *command.argv, *command.env.values()]))
        entries |= dict.fromkeys(in_cache.findall(words))
        elsewhere = [program for program in programs if not in_cache.match(str(program))]
        state.modes.update(
            mode
            for mode in _SANITIZED
            for program in elsewhere
            if is_instrumented(program, mode, or_only_linked=True)
        )
        if settings.mode in _SANITIZED and not all(map(is_elf, programs)):
            state.modes.add(settings.mode)  # what a script starts cannot be seen
    for entry in map(CacheEntry, map(Path, entries)):
        if (manifest := entry.manifest()) and manifest.properties.get("mode") in INSTRUMENTED:
            build = _build_at(context, entry.prefix)
            context.hosts.provide(build.prefix)
            note_build(context, build)
    if settings.mode in INSTRUMENTED and settings.mode not in state.modes:
        context.console.warn(
            f"the mode is {settings.mode}, but the command names no program or build that has "
            f"{INSTRUMENTED[settings.mode].tool}. It runs as a plain test"
        )


def use_suppressions(context: Context, source: Path) -> None:
    """Give the sanitizers that are in use the suppressions of a source tree, if it has any."""
    state = context.supervisor.instrumented
    for mode in state.modes:
        for variable, name in INSTRUMENTED[mode].suppressions.items():
            files = filter(Path.is_file, (source / below / name for below in _SUPPRESSIONS_IN))
            if variable not in state.suppressions and (file := next(files, None)):
                context.hosts.provide(file)
                state.suppressions[variable] = file


def _programs_in(command: Command) -> Iterator[Path]:
    """Yield the programs that a command names. The first may only start another, as mpirun does."""
    first, *arguments = command.argv
    for word in (first if "/" in first else shutil.which(first) or first, *arguments):
        path = Path(command.cwd or "", word)
        if os.access(path, os.X_OK) and path.is_file():
            yield path.resolve()


def _needs(context: Context, build: BuildResult) -> Iterator[BuildResult]:
    prefixes = build.configuration.needs.values() if build.configuration else ()
    return (_build_at(context, prefix) for prefix in prefixes)


def _build_at(context: Context, prefix: Path) -> BuildResult:
    from fabci.builds.builder import build_at  # slow to import, and most commands name no build

    return build_at(context, prefix)


def _note_entry(
    context: Context, build: BuildResult, entry: CacheEntry, tool: Instrumentation
) -> None:
    use_suppressions(context, entry.source)
    if tool.counts:
        from fabci.builds.gcov_counts import collect_when_task_ends

        collect_when_task_ends(context, entry, build.properties)


def _mismatch(context: Context, build: BuildResult, wanted: str) -> str:
    prefix, tool = build.properties.get("prefix", build.prefix), INSTRUMENTED[wanted].tool
    if mode := build.properties.get("mode"):
        cause = f"was built in mode {mode}"
    elif INSTRUMENTED[wanted].counts:
        cause = "is not a build in fabci's cache, which has the notes that gcov needs"
    else:
        plain = [file for file in _main_files(context, build) if not is_instrumented(file, wanted)]
        cause = f"has no {tool}" + (f" in {plain[0].relative_to(build.prefix)}" if plain else "")
    return (
        f"the mode is {wanted}, but the prefix {prefix} {cause}. Leave out the prefix or the mode"
    )


def _main_files(context: Context, build: BuildResult) -> list[Path]:
    """Return the ELF files that the recipe says it creates, and the libraries that it tests."""
    recipe = context.settings.recipes.get(build.properties.get("project", context.settings.project))
    files = [build.prefix / name for name in (recipe.creates if recipe else ())]
    for library in ("libfabric.so.1", "libucs.so.0"):
        files += build.prefix.glob(f"lib*/{library}")
    return list(filter(is_elf, files))


def _instrumented_files(context: Context, build: BuildResult, mode: str) -> list[Path]:
    """Return files that show the instrumentation. Raise if the build has ignored its flags."""
    if files := _main_files(context, build):
        plain = [file for file in files if not is_instrumented(file, mode)]
    else:  # other files may be copies that the build has not compiled
        installed = sorted(filter(is_elf, build.prefix.rglob("*")))
        files = [file for file in installed if is_instrumented(file, mode)]
        plain = [] if files else installed
    if plain:
        raise FabciError(
            f"{plain[0]} has no {INSTRUMENTED[mode].tool}, although it was built in mode {mode}. "
            "Its recipe must not replace CC, CXX or LDFLAGS, which carry the flags"
        )
    return files


def is_instrumented(path: Path, mode: str, *, or_only_linked: bool = False) -> bool:
    """Tell whether a program or a library was built with the instrumentation of a mode.

    A program that was only linked with a sanitizer has its runtime, but no checks in its code.
    """
    tool = INSTRUMENTED[mode]
    if not is_elf(path):
        return False
    with path.open("rb") as file:
        with mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
            end = len(data) if tool.counts else _START_OF_FILE
            is_named = data.find(tool.mark.encode() + b"\0", 0, end) >= 0
        if tool.counts or not is_named:
            return is_named
        from elftools.elf.elffile import ELFFile  # slow to import
        from elftools.elf.sections import SymbolTableSection

        # A weak reference only lets a plain program ask whether it runs under a sanitizer.
        table = ELFFile(file).get_section_by_name(".dynsym")
        if not isinstance(table, SymbolTableSection):
            return False
        strong = {
            one.name for one in table.iter_symbols() if one["st_info"]["bind"] == "STB_GLOBAL"
        }
        prefix = tool.mark.removesuffix("init")
        # clang links the whole runtime in, so its programs always have the other names too.
        others = [name for name in strong - {tool.mark} if name.startswith(prefix)]
        return tool.mark in strong and (or_only_linked or bool(others))


def _first_program(files: Sequence[Path]) -> Path | None:
    return next((f for f in files if ".so" not in f.name and os.access(f, os.X_OK)), None)


def _prove_loaded(host: Host, tool: Instrumentation, program: Path, build: BuildResult) -> None:
    """Start a program with an option that makes the sanitizer end it before main()."""
    assert tool.variable
    search = [*map(str, build.prefix.glob("lib*")), os.environ.get("LD_LIBRARY_PATH")]
    env = {
        tool.variable: f"suppressions={_NO_SUCH_FILE}",
        "LD_LIBRARY_PATH": ":".join(filter(None, search)),
        "LD_PRELOAD": None,
    }
    said = host.check_output("sh", "-c", '"$0" 2>&1; true', program, env=env) or ""
    # Without an MPI's library, say, it cannot start here. Its suite will give it the path.
    if not (tool.tool in said and _NO_SUCH_FILE in said) and not _LACKS_OTHER_LIBRARY.search(said):
        raise InfrastructureError(
            f"{tool.tool} does not start in {host.label(str(program))}: "
            f"{' '.join(said.split())[:500] or 'it printed nothing'}"
        )
