"""Runs the steps of one build, and turns how they end into a case."""

import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.build_hosts import BuildHost
from fabci.builds.cache import Entry
from fabci.builds.sources import Source
from fabci.builds.steps import Configuration, Step
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.files import blot_out, file_name, remove_tree
from fabci.execution.machine.packages import NEEDS, install_hint
from fabci.logs.build_log import first_error
from fabci.model.errors import FabciError, InfrastructureError
from fabci.model.results import Case, Outcome, Output
from fabci.model.text import excerpt

_AUTOTOOLS = ("autoconf", "automake", "libtool")


@dataclass
class Attempt:
    context: Context
    recorder: Recorder
    entry: Entry
    lock_fd: int
    """Inherited by every step, so that nobody starts over while a killed build still writes."""
    workshop: BuildHost

    def build(
        self,
        source: Source,
        configuration: Configuration,
        steps: Iterator[Step],
        properties: dict[str, str],
    ) -> Case:
        began, clock = time.time(), time.monotonic()
        outputs: list[Output] = []
        remove_tree(self.entry.path)
        self.entry.path.mkdir()
        try:
            with self.context.console.running(f"source: {source.description}", announce=True):
                source.unpack(self.entry.source)
            for part in configuration.parts:
                if not (self.entry.source / part.directory).is_dir():
                    raise FabciError(f"{source.description} has no {part.directory} directory")
            with self.workshop.holding(self.entry, configuration.needs.values()):
                problem = self._run_steps(
                    steps, outputs, clock + self.context.settings.build.timeout
                )
            for name in configuration.recipe.creates:
                if not problem and not (self.entry.prefix / name).exists():
                    problem = f"the build did not install {name}"
            if not problem:
                self.entry.seal(self.context.supervisor.secrets.mask_all(properties))
        finally:
            if not self.entry.manifest():
                remove_tree(self.entry.path)
        return self._case(problem, began, clock, outputs)

    def resume(self, steps: Iterator[Step]) -> Case:
        began, clock = time.time(), time.monotonic()
        outputs: list[Output] = []
        problem = self._run_steps(steps, outputs, clock + self.context.settings.build.timeout)
        return self._case(problem, began, clock, outputs)

    def _case(self, problem: str, began: float, clock: float, outputs: list[Output]) -> Case:
        outcome = Outcome.FAILED if problem else Outcome.PASSED
        case = Case("build", outcome, problem, began, round(time.monotonic() - clock, 3), outputs)
        if problem:
            case.outputs, case.reproduce = outputs[-1:], self.context.reproduce()
        return case

    def _run_steps(self, steps: Iterator[Step], outputs: list[Output], deadline: float) -> str:
        """Returns what went wrong, if anything."""
        for step in steps:
            assert step.command.cwd
            log = (
                self.recorder.logs
                / f"{len(outputs) + 1}-{file_name(step.name.replace(' ', '-'))}.log"
            )
            with self.context.console.running(step.name, announce=True):
                left = deadline - time.monotonic()
                ended = self.workshop.perform(step, log, left, self.lock_fd)
            relative = str(log.relative_to(self.context.report.out.path))
            outputs.append(output := Output(step.name, str(step.command), str(ended), relative))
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
            _blame_the_machine(step, output.excerpt)
            if ended.status > 0 and (error := first_error(log)):
                output.excerpt = error.context
                return f"{problem}: {error.line}"
            return problem
        return ""

    def _keep_config_log(self, tree: Path, log: Path) -> None:
        if (tree / "config.log").is_file():
            copy = Path(shutil.copyfile(tree / "config.log", log.with_name("config.log")))
            blot_out(copy, self.context.supervisor.secrets)


def _blame_the_machine(step: Step, output: str) -> None:
    """Raise for a failure that says nothing about the source."""
    if "No space left on device" in output:
        raise InfrastructureError(f"{step.name} ran out of disk space in {step.command.cwd}")
    lacking = [need for need in NEEDS if need.package in _AUTOTOOLS and not need.met]
    if step.name.endswith("autogen") and lacking:
        raise InfrastructureError(f"autogen needs the autotools. Run: {install_hint(lacking)}")
