"""The check `configure`, and `distcheck`, `rpm` and `deb`, which go on to make the tarball."""

import functools
import itertools
import re
import shlex
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabci.builds.steps import BuildStep
from fabci.execution.short_commands import check_output, run_command
from fabci.model.errors import FabciError, MissingPart
from fabci.model.results import Case, Outcome, SourceLocation
from fabci.suites.build_checks.compiler_warnings import compiler_messages, log_lines
from fabci.suites.build_checks.recording import BuildFinding, CheckRecorder, require_tools
from fabci.suites.build_checks.scratch_build import READABLE_MAKE, ScratchBuild

_CHOSEN_BY_DISTCHECK = ("--prefix=", "--libdir=")
_ONE_LINE = (
    (r"\S*make\S*: \*\*\* No rule to make target [`'](?:\.\./)*([^']+)'.*", "missing {}"),
    (r"(?:FAIL|XPASS|ERROR): (\S+)(?: \d+.*)?", "make check: {}"),
    (r"(?:error:| +) ?(?:File|Directory) not found(?: by glob)?: \S*?BUILDROOT(\S+)", "missing {}"),
    (r"dh_install\w*: (?:\w+: )?Cannot find \(any matches for\) \"(.+?)\".*", "missing {}"),
    (r"dh_missing: (?:\w+: )?(.+) exists in \S+ but is not installed.*", "unpackaged {}"),
)
"""Lines that name a problem, each with the name of its case."""
_LISTS = (
    ("files left in build directory after distclean", "left after distclean: {}"),
    ("files left after uninstall", "left after uninstall: {}"),
    ("Installed (but unpackaged) file(s) found", "unpackaged {}"),
)
"""Lines that are followed by a list of files, each with the name of a file's case."""
_LISTED = re.compile(r"\s*(\.?/.*)|\s*\(check DESTDIR support\)")
_BUILD_ROOT = re.compile(r"BUILDROOT/[^/]+\.(?:x86_64|aarch64|ppc64le|s390x|riscv64|noarch)(?=/)")
_IN_SPEC = re.compile(r"error: (?:\S+: ?)?line (\d+): (.*)")
_IN_DEBIAN = re.compile(r"\S+: error: .*?\b(debian/\w+) at line (\d+): (.*)")


def check_configure(commands: CheckRecorder, build: ScratchBuild) -> None:
    """Only configure the source, to see that its options are accepted."""
    commands.run(_up_to_configure(commands, build), build.ignored_options, reads_a_pass=True)


def check_distcheck(commands: CheckRecorder, build: ScratchBuild) -> None:
    """Run `make distcheck`, which configures the tarball with the same flags as the source."""
    flags = [one for one in _configure(commands, build) if not one.startswith(_CHOSEN_BY_DISTCHECK)]
    # Without flags, a value that the project's Makefile gives this variable stays in force.
    again = [f"DISTCHECK_CONFIGURE_FLAGS={shlex.join(flags).replace('$', '$$')}"] if flags else []
    argv = ["make", f"-j{build.jobs}", *again, "distcheck"]
    step = build.step("distcheck", argv, build.entry.tree, MAKEFLAGS=READABLE_MAKE)
    commands.run(step, functools.partial(_problems, build), runs_tests=True)


def check_rpm(commands: CheckRecorder, build: ScratchBuild, arguments: Sequence[str]) -> None:
    """Build the source and binary RPMs of the tree's spec file, and test their installation."""
    require_tools(build.context, "the check rpm", "rpm")
    is_dry, entry, top = build.context.dry_run, build.entry, build.entry.path / "rpm"
    if not is_dry and not any(entry.source.rglob("*.spec*")):
        raise FabciError("the source has no RPM packaging: no file is named *.spec or *.spec.in")
    tarballs, unpacked = _make_dist(commands, build)
    spec = unpacked / "PACKAGE.spec" if is_dry else _spec(unpacked, entry.tree, entry.source)
    for tarball in () if is_dry else tarballs:  # beside any patches that the spec file names
        if not (spec.parent / tarball.name).exists():
            (spec.parent / tarball.name).symlink_to(tarball)
    macros = {
        "_topdir": top,
        "_rpmdir": top / "RPMS",
        "_srcrpmdir": top / "SRPMS",
        "_sourcedir": spec.parent,
        "_tmppath": top / "tmp",
        "_dbpath": top / "database",
        "_smp_mflags": f"-j{build.jobs}",
    }
    defines = [word for name, value in macros.items() for word in ("--define", f"{name} {value}")]
    # BuildRequires names the packages of one distribution, so it is left to configure to object.
    argv = ["rpmbuild", "-ba", "--nodeps", *defines, *arguments, str(spec)]
    read = functools.partial(_problems, build, spec=spec)
    commands.require(build.step("rpmbuild", argv, entry.path), read)
    packages = _packages(commands, build, top / "RPMS", "**/*.rpm")
    commands.keep(top.glob("SRPMS/*.rpm"))
    # On Debian the query makes an empty database in the home directory.
    if is_dry or check_output("rpm", "--query", "rpm", env={"HOME": str(entry.path)}):
        commands.run(build.step("install test", ["rpm", "-U", "--test", *packages], entry.path))
    else:
        commands.add(Case("install test", Outcome.SKIPPED, "RPM does not manage this machine"))


