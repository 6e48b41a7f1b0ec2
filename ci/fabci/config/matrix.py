"""Expands the matrix settings into cells, each of which is one Nox session or pipeline job."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence, Sized
from dataclasses import dataclass

from fabci.config.project import version_name
from fabci.config.providers import Provider, parse_provider
from fabci.config.references import compiler_label
from fabci.config.settings import (
    AcceptedDiagnostic,
    Exclusion,
    Inclusion,
    KnownFailure,
    Limit,
    Settings,
)
from fabci.model.errors import UsageError

_MOST_CELLS = 10_000


@dataclass(frozen=True)
class Cell:
    """One combination of compiler, mode and provider for libfabric."""

    compiler: str
    mode: str
    provider: Provider
    variant: str | None
    env: Mapping[str, str]
    args: Sequence[str]
    extra_tags: Sequence[str]

    @property
    def id(self) -> str:
        parts = [compiler_label(self.compiler), self.mode, self.provider.label, self.variant]
        return "-".join(filter(None, parts))

    @property
    def tags(self) -> list[str]:
        axes = [compiler_label(self.compiler), self.mode, self.provider.label, *self.provider.parts]
        return list(dict.fromkeys(filter(None, [*axes, self.variant, *self.extra_tags])))


@dataclass(frozen=True)
class UcxCell:
    """One shard of UCX's tests, with one compiler and mode."""

    compiler: str
    mode: str
    worker: int
    nworkers: int

    @property
    def id(self) -> str:
        return f"{compiler_label(self.compiler)}-{self.mode}-{self.worker}of{self.nworkers}"

    @property
    def tags(self) -> list[str]:
        """The tags start with `ucx-`, so that a tag such as `gcc` selects only libfabric."""
        axes = (compiler_label(self.compiler), self.mode, f"shard{self.worker}")
        return ["ucx", *(f"ucx-{axis}" for axis in axes)]


@dataclass(frozen=True)
class Ec2Cell:
    """One combination of operating system, architecture and provider on EC2."""

    label: str
    arch: str
    provider: str

    @property
    def id(self) -> str:
        return f"{self.label}-{self.arch}-{self.provider}"

    @property
    def tags(self) -> list[str]:
        return ["ec2", *(f"ec2-{axis}" for axis in (self.label, self.arch, self.provider))]


def ec2_cells(settings: Settings) -> list[Ec2Cell]:
    """Return the combinations for which an instance type is known."""
    matrix, types = settings.ec2_matrix, settings.ec2.known_types
    values = (matrix.labels, matrix.archs, matrix.providers)
    check_size("ec2_matrix", values)
    axes = dict.fromkeys(itertools.product(*values))
    return [Ec2Cell(*one) for one in axes if f"{one[1]}-{one[2]}" in types]


def ucx_cells(settings: Settings) -> list[UcxCell]:
    matrix = settings.matrix
    compilers, modes, shards = matrix.compilers, matrix.ucx_modes, range(matrix.ucx_shards)
    check_size("matrix", (compilers, modes, shards))
    axes = itertools.product(compilers, modes, shards)
    return list({(cell := UcxCell(*one, matrix.ucx_shards)).id: cell for one in axes}.values())


def cells(settings: Settings) -> list[Cell]:
    """Return every combination of the axes that is not excluded, and then the included cells."""
    rules = (Inclusion(), *settings.matrix.include)
    check_size("matrix", *(_axes(rule, settings) for rule in rules))
    product = [
        cell
        for cell in _expand(Inclusion(), settings)
        if not any(
            rule_matches(rule, settings, cell.compiler, cell.mode, cell.provider.label)
            and not rule.against
            for rule in settings.matrix.exclude
        )
    ]
    included = [cell for rule in settings.matrix.include for cell in _expand(rule, settings)]
    by_id: dict[str, Cell] = {}
    for cell in (*product, *included):
        namesake = by_id.get(cell.id, cell)
        if (namesake.compiler, namesake.env, namesake.args) != (cell.compiler, cell.env, cell.args):
            raise UsageError(
                f'matrix: two different cells are both named "{cell.id}". '
                "Give one another variant, or another name under [compilers]"
            )
        by_id[cell.id] = cell
    return list(by_id.values())


def rule_matches(
    rule: Exclusion | KnownFailure | AcceptedDiagnostic | Limit,
    settings: Settings,
    compiler: str | None,
    mode: str | None,
    provider: str | None,
) -> bool:
    """Return True if every axis that the rule names has the given value."""
    return (
        (not rule.compiler or compiler_label(rule.compiler) == compiler_label(compiler or ""))
        and rule.mode in (None, mode)
        and (
            not rule.provider
            or parse_provider(rule.provider, settings.extra_providers).label == provider
        )
    )


def versions_match(wanted: Mapping[str, str], axes: Mapping[str, str]) -> bool:
    """Return True if a cell with these axes has every version in a rule's `against`."""
    return all(axes.get(project) == version_name(version) for project, version in wanted.items())


def check_size(table: str, *products: Sequence[Sized]) -> None:
    if (count := sum(math.prod(map(len, axes)) for axes in products)) > _MOST_CELLS:
        raise UsageError(f"{table}: it has {count:,} cells, and the most is {_MOST_CELLS:,}")


def _axes(rule: Inclusion, settings: Settings) -> list[list[str]]:
    matrix = settings.matrix
    return [
        [rule.compiler] if rule.compiler else matrix.compilers,
        [rule.mode] if rule.mode else matrix.modes,
        [rule.provider] if rule.provider else matrix.providers,
    ]


def _expand(rule: Inclusion, settings: Settings) -> Iterator[Cell]:
    for compiler, mode, name in itertools.product(*_axes(rule, settings)):
        provider = parse_provider(name, settings.extra_providers)
        yield Cell(compiler, mode, provider, rule.variant, rule.env, rule.args, rule.tags)
