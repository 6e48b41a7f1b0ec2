"""Expands the `[[job]]` tables into a job for each matrix cell, and orders and selects the jobs."""

import fnmatch
import graphlib
import heapq
import itertools
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fabci.config.pipeline import HardwareClass, Job, JobSpec
from fabci.config.references import container_for
from fabci.config.settings import Settings
from fabci.execution.machine.modules import SoftwareEnvironment
from fabci.model import values
from fabci.model.errors import UsageError, nearest, unknown
from fabci.pipelines import shell_code
from fabci.pipelines.shell_code import shell_command
from fabci.pipelines.shell_syntax import SLOT

_PLACEHOLDER = re.compile(r"(?<!\$)\{([A-Za-z_][\w-]*)\}")
_Axes = Mapping[str, str]
_MAX_JOBS, _MAX_NEEDS = 100_000, 1_000_000


@dataclass(frozen=True)
class _JobCell:
    """One combination of the values in a `[[job]]` table's matrix."""

    spec: JobSpec
    axes: _Axes
    name: str

    def fill_code(self, code: str) -> str:
        """Fill the values into shell code, quoted so that they stay text."""
        used = [axis for axis in _PLACEHOLDER.findall(code) if axis in self.axes]
        return shell_code.fill_slots(
            self.fill(code, dict.fromkeys(self.axes, SLOT)),
            [shell_code.FillValue(f"{{{axis}}}", self.axes[axis]) for axis in used],
        )

    def fill(self, text: str, axes: _Axes | None = None) -> str:
        """Replace each `{axis}`. Other braces stay, unless they look like a misspelt axis."""

        def value(found: re.Match[str]) -> str:
            if found[1] in self.axes:
                return (axes or self.axes)[found[1]]
            if nearest(found[1], self.axes, cutoff=0.75):
                raise ValueError(unknown("axis", found[1], self.axes))
            return found[0]

        return _PLACEHOLDER.sub(value, text) if self.axes else text


def expand(settings: Settings, origin: str) -> list[Job]:
    """Return this run's jobs in dependency order. `origin` names the settings file in errors."""
    count = sum(math.prod(map(len, spec.matrix.values())) for spec in settings.job)
    if count > _MAX_JOBS:
        raise UsageError(f"{origin}: its matrices make more than {_MAX_JOBS:,} jobs")
    cells = [cell for spec in settings.job for cell in _cells(spec, origin)]
    resolver = _NeedResolver(cells, origin)
    jobs = []
    for cell in cells:
        try:
            jobs.append(_job(cell, resolver.of(cell), settings))
        except ValueError as problem:
            raise UsageError(f'{origin}: job "{cell.name}": {problem}') from None
    absent = {id(spec) for spec in settings.job if not _is_enabled(spec, settings, origin)}
    left_out = {cell.name for cell in cells if id(cell.spec) in absent}
    jobs = [job for job in _in_dependency_order(jobs, origin) if job.name not in left_out]
    for job in jobs if left_out else ():
        for need in left_out.intersection(job.needs):
            raise UsageError(
                f'{origin}: job "{job.name}" needs "{need}", '
                f"which is no part of a {_cadence(settings)} run with these settings"
            )
    return jobs


def _cadence(settings: Settings) -> str:
    return "weekly" if settings.middleware.weekly else "change"


def _is_enabled(spec: JobSpec, settings: Settings, origin: str) -> bool:
    """Return whether the table's `cadence` and `unless` let it be part of this run."""

    def holds(key: str, wanted: str) -> bool:
        try:
            value = operator.attrgetter(key)(settings)
            return value == values.boolean(wanted) if type(value) is bool else str(value) == wanted
        except AttributeError:
            problem = f'there is no setting "{key}"'
        except ValueError as error:
            problem = f"{key}: {error}"
        raise UsageError(f'{origin}: job "{spec.name}": unless: {problem}')

    matches = [[holds(*condition) for condition in rule.items()] for rule in spec.unless]
    return spec.cadence in ("always", _cadence(settings)) and not any(map(all, matches))


