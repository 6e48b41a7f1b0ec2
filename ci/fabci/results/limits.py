"""The fixed limits that the settings put on measurements."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from msgspec.structs import replace

from fabci.config.settings import Limit, Settings
from fabci.model.errors import nearest
from fabci.model.results import TESTS, Case, Outcome, Suite
from fabci.results.known_failures import applies


def held_to_limits(case: Case, settings: Settings, cell: Mapping[str, str]) -> Case:
    """Turn a pass into a failure if a limited measurement is out of bounds or missing."""
    if case.outcome is not Outcome.PASSED:
        return case
    limits = [one for one in settings.limits if applies(one, settings, case.name, cell)]
    breaches = [breach for limit in limits for breach in _breaches(case, limit)]
    return replace(case, outcome=Outcome.FAILED, reason="; ".join(breaches)) if breaches else case


def mistyped(limits: Sequence[Limit], suites: Sequence[Suite]) -> Iterator[str]:
    """Yield a warning for each limit that matches no case and looks like a typing mistake.

    Only the program's name is compared, and not its arguments, because a filter or a shard may
    leave out some of a program's tests.
    """
    unused, words = {limit.test for limit in limits}, set[str]()
    measured: dict[str, str] = {}
    for case in (c for suite in suites if unused and suite.kind == TESTS for c in suite.cases):
        unused -= {test for test in unused if test == case.name or fnmatchcase(case.name, test)}
        words.update(case.name.split())
        for word in case.name.split() if case.measurements else ():
            measured.setdefault(word, case.name)
    for test in sorted(unused):
        said, program = f'the limit on "{test}" matches no test', test.partition(" ")[0].strip("*")
        if program in measured and " " not in test:
            yield f'{said}. It must match a whole name, such as "{measured[program]}"'
        elif program not in words and (guess := nearest(program, measured, cutoff=0.9)):
            yield f'{said}. Did you mean "{guess}"?'


def _breaches(case: Case, limit: Limit) -> Iterator[str]:
    wanted = limit.measurement.lower()
    found = [
        one
        for one in case.measurements
        if (one.name.lower() == wanted or fnmatchcase(one.name.lower(), wanted))
        and limit.size in (None, one.size)
    ]
    if not found:
        has = ", ".join(sorted({one.name for one in case.measurements})) or "nothing"
        yield f'a limit is set on "{limit.measurement}"{_at(limit.size)}, but it measured {has}'
    for one in found:
        said = f"{one.name}{_at(one.size)} is {one.value:g} {one.unit}"
        if limit.max is not None and not one.value <= limit.max:
            yield f"{said}, over the limit of {limit.max:g}"
        if limit.min is not None and not one.value >= limit.min:
            yield f"{said}, under the limit of {limit.min:g}"


def _at(size: int | None) -> str:
    return "" if size is None else f" at {size} bytes"
