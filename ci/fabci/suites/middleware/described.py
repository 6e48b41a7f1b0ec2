"""Turns the tests that a suite's TOML describes into tests that can be run."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fabci.config.suites import SuiteTest
from fabci.model import values
from fabci.model.commands import EVERY_CORE, Command, Side, Test
from fabci.model.metrics import metrics_of
from fabci.model.results import Outcome
from fabci.suites.middleware.debug_output import DEBUG_OUTPUT
from fabci.suites.middleware.deployment import Deployment
from fabci.suites.middleware.review import OutputCheck
from fabci.suites.middleware.selection import NameFilter
from fabci.suites.plan import Item, NotRun

_FIND_PROGRAMS = 'cd "$1" && find . -type f -perm -u+x'


@dataclass(frozen=True)
class _Variant:
    """One test, with one value chosen from each of its `each` lists."""

    name: str
    test: SuiteTest
    values: Mapping[str, str]

    def command(self, deployment: Deployment, text: str | None = None) -> Command:
        """Split the command before filling it in, so that each value stays one word."""
        parsed = values.command(text or self.test.command or "{file}")
        env = {
            name: value and deployment.fill(value, self.values)
            for name, value in parsed.env.items()
        }
        return Command([deployment.fill(word, self.values) for word in parsed.argv], env)


def described_tests(deployment: Deployment, name_filter: NameFilter) -> list[Item]:
    """Return the suite's selected tests. Finding their programs may take a build."""
    variants = [
        one for one in _variants(deployment) if one.test.files or name_filter.selects(one.name)
    ]
    if not variants:
        return []
    deployment.find_home([one.test.files or one.command(deployment).argv[0] for one in variants])
    variants = [
        file
        for one in variants
        for file in _files(deployment, one)
        if name_filter.selects(file.name)
    ]
    commands = [one.command(deployment).argv for one in variants]
    programs = [argv[0] for argv in commands]
    missing_programs = deployment.missing_programs(
        [program for program in programs if program.startswith("/")]
    )
    deployment.find_shared_windows(itertools.chain(*commands))
    items: list[Item] = []
    for variant, program in zip(variants, programs, strict=True):
        test = variant.test
        if reason := name_filter.excludes(variant.name) or _reason_to_skip(deployment, test):
            items.append(NotRun(variant.name, reason))
        elif program in missing_programs and not deployment.context.dry_run:
            outcome = Outcome.SKIPPED if test.optional else Outcome.ERROR
            items.append(NotRun(variant.name, f"{program} does not exist", outcome))
        else:
            items.append(_test(deployment, variant))
    return items


def _variants(deployment: Deployment) -> Iterator[_Variant]:
    suite, options = deployment.cell.suite, deployment.context.settings.middleware
    cadences = ("always", "weekly" if options.weekly else "change")
    for name, test in suite.tests.items():
        if test.cadence in cadences and (not options.group or {*options.group} & {*test.groups}):
            each = {**suite.each, **test.each}
            for chosen in itertools.product(*each.values()):
                yield _Variant(
                    " ".join([name, *chosen]), test, dict(zip(each, chosen, strict=True))
                )


def _files(deployment: Deployment, variant: _Variant) -> list[_Variant]:
    """Expand a test that has `files` into one test for each program in that directory.

    If there is none, one test remains, and is reported as a program that does not exist.
    """
    if not variant.test.files:
        return [variant]
    directory, context = deployment.fill(variant.test.files, variant.values), deployment.context
    host = context.hosts.local if context.dry_run else context.hosts[0]
    found = sorted(
        (host.check_output("sh", "-c", _FIND_PROGRAMS, "sh", directory) or "").splitlines()
    )
    return [
        _Variant(
            f"{variant.name} {Path(name).name}".strip(),
            variant.test,
            {**variant.values, "file": os.path.normpath(f"{directory}/{name}")},
        )
        for name in found or ["*"]
    ]


def _reason_to_skip(deployment: Deployment, test: SuiteTest) -> str | None:
    if test.hosts > deployment.host_count:
        return f"needs {test.hosts} hosts"
    if test.hosts_by_name and test.hosts > len(set(deployment.host_names)):
        return f"needs {test.hosts} hosts with different names"
    return deployment.missing_site_path([test.command, test.client, test.files, *test.env.values()])


def _test(deployment: Deployment, variant: _Variant) -> Test:
    suite = deployment.cell.suite
    test = variant.test
    options = deployment.context.settings.middleware
    env = {name: deployment.fill(value, variant.values) for name, value in test.env.items()}

    ranks, ppn = 1, options.ppn or test.ppn or suite.ppn
    if suite.runner == "mpi":
        ranks = options.ranks or test.ranks or suite.ranks or max(2, ppn * deployment.host_count)
    paths = deployment.data_paths(variant.command(deployment).argv, ranks, ppn)
    trace = suite.trace if test.trace is None else test.trace

    def command(text: str | None) -> Command:
        own = variant.command(deployment, text)
        own = dataclasses.replace(own, argv=[*own.argv, *options.args])
        return deployment.with_environment(own, env, paths, trace=trace)

    def with_ranks(patterns: Iterable[str]) -> list[str]:
        return [pattern.replace("{ranks}", str(ranks)) for pattern in patterns]

    limit = options.timeout or test.timeout or suite.timeout
    sides = [Side("test", command(None))]
    if suite.runner == "pair":
        server = Side("server", command(None), fails=[*suite.fails, *test.fails])
        sides = [server, Side("client", command(test.client), host=1)]
    elif suite.runner == "mpi":
        launch = deployment.under_launcher(
            command(None), ranks, ppn, limit, alone=True, by_name=test.hosts_by_name
        )
        # Open MPI gives the first ranks to its launcher's host, wherever that is in the list.
        names = deployment.host_names if test.hosts_by_name and not deployment.nodes else []
        sides = [Side("launcher", launch, host=names.index(min(names)) if names else 0)]
    by_provider = (suite.provider_passes.get(key, []) for key in deployment.cell.provider_keys)
    counters = deployment.port_counters(ranks)
    review = OutputCheck(
        deployment.proof(ranks, paths, test.traffic or suite.traffic, counters),
        test.reader or suite.reader,
        with_ranks([*suite.passes, *test.passes]),
        [*suite.fails, *test.fails],
        passes_on_hosts=(suite.provider_passes_hosts, with_ranks(itertools.chain(*by_provider))),
    )
    return Test(
        variant.name,
        sides,
        limit,
        before_start=counters.start if counters else None,
        review=review.verdict,
        noise=DEBUG_OUTPUT,
        measure=review.measurements,
        metrics=metrics_of(deployment.cell.suite.metrics, test.metrics),
        cores_per_side=EVERY_CORE,  # Most tests are benchmarks, and need the hosts to themselves.
    )
