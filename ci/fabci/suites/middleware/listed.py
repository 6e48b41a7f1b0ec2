"""The tests of MPICH's suite, from its own lists. Only the programs that will run are made."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path

from fabci.builds.builder import make_programs
from fabci.builds.delivery import prefix_for_hosts
from fabci.model.commands import FAILING_CODES, Command, Expect, Side, Test
from fabci.model.results import Outcome
from fabci.suites.items import Item, NotRun
from fabci.suites.middleware import testlist
from fabci.suites.middleware.choice import Choice
from fabci.suites.middleware.review import Review
from fabci.suites.middleware.stage import Stage
from fabci.suites.middleware.testlist import ListedTest
from fabci.suites.mpi.kinds import CHATTER
from fabci.suites.shards import Shard


def listed_tests(stage: Stage, choice: Choice, share: Shard, logs: Path) -> list[Item]:
    context, suite, options = stage.context, stage.cell.suite, stage.context.settings.middleware
    roots = _roots(stage)
    if context.dry_run and not (roots[0] / "testlist").exists():
        return [NotRun(stage.cell.name, f"its tests are known once {roots[0]} is built")]
    lists = (suite.weekly_lists if options.weekly else []) or suite.lists or testlist.PLAIN_LISTS
    every = [test for test in testlist.read_testlists(roots, lists) if choice.takes(test.name)]
    assert stage.mpi
    # Another MPI is held to the standard alone, and has no part in MPICH's known failures.
    strict = stage.mpi.kind.style != "hydra"
    reasons = {t.name: choice.excludes(t.name) or t.reason_to_skip(strict=strict) for t in every}
    mine = share.take(every, lambda test: test.name)
    programs = [test.program for test in mine if not reasons[test.name]]
    errors = make_programs(context, stage.build, programs, logs) if stage.build else {}
    if stage.build and not context.dry_run:
        context.hosts.provide(roots[0])
    items: list[Item] = []
    for test in mine:
        if reason := reasons[test.name]:
            items.append(NotRun(test.name, reason))
        elif error := errors.get(test.program):
            items.append(NotRun(test.name, f"it does not compile: {error}", Outcome.ERROR))
        elif not context.dry_run and not (roots[0] / test.program).exists():
            items.append(NotRun(test.name, f"{test.program} has not been made", Outcome.ERROR))
        else:
            items.append(_test(stage, roots[0], test))
    return items


def _roots(stage: Stage) -> Sequence[Path]:
    """A home that the user gives is a tree in which the suite has been built."""
    stage.find_home(["{home}"])
    if stage.build and (entry := stage.build.entry):
        return [entry.tree, entry.source]
    home = Path(stage.values["home"])
    return [home if stage.context.dry_run else prefix_for_hosts(stage.context, home).prefix]


def _test(stage: Stage, root: Path, test: ListedTest) -> Test:
    options, program = stage.context.settings.middleware, root / test.program
    limit, env = options.timeout or test.time_limit, dict(test.env)
    if test.program == testlist.TEST_OF_THE_TIME_LIMIT:
        env["MPIEXEC_TIMEOUT"] = str(math.ceil(min(limit / 2, test.time_limit)))
    own = Command([str(program), *test.arguments, *options.args], env, program.parent)
    ppn = options.ppn or stage.cell.suite.ppn
    command = stage.launched(
        stage.plain(own, {}), test.ranks, ppn, limit, alone=False, more=test.launcher_arguments
    )
    must_fail = test.expect is not testlist.Expect.NO_ERRORS
    review = Review(
        stage.proof(test.ranks),
        check=lambda output: testlist.judge(test, output),
        is_cut_short=must_fail,
    )
    side = Side("launcher", command)
    return Test(
        test.name,
        [dataclasses.replace(side, expect=Expect(FAILING_CODES)) if must_fail else side],
        limit,
        review=review.verdict,
        noise=CHATTER,
        cores_per_side=test.ranks,
        # Tests of I/O and of names share files in their directory.
        exclusive=[f"mpich {name}" for name in (test.lock, _shared_files(test)) if name],
    )


def _shared_files(test: ListedTest) -> str:
    return "files" if {"io", "spawn"} & set(Path(test.program).parts) else ""
