"""Which fabtests run with which libfabric, and the proof that they load that one.

Usually one prefix holds both. `--libfabric` and `--against` combine the fabtests of one prefix with
the library of another.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from fabci.builds.builder import BuildResult
from fabci.builds.delivery import prefix_for_hosts
from fabci.builds.fabtests_only import build_fabtests, require_library
from fabci.builds.other_versions import (
    at_ref,
    other_version,
    prefix_named_by,
    refuse_same_commit,
    refuse_same_libraries,
    version_label,
)
from fabci.builds.providers import libfabric_project
from fabci.config.instrumentation import INSTRUMENTED
from fabci.context.context import Context
from fabci.execution.files import file_name, last_change
from fabci.execution.host import Host
from fabci.execution.short_commands import check_output
from fabci.model.commands import Command
from fabci.model.errors import FabciError
from fabci.model.text import excerpt, read_text
from fabci.suites import library_under_test
from fabci.suites.fabtests.installation import FabtestsInstallation

SERVER_SIDE, CLIENT_SIDE = "server", "client"
_ABI_VERSION = re.compile(rb"\0(FABRIC_\d+\.\d+)(?=\0)")
_LOADED = re.compile(r"^\s*(?:\S+ => )?(/.*/libfabric\.so[^/]*) \(0x", re.MULTILINE)
_LDD_TIMEOUT = 60.0


@dataclass(frozen=True)
class OtherSide:
    """The side of each test that runs another version of libfabric."""

    version: str
    """A prefix or a git ref, as the user gave it."""
    role: str

    @property
    def name_parts(self) -> list[str]:
        return [version_label(self.version), "as", self.role]


@dataclass(frozen=True)
class Combination:
    """The fabtests of one suite, and the libfabric that each side of a test loads."""

    build: BuildResult
    """The build under test, which the report describes."""
    fabtests: BuildResult
    server: BuildResult
    """Tests of one process count as servers."""
    client: BuildResult

    def installation(self, library: BuildResult) -> FabtestsInstallation:
        source = self.fabtests.entry.source if self.fabtests.entry else None
        return FabtestsInstallation(self.fabtests.prefix, library.prefix, source)

    @property
    def builds(self) -> list[BuildResult]:
        return [self.fabtests, self.server, self.client]

    @property
    def is_mixed(self) -> bool:
        """True if a side's library is not the one that was installed with the programs."""
        return {self.server.prefix, self.client.prefix} != {self.fabtests.prefix}

    @property
    def properties(self) -> dict[str, str]:
        """What the report says about libraries that `build` does not describe."""
        if not self.is_mixed:
            return {}
        server, client = (require_library(one.prefix) for one in (self.server, self.client))
        sides = {"server_libfabric": str(server), "client_libfabric": str(client)}
        files = [server.resolve(), client.resolve(), *self.fabtests.prefix.glob("bin/fi_*")]
        return {
            **({"libfabric": str(server)} if server == client else sides),
            "fabtests": str(self.fabtests.prefix),
            "modified": last_change(files),
        }


