"""Builds the user's project, and runs its build system's tests and those of `[tests]`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabci.builds.cache import Cache
from fabci.builds.checkouts import BUILD_FILES, BuildSystem, build_file_in, name_in, new_recipe_name
from fabci.builds.container_builds import local_build_host
from fabci.builds.other_versions import prefix_named_by
from fabci.config.instrumentation import INSTRUMENTED, base_mode
from fabci.config.project import NO_CHECK, USUAL_MODES
from fabci.config.references import compiler_label
from fabci.config.settings import Recipe
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.model import values
from fabci.model.errors import FabciError, UsageError, unknown
from fabci.model.results import bad_cases
from fabci.suites import library_under_test
from fabci.suites.excludes import note_unused_excludes
from fabci.suites.make_check import check_with_make
from fabci.suites.naming import SuiteName, build_choices, name_suite
from fabci.suites.plan import NotRun, SuitePlan, run_plan
from fabci.suites.project.compiled import check_compiler
from fabci.suites.project.ctest import list_ctest
from fabci.suites.project.meson import list_meson_tests
from fabci.suites.project.ordering import OrderedTest, run_in_order, select, take_share
from fabci.suites.project.programs import ProjectPrograms, check_placeholders, idle_limits
from fabci.suites.project.under_test import (
    ProjectChoices,
    ProjectUnderTest,
    build_under_test,
    check_loaded_versions,
    check_versions,
)
from fabci.suites.shards import Shard

_PROGRAMS, _MAKE = "tests", "make-check"
_KINDS = {"cmake": "ctest", "meson": "meson", "autotools": _MAKE, "make": _MAKE}
"""The name of the suite for each build system's tests."""
_NO_TESTS = (
    "the project defines no test. If its build system has none, "
    f'set check = "{NO_CHECK}" in its recipe'
)


def run_project_tests(
    context: Context, choices: ProjectChoices, system: BuildSystem | None
) -> None:
    """Run all tests of the settings' project, or with `system` only those of that build system."""
    context = _with_recipe(context, system)
    settings, recipe = context.settings, context.settings.recipes[context.settings.project]
    kinds = [_KINDS[recipe.system]] if system or recipe.check != NO_CHECK else []
    kinds += [_PROGRAMS] if settings.tests and not system else []
    if not kinds and not context.report.allow_empty:
        raise UsageError(
            f'{settings.project} has no tests: its recipe has check = "{NO_CHECK}", and there is '
            "no [tests.NAME]. `build` only builds it"
        )
    check_versions(context, choices)
    if _PROGRAMS in kinds:
        check_placeholders(settings)
        for warning in idle_limits(settings):
            context.console.warn(warning)
    context.supervisor.secrets.learn(choices.env)
    with contextlib.suppress(library_under_test.CannotRun):
        _require_compiler(context, choices, kinds[0] if kinds else "build")
        _ProjectRun(context, build_under_test(context, choices)).run(kinds)


def _with_recipe(context: Context, system: BuildSystem | None) -> Context:
    """Return a context whose project is the user's. One without a recipe gets the usual one."""
    settings = context.settings
    own = settings.recipes[settings.project].system
    if settings.has_own_project and system in (None, own):
        return context
    if settings.has_own_project:
        raise UsageError(f"the recipe {settings.project} is for {own}, not {system}. Use run-tests")
    root = Path(settings.source or Path.cwd())
    file = build_file_in(root)
    found = system or (file and BUILD_FILES[file.name])
    if found not in ("cmake", "meson") or "project" in context.invocation.flags:
        raise UsageError(
            f"the project is {settings.project}, which has suites of its own. For another project, "
            "run `fabci init` in its checkout, or give run-ctest or run-meson-tests its --source"
        )
    assert found
    needed = next(name for name, its in BUILD_FILES.items() if its == found)
    if root.is_dir() and not settings.ref and not (root / needed).is_file():
        raise UsageError(f"the source {root} has no {needed}")
    name = new_recipe_name(name_in(root, found), root, settings.recipes)
    # Nobody has chosen a build type, and one with NDEBUG would turn off the tests' assertions.
    modes = {**USUAL_MODES[found], "reg": []}
    if settings.mode not in (known := [*modes, *INSTRUMENTED]):
        raise UsageError(f"--mode: {unknown('mode', settings.mode, known)}")
    recipes = {**settings.recipes, name: Recipe(system=found, modes=modes)}
    return context.with_settings(project=name, source=settings.source or str(root), recipes=recipes)


def _require_compiler(context: Context, choices: ProjectChoices, kind: str) -> None:
    settings = context.settings
    recipe, compiler = settings.recipes[settings.project], compiler_label(settings.compiler)
    mode = settings.mode if settings.mode in INSTRUMENTED else base_mode(recipe, settings.mode)
    name = f"{kind}({'-'.join([settings.project, compiler, mode, *choices.name_parts])})"
    cell = {"compiler": compiler, "mode": mode, **choices.axes}
    with library_under_test.recording_failure(context, name, cell, may_skip=choices.may_skip):
        local_build_host(context).toolchain()


