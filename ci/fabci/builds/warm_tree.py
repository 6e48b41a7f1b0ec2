"""A build tree that is kept for each configuration, so that make redoes only what an edit touches.

Nothing is ever run from it. Each build is copied into a cache entry of its own, which then stays as
it is. Its state file is absent while anything works in it, so a killed build is followed by a cold
one.
"""

import contextlib
import hashlib
import itertools
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import msgspec

from fabci.builds import snapshot
from fabci.builds.cache import BUILDS, WARM_STATE, WARM_TREES, Cache, CacheEntry
from fabci.builds.changes import (
    ColdBuildNeeded,
    Reads,
    assumed_reads,
    check_not_looked_for,
    compiled_unlisted,
    expected_work,
    files_that_list,
    is_code,
    is_compiled,
    is_dependency_file,
    records_reads,
    take_reads,
)
from fabci.builds.dev_packages import packages_have_changed
from fabci.builds.relocation import NotRelocatable, Relocation
from fabci.builds.sources import Source
from fabci.builds.steps import NO_OP_MAKEFILE, BuildConfiguration, BuildStep, StepKind
from fabci.builds.undeclared import included_by_any, is_plain_archive, not_linked_again
from fabci.context.context import Context
from fabci.execution.files import list_tree, remove_tree, replace_atomically
from fabci.execution.short_commands import check_output

_VERSION = 1
_PUBLISHED = ("source", "build", "prefix", "packages.json")


class _State(msgspec.Struct):
    """What a warm tree holds."""

    version: int
    path: str
    """Where the tree was configured."""
    sources: dict[str, str]
    """A digest of each source file."""
    has_access_times: bool
    reads: Reads = msgspec.field(default_factory=Reads)
    pending: list[str] = []
    """The source files that have changed since the last build that succeeded."""
    outdated: dict[str, str] = {}
    """The dependency files that the compiler has yet to write again, each with the cause."""
    built_against: dict[int, str] = {}
    """For each part but the first, a digest of what the earlier ones had installed."""
    installed: dict[int, list[str]] = {}
    """What each part installed."""
    deferred: set[str] = set()
    """What was made on demand. It may be outdated, so entries do not get it unasked."""
    entry: str = ""
    """The name of the entry that was copied from the tree last."""
    edited: set[str] = set()
    """The files of that entry in which the tree's path was replaced."""


@contextlib.contextmanager
def lock_warm_tree(
    context: Context, entry: CacheEntry, configuration: BuildConfiguration
) -> Iterator["WarmTree"]:
    """Lock the configuration's first tree that is free. A build starts another rather than wait."""
    cache, label = Cache(entry.path.parents[1]), entry.path.name.rpartition("-")[0]
    for number in itertools.count():
        key = configuration.key(f"warm tree {number} of user {os.getuid()}")
        with cache.lock_if_free(path := cache.root / WARM_TREES / f"{label}-{key}") as lock:
            if lock:
                yield WarmTree(context, CacheEntry(path), configuration, lock.fd)
                return