@dataclass
class Libraries:
    """Gets each build that the suites of one task need, once."""

    context: Context
    _others: dict[str, tuple[BuildResult, BuildResult]] = field(default_factory=dict)

    def combination(self, other_side: OtherSide | None) -> Combination:
        own = self._own
        if not other_side:
            return own
        if other_side.version not in self._others:
            library = self._other_library(other_side.version)
            self._others[other_side.version] = (
                library,
                self._fabtests_for_both(library, other_side.version),
            )
        library, fabtests = self._others[other_side.version]
        if other_side.role == SERVER_SIDE:
            return Combination(own.build, fabtests, library, own.client)
        return Combination(own.build, fabtests, own.server, library)

    @cached_property
    def _own(self) -> Combination:
        context, options = self.context, self.context.settings.fabtests
        if not options.libfabric:
            build = library_under_test.libfabric(context)
            return Combination(build, build, build, build)
        library = prefix_for_hosts(context, Path(options.libfabric))
        require_library(library.prefix)
        if options.prefix:
            build = prefix_for_hosts(context, Path(options.prefix))
        else:
            build = build_fabtests(context, library.prefix)
        return Combination(build, build, library, library)

    def _other_library(self, version: str) -> BuildResult:
        own, project = self._own.server, libfabric_project(self.context.settings)
        refuse_same_commit(self.context, project, version, own.properties)
        other = other_version(self.context, project, version)
        if not only_planned([own, other]):
            refuse_same_libraries(version, _with_providers(own), _with_providers(other))
        return other

    def _fabtests_for_both(self, other: BuildResult, version: str) -> BuildResult:
        """Return the older fabtests that can load both libraries, or else build such fabtests.

        Both sides run the same programs, since the messages that fabtests exchange for their own
        purposes are no stable protocol.
        """
        own = self._own
        if only_planned([own.fabtests, other]):
            return own.fabtests
        libraries = [require_library(own.server.prefix), require_library(other.prefix)]
        is_other_older = _release_of(libraries[1]) < _release_of(libraries[0])
        # A plain program cannot load a library that has a sanitizer.
        mode = own.build.properties.get("mode", self.context.settings.mode)
        for build in (other, own.fabtests) if is_other_older else (own.fabtests, other):
            is_alike = mode not in INSTRUMENTED or build.properties.get("mode", "") == mode
            is_usable = is_alike or build is own.fabtests
            if is_usable and _can_load(FabtestsInstallation(build.prefix), libraries):
                return build
        context, label = self.context.with_settings(mode=mode), version_label(version)
        if not is_other_older:
            return build_fabtests(context, own.server.prefix, known_as=label)
        if not prefix_named_by(version):
            context = at_ref(context, libfabric_project(context.settings), version)
        return build_fabtests(context, other.prefix, known_as=label)


def only_planned(builds: Sequence[BuildResult]) -> list[Path]:
    """Return the prefixes of the builds that do not exist, because this is a dry run."""
    return [one.prefix for one in builds if one.entry and not one.entry.manifest()]


def _with_providers(build: BuildResult) -> list[Path]:
    """Return a build's library, and its loadable providers."""
    library = require_library(build.prefix)
    return [library, *library.parent.glob("libfabric/*.so")]


def _can_load(fabtests: FabtestsInstallation, libraries: Sequence[Path]) -> bool:
    """Tell whether the programs can be made to load each of the libraries.

    An RPATH, which some linkers write in place of a RUNPATH, comes before the library path.
    """
    program = Path(fabtests.program("fi_rdm"))
    if not (fabtests.script.is_file() and program.is_file()):
        return False
    tags = check_output("readelf", "--dynamic", program) or ""
    is_tied = "(RPATH)" in tags and "(RUNPATH)" not in tags
    return not is_tied and all(_abi_versions(program) <= _abi_versions(one) for one in libraries)


def _abi_versions(file: Path) -> set[bytes]:
    """Return the versions of libfabric's ABI that a library offers, or that a program needs."""
    return set(_ABI_VERSION.findall(file.read_bytes()))


def _release_of(library: Path) -> list[int]:
    """Return numbers that grow from release to release.

    The ABI comes first, since a branch keeps a name such as libfabric.so.1.32.0 until its release.
    """
    return [len(_abi_versions(library)), *map(int, re.findall(r"\d+", library.resolve().name))]


def prove_library(
    host: Host, programs: Collection[str], library: Path, env: Mapping[str, str | None], logs: Path
) -> None:
    """Raise unless the host's loader gives each program this libfabric, and no other.

    `env` is the environment of the tests. An RPATH, LD_PRELOAD or static linking can each override
    the library path in it.
    """
    where = f" on {host.name}" if host.name else ""
    checked: set[str] = set()
    for program in programs:
        log = logs / f"{file_name('.'.join(filter(None, [Path(program).name, host.name])))}.log"
        log.parent.mkdir(parents=True, exist_ok=True)
        ended = host.run(Command(["ldd", program], env), log, _LDD_TIMEOUT)
        text = read_text(log)
        if ended.status or "not found" in text or not (loaded := _LOADED.findall(text)):
            raise FabciError(f"{program} cannot load {library}{where}. ldd says:\n{excerpt(log)}")
        for path in set(loaded) - checked:
            if host.check_output("test", path, "-ef", library) is None:
                raise FabciError(
                    f"{program} loads {path}{where}, and not {library}. "
                    "Look for an RPATH in it, or for LD_PRELOAD or LD_LIBRARY_PATH in --env"
                )
            checked.add(path)
