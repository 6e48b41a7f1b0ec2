"""Runs a build, in a warm tree where it can, and turns its steps into a case."""

import re
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.builds.build_hosts import BuildHost
from fabci.builds.cache import Cache, CacheEntry, size_of
from fabci.builds.changes import ColdBuildNeeded
from fabci.builds.dev_packages import record_packages
from fabci.builds.device_memory import check_source
from fabci.builds.sources import Source
from fabci.builds.steps import BuildConfiguration, BuildStep, deferred_steps
from fabci.builds.warm_tree import WarmTree, lock_warm_tree
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.files import file_name, mask_file, remove_tree
from fabci.execution.machine.packages import PACKAGES, install_hint
from fabci.logs.build_log import first_error
from fabci.model import values
from fabci.model.errors import FabciError, InfrastructureError
from fabci.model.results import Case, Outcome, Output
from fabci.model.text import excerpt

_AUTOTOOLS = ("autoconf", "automake", "libtool")


@dataclass
class BuildRunner:
    """Runs the steps of one build for a cache entry, and returns the outcome as a case."""

    context: Context
    recorder: Recorder
    entry: CacheEntry
    lock_fd: int
    """The entry's lock. Every step inherits it, so no new build starts while a killed one writes.
    """
    build_host: BuildHost
    _began: float = field(default_factory=time.time)
    _clock: float = field(default_factory=time.monotonic)
    _outputs: list[Output] = field(default_factory=list)
    _was_cut_short: bool = False
    _added_bytes: int | None = None
    """What the build has added to the cache. None until its files are in the entry."""

    def build(
        self,
        source: Source,
        configuration: BuildConfiguration,
        properties: dict[str, str],
        *,
        clean: bool,
    ) -> Case:
        """Build the entry. It is marked finished if that succeeds, or else removed."""
        problem = ""
        try:
            self._empty_entry()
            if configuration.can_be_incremental and not source.is_archive:
                with lock_warm_tree(self.context, self.entry, configuration) as tree:
                    if clean:
                        tree.discard()
                    if tree.is_relocatable:
                        problem = self._build_in_warm_tree(tree, source, configuration)
            if not problem and self._added_bytes is None:
                problem = self._build_in_entry(source, configuration)
            for name in configuration.recipe.creates:
                if not problem and not (self.entry.prefix / name).exists():
                    problem = f"the build did not install {name}"
            if not problem:
                self.entry.mark_finished(self.context.supervisor.secrets.mask_all(properties))
        finally:
            if not self.entry.manifest():
                remove_tree(self.entry.path)
        self._bound_cache()
        return self._case(problem)

    def make_deferred(
        self, configuration: BuildConfiguration | None, directory: str, arguments: Sequence[str]
    ) -> Case:
        """Make a directory that the entry's build left out, in the warm tree if that has it."""
        problems: list[str] = []

        def make(place: CacheEntry, *lock_fds: int) -> bool:
            jobs, ccache = self.build_host.jobs, self.build_host.uses_ccache
            env = configuration.environment(place, jobs, ccache=ccache) if configuration else {}
            steps = deferred_steps(place.tree / directory, jobs, arguments, env)
            problems.append(self._run_steps(steps, *lock_fds))
            return not problems[0]

        if configuration and configuration.can_be_incremental:
            with lock_warm_tree(self.context, self.entry, configuration) as tree:
                tree.make_deferred(self.entry, directory, lambda: make(tree.place, tree.lock_fd))
                if self._was_cut_short:
                    tree.discard()
        if not problems:
            make(self.entry)
        self._added_bytes = size_of(self.entry.tree / directory)
        self._bound_cache()
        return self._case(problems[0])

    def _build_in_warm_tree(
        self, tree: WarmTree, source: Source, configuration: BuildConfiguration
    ) -> str:
        def build(fetch: Callable[[Source], None]) -> str:
            self._fetch(lambda: fetch(source), source, configuration, tree.place)
            return self._run_steps(tree.steps(self._steps(configuration, tree.place)), tree.lock_fd)

        console = self.context.console
        try:
            try:
                problem = build(tree.update if tree.place.path.exists() else tree.reset)
            except ColdBuildNeeded as reason:
                console.note(f"   building cold: {reason}")
                problem = build(tree.reset)
            if problem and (tree.is_cold or self._was_cut_short):
                tree.discard()
            elif problem:
                tree.close()
            else:
                if tree.has_configured:
                    self._record_packages(configuration, tree.place)
                self._added_bytes = tree.publish(self.entry)
        except BaseException:
            tree.discard()
            raise
        if not tree.is_relocatable:
            console.warn(
                f"{tree.refusal} holds its prefix in pieces, so it cannot be moved. Building "
                "again in the cache entry. This configuration will not be built incrementally"
            )
        return problem

    def _build_in_entry(self, source: Source, configuration: BuildConfiguration) -> str:
        entry = self.entry
        self._empty_entry()
        self._fetch(lambda: source.unpack(entry.source), source, configuration, entry)
        with self.build_host.staged(entry, configuration.needs.values()):
            problem = self._run_steps(self._steps(configuration, entry))
        if not problem:
            if configuration.toolchain.is_local:
                self._record_packages(configuration, entry)
            self._added_bytes = size_of(entry.path)
        return problem

    def _empty_entry(self) -> None:
        remove_tree(self.entry.path)
        self.entry.path.mkdir()

    def _fetch(
        self,
        fetch: Callable[[], None],
        source: Source,
        configuration: BuildConfiguration,
        place: CacheEntry,
    ) -> None:
        """Call `fetch` to put the source into `place`, and check that nothing is missing."""
        with self.context.console.running(f"source: {source.description}", announce=True):
            fetch()
        for part in configuration.parts:
            if not (place.source / part.directory).is_dir():
                raise FabciError(f"{source.description} has no {part.directory} directory")
        if configuration.providers:
            check_source(self.context.settings.fabtests, place.source)
            configuration.providers.check_source(place.source)

    def _steps(self, configuration: BuildConfiguration, place: CacheEntry) -> Iterator[BuildStep]:
        return configuration.steps(place, self.build_host.jobs, ccache=self.build_host.uses_ccache)

    def _record_packages(self, configuration: BuildConfiguration, place: CacheEntry) -> None:
        env, flags = configuration.environment(place, 1, ccache=False), configuration.all_flags
        record_packages(place.path, configuration.toolchain.cc, env, flags)

    def _bound_cache(self) -> None:
        settings = self.context.settings
        if self._added_bytes is not None:
            most = values.size(settings.build.cache_size)
            if removed := Cache(Path(settings.cache)).grow(self._added_bytes, most):
                self.context.console.note(f"   the cache outgrew build.cache_size: {removed[-1]}")

    def _case(self, problem: str) -> Case:
        outcome = Outcome.FAILED if problem else Outcome.PASSED
        duration = round(time.monotonic() - self._clock, 3)
        case = Case("build", outcome, problem, self._began, duration, self._outputs)
        case.hosts = [self.build_host.name]
        if problem:
            case.outputs, case.reproduce = self._outputs[-1:], self.context.reproduce()
        return case

    def _run_steps(self, steps: Iterator[BuildStep], *other_lock_fds: int) -> str:
        """Run the steps until one fails. Return what went wrong, or an empty string."""
        lock_fds = [self.lock_fd, *other_lock_fds]
        for step in steps:
            assert step.command.cwd
            log = (
                self.recorder.logs
                / f"{len(self._outputs) + 1}-{file_name(step.name.replace(' ', '-'))}.log"
            )
            with self.context.console.running(step.name, announce=True):
                left = self._clock + self.context.settings.build.timeout - time.monotonic()
                ended = self.build_host.run_step(step, log, left, lock_fds)
            relative = str(log.relative_to(self.context.report.out.path))
            self._outputs.append(
                output := Output(step.name, str(step.command), str(ended), relative)
            )
            self._was_cut_short = ended.stopped or ended.status < 0
            if ended.stopped:
                problem = (
                    f"timed out after {self.context.settings.build.timeout:g} s in {step.name}"
                )
            elif ended.status:
                problem = f"{step.name} ended with {ended}"
            elif not (problem := (step.check and step.check()) or ""):
                continue
            output.excerpt = excerpt(log)
            self._keep_config_log(step.command.cwd, log)
            _raise_if_infrastructure(step, output.excerpt)
            if ended.status > 0 and (error := first_error(log)):
                output.excerpt = self._with_source_names(error.context)
                return f"{problem}: {self._with_source_names(error.line)}"
            return problem
        return ""

    def _with_source_names(self, message: str) -> str:
        """Name files from the top of the source, so that nobody edits the copies in the cache."""
        cache = re.escape(str(self.entry.path.parents[1]))
        return re.sub(rf"(?:{cache}/\w+/[^/]+/|(?<![\w./])(?:\.\./)+)source/", "", message)

    def _keep_config_log(self, tree: Path, log: Path) -> None:
        if (tree / "config.log").is_file():
            copy = Path(shutil.copyfile(tree / "config.log", log.with_name("config.log")))
            mask_file(copy, self.context.supervisor.secrets)


def _raise_if_infrastructure(step: BuildStep, output: str) -> None:
    """Raise for a failure that is the machine's fault, and says nothing about the source."""
    if "No space left on device" in output:
        raise InfrastructureError(f"{step.name} ran out of disk space in {step.command.cwd}")
    lacking = [need for need in PACKAGES if need.package in _AUTOTOOLS and not need.is_installed]
    if step.name.endswith("autogen") and lacking:
        raise InfrastructureError(f"autogen needs the autotools. Run: {install_hint(lacking)}")
