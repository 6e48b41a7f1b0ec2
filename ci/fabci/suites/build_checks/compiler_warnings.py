"""The check `warnings`, and the reader of a compiler's messages that the other checks use too."""

import dataclasses
import functools
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from fabci.builds.steps import BuildStep, StepKind
from fabci.execution.short_commands import environment_with
from fabci.model.errors import FabciError
from fabci.model.results import SourceLocation
from fabci.model.text import printable
from fabci.suites.build_checks.recording import BuildFinding, CheckRecorder
from fabci.suites.build_checks.scratch_build import READABLE_MAKE, ScratchBuild, with_env

_ENTERING = re.compile(r"^\S*make(?:\[\d+\])?: Entering directory [`'](.*)'$")
_KIND = r"(?P<kind>warning|error|fatal error)"
_MESSAGES = (
    # make, the linker and libtool print warnings too, but without a column or an option.
    re.compile(rf"(?P<file>[^\s:][^:]*):(?P<line>\d+):\d+: {_KIND}: (?P<text>.*)"),
    re.compile(rf"(?P<file>[^\s:][^:]*):(?P<line>\d+): {_KIND}: (?P<text>.* \[-W\S+\])"),
    # gcc gives neither for a macro that is defined twice.
    re.compile(rf"(?P<file>[^\s:][^:]*):(?P<line>\d+): {_KIND}: (?P<text>\S+ redefined)"),
    # Intel's classic compilers and nvcc.
    re.compile(rf"(?P<file>[^\s:(][^:(]*)\((?P<line>\d+)\): {_KIND}(?: #[\w-]+)?: (?P<text>.*)"),
    # About the command line, or about code that has no line after inlining.
    re.compile(
        rf"(?P<tool>cc1\w*|lto1|<command.line>|clang[\w+-]*): {_KIND}: "
        r"(?!linker command)(?P<text>.*)"
    ),
    # clang names neither a file nor itself for an unknown option.
    re.compile(rf"(?P<tool>){_KIND}: (?P<text>.* \[-W\S+\])"),
)
_OPTION = re.compile(r" \[(?:-Werror[=,](?:-W)?|-W)([\w+#-]+)=?\d*\]$")
_GOES_WITH_IT = re.compile(r"\s|.*: note: ")
_MOST_DETAILS = 30


def check_warnings(commands: CheckRecorder, build: ScratchBuild) -> None:
    """Build everything with -Wall, and fail a case for each warning.

    -Werror is not added. It would stop make at the first directory that has a warning, and change
    what configure detects.
    """
    for step in map(_with_all_warnings, build.steps()):
        if step.name == "configure":
            commands.prepare(step, build.ignored_options, reads_a_pass=True)
            continue
        if step.kind is not StepKind.MAKE:
            commands.prepare(step)
            continue
        assert step.command.cwd
        read = functools.partial(compiler_messages, build, step.command.cwd, with_warnings=True)
        step = with_env(step, {"MAKEFLAGS": f"--keep-going {READABLE_MAKE}"})
        commands.require(step, read, reads_a_pass=True)
    if not build.context.dry_run and not any(build.entry.tree.rglob("*.o")):
        raise FabciError("make compiled nothing, so no warning could have been found")


def _with_all_warnings(step: BuildStep) -> BuildStep:
    """Make -Wall part of the compilers, so that a project can still turn single warnings off.

    A compiler that is an argument, as in `configure CC=clang`, overrides the variable. A
    configure that sets the compiler itself, as to `mpicc`, still gets -Wall from CPPFLAGS.
    """
    argv = [f"{one} -Wall" if re.match(r"(CC|CXX)=.", one) else one for one in step.command.argv]
    if step.name == "configure":
        argv = [re.sub(r"^CPPFLAGS=", "CPPFLAGS=-Wall ", one) for one in argv]
        flags = environment_with(step.command.env).get("CPPFLAGS", "")
        step = with_env(step, {"CPPFLAGS": f"-Wall {flags}".strip()})
    step = dataclasses.replace(step, command=dataclasses.replace(step.command, argv=argv))
    compilers = {name: step.command.env.get(name) for name in ("CC", "CXX")}
    return with_env(step, {name: f"{one} -Wall" for name, one in compilers.items() if one})


def compiler_messages(
    build: ScratchBuild, directory: Path, log: Path, *, with_warnings: bool = False
) -> Iterator[BuildFinding]:
    """Yield the compilers' errors in the log of a make that was started in `directory`."""
    lines = log_lines(log)
    for number, line in enumerate(lines):
        if entered := _ENTERING.match(line):
            directory = Path(entered[1])
        if "warning" not in line and "error" not in line:
            continue
        found = next(filter(None, (pattern.fullmatch(line) for pattern in _MESSAGES)), None)
        if not found or (found["kind"] == "warning" and not with_warnings):
            continue
        option = _OPTION.search(found["text"])
        what = f"-W{option[1]}" if option else found["kind"].removeprefix("fatal ")
        following = lines[number + 1 : number + _MOST_DETAILS]
        details = "\n".join([line, *itertools.takewhile(_GOES_WITH_IT.match, following)])
        if "tool" in found.re.groupindex:
            yield BuildFinding(
                f"{found['tool'] or 'compiler'} {what}", found["text"], None, details
            )
            continue
        path = directory / found["file"]
        file, name = build.source_file(path), f"{build.short_name(path)}:{found['line']} {what}"
        location = SourceLocation(file, int(found["line"])) if file else None
        yield BuildFinding(name, found["text"], location, details)


def log_lines(log: Path) -> list[str]:
    return printable(log.read_text("utf-8", "replace")).splitlines()