class _ProjectRun:
    """Runs the suites of one build."""

    def __init__(self, context: Context, project: ProjectUnderTest) -> None:
        self._context, self._project, self._choices = context, project, project.choices
        self._shard = Shard.of(context.settings)

    def run(self, kinds: Sequence[str]) -> None:
        context, choices = self._context, self._choices
        if context.dry_run and not self._project.entry.manifest():
            for kind in (kind for kind in kinds if kind in ("ctest", "meson")):
                context.console.say(f"# the tests of {kind} are known once the project is built")
            kinds = [kind for kind in kinds if kind not in ("ctest", "meson")]
        listed: dict[str, list[OrderedTest]] = {}
        for kind in kinds:
            with self._recording_errors(kind):
                if not listed and not context.dry_run:
                    check_compiler(self._project)
                    check_loaded_versions(context, self._project)
                listed[kind] = self._list(kind)
        patterns = {f'"{one.pattern}"': one.search for one in choices.exclude}
        note_unused_excludes(context, patterns, [t.name for some in listed.values() for t in some])
        chosen = {kind: select(tests, choices) for kind, tests in listed.items()}
        # A filter need not match a test of every suite, but it has to match one.
        is_filtered = choices.filter or choices.label
        due = [kind for kind in kinds if chosen[kind] or not is_filtered] or kinds[:1]
        for kind in due:
            if context.settings.fail_fast and any(bad_cases(context.report.suites)):
                break
            if not listed[kind] and not context.report.allow_empty:
                with self._recording_errors(kind):
                    raise FabciError(_NO_TESTS)
            self._run_suite(kind, chosen[kind])

    def _list(self, kind: str) -> list[OrderedTest]:
        context, project = self._context, self._project
        if kind == _MAKE:  # make cannot list its tests, so it is one. Its own suite runs it.
            target = project.configuration.recipe.make_target
            return [OrderedTest(NotRun(f"make {target}", ""))]
        if kind == _PROGRAMS:  # they are made once they are selected, as only some need an MPI
            return [OrderedTest(NotRun(name, "")) for name in context.settings.tests]
        with self._lock("list"):
            if not context.dry_run:
                project.entry.stop_sharing()
            if kind == "ctest":
                return list_ctest(project, is_wrapped=bool(context.settings.wrapper))
            logs = context.report.out.logs_of(self._name(kind).text).absolute()
            return list_meson_tests(context, project, logs)

    def _run_suite(self, kind: str, chosen: Sequence[OrderedTest]) -> None:
        context, project, choices = self._context, self._project, self._choices
        mine, shard_properties = take_share(chosen, self._shard.for_another_suite())
        name = self._name(kind)
        properties = self._properties(name)
        if kind == _MAKE and mine and not _is_excluded(mine[0]):
            check_with_make(
                dataclasses.replace(context, hosts=context.hosts.only_local()),
                project.build,
                name.text,
                properties | shard_properties,
                project.environment(),
                allow_empty=context.report.allow_empty
                or project.configuration.recipe.system == "make",
                timeout=choices.timeout,
            )
            return
        with self._recording_errors(kind):
            if kind == _PROGRAMS:
                programs = ProjectPrograms(context, project)
                mine = [t if _is_excluded(t) else OrderedTest(programs.test(t.name)) for t in mine]
        plan = SuitePlan(
            name.text,
            [test.item for test in mine],
            properties,
            shard_properties,
            jobs=choices.jobs,
            allow_empty=bool(context.report.allow_empty),
            reproduce=self._reproduce,
            wraps_itself=kind == "meson",
            set_up=lambda _: self._provide(),
            schedule=functools.partial(run_in_order, context, mine),
        )
        # Tests write into the build tree. Shards run different ones, but may share a fixture.
        # `make check` removes the files of earlier tests, so none may be running then.
        has_make = _KINDS[project.configuration.recipe.system] == _MAKE
        is_shared = has_make or any(test.is_related for test in chosen)
        with self._lock("-".join(["check", *([] if is_shared else self._shard.name_parts)])):
            run_plan(context, plan)

    def _provide(self) -> None:
        project = self._project
        with self._lock("list"):
            project.entry.stop_sharing()
        for directory in dict.fromkeys([project.entry.source, project.tree]):
            self._context.hosts.provide(directory)

    def _lock(self, part: str) -> contextlib.AbstractContextManager[object]:
        context, path = self._context, self._project.entry.path
        if context.dry_run:
            return contextlib.nullcontext()
        cache = Cache(Path(context.settings.cache))
        return cache.lock_for_writing(context, path, f"the tests of {path.name}", part)

    def _name(self, kind: str) -> SuiteName:
        context, choices = self._context, self._choices
        hosts = [] if kind == _MAKE else context.hosts.name_parts
        versions = [
            (name, str(prefix_named_by(one) or one)) for name, one in choices.against.items()
        ]
        program = [build_choices(context.settings), versions, sorted(choices.env.items())]
        return name_suite(context, kind, [*self._project.name_parts, *hosts], program, self._shard)

    def _properties(self, name: SuiteName) -> dict[str, str]:
        choices = self._choices
        properties = {**self._project.build.properties, **choices.axes, **name.properties}
        if choices.filter:
            properties["matching"] = choices.filter.pattern
        if choices.label:
            properties["selected"] = choices.label.pattern
        if choices.exclude:
            properties["excluding"] = " ".join(one.pattern for one in choices.exclude)
        return properties

    @contextlib.contextmanager
    def _recording_errors(self, kind: str) -> Iterator[None]:
        """Record an error that comes before a suite's tests as that suite's only case."""
        try:
            yield
        except FabciError as problem:
            if self._context.dry_run or isinstance(problem, UsageError):
                raise
            name = self._name(kind)
            with open_suite(self._context, name.text, self._properties(name)):
                raise

    def _reproduce(self, test: str | None) -> str:
        if test is None:
            return self._context.reproduce()
        flags = {"filter": values.exactly(test), "label": None, **self._shard.flags_for_all}
        return self._context.reproduce(**flags)


def _is_excluded(test: OrderedTest) -> bool:
    return isinstance(test.item, NotRun) and bool(test.item.reason)
