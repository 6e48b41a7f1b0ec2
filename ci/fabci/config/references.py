"""Resolves and checks the providers, modes, compilers and projects that the settings name."""

import itertools
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from fabci.config.instrumentation import INSTRUMENTED, modes_of
from fabci.config.pipeline import Container
from fabci.config.project import AUTOMATIC, NO_CHECK, ProjectTest
from fabci.config.providers import Provider, configure_name, parse_provider, utility_name
from fabci.config.schema import Key
from fabci.config.settings import (
    AcceptedDiagnostic,
    Compiler,
    Exclusion,
    Inclusion,
    KnownFailure,
    Limit,
    Recipe,
    Settings,
)
from fabci.model.errors import UsageError, unknown

_Check = tuple[Key, Callable[[], object]]


def check_references(
    settings: Settings, error_for: Callable[[Key, object], UsageError], files_project: str
) -> None:
    """Raise the error that `error_for` makes for the first key that names something unknown.

    `files_project` is the project that the settings file is about. A flag may have chosen another.
    """
    checks = [_recipes(settings), _selection(settings), _matrix(settings, files_project)]
    for key, check in itertools.chain(*checks, _project_tests(settings)):
        try:
            check()
        except ValueError as problem:
            raise error_for(key, problem) from None


def selected_provider(settings: Settings) -> Provider:
    """Return the provider that the settings `provider` and `util` choose together."""
    provider = parse_provider(settings.provider, settings.extra_providers)
    return Provider(provider.core, utility_name(settings.util)) if settings.util else provider


def _recipes(settings: Settings) -> Iterator[_Check]:
    for name, recipe in settings.recipes.items():
        yield ("recipes", name), partial(_plain_name, name)
        yield ("recipes", name, "needs"), partial(_follow_needs, settings, [name])
        yield ("recipes", name, "check"), partial(_can_check, recipe)
        for mode in recipe.modes:
            yield ("recipes", name, "modes"), partial(_plain_name, mode)
        for mode in recipe.configure:
            yield ("recipes", name, "configure"), partial(_one_of, "mode", mode, recipe.modes)
        for index, part in enumerate(recipe.then):
            for mode in part.modes:
                key = ("recipes", name, "then", index, "modes")
                yield key, partial(_one_of, "mode", mode, recipe.modes)


def _selection(settings: Settings) -> Iterator[_Check]:
    extra = settings.extra_providers
    yield ("project",), partial(_one_of, "project", settings.project, settings.recipes)
    # For a recipe that has no mode "reg", that default stands for its first mode.
    if (recipe := settings.recipes.get(settings.project)) and settings.mode != "reg":
        yield ("mode",), partial(_one_of, "mode", settings.mode, modes_of(recipe))
    yield ("compiler",), partial(compiler_for, settings.compiler, settings.compilers)
    yield ("provider",), partial(parse_provider, settings.provider, extra)
    yield ("util",), partial(selected_provider, settings)
    for name in settings.containers:
        yield ("containers", name), partial(container_for, name, settings)
    if settings.build.container:
        yield ("build", "container"), partial(container_for, settings.build.container, settings)
    yield ("worker",), partial(_worker_exists, settings)
    for switch in ("enable", "disable"):
        for name in getattr(settings.build, switch):
            yield ("build", switch), partial(configure_name, name, extra)


def _project_tests(settings: Settings) -> Iterator[_Check]:
    for name, test in settings.tests.items():
        yield ("tests", name), partial(_is_one_kind, name, test)


def _matrix(settings: Settings, files_project: str) -> Iterator[_Check]:
    matrix, recipes = settings.matrix, settings.recipes
    projects = [name for name in (files_project, settings.project) if name in recipes]
    # libfabric's modes are always valid here. A cell refuses a mode that its recipe lacks.
    modes = {mode: None for name in (*projects, "libfabric") for mode in modes_of(recipes[name])}
    needs = {need for name in projects for need in replace(settings, project=name).all_needs()}
    for name, versions in matrix.against.items():
        yield ("matrix", "against", name), partial(_has_a_version, versions)
        yield ("matrix", "against"), partial(_is_needed, name, needs)
    axes: dict[str, Callable[[str], object]] = {
        "compiler": lambda name: compiler_for(name, settings.compilers),
        "mode": lambda name: _one_of("mode", name, modes),
        "provider": lambda name: parse_provider(name, settings.extra_providers),
    }
    rules: dict[
        Key, Iterable[Exclusion | Inclusion | KnownFailure | AcceptedDiagnostic | Limit]
    ] = {
        ("matrix", "exclude"): matrix.exclude,
        ("matrix", "include"): matrix.include,
        ("known_failures",): settings.known_failures,
        ("accepted_diagnostics",): settings.accepted_diagnostics,
        ("limits",): settings.limits,
    }
    for key, entries in rules.items():
        for index, rule in enumerate(entries):
            for name in getattr(rule, "against", ()):
                yield (*key, index, "against"), partial(_is_needed, name, needs)
    for axis, check in axes.items():
        for value in getattr(matrix, f"{axis}s"):
            yield ("matrix", f"{axis}s"), partial(check, value)
        for key, entries in rules.items():
            for index, rule in enumerate(entries):
                if value := getattr(rule, axis):
                    yield (*key, index, axis), partial(check, value)
    for index, limit in enumerate(settings.limits):
        yield ("limits", index), partial(_has_bound, limit)
    for mode in matrix.ucx_modes:
        known = ("devel", "release", *INSTRUMENTED)
        yield ("matrix", "ucx_modes"), partial(_one_of, "mode", mode, known)
    for index, exclusion in enumerate(matrix.exclude):
        yield ("matrix", "exclude", index), partial(_names_an_axis, exclusion)
    for index, inclusion in enumerate(matrix.include):
        yield ("matrix", "include", index), partial(_has_variant, inclusion)


