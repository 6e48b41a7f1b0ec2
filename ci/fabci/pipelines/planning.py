"""The plan that `run-pipeline` runs and Nox lists."""

import shutil
from collections.abc import Sequence

from msgspec.structs import replace

from fabci.builds.providers import needs_enabling
from fabci.config.matrix import Cell, UcxCell, cells, ucx_cells
from fabci.config.pipeline import Job, JobSpec
from fabci.config.references import compiler_for, compiler_label
from fabci.config.settings import Settings
from fabci.execution.machine.devices import missing_device
from fabci.pipelines.jobs import expand
from fabci.pipelines.schedulers.registry import chosen_scheduler


def plan(settings: Settings, origin: str) -> list[Job]:
    """The `[[job]]` tables. Without any, the cells of `[matrix]` and the builds that they need."""
    chosen_scheduler(settings)  # A wrong name is refused before anything is started or reset.
    if settings.job:
        return expand(settings, origin)
    (usual,) = expand(replace(settings, job=[JobSpec("cell", task="build")]), origin)
    if settings.project == "ucx":
        return [
            replace(usual, name=f"ucx({one.id})", argv=ucx_arguments(one, settings), tags=one.tags)
            for one in ucx_cells(settings)
        ]
    matrix, jobs = cells(settings), {}
    for cell in matrix:
        build = f"build({compiler_label(cell.compiler)}-{cell.mode})"
        needs = [] if cell.args or not _has(cell.compiler, settings) else [build]
        if needs:
            argv = ["build", *_build_arguments(cell, matrix, settings)]
            jobs[build] = replace(usual, name=build, argv=argv)
        name, argv = f"fabtests({cell.id})", fabtests_arguments(cell, matrix, settings)
        jobs[name] = replace(usual, name=name, argv=argv, needs=needs, tags=cell.tags)
    return list(jobs.values())


def ucx_arguments(cell: UcxCell, settings: Settings) -> list[str]:
    arguments = ["ucx.run-tests", "--compiler", cell.compiler, "--mode", cell.mode]
    arguments += ["--worker", str(cell.worker), "--nworkers", str(cell.nworkers)]
    return [*arguments, "--missing", settings.matrix.missing]


def fabtests_arguments(cell: Cell, matrix: Sequence[Cell], settings: Settings) -> list[str]:
    arguments = ["run-fabtests", *_build_arguments(cell, matrix, settings)]
    arguments += ["--provider", cell.provider.label, "--missing", settings.matrix.missing]
    if cell.variant:
        arguments += ["--variant", cell.variant]
    for name, value in cell.env.items():
        arguments += ["--env", f"{name}={value}"]
    return [*arguments, *cell.args]


def _build_arguments(cell: Cell, matrix: Sequence[Cell], settings: Settings) -> list[str]:
    """One build serves all the providers that run on this compiler and mode."""
    arguments = ["--compiler", cell.compiler, "--mode", cell.mode]
    siblings = [c.provider for c in matrix if (c.compiler, c.mode) == (cell.compiler, cell.mode)]
    parts = {part for one in siblings if not missing_device(one.core) for part in one.parts}
    if extra := sorted(filter(needs_enabling, parts - set(settings.build.disable))):
        arguments += ["--enable", ",".join([*settings.build.enable, *extra])]
    return arguments


def _has(compiler: str, settings: Settings) -> bool:
    """Without it, a cell is left to skip or fail by itself, as `matrix.missing` says."""
    found = compiler_for(compiler, settings.compilers)
    return bool(shutil.which(found.cc, path=found.env.get("PATH")))