class WarmTree:
    """A locked warm tree. Call `update` or `reset`, run the `steps`, and then `publish`."""

    def __init__(
        self, context: Context, place: CacheEntry, configuration: BuildConfiguration, lock_fd: int
    ) -> None:
        self.place, self.lock_fd = place, lock_fd
        self._context, self._configuration = context, configuration
        self._state_file = place.path / WARM_STATE
        self._refusal = place.path / "not-relocatable"
        self._last_prefix = place.path / "last-prefix"
        self._state = _State(_VERSION, str(place.path), {}, False)
        self._to_be_read: set[str] = set()
        self._read_by_make: set[str] = set()
        self._not_read_before: set[str] = set()
        """The changed files that make had not read in any earlier build."""
        self._is_all_declared = True
        """True for the usual edit, of C files that Automake tracks. That saves a slow search."""
        self._began = 0
        """The file system's time at the start, in ns. It is later than that of any older file."""
        self.is_cold = True
        self.has_configured = False

    @property
    def refusal(self) -> str:
        """The installed file that could not be moved."""
        return self._refusal.read_text().strip()

    @property
    def is_relocatable(self) -> bool:
        """False if a build of this configuration has to be made in its entry."""
        return not self._refusal.exists()

    def reset(self, source: Source) -> None:
        """Empty the tree, and put the source in it."""
        self.discard()
        self.place.path.mkdir()
        source.unpack(self.place.source)
        digests = source.files.digests if source.files else snapshot.digests(self.place.source)
        self._began = self._now()
        self._state = _State(
            _VERSION, str(self.place.path), dict(digests), records_reads(self._clock)
        )
        self._to_be_read, self.is_cold = set(), True
        self._take_reads()

    def update(self, source: Source) -> None:
        """Carry the changed files into the tree, or raise ColdBuildNeeded."""
        self._open()
        if packages_have_changed(self.place.path):
            raise ColdBuildNeeded("a development package has changed")
        state, root = self._state, self.place.source
        with self._files_of(source) as files:
            before, after = state.sources, files.digests
            changed = {name for name, _ in before.items() ^ after.items()}
            for name in changed:
                if name not in before and os.path.lexists(root / name):
                    raise ColdBuildNeeded(f"{name} was added, and the build has made one already")
                if any(snapshot.is_link(one.get(name, "")) for one in (before, after)):
                    raise ColdBuildNeeded(f"the link {name} changed")
                if name in before and snapshot.digests(root, [name])[name] != before[name]:
                    raise ColdBuildNeeded(f"{name} changed, and the build writes to it")
            # After a failed build, make starts again from the files that it had to act on.
            state.pending = sorted(changed | {name for name in state.pending if name in after})
            dependency_files = self._dependency_files(held := list_tree(self.place.path))
            expected = expected_work(before, after, state.pending, state.reads, dependency_files)
            check_not_looked_for(root, before.keys() ^ after.keys(), state.reads)
            for name in state.pending:
                (root / name).unlink(missing_ok=True)
            _remove_emptied_directories(root, changed - after.keys())
            # The copies get the time of now, since an older commit's files may be older.
            files.copy([name for name in state.pending if name in after], root, keep_times=False)
        state.sources, self.is_cold = dict(after), False
        for file, cause in expected.dependency_files.items():
            if file not in state.deferred:
                state.outdated[file] = cause
        self._to_be_read = set(expected.sources)
        self._not_read_before = (set(state.pending) & after.keys()) - state.reads.make
        self._is_all_declared = not (
            self._configuration.recipe.system == "make"
            or self._to_be_read
            or not all(map(is_compiled, state.pending))
            or any(map(is_plain_archive, held))
        )
        self._take_reads()

    def steps(self, steps: Iterator[BuildStep]) -> Iterator[BuildStep]:
        """Yield those of a cold build's steps that are needed. Each must succeed before the next.

        ColdBuildNeeded is raised if make turns out to have missed something.
        """
        state, parts = self._state, self._configuration.parts
        index, is_fresh = 0, self.is_cold
        for step in steps:
            if step.part > index:
                index = step.part
                is_fresh = self._start_later_part(index)
            directory = parts[index].directory
            if step.kind is StepKind.CONFIGURE and not (is_fresh or self._must_run_cmake()):
                continue
            if step.kind is not StepKind.INSTALL:
                self.has_configured |= is_fresh
                yield step
                self._note_reads(step.kind)
            elif not is_fresh and self._installs_the_same(directory):
                self._link_last_installed(state.installed[index])
            else:
                had, began = list_tree(self.place.prefix), self._now()
                yield step
                now = list_tree(self.place.prefix)
                state.installed[index] = [name for name in now if name not in had]
                # A plain Makefile may compile as late as this.
                is_plain = self._configuration.recipe.system == "make"
                compiled = is_plain and self._has_changed(self.place.source, began)
                self._note_reads(StepKind.MAKE if compiled else step.kind)
        self._check_work_of_make()

    def publish(self, entry: CacheEntry) -> int | None:
        """Copy the build into `entry`, and return how many bytes that has added to the cache.

        Return None if the build cannot be moved, which the tree then remembers.
        """
        state = self._state
        self._restore_times()
        files = {
            name: status
            for name, status in list_tree(self.place.path).items()
            if name.partition("/")[0] in _PUBLISHED
        }
        # make needs every dependency file to exist.
        wanted = {
            n: s for n, s in files.items() if n not in state.deferred or is_dependency_file(n)
        }
        previous = entry.path.with_name(state.entry) if state.entry else None
        relocation = Relocation(self.place.path, entry.path, previous, state.edited)
        try:
            relocation.copy(wanted)
        except NotRelocatable as error:
            self.discard()
            self.place.path.mkdir()
            self._refusal.write_text(f"{error}\n")
            return None
        # Without a prefix here, no program can load a later build's libraries by mistake.
        remove_tree(self._last_prefix)
        with contextlib.suppress(FileNotFoundError):
            self.place.prefix.rename(self._last_prefix)
        state.entry, state.edited = entry.path.name, relocation.edited
        state.pending, state.outdated = [], {}
        self.close()
        return relocation.written * (2 if self.is_cold else 1)

    def make_deferred(self, entry: CacheEntry, directory: str, make: Callable[[], bool]) -> None:
        """Call `make` for a deferred directory of the tree, and copy what it made into `entry`.

        It is not called if the tree no longer holds the entry's source.
        """
        try:
            if (state := self._read_state()).entry != entry.path.name or state.pending:
                return
            self._open()
        except ColdBuildNeeded:
            return
        self._take_reads()
        has_succeeded, state = make(), self._state
        state.reads.deferred |= self._reads_of_make()
        below = f"{(self.place.tree / directory).relative_to(self.place.path)}/"
        files = {n: s for n, s in list_tree(self.place.path).items() if n.startswith(below)}
        state.deferred |= {
            name
            for name, status in files.items()
            if status.st_mtime_ns >= self._began and not stat.S_ISDIR(status.st_mode)
        }
        if has_succeeded:
            made = {name for name in state.deferred & files.keys() if not name.endswith(".o")}
            for name in (*made, f"{below}{NO_OP_MAKEFILE}"):
                (entry.path / name).unlink(missing_ok=True)
            relocation = Relocation(self.place.path, entry.path)
            relocation.copy(
                {n: s for n, s in files.items() if n in made or stat.S_ISDIR(s.st_mode)}
            )
            state.edited |= relocation.edited
        self.close()

    def close(self) -> None:
        """Leave the tree for the next build. No step may have been cut short."""
        remove_tree(self.place.prefix)
        replace_atomically(self._state_file, msgspec.json.encode(self._state))

    def discard(self) -> None:
        """Remove the tree, so that the next build is cold."""
        self._state_file.unlink(missing_ok=True)  # first, in case we are killed
        remove_tree(self.place.path)

    def _read_state(self) -> _State:
        try:
            state = msgspec.json.decode(self._state_file.read_bytes(), type=_State)
        except (OSError, msgspec.DecodeError):
            state = None
        if not state or state.version != _VERSION:
            raise ColdBuildNeeded("the last build did not finish")
        if state.path != str(self.place.path):
            raise ColdBuildNeeded("the cache has moved")
        return state

    def _open(self) -> None:
        """Load the state, and wait for the file system's clock, which may count whole seconds."""
        self._state, closed = self._read_state(), self._state_file.stat().st_mtime_ns
        self._state_file.unlink()
        if not self._context.signals.wait_for(lambda: self._now() > closed, timeout=3):
            raise ColdBuildNeeded("the clock has gone back since the last build")
        self._began = self._now()

    @property
    def _clock(self) -> Path:
        return self.place.path / "clock"

    def _now(self) -> int:
        self._clock.write_text("Only the times of this file matter.\n")
        return self._clock.stat().st_mtime_ns

    @contextlib.contextmanager
    def _files_of(self, source: Source) -> Iterator[snapshot.SourceFiles]:
        if source.files:
            yield source.files
            return
        incoming = self.place.path / "incoming"
        source.unpack(incoming)
        yield snapshot.SourceFiles(incoming, snapshot.digests(incoming))
        remove_tree(incoming)

    def _dependency_files(self, files: Mapping[str, os.stat_result]) -> dict[str, Path]:
        return {
            name: self.place.path / name
            for name, status in files.items()
            if is_dependency_file(name)
            and stat.S_ISREG(status.st_mode)
            and name.startswith(("build/", "source/"))
            and name.removeprefix("source/") not in self._state.sources
        }

    def _take_reads(self) -> set[str]:
        state = self._state
        return take_reads(self.place.source, state.sources) if state.has_access_times else set()

    def _reads_of_make(self) -> set[str]:
        read = self._take_reads()
        self._read_by_make |= read
        return read if self._state.has_access_times else assumed_reads(self._state.sources)

    def _note_reads(self, kind: StepKind) -> None:
        if kind is StepKind.MAKE:
            self._state.reads.make |= self._reads_of_make()
        elif (read := self._take_reads()) and kind is StepKind.CONFIGURE:
            self._state.reads.configure |= read

    def _must_run_cmake(self) -> bool:
        """CMake expands wildcards when it configures, and doing that again is quick."""
        is_cmake = self._configuration.recipe.system == "cmake"
        return is_cmake and not all(map(is_code, self._state.pending))

    def _start_later_part(self, index: int) -> bool:
        """Empty a part's tree, and return True, if what it is built against has changed."""
        self._restore_times()
        interface = _interface_of(self.place.prefix)
        if self._state.built_against.get(index) == interface and index in self._state.installed:
            return False
        if not self.is_cold:
            if self._configuration.recipe.system == "make":
                raise ColdBuildNeeded("what a later part is built against has changed")
            remove_tree(self.place.tree / self._configuration.parts[index].directory)
        self._state.built_against[index] = interface
        self._state.installed.pop(index, None)
        return True

    def _installs_the_same(self, directory: str) -> bool:
        """Tell whether make left a part alone, and only code outside it has changed."""
        tree = self._configuration.tree(self.place) / directory
        return not self._has_changed(tree, self._began) and all(
            is_code(name) and not Path(name).is_relative_to(directory)
            for name in self._state.pending
        )

    def _has_changed(self, directory: Path, since: int) -> bool:
        return any(
            status.st_mtime_ns >= since and not stat.S_ISDIR(status.st_mode)
            for status in list_tree(directory).values()
        )

    def _link_last_installed(self, names: list[str]) -> None:
        for name in names:
            last, path = self._last_prefix / name, self.place.prefix / name
            if stat.S_ISDIR(last.lstat().st_mode):
                path.mkdir(parents=True, exist_ok=True)
            else:
                os.link(last, path, follow_symlinks=False)

    def _restore_times(self) -> None:
        """Give an installed file its old time if it is unchanged, and else another.

        make and the sharing of files go by that time, which `install -p` and CMake set themselves.
        """
        last = list_tree(self._last_prefix)
        for name, status in list_tree(self.place.prefix).items():
            path, old = f"{self.place.prefix}/{name}", last.get(name)
            if (
                old
                and stat.S_ISREG(status.st_mode)
                and (old.st_mode, old.st_size) == (status.st_mode, status.st_size)
                and old.st_ino != status.st_ino
            ):
                if _is_same(Path(path), self._last_prefix / name):
                    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
                elif old.st_mtime_ns == status.st_mtime_ns:
                    os.utime(path)

    def _check_work_of_make(self) -> None:
        if self.is_cold:
            return
        missed = [*(self._to_be_read - self._read_by_make)]
        missed += () if self._is_all_declared else self._missed_undeclared()
        for name, cause in self._state.outdated.items():
            file = self.place.path / name
            if not file.exists() or file.stat().st_mtime_ns < self._began:
                missed.append(cause)
        if missed:
            raise ColdBuildNeeded(f"make did not remake all that depends on {min(missed)}")
        if lost := list_tree(self._last_prefix).keys() - list_tree(self.place.prefix).keys():
            raise ColdBuildNeeded(f"{min(lost)} is no longer installed")

    def _missed_undeclared(self) -> Iterator[str]:
        """Yield the changed files and products that something outdated still depends on."""
        state, system = self._state, self._configuration.recipe.system
        files = list_tree(self.place.path)
        dependency_files = self._dependency_files(files)
        # A file that make has only now begun to read is judged like those that it read before.
        newly_read = self._not_read_before & state.reads.make
        expected_work(state.sources, state.sources, newly_read, state.reads, dependency_files)
        if system not in ("make", "autotools"):  # the others know all dependencies themselves
            return
        tree = self._configuration.tree(self.place)
        products = {
            name.partition("/")[2]: status
            for name, status in files.items()
            if name.startswith(f"{tree.name}/")
            and stat.S_ISREG(status.st_mode)
            and name.removeprefix("source/") not in state.sources
            and name not in state.deferred
        }
        yield from not_linked_again(tree, products, self._began)
        generated = self._generated_code(products) if system == "make" else []
        for name, listing in files_that_list(generated, dependency_files).items():
            if any(files[file].st_mtime_ns < self._began for file in listing):
                yield name
        # Without access times, the files of a provider that is off would count as compiled.
        if state.has_access_times or system == "make":
            idle = compiled_unlisted(state.reads.make - self._read_by_make, dependency_files)
            changed = [*generated, *state.reads.make.intersection(state.pending)]
            yield from included_by_any(
                self.place.source, idle, changed, [*state.sources, *generated]
            )

    def _generated_code(self, products: Mapping[str, os.stat_result]) -> list[str]:
        """Return the files of code that a plain Makefile has written with new content."""
        previous = self.place.path.parents[1] / BUILDS / self._state.entry / "source"
        return [
            name
            for name, status in products.items()
            if status.st_mtime_ns >= self._began
            and is_code(name)
            and not _is_same(self.place.source / name, previous / name)
        ]


def _is_same(one: Path, other: Path) -> bool:
    """Compare contents. filecmp remembers its answers by size and time, which may stay the same."""
    with contextlib.suppress(FileNotFoundError):
        return one.read_bytes() == other.read_bytes()
    return False


def _remove_emptied_directories(root: Path, deleted: set[str]) -> None:
    for name in deleted:
        with contextlib.suppress(OSError):
            os.removedirs((root / name).parent)


def _interface_of(prefix: Path) -> str:
    """Return a digest of what programs are compiled and linked against in a prefix.

    A shared library counts only by the names that it exports.
    """
    files = list_tree(prefix)
    digest = hashlib.sha256()
    for name, status in sorted(files.items()):
        digest.update(os.fsencode(f"{name}\0"))
        is_static_twin = name.endswith(".a") and f"{name[:-2]}.so" in files
        if not stat.S_ISREG(status.st_mode) or is_static_twin or name.startswith("share/man/"):
            continue
        symbols = ".so" in name and check_output("nm", "-DP", "--defined-only", prefix / name)
        if symbols:
            digest.update(os.fsencode(" ".join(line.split()[0] for line in symbols.splitlines())))
        else:
            digest.update(str(status.st_mtime_ns).encode())
    return digest.hexdigest()
