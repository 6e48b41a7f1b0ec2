"""Chooses the suites, providers, MPIs and tests of a run, and checks their settings."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from fabci.config.providers import Provider, parse_provider
from fabci.config.references import selected_provider
from fabci.config.settings import Settings
from fabci.config.suites import ANY_PROVIDER, Middleware, SuiteDefinition, SuiteTest
from fabci.execution.machine.devices import MEMORY_DEVICES
from fabci.model.commands import PLACEHOLDERS
from fabci.model.errors import UsageError, unknown
from fabci.suites.middleware.mpi import KINDS

PLACEHOLDER = re.compile(r"(?<!\$)\{([a-z][a-z0-9_-]*)\}")
_COMMON_PLACEHOLDERS = (
    "home",
    "libfabric",
    "library",
    "provider",
    "core",
    "interface",
    "first_host",
    "second_host",
)
MPI_DIRECTORIES = ("mpi_include", "mpi_lib")
"""The placeholders for the directories of mpi.h and libmpi."""
_DEFAULT_MPI = "ompi"


@dataclass(frozen=True)
class MiddlewareCell:
    """One suite on one provider under one MPI."""

    name: str
    suite: SuiteDefinition
    provider: Provider
    mpi: str | None
    mpi_modes: Mapping[str, str]
    """The MPI's `provider_mode`."""

    @property
    def provider_keys(self) -> list[str]:
        """The keys that stand for this provider in a suite's tables, the most general first."""
        return list(dict.fromkeys([ANY_PROVIDER, self.provider.core, self.provider.label]))

    @property
    def mpi_mode(self) -> str | None:
        """The mode of the MPI's recipe that this provider needs, if it needs one."""
        keys = reversed(self.provider_keys)
        return next((self.mpi_modes[key] for key in keys if key in self.mpi_modes), None)


def cells(settings: Settings) -> list[MiddlewareCell]:
    """Return every combination of suite, provider and MPI that the settings ask for."""
    options = settings.middleware
    if not options.test:
        raise UsageError(f"--test is required. Choose from: {', '.join(sorted(settings.suites))}")
    names = [_valid_name("suite", name, settings.suites) for name in options.test]
    providers = [_provider("--providers", text, settings) for text in options.providers]
    chosen = []
    for name in dict.fromkeys(names):
        suite = settings.suites[name]
        _check_suite(f"suites.{name}", suite, settings)
        mpis = [_mpi(one, settings) for one in options.mpi or suite.mpis or [_DEFAULT_MPI]]
        combinations = itertools.product(
            dict.fromkeys(providers) or [selected_provider(settings)],
            dict.fromkeys(mpis) if suite.uses_mpi else [None],
        )
        for provider, mpi in combinations:
            modes = settings.mpis[mpi].provider_mode if mpi else {}
            chosen.append(MiddlewareCell(name, suite, provider, mpi, modes))
    _check_options(settings, chosen)
    return chosen


def _check_options(settings: Settings, chosen: list[MiddlewareCell]) -> None:
    options, suites = settings.middleware, [cell.suite for cell in chosen]
    groups = {group for suite in suites for test in suite.tests.values() for group in test.groups}
    for group in options.group:
        if group not in groups:
            raise UsageError(f"--group: {unknown('group', group, groups)}")
    for name in options.paths:
        _valid_name("path", name, {path for suite in suites for path in suite.site_paths})
    if options.mpi_home and len({cell.mpi for cell in chosen} - {None}) > 1:
        raise UsageError("--mpi-home is for one MPI. Give each its own `home` under [mpis]")
    if options.home and len({cell.name for cell in chosen}) > 1:
        raise UsageError("--home is for one suite. Give each its own `home` under [suites]")
    if options.launcher == "srun" and not all(suite.uses_mpi for suite in suites):
        raise UsageError("--launcher srun is for suites that run under MPI")