def _cells(spec: JobSpec, origin: str) -> list[_JobCell]:
    for problem in _problems(spec):
        raise UsageError(f'{origin}: job "{spec.name}" {problem}')
    cells = []
    for chosen in itertools.product(*spec.matrix.values()):
        axes = dict(zip(spec.matrix, chosen, strict=True))
        if not any(rule.items() <= axes.items() for rule in spec.exclude):
            name = f"{spec.name}({'-'.join(chosen)})" if chosen else spec.name
            cells.append(_JobCell(spec, axes, name))
    if not cells:
        raise UsageError(f'{origin}: job "{spec.name}" excludes all of its cells')
    return cells


def _problems(spec: JobSpec) -> Iterator[str]:
    """Yield each mistake in a table, worded to follow the job's name."""
    if (spec.run is None) == (spec.task is None):
        yield "needs either `run`, a shell command, or `task`, one of fabci's"
    for axis, choices in spec.matrix.items():
        if not _PLACEHOLDER.fullmatch(f"{{{axis}}}"):
            yield f'has the axis "{axis}", whose name is not letters, digits, _ and -'
        if not choices:
            yield f'has no value for its axis "{axis}"'
    for rule in spec.exclude:
        for axis, value in rule.items():
            if axis not in spec.matrix:
                yield f"excludes an {unknown('axis', axis, spec.matrix)}"
            elif value not in spec.matrix[axis]:
                yield f"excludes an {unknown(axis, value, spec.matrix[axis])}"
    for value in spec.cell_env:
        if value not in (every := [one for choices in spec.matrix.values() for one in choices]):
            yield f"has `cell_env` for an {unknown('value', value, every)}"


class _NeedResolver:
    """Turns the entries of `needs` into the names of jobs.

    An entry that names a table with a matrix means those of its cells that have the same values as
    the needing cell on the axes that both have.
    """

    def __init__(self, cells: Sequence[_JobCell], origin: str) -> None:
        self._origin, self._count = origin, 0
        self._names = {cell.name for cell in cells}
        self._cells_by_table: defaultdict[str, list[_JobCell]] = defaultdict(list)
        self._indexes: dict[tuple[str, ...], dict[tuple[str | None, ...], list[str]]] = {}
        for cell in cells:
            self._cells_by_table[cell.spec.name].append(cell)

    def of(self, cell: _JobCell) -> list[str]:
        found = (name for need in cell.spec.needs for name in self._named(cell, cell.fill(need)))
        needs = list(dict.fromkeys(found))
        self._count += len(needs)
        if self._count > _MAX_NEEDS:
            raise ValueError(
                f"the jobs need each other more than {_MAX_NEEDS:,} times. "
                "Put a single job between two matrices that share no axis"
            )
        return needs

    def _named(self, cell: _JobCell, need: str) -> list[str]:
        if need in self._names:
            return [need]
        if need not in self._cells_by_table:
            raise _unknown_need(
                self._origin, cell.name, need, [*self._cells_by_table, *self._names]
            )
        siblings = self._cells_by_table[need]
        shared = [axis for axis in siblings[0].axes if axis in cell.axes]
        if (key := (need, *shared)) not in self._indexes:
            index = self._indexes[key] = {}
            for other in siblings:
                index.setdefault(tuple(map(other.axes.get, shared)), []).append(other.name)
        if found := self._indexes[key].get(tuple(map(cell.axes.get, shared))):
            return found
        wanted = " and ".join(f"{axis} = {cell.axes[axis]}" for axis in shared)
        raise ValueError(f'it needs "{need}", which has no cell with {wanted}')