def check_deb(commands: CheckRecorder, build: ScratchBuild) -> None:
    """Build the binary packages of the tree's debian directory, and test their installation."""
    require_tools(build.context, "the check deb", "dpkg-dev", "fakeroot")
    is_dry, entry = build.context.dry_run, build.entry
    if not is_dry and not any(entry.source.glob("debian/control*")):
        raise FabciError("the source has no Debian packaging: it lacks debian/control")
    _, unpacked = _make_dist(commands, build)
    if not is_dry and not (unpacked / "debian").exists():
        for place in (entry.source, entry.tree):  # configure may have filled in some of its files
            if (place / "debian").is_dir():
                shutil.copytree(place / "debian", unpacked / "debian", dirs_exist_ok=True)
    argv = ["dpkg-buildpackage", "-b", "-us", "-uc", f"-J{build.jobs}"]
    step = build.step("dpkg-buildpackage", argv, unpacked)
    if not is_dry:
        env = {**step.command.env, "LC_ALL": "C"}
        # It exits 1 for what is not installed, and with other codes for a broken debian/control.
        if (needs := run_command(["dpkg-checkbuilddeps"], cwd=unpacked, env=env)).status == 1:
            raise MissingPart(needs.stderr.strip())
    commands.require(step, functools.partial(_problems, build))
    packages = _packages(commands, build, unpacked.parent, "*.deb")
    argv = ["apt-get", "install", "--simulate", "--yes", "--allow-downgrades", *packages]
    commands.run(build.step("install test", argv, entry.path))


def _configure(commands: CheckRecorder, build: ScratchBuild) -> Sequence[str]:
    """Configure the source, and return configure's arguments."""
    step = _up_to_configure(commands, build)
    commands.prepare(step, build.ignored_options, reads_a_pass=True)
    return step.command.argv[1:]


def _up_to_configure(commands: CheckRecorder, build: ScratchBuild) -> BuildStep:
    """Run the recipe's steps before its first configure, and return that step."""
    for step in build.steps():
        if step.name == "configure":
            return step
        commands.prepare(step)
    raise AssertionError("an autotools recipe has a step named configure")


def _make_dist(commands: CheckRecorder, build: ScratchBuild) -> tuple[list[Path], Path]:
    """Return the tarballs that `make dist` writes, and a directory with their content."""
    _configure(commands, build)
    tree, place = build.entry.tree, build.entry.path / "dist"
    make = build.step("dist", ["make", f"-j{build.jobs}", "dist"], tree, MAKEFLAGS=READABLE_MAKE)
    commands.prepare(make, functools.partial(_problems, build))
    tarballs = [tree / "PACKAGE.tar.gz"] if build.context.dry_run else _tarballs(tree)
    commands.prepare(
        build.step("unpack", ["tar", "--no-same-owner", "-xf", str(tarballs[0])], place)
    )
    return tarballs, place / tarballs[0].name.rpartition(".tar.")[0]


def _tarballs(tree: Path) -> list[Path]:
    if not (tarballs := sorted(tree.glob("*.tar.*"))):
        raise FabciError("make dist wrote no tarball")
    return tarballs


def _spec(*places: Path) -> Path:
    """Return the spec file that is nearest to the top, from the first place that has any."""
    for place in places:
        if specs := sorted(place.rglob("*.spec"), key=lambda path: (len(path.parts), path)):
            nearest = [one for one in specs if len(one.parts) == len(specs[0].parts)]
            package = places[0].name
            own = [one for one in nearest if package.startswith(f"{one.stem}-")]
            if len(chosen := own or nearest) > 1:
                names = ", ".join(str(one.relative_to(place)) for one in chosen)
                raise FabciError(f"cannot tell which spec file is that of {package}: {names}")
            return chosen[0]
    raise FabciError("the source has no RPM packaging: configure and make dist wrote no *.spec")


def _packages(commands: CheckRecorder, build: ScratchBuild, place: Path, glob: str) -> list[str]:
    """Keep the binary packages with the logs, and return their paths."""
    if build.context.dry_run:
        return [str(place / glob)]
    if not (packages := sorted(place.glob(glob))):
        raise FabciError("the packaging made no binary package")
    commands.keep(packages)
    return list(map(str, packages))


def _problems(build: ScratchBuild, log: Path, spec: Path | None = None) -> Iterator[BuildFinding]:
    """Yield the problems in the log of make, rpmbuild or dpkg-buildpackage."""
    yield from compiler_messages(build, build.entry.tree, log)
    # rpm's messages name a file by its place in the build root, which differs between versions.
    lines = [_BUILD_ROOT.sub("BUILDROOT", line) for line in log_lines(log)]
    for number, line in enumerate(lines):
        for pattern, name in _ONE_LINE:
            if found := re.fullmatch(pattern, line):
                message = re.sub(r"^(error:|\S*make\S*: \*\*\*)?\s*|\S*BUILDROOT", "", line)
                yield BuildFinding(name.format(found[1]), message, None, line)
        for heading, name in _LISTS:
            if line.endswith(f"{heading}:"):
                listed = itertools.takewhile(bool, map(_LISTED.fullmatch, lines[number + 1 :]))
                for file in filter(None, (one and one[1] for one in listed)):
                    file = file.removeprefix("./")
                    yield BuildFinding(name.format(file), heading, None, f"{line}\n{file}")
        if spec and (found := _IN_SPEC.fullmatch(line)):
            yield _in_packaging(build, spec, int(found[1]), found[2], line)
        if found := _IN_DEBIAN.fullmatch(line):
            path = build.entry.source / found[1]
            yield _in_packaging(build, path, int(found[2]), found[3], line)


def _in_packaging(
    build: ScratchBuild, path: Path, line: int, message: str, details: str
) -> BuildFinding:
    """Return a finding in a file of the packaging, or in the template that configure fills in."""
    template = build.source_file(path.with_name(f"{path.name}.in"))
    file = template or build.source_file(path)
    location = SourceLocation(file, line) if file else None
    return BuildFinding(f"{file or path.name}:{line}", message, location, details)
