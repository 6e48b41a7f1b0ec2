"""The check `abi`: compares the shared libraries of two installations with libabigail's abidiff."""

import filecmp
import functools
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from msgspec.structs import replace

from fabci.builds.builder import BuildResult
from fabci.builds.steps import BuildStep
from fabci.config.references import compiler_for
from fabci.context.context import Context
from fabci.execution.files import is_elf
from fabci.execution.short_commands import check_output
from fabci.model.commands import Command
from fabci.model.errors import FabciError
from fabci.model.results import Case, Outcome, SourceLocation
from fabci.suites.build_checks.compiler_warnings import log_lines
from fabci.suites.build_checks.recording import BuildFinding, CheckRecorder

ABI_TOOLS = ("abigail-tools", "binutils")
_OPTIONS = (
    "--no-default-suppression",  # a file in the home directory must not hide a change
    "--no-added-syms",
    "--leaf-changes-only",  # a changed type is reported once, and not for each function
)
_FOUND_BY_ABIDIFF = (".h", ".hpp", ".hxx")
"""The only headers that abidiff takes from a directory."""
_PLACE = r"(?: at (?P<file>[^\s']+):(?P<line>\d+):\d+)?"
_CHANGES = (
    (re.compile(r"  \[D\] '?(?P<what>[^']+)'?(?: +\{.*\}|,? aliases .*)?"), "was removed"),
    (re.compile(rf"  \[C\] '(?P<what>[^']+)'(?: was changed to '[^']+')?{_PLACE}.*"), "changed"),
    (re.compile(rf"'(?P<what>[^']+?){_PLACE}' changed:"), "changed"),
    (re.compile(r"(?P<what>SONAME|architecture) changed from .*"), "changed"),
)
_COUNT = re.compile(r"Leaf changes summary: (\d+) artifact")


def with_debug_information(context: Context) -> Context:
    """Return a context whose builds have -g. Setting CFLAGS would drop the project's own."""
    settings = context.settings
    compiler = compiler_for(settings.compiler, settings.compilers)
    env = {**os.environ, **compiler.env, **settings.recipes[settings.project].env}
    flags = {**env, **settings.build.env}.get("CPPFLAGS", "")
    changed = {**settings.build.env, "CPPFLAGS": f"{flags} -g".strip()}
    return context.with_settings(build=replace(settings.build, env=changed))


def check_abi(
    context: Context,
    commands: CheckRecorder,
    old: BuildResult,
    new: BuildResult,
    suppressions: Sequence[Path],
) -> None:
    """Fail a case for each function, variable or type of `old` that `new` removes or changes."""
    if context.dry_run:
        before, after = ({"libNAME.so": one.prefix / "lib/libNAME.so"} for one in (old, new))
    else:
        before, after = _libraries(old.prefix), _libraries(new.prefix)
    if not before:
        raise FabciError(f"{old.prefix} has no shared library to compare with")
    options = [*_OPTIONS, *(word for one in suppressions for word in ("--suppressions", str(one)))]
    if context.dry_run or all((one.prefix / "include").is_dir() for one in (old, new)):
        options += [*_header_options(old.prefix, 1), *_header_options(new.prefix, 2)]
    for name in sorted(before.keys() | after.keys()):
        if name not in after:
            commands.add_findings([BuildFinding(f"{name}: the library", "it is not installed")])
        elif name not in before:
            commands.add(Case(name, Outcome.SKIPPED, "it is new, so nothing depends on it yet"))
        elif bare := [one for one in (before[name], after[name]) if _lacks_types(context, one)]:
            reason = f"{bare[0]} has no debug information, so its types cannot be compared"
            commands.add(Case(name, Outcome.ERROR, reason))
        else:
            argv = ["abidiff", *options, str(before[name]), str(after[name])]
            commands.run(
                BuildStep(name, Command(argv, {"LC_ALL": "C"}, Path("/"))),
                functools.partial(_changes, name, new),
                reports_all=functools.partial(_is_understood, name, new),
            )


