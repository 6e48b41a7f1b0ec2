"""Orders jobs by what they need, and picks some of them."""

import fnmatch
import graphlib
import heapq
from collections.abc import Sequence

from fabci.config.pipeline import Job
from fabci.model.errors import UsageError, nearest, unknown


def ordered(jobs: Sequence[Job], origin: str) -> list[Job]:
    """Each after those that it needs, and otherwise as they were. Refuses a broken graph."""
    numbers: dict[str, int] = {}
    for number, job in enumerate(jobs):
        if numbers.setdefault(job.name, number) != number:
            raise UsageError(f'{origin}: two jobs are named "{job.name}"')
    for job in jobs:
        for need in (need for need in job.needs if need not in numbers):
            raise no_such_need(origin, job.name, need, list(numbers))
    sorter = graphlib.TopologicalSorter({job.name: job.needs for job in jobs})
    try:
        sorter.prepare()
    except graphlib.CycleError as error:
        circle = " -> ".join(reversed(error.args[1]))
        raise UsageError(f"{origin}: jobs need each other: {circle}") from None
    ready: list[int] = []
    result = []
    while sorter.is_active():
        for name in sorter.get_ready():
            heapq.heappush(ready, numbers[name])
        result.append(jobs[heapq.heappop(ready)])
        sorter.done(result[-1].name)
    return result


def no_such_need(origin: str, job: str, need: str, names: Sequence[str]) -> UsageError:
    guess = nearest(need, names)
    hint = f' Did you mean "{guess}"?' if guess else ""
    return UsageError(f'{origin}: job "{job}" needs "{need}", which does not exist.{hint}')


def selected(jobs: Sequence[Job], names: Sequence[str], tags: Sequence[str]) -> list[Job]:
    """Those with any of the names or tags, and all that they need. `jobs` is in order."""
    if not names and not tags:
        return list(jobs)
    wanted: set[str] = set()
    for name in names:
        found = {job.name for job in jobs if _is_called(job, name)}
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


def _is_called(job: Job, name: str) -> bool:
    return name in (job.name, job.name.partition("(")[0]) or fnmatch.fnmatchcase(job.name, name)