def _check_suite(key: str, suite: SuiteDefinition, settings: Settings) -> None:
    for recipe in filter(None, [suite.recipe, *suite.needs]):
        _valid_name(f"recipe in {key}:", recipe, settings.recipes)
    for device in suite.devices:
        _valid_name(f"device in {key}:", device, MEMORY_DEVICES)
    for name in {*suite.exclude, *suite.provider_env, *suite.provider_passes} - {ANY_PROVIDER}:
        _provider(key, name, settings)
    if suite.provider_line and re.compile(suite.provider_line).groups < 1:
        raise UsageError(f"{key}.provider_line needs a group that takes the provider's name")
    known = {
        *_COMMON_PLACEHOLDERS,
        *suite.needs,
        *suite.site_paths,
        *suite.paths,
        *["mpi", *MPI_DIRECTORIES] * suite.uses_mpi,
    }
    tables = [suite.env, suite.build_env, *suite.provider_env.values()]
    texts = [suite.directory, *suite.prepare, *suite.libraries]
    _check_placeholders(key, [*texts, *(value for env in tables for value in env.values())], known)
    if not suite.tests and suite.runner not in ("testlist", "multinode"):
        raise UsageError(f"{key} has no tests. Add [{key}.tests.NAME] with a command")
    for name, test in suite.tests.items():
        for problem in _problems(suite, test):
            raise UsageError(f"{key}.tests.{name} {problem}")
        own = {*known, *suite.each, *test.each, *["file"] * bool(test.files)}
        texts = [test.command, test.client, test.files, *test.env.values()]
        _check_placeholders(f"{key}.tests.{name}", texts, own)


def _problems(suite: SuiteDefinition, test: SuiteTest) -> Iterator[str]:
    if not (test.command or test.files):
        yield "needs a command, or files"
    if suite.runner == "pair" and not test.client:
        yield "needs a client"
    if test.client and suite.runner != "pair":
        yield 'has a client, which needs runner = "pair"'
    if not all({**suite.each, **test.each}.values()):
        yield "has an empty list under `each`"


def _check_placeholders(key: str, texts: Iterable[str | None], known: set[str]) -> None:
    known = known | {one.strip("{}") for one in PLACEHOLDERS}
    for name in PLACEHOLDER.findall(" ".join(filter(None, texts))):
        if name not in known:
            raise UsageError(f"{key}: {unknown('placeholder', name, known)}")


def _mpi(name: str, settings: Settings) -> str:
    name = _valid_name("MPI", name, settings.mpis)
    mpi = settings.mpis[name]
    if (mpi.kind or name) not in KINDS:
        raise UsageError(f"mpis.{name} needs a kind: {', '.join(KINDS)}")
    if mpi.recipe:
        recipe = _valid_name(f"recipe in mpis.{name}:", mpi.recipe, settings.recipes)
        key, modes = f"mpis.{name}.provider_mode", settings.recipes[recipe].modes
        for provider, mode in mpi.provider_mode.items():
            if provider != ANY_PROVIDER:
                _provider(key, provider, settings)
            if mode not in modes:
                raise UsageError(f"{key}: {unknown(f'mode of {recipe}', mode, modes)}")
    return name


def _provider(origin: str, text: str, settings: Settings) -> Provider:
    try:
        return parse_provider(text, settings.extra_providers)
    except ValueError as problem:
        raise UsageError(f"{origin}: {problem}") from None


def _valid_name(what: str, name: str, choices: Iterable[str]) -> str:
    """Return the choice that `name` means, or raise.

    Lower case is tried too, since libfabric's own CI scripts write some names, such as IMB, in
    capitals.
    """
    valid = list(choices)
    for candidate in (name, name.lower()):
        if candidate in valid:
            return candidate
    raise UsageError(unknown(what, name, valid))


@dataclass(frozen=True)
class NameFilter:
    """Applies the user's filter, and the user's and the suite's excludes, to the names of tests."""

    filter: str
    patterns: Sequence[str]
    seen: set[str] = field(default_factory=set)
    """Gets every name that `selects` is asked about."""

    @classmethod
    def of(cls, cell: MiddlewareCell, options: Middleware, seen: set[str]) -> "NameFilter":
        keys = cell.provider_keys if options.default_excludes else []
        usual = [pattern for key in keys for pattern in cell.suite.exclude.get(key, [])]
        return cls(options.filter or "", [*options.exclude, *usual], seen)

    def selects(self, name: str) -> bool:
        """Return whether the filter matches.

        Tests that it does not match stay out of the report.
        """
        self.seen.add(name)
        return bool(re.search(self.filter, name))

    def excludes(self, name: str) -> str | None:
        """Return the reason to record the test as skipped, or None if it is not excluded."""
        hit = next((pattern for pattern in self.patterns if re.search(pattern, name)), None)
        return None if hit is None else f'excluded by "{hit}"'