def _header_options(prefix: Path, side: int) -> Iterator[str]:
    """Yield the options that name the installed headers. The types of other files are private."""
    yield from (f"--headers-dir{side}", str(prefix / "include"))
    for path in sorted((prefix / "include").rglob("*")):
        if path.is_file() and path.suffix not in _FOUND_BY_ABIDIFF:
            yield from (f"--header-file{side}", path.name)  # It matches no installed path.


def _libraries(prefix: Path) -> dict[str, Path]:
    """Return the libraries that programs link to, each by the shortest of its links' names.

    Plug-ins in subdirectories are left out, since they are replaced together with their library.
    """
    names: dict[Path, str] = {}
    for path in sorted(prefix.glob("lib*/lib*.so*"), key=lambda path: len(path.name)):
        if path.parent.name != "libexec" and is_elf(path):
            names.setdefault(path.resolve(), f"{path.name.partition('.so')[0]}.so")
    return {name: path for path, name in names.items()}


def _lacks_types(context: Context, library: Path) -> bool:
    """Tell whether a library has no debug information.

    abidiff then compares only symbols, and version 2.2 passes that even with --fail-no-debug-info.
    """
    if context.dry_run:
        return False
    return "debug_info" not in (check_output("readelf", "--sections", "--wide", library) or "")


def _changes(library: str, new: BuildResult, log: Path) -> Iterator[BuildFinding]:
    """Yield the changes in a report. Each is a line, and the lines that are indented below it."""
    lines = log_lines(log)
    for number, line in enumerate(lines):
        for pattern, verb in _CHANGES:
            if not (found := pattern.fullmatch(line.rstrip())):
                continue
            indent, end = line.removesuffix(line.lstrip()) + "  ", number + 1
            while end < len(lines) and lines[end].startswith(indent):
                end += 1
            below = [one.strip().rstrip(":") for one in lines[number + 1 : end]]
            what, place = found["what"].strip(), {"file": "", "line": "", **found.groupdict()}
            facts = "; ".join([one for one in below if "hasn't changed" not in one][:3])
            message = f"it {verb}: {facts}" if facts else f"it {verb}"
            message = line if what in ("SONAME", "architecture") else message
            location = _location(new, what, place["file"], int(place["line"] or 0))
            yield BuildFinding(
                f"{library}: {what}", message, location, "\n".join(lines[number:end])
            )
            break


def _is_understood(library: str, new: BuildResult, log: Path) -> bool:
    """Tell whether each change that abidiff has counted is among the findings."""
    counted = _COUNT.search("\n".join(log_lines(log)))
    return bool(counted and len(list(_changes(library, new, log))) >= max(int(counted[1]), 1))


def _location(new: BuildResult, what: str, name: str, line: int) -> SourceLocation | None:
    """Return where something is in the new source. For a type, abidiff gives the old line."""
    if not (file := _source_file(new, name)) or not new.entry:
        return None
    if kind := re.fullmatch(r"(?:struct|union|enum|class) (\w+)", what):
        text = (new.entry.source / file).read_text("utf-8", "replace")
        if found := re.search(rf"\b{what}\s*\{{|\}}\s*{kind[1]}\s*;", text):
            line = text.count("\n", 0, found.start()) + 1
    return SourceLocation(file, line)


def _source_file(build: BuildResult, name: str) -> str | None:
    """Return the path in the source of a file that abidiff names without its directory."""
    if not name or not build.entry:
        return None
    found = _files_by_name(build.entry.source).get(Path(name).name, [])
    if len(found) > 1:
        installed = _files_by_name(build.prefix / "include").get(Path(name).name, [])
        found = [one for one in found if any(filecmp.cmp(one, header) for header in installed)]
    return str(found[0].relative_to(build.entry.source)) if len(found) == 1 else None


@functools.lru_cache(maxsize=2)
def _files_by_name(directory: Path) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    for path in directory.rglob("*"):
        if path.is_file():
            files.setdefault(path.name, []).append(path)
    return files
