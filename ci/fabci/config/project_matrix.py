"""Expands `[matrix]` for a project that is neither libfabric nor UCX."""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from fabci.config.matrix import check_size, rule_matches, versions_match
from fabci.config.project import NO_CHECK, version_name, version_part
from fabci.config.references import compiler_label
from fabci.config.settings import Inclusion, Settings
from fabci.model.errors import UsageError


@dataclass(frozen=True)
class ProjectCell:
    """One combination of compiler, mode and versions of the projects that it is built against."""

    compiler: str
    mode: str
    against: Mapping[str, str]
    rule: Inclusion
    """The `[[matrix.include]]` that adds it, or an empty one."""

    @property
    def _parts(self) -> list[str]:
        versions = itertools.starmap(version_part, self.against.items())
        parts = [compiler_label(self.compiler), self.mode, *versions, self.rule.variant]
        return list(filter(None, parts))

    @property
    def id(self) -> str:
        return "-".join(self._parts)

    @property
    def tags(self) -> list[str]:
        return list(dict.fromkeys([*self._parts, *self.rule.tags]))

    @property
    def versions(self) -> dict[str, str]:
        return {project: version_name(version) for project, version in self.against.items()}

    @property
    def axes(self) -> dict[str, str]:
        return {"compiler": compiler_label(self.compiler), "mode": self.mode, **self.versions}


def has_tests(settings: Settings) -> bool:
    return bool(settings.tests) or settings.recipes[settings.project].check != NO_CHECK


def session_kind(settings: Settings) -> str:
    """Return the name of the project's sessions and jobs, which says if they only build."""
    return "tests" if has_tests(settings) else "build"


def project_cells(settings: Settings) -> list[ProjectCell]:
    """Return every combination of the axes that is not excluded, and then the included cells."""
    matrix = settings.matrix
    check_size("matrix", [matrix.compilers, matrix.modes, *matrix.against.values()])
    product = [
        cell
        for cell in _expand(Inclusion(), settings)
        if not any(
            rule_matches(rule, settings, cell.compiler, cell.mode, None)
            and versions_match(rule.against, cell.versions)
            for rule in matrix.exclude
        )
    ]
    by_id: dict[str, ProjectCell] = {}
    for cell in itertools.chain(product, *(_expand(rule, settings) for rule in matrix.include)):
        namesake = by_id.get(cell.id, cell)
        if cell_arguments(namesake, settings) != cell_arguments(cell, settings):
            raise UsageError(
                f'matrix: two different cells are both named "{cell.id}". Give one another '
                "variant, another name under [compilers], or a prefix whose last part differs"
            )
        by_id[cell.id] = cell
    return list(by_id.values())


def cell_arguments(cell: ProjectCell, settings: Settings) -> list[str]:
    """Return the fabci task and flags that run a cell."""
    arguments = ["run-tests", "--compiler", cell.compiler, "--mode", cell.mode]
    for project, version in cell.against.items():
        arguments += ["--against", f"{project}={version}"]
    arguments += ["--missing", settings.matrix.missing]
    arguments += [] if has_tests(settings) else ["--allow-empty"]
    arguments += ["--variant", cell.rule.variant] if cell.rule.variant else []
    for name, value in cell.rule.env.items():
        arguments += ["--env", f"{name}={value}"]
    return [*arguments, *cell.rule.args]


def _expand(rule: Inclusion, settings: Settings) -> Iterator[ProjectCell]:
    matrix = settings.matrix
    if rule.provider:
        raise UsageError(
            f"matrix.include: the cells of {settings.project} have no provider. "
            f'Give it a variant and env.FI_PROVIDER = "{rule.provider}"'
        )
    against = {**matrix.against, **{name: [version] for name, version in rule.against.items()}}
    compilers = [rule.compiler] if rule.compiler else matrix.compilers
    modes = [rule.mode] if rule.mode else matrix.modes
    for compiler, mode, *versions in itertools.product(compilers, modes, *against.values()):
        yield ProjectCell(compiler, mode, dict(zip(against, versions, strict=True)), rule)
