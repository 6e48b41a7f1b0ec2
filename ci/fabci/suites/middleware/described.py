"""Turns the tests that a suite's TOML describes into tests that can be run."""

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from fabci.config.middleware import SuiteTest
from fabci.model import values
from fabci.model.commands import Command, Side, Test
from fabci.model.results import Outcome
from fabci.suites.items import Item, NotRun
from fabci.suites.middleware.choice import Choice
from fabci.suites.middleware.review import Review
from fabci.suites.middleware.stage import Stage
from fabci.suites.mpi.kinds import CHATTER

_EVERY_CORE = 1 << 16
"""Most of these are benchmarks, which must have their hosts to themselves."""
_PROGRAMS = 'cd "$1" && find . -type f -perm -u+x'


@dataclass(frozen=True)
class _Variant:
    name: str
    test: SuiteTest
    values: Mapping[str, str]

    def command(self, stage: Stage, text: str | None = None) -> Command:
        """Split before it is filled in, so that a value stays one word whatever it holds."""
        parsed = values.command(text or self.test.command or "{file}")
        env = {name: value and stage.fill(value, self.values) for name, value in parsed.env.items()}
        return Command([stage.fill(word, self.values) for word in parsed.argv], env)


def described_tests(stage: Stage, choice: Choice) -> list[Item]:
    """Finds the suite's programs on the way, which may take a build."""
    variants = [one for one in _variants(stage) if one.test.files or choice.takes(one.name)]
    if not variants:
        return []
    stage.find_home([one.test.files or one.command(stage).argv[0] for one in variants])
    variants = [file for one in variants for file in _files(stage, one) if choice.takes(file.name)]
    programs = [one.command(stage).argv[0] for one in variants]
    absent = stage.absent([program for program in programs if program.startswith("/")])
    items: list[Item] = []
    for variant, program in zip(variants, programs, strict=True):
        test = variant.test
        if reason := choice.excludes(variant.name) or _obstacle(stage, test):
            items.append(NotRun(variant.name, reason))
        elif program in absent and not stage.context.dry_run:
            items.append(NotRun(variant.name, f"{program} does not exist", Outcome.ERROR))
        else:
            items.append(_test(stage, variant))
    return items


def _variants(stage: Stage) -> Iterator[_Variant]:
    suite, options = stage.cell.suite, stage.context.settings.middleware
    cadences = ("always", "weekly" if options.weekly else "change")
    for name, test in suite.tests.items():
        if test.cadence in cadences and (not options.group or {*options.group} & {*test.groups}):
            each = {**suite.each, **test.each}
            for chosen in itertools.product(*each.values()):
                yield _Variant(
                    " ".join([name, *chosen]), test, dict(zip(each, chosen, strict=True))
                )


def _files(stage: Stage, variant: _Variant) -> list[_Variant]:
    """A directory without programs stays one test, whose program does not exist."""
    if not variant.test.files:
        return [variant]
    directory, context = stage.fill(variant.test.files, variant.values), stage.context
    host = context.hosts.local if context.dry_run else context.hosts[0]
    found = sorted((host.ask("sh", "-c", _PROGRAMS, "sh", directory) or "").splitlines())
    return [
        _Variant(
            f"{variant.name} {Path(name).name}".strip(),
            variant.test,
            {**variant.values, "file": os.path.normpath(f"{directory}/{name}")},
        )
        for name in found or ["*"]
    ]


def _obstacle(stage: Stage, test: SuiteTest) -> str | None:
    if test.hosts > stage.host_count:
        return f"needs {test.hosts} hosts"
    return stage.unset_path([test.command, test.client, test.files, *test.env.values()])


def _test(stage: Stage, variant: _Variant) -> Test:
    suite, test, options = stage.cell.suite, variant.test, stage.context.settings.middleware
    env = {name: stage.fill(value, variant.values) for name, value in test.env.items()}

    def command(text: str | None) -> Command:
        own = variant.command(stage, text)
        return stage.plain(dataclasses.replace(own, argv=[*own.argv, *options.args]), env)

    limit = options.timeout or test.timeout or suite.timeout
    ranks, sides = 1, [Side("test", command(None))]
    if suite.runner == "pair":
        sides = [Side("server", command(None)), Side("client", command(test.client), host=1)]
    elif suite.runner == "mpi":
        ppn = options.ppn or test.ppn or suite.ppn
        ranks = options.ranks or test.ranks or suite.ranks or max(2, ppn * stage.host_count)
        sides = [Side("launcher", stage.launched(command(None), ranks, ppn, limit, alone=True))]
    by_provider = (suite.provider_passes.get(key, []) for key in stage.cell.provider_keys)
    passes = [*suite.passes, *itertools.chain(*by_provider), *test.passes]
    review = Review(
        stage.proof(ranks),
        test.reader or suite.reader,
        [pattern.replace("{ranks}", str(ranks)) for pattern in passes],
        [*suite.fails, *test.fails],
        caveat=stage.mpi.kind.caveat if stage.mpi else "",
    )
    return Test(
        variant.name,
        sides,
        limit,
        review=review.verdict,
        noise=CHATTER,
        measure=review.measurements,
        cores_per_side=_EVERY_CORE,
    )
