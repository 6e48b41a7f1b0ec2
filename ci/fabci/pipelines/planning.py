"""Decides which jobs `run-pipeline` runs, and the arguments of the cells that Nox runs too."""

import shutil
from collections.abc import Sequence

from msgspec.structs import replace

from fabci.builds.providers import needs_enabling
from fabci.config.matrix import Cell, UcxCell, cells, ucx_cells
from fabci.config.pipeline import Job, JobSpec
from fabci.config.project_matrix import cell_arguments, project_cells, session_kind
from fabci.config.references import compiler_for, compiler_label
from fabci.config.settings import Settings
from fabci.execution.machine.devices import missing_device
from fabci.pipelines.jobs import expand
from fabci.pipelines.schedulers.registry import chosen_scheduler


def plan(settings: Settings, origin: str) -> list[Job]:
    """Return the jobs of the `[[job]]` tables, or else the cells of `[matrix]` and their builds."""
    chosen_scheduler(settings)  # A wrong name is refused before anything is started or reset.
    if settings.job:
        return expand(settings, origin)
    (template,) = expand(replace(settings, job=[JobSpec("cell", task="build")]), origin)
    if settings.has_own_project:
        return [
            replace(
                template,
                name=f"{session_kind(settings)}({one.id})",
                argv=cell_arguments(one, settings),
                tags=one.tags,
                axes=one.axes,
            )
            for one in project_cells(settings)
        ]
    if settings.project == "ucx":
        return [
            replace(
                template,
                name=f"ucx({one.id})",
                argv=ucx_arguments(one, settings),
                tags=one.tags,
                axes=_build_axes(one),
            )
            for one in ucx_cells(settings)
        ]
    matrix, jobs = cells(settings), {}
    for cell in matrix:
        build = f"build({compiler_label(cell.compiler)}-{cell.mode})"
        needs = [] if cell.args or not _is_installed(cell.compiler, settings) else [build]
        if needs:
            argv = ["build", *_build_arguments(cell, matrix, settings)]
            jobs[build] = replace(template, name=build, argv=argv, axes=_build_axes(cell))
        name, argv = f"fabtests({cell.id})", fabtests_arguments(cell, matrix, settings)
        axes = _build_axes(cell) | {"provider": cell.provider.label}
        jobs[name] = replace(template, name=name, argv=argv, needs=needs, tags=cell.tags, axes=axes)
    return list(jobs.values())


def _build_axes(cell: Cell | UcxCell) -> dict[str, str]:
    return {"compiler": compiler_label(cell.compiler), "mode": cell.mode}


def ucx_arguments(cell: UcxCell, settings: Settings) -> list[str]:
    """Return the fabci task and flags that run a UCX cell."""
    arguments = ["ucx.run-tests", "--compiler", cell.compiler, "--mode", cell.mode]
    arguments += ["--worker", str(cell.worker), "--nworkers", str(cell.nworkers)]
    return [*arguments, "--missing", settings.matrix.missing]


def fabtests_arguments(cell: Cell, matrix: Sequence[Cell], settings: Settings) -> list[str]:
    """Return the fabci task and flags that run a libfabric cell."""
    arguments = ["run-fabtests", *_build_arguments(cell, matrix, settings)]
    arguments += ["--provider", cell.provider.label, "--missing", settings.matrix.missing]
    if cell.variant:
        arguments += ["--variant", cell.variant]
    for name, value in cell.env.items():
        arguments += ["--env", f"{name}={value}"]
    return [*arguments, *cell.args]


def _build_arguments(cell: Cell, matrix: Sequence[Cell], settings: Settings) -> list[str]:
    """Return build flags that suit every provider with this compiler and mode, to share a build."""
    arguments = ["--compiler", cell.compiler, "--mode", cell.mode]
    siblings = [c.provider for c in matrix if (c.compiler, c.mode) == (cell.compiler, cell.mode)]
    parts = {part for one in siblings if not missing_device(one.core) for part in one.parts}
    if extra := sorted(filter(needs_enabling, parts - set(settings.build.disable))):
        arguments += ["--enable", ",".join([*settings.build.enable, *extra])]
    return arguments


def _is_installed(compiler: str, settings: Settings) -> bool:
    """Return whether a compiler exists.

    If it does not, its cells get no build job, and skip or fail as `matrix.missing` says.
    """
    found = compiler_for(compiler, settings.compilers)
    if found.modules or found.spack or settings.build.container:
        return True  # Only the job itself can tell.
    return bool(shutil.which(found.cc, path=found.env.get("PATH")))