def _job(cell: _JobCell, needs: list[str], settings: Settings) -> Job:
    """Return a cell's job. Defaults come from its hardware class, and then from `[pipeline]`."""
    spec, options = cell.spec, settings.pipeline
    kind, env = HardwareClass(), {}
    if hardware := spec.hardware and cell.fill(spec.hardware):
        if hardware not in settings.classes:
            raise ValueError(unknown("hardware class", hardware, settings.classes))
        kind, env = settings.classes[hardware], {"FABCI_HARDWARE": hardware}
    if (site := spec.site or kind.site or "") and site not in settings.sites:
        raise ValueError(unknown("site", site, settings.sites))
    env |= {**kind.env, **{name: cell.fill(value) for name, value in spec.env.items()}}
    for value in cell.axes.values():
        env |= spec.cell_env.get(value, {})
    if spec.task:
        argv = [cell.fill(word) for word in values.words(spec.task)]
    else:
        pipefail = options.pipefail if spec.pipefail is None else spec.pipefail
        argv = shell_command(cell.fill_code(spec.run or ""), pipefail=pipefail)
    named = values.comma_list(cell.fill(spec.partition or kind.partition or ""))
    software, nodes = SoftwareEnvironment.of(kind, spec), spec.nodes or kind.nodes or 1
    container_name = cell.fill(spec.container or "")
    if container_name and (site or nodes > 1):
        raise ValueError("a job in a container runs on one node, and not on another site")
    weekly_timeout = settings.middleware.weekly and options.weekly_timeout
    return Job(
        name=cell.name,
        argv=argv,
        needs=needs,
        env=env,
        directory=spec.directory or "",
        is_task=bool(spec.task),
        axes=dict(cell.axes),
        tags=list(dict.fromkeys(filter(None, [*spec.tags, *cell.axes.values(), hardware]))),
        partition=",".join(dict.fromkeys(options.partitions.get(one, one) for one in named)),
        nodes=nodes,
        cores=spec.cores or kind.cores or 0,
        timeout=spec.timeout or weekly_timeout or options.timeout,
        silence=spec.silence or options.silence,
        options=[*kind.options, *spec.options],
        site=site,
        retries=options.retries if spec.retries is None else spec.retries,
        short=spec.short,
        modules=[name for text in software.modules for name in cell.fill(text).split()],
        spack=software.spack and cell.fill(software.spack),
        container=container_for(container_name, settings) if container_name else None,
        container_name=container_name,
    )


def _in_dependency_order(jobs: Sequence[Job], origin: str) -> list[Job]:
    """Put each job after those that it needs, and otherwise keep their order.

    Raises UsageError for a duplicate name, an unknown need or a cycle.
    """
    numbers: dict[str, int] = {}
    for number, job in enumerate(jobs):
        if numbers.setdefault(job.name, number) != number:
            raise UsageError(f'{origin}: two jobs are named "{job.name}"')
    for job in jobs:
        for need in (need for need in job.needs if need not in numbers):
            raise _unknown_need(origin, job.name, need, list(numbers))
    sorter = graphlib.TopologicalSorter({job.name: job.needs for job in jobs})
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        cycle = " -> ".join(reversed(error.args[1]))
        raise UsageError(f"{origin}: jobs need each other: {cycle}") from None
    ready: list[int] = []
    result = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, numbers[name])
        result.append(jobs[heapq.heappop(ready)])
        sorter.done(result[-1].name)
    return result


def _unknown_need(origin: str, job: str, need: str, names: Sequence[str]) -> UsageError:
    guess = nearest(need, names)
    hint = f' Did you mean "{guess}"?' if guess else ""
    return UsageError(f'{origin}: job "{job}" needs "{need}", which does not exist.{hint}')


def selected(jobs: Sequence[Job], names: Sequence[str], tags: Sequence[str]) -> list[Job]:
    """Return the jobs that have any of the names or tags, and all the jobs that those need.

    `jobs` must be in dependency order. Without names and tags, all are returned.
    """
    if not names and not tags:
        return list(jobs)
    wanted: set[str] = set()
    for name in names:
        found = {job.name for job in jobs if _matches_name(job, name)}
        if not found:
            raise UsageError(f"--job: {unknown('job', name, (job.name for job in jobs))}")
        wanted |= found
    for tag in tags:
        if not (found := {job.name for job in jobs if tag in job.tags}):
            raise UsageError(f"--tag: {unknown('tag', tag, (t for j in jobs for t in j.tags))}")
        wanted |= found
    for job in reversed(jobs):
        if job.name in wanted:
            wanted.update(job.needs)
    return [job for job in jobs if job.name in wanted]


def _matches_name(job: Job, name: str) -> bool:
    return name in (job.name, job.name.partition("(")[0]) or fnmatch.fnmatchcase(job.name, name)