def _one_of(what: str, name: str, choices: Iterable[str]) -> None:
    if name not in choices:
        raise ValueError(unknown(what, name, choices))


def _is_needed(name: str, needs: Iterable[str]) -> None:
    if name not in needs:
        raise ValueError(f'the project does not need "{name}". Add it to the recipe\'s `needs`')


def _has_a_version(versions: list[str]) -> None:
    if not versions:
        raise ValueError("names no version, so the matrix would have no cell")


def _can_check(recipe: Recipe) -> None:
    if recipe.system in ("cmake", "meson") and recipe.check not in (AUTOMATIC, NO_CHECK):
        raise ValueError(f'a {recipe.system} project takes only "{AUTOMATIC}" or "{NO_CHECK}"')


def _is_one_kind(name: str, test: ProjectTest) -> None:
    if not name.strip() or name.startswith("("):
        raise ValueError(f'"{name}" cannot be the name of a test')
    if test.client and test.ranks:
        raise ValueError("has both a `client` and `ranks`. It is either a pair or an MPI test")
    if test.stop_server and not test.client:
        raise ValueError("has `stop_server`, but no `client`")


def _plain_name(name: str) -> None:
    if not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.+-]*", name):
        raise ValueError(f'"{name}" names a directory, so it takes only letters, digits and _.+-')


def _follow_needs(settings: Settings, chain: list[str]) -> None:
    """Check that the projects which the last one in `chain` needs exist, and form no circle."""
    for need in settings.recipes[chain[-1]].needs:
        _one_of("project", need, settings.recipes)
        if need in chain:
            raise ValueError(f"projects need each other: {' -> '.join([*chain, need])}")
        _follow_needs(settings, [*chain, need])


def _worker_exists(settings: Settings) -> None:
    if settings.worker >= settings.nworkers:
        raise ValueError(
            f"workers count from 0, so with nworkers = {settings.nworkers} "
            f"there is no worker {settings.worker}"
        )


def _names_an_axis(rule: Exclusion) -> None:
    if rule == Exclusion():
        raise ValueError("names no compiler, mode or provider, so it would exclude every cell")


def _has_bound(limit: Limit) -> None:
    if limit.min is None and limit.max is None:
        raise ValueError("needs `min` or `max`")
    if limit.min is not None and limit.max is not None and limit.min > limit.max:
        raise ValueError("has its `min` above its `max`")


def _has_variant(rule: Inclusion) -> None:
    if (rule.env or rule.args) and not rule.variant:
        raise ValueError('a cell with its own env or args needs a name: add variant = "..."')


_CXX = {
    "gcc": "g++",
    "clang": "clang++",
    "cc": "c++",
    "icx": "icpx",
    "icc": "icpc",
    "armclang": "armclang++",
    "amdclang": "amdclang++",
    "nvc": "nvc++",
}
_FAMILY = re.compile(rf"(?P<before>.*[/-])?(?P<family>{'|'.join(_CXX)})(?P<after>-[\d.]+)?")


def compiler_for(name: str, defined: Mapping[str, Compiler]) -> Compiler:
    """Resolve a name from `[compilers]`, a well-known compiler, or any program on PATH.

    A well-known compiler that is not installed is valid: it is missing, not misspelt.
    """
    if name in defined:
        return defined[name]
    if found := _FAMILY.fullmatch(name):
        return Compiler(
            name, f"{found['before'] or ''}{_CXX[found['family']]}{found['after'] or ''}"
        )
    if shutil.which(name):
        return Compiler(name)
    raise ValueError(unknown("compiler", name, [*_CXX, *defined]))


def container_for(name: str, settings: Settings) -> Container:
    """Return the table of this name under `[containers]`. Raises ValueError."""
    _one_of("container", name, settings.containers)
    _plain_name(name)
    if bool((container := settings.containers[name]).apptainer) == bool(container.podman):
        raise ValueError("needs either `apptainer`, an image's path, or `podman`, an image's name")
    return container


def compiler_label(name: str) -> str:
    """Return the compiler's name as it appears in the names of sessions and suites."""
    return Path(name).name
