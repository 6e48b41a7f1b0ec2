"""MPICH's test suite: reads its `testlist` files, makes tests of them and judges the output."""

import dataclasses
import enum
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.builds.builder import make_programs
from fabci.builds.delivery import prefix_for_hosts
from fabci.model.commands import FAILING_CODES, Command, Expect, Side, Test
from fabci.model.errors import UsageError, unknown
from fabci.model.metrics import metrics_of
from fabci.model.results import Outcome
from fabci.model.text import read_text
from fabci.suites.middleware.debug_output import DEBUG_OUTPUT
from fabci.suites.middleware.deployment import Deployment
from fabci.suites.middleware.review import OutputCheck
from fabci.suites.middleware.selection import NameFilter
from fabci.suites.plan import Item, NotRun
from fabci.suites.shards import Shard

PLAIN_LISTS = ("testlist",)

_NO_ERRORS = re.compile(r"No [Ee]rrors")
_RANK_LABEL = re.compile(r"^\[\d+(?:,\d+)?\](?:<std(?:out|err)>:)? ?")
_HARMLESS = re.compile(
    r"""Test\ Passed$ | .*FORTRAN\ STOP | .*(?:requesting\ checkpoint|checkpoint\ completed)$
    | srun:\ error:\ .*:\ signal:\ Communication\ connection\ failure
    | Warning:\ Permanently\ added\ .*\ known\ hosts
    | MPI\ startup\(\):                                     # Intel MPI, I_MPI_DEBUG
    | \[[^]\s]+:\d+\]\ \S*[bm]tl_ofi_component\.c:\d+:      # Open MPI, opal_common_ofi_verbose
    | libfabric\ provider:                                  # MPICH, MPIR_CVAR_DEBUG_SUMMARY
    """,
    re.VERBOSE,
)
_NOT_STARTED = re.compile(
    r"execvp error on file|unable to launch the specified application"
    r"|error while loading shared libraries"
)
_TIMED_OUT = re.compile(r"APPLICATION TIMED OUT")
TEST_OF_THE_TIME_LIMIT = "init/timeout"
_MAX_MEMORY_GB = 20


class ExpectedResult(enum.Enum):
    """How a test is meant to end. The values are those of `resultTest=` in a list."""

    NO_ERRORS = ""
    FAILURE_STATUS = "TestStatus"
    FATAL_ERROR = "TestErrFatal"
    NO_ERRORS_AND_FAILURE_STATUS = "TestStatusNoErrors"


@dataclass(frozen=True)
class ListedTest:
    """One line of a `testlist` file."""

    name: str
    """The program, ranks, arguments and variables, as in `pt2pt/sendrecv3 2 -isendrecv`. It is
    unique.
    """
    program: str
    """A path below the root of the suite."""
    ranks: int = 2
    arguments: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    launcher_arguments: tuple[str, ...] = ()
    time_limit: float = 180
    expect: ExpectedResult = ExpectedResult.NO_ERRORS
    xfail: str = ""
    """Why MPICH is known to fail it."""
    standard: bool = True
    """False if it relies on more than the MPI standard."""
    memory: float = 0
    """The memory that it needs, in gigabytes."""
    lock: str = ""
    """Tests that name the same lock must not run at the same time."""

    def reason_to_skip(self, *, strict: bool = False) -> str | None:
        """Return why the test is not run, or None.

        `strict` is for other MPIs: it tests only the standard, and ignores MPICH's known failures.
        """
        if strict and not self.standard:
            return "relies on more than the MPI standard"
        if self.xfail and not strict:
            return f"known to fail: {self.xfail}"
        if self.memory > _MAX_MEMORY_GB:
            return f"needs {self.memory:g} GB of memory"
        return None


def read_testlists(roots: Sequence[Path], lists: Sequence[str] = PLAIN_LISTS) -> list[ListedTest]:
    """Return every test, in order. `roots` is the build tree and the source, as both have lists."""
    tests, seen = [], Counter[str]()
    for test in _read_directory(roots, lists, ListedTest("", "."), ()):
        seen[test.name] += 1
        suffix = f" #{seen[test.name]}" if seen[test.name] > 1 else ""
        tests.append(dataclasses.replace(test, name=test.name + suffix))
    return tests


def judge(test: ListedTest, output: str) -> str | None:
    """Return what is wrong with the output of a run whose exit status was as expected, or None."""
    # runtests would take this for the failure that a test expects.
    if _TIMED_OUT.search(output) and test.program != TEST_OF_THE_TIME_LIMIT:
        return "the launcher's time limit ended it"
    if test.expect in (ExpectedResult.NO_ERRORS, ExpectedResult.NO_ERRORS_AND_FAILURE_STATUS):
        lines = _own_lines(output)
        verdict = next((i for i, line in enumerate(lines) if _NO_ERRORS.fullmatch(line)), None)
        if others := [line for index, line in enumerate(lines) if index != verdict]:
            return f"unexpected output: {others[0][:200]}"
        if verdict is None:
            return 'it did not print "No Errors"'
    return "the program did not start" if _NOT_STARTED.search(output) else None


def _own_lines(output: str) -> list[str]:
    """Return the lines that the test printed, without those of the launcher and the MPI."""
    lines = (_RANK_LABEL.sub("", raw).strip() for raw in output.splitlines())
    text = "".join(f"{line}\n" for line in lines if line and not _HARMLESS.match(line))
    return DEBUG_OUTPUT.sub("", text).splitlines()


def _read_directory(
    roots: Sequence[Path], lists: Sequence[str], listed: ListedTest, above: tuple[str, ...]
) -> Iterator[ListedTest]:
    """Yield the tests of a directory.

    `listed` is the line that named it, whose reasons to skip apply to every test in it.
    """
    directory = listed.program
    if directory in above:
        raise UsageError(f"the test list of {roots[0] / above[-1]} leads back to {directory}")
    queue, required = list(dict.fromkeys(lists)), {"testlist"}
    for name in queue:
        files = [path for root in roots if (path := root / directory / name).is_file()]
        if not files and name in required:
            raise UsageError(f"{roots[0] / directory} has no {name}")
        for number, text in enumerate(read_text(files[0]).splitlines() if files else (), 1):
            words = text.partition("#")[0].split()
            # `!directory:target` asks for a library, which make builds with the program.
            if not words or words[0].startswith("!"):
                continue
            if words[0] == "include" and len(words) == 2:
                required.add(words[1])
                if words[1] not in queue:
                    queue.append(words[1])
                continue
            try:
                test = _parse(words, listed)
            except ValueError as problem:
                raise UsageError(f"{files[0]}:{number}: {problem}") from None
            if any((root / test.program).is_dir() for root in roots):
                yield from _read_directory(roots, lists, test, (*above, directory))
            else:
                yield test


def _parse(words: list[str], parent: ListedTest) -> ListedTest:
    program = posixpath.normpath(posixpath.join(parent.program, words[0]))
    if program.partition("/")[0] in ("", ".."):
        raise ValueError(f"{words[0]} is outside the suite")
    ranks = words[1] if len(words) > 1 and "=" not in words[1] else "2"
    if not ranks.isdecimal() or not int(ranks):
        raise ValueError(f'"{ranks}" is not a number of ranks')
    options: dict[str, list[str]] = {}
    for key, equals, value in (word.partition("=") for word in words[1:]):
        if equals:  # runtests ignores other words and keys too, and the shipped lists have some
            options.setdefault(key, []).append(value)
    last = {key: values[-1] for key, values in options.items()}
    arguments, variables = options.get("arg", []), options.get("env", [])
    if bad := [variable for variable in variables if "=" not in variable[1:]]:
        raise ValueError(f"env={bad[0]} is not env=NAME=VALUE")
    if (result := last.get("resultTest", "")) not in (
        kinds := [kind.value for kind in ExpectedResult]
    ):
        raise ValueError(unknown("resultTest", result, filter(None, kinds)))
    extension = last.get("strict", "").lower() == "false" or last.get("mpix", "").lower() == "true"
    return ListedTest(
        name=" ".join([program, ranks, *arguments, *variables]),
        program=program,
        ranks=int(ranks),
        arguments=tuple(arguments),
        env={name: value for name, _, value in (text.partition("=") for text in variables)},
        launcher_arguments=tuple(options.get("mpiexecarg", [])),
        time_limit=_number(last, "timeLimit") or ListedTest.time_limit,
        expect=ExpectedResult(result),
        xfail=", ".join(options.get("xfail", [])) or parent.xfail,
        standard=parent.standard and not extension,
        memory=_number(last, "mem"),
        lock=last.get("lock", ""),
    )


def _number(options: Mapping[str, str], key: str) -> float:
    if not re.fullmatch(r"\d+(\.\d*)?", text := options.get(key, "0")):
        raise ValueError(f"{key}={text} is not a number")
    return float(text)


def listed_tests(
    deployment: Deployment, name_filter: NameFilter, shard: Shard, logs: Path
) -> list[Item]:
    """Return this worker's tests. Only the programs that will run are compiled."""
    context = deployment.context
    suite = deployment.cell.suite
    options = deployment.context.settings.middleware
    roots = _roots(deployment)
    if context.dry_run and not (roots[0] / "testlist").exists():
        return [NotRun(deployment.cell.name, f"its tests are known once {roots[0]} is built")]
    lists = (suite.weekly_lists if options.weekly else []) or suite.lists or PLAIN_LISTS
    every = [test for test in read_testlists(roots, lists) if name_filter.selects(test.name)]
    assert deployment.mpi
    # Another MPI is tested against the standard only, and MPICH's known failures do not apply.
    strict = deployment.mpi.kind.style != "hydra"
    reasons = {
        t.name: name_filter.excludes(t.name) or t.reason_to_skip(strict=strict) for t in every
    }
    in_shard = shard.take(every, lambda test: test.name)
    programs = [test.program for test in in_shard if not reasons[test.name]]
    errors = make_programs(context, deployment.build, programs, logs) if deployment.build else {}
    if deployment.build and not context.dry_run:
        context.hosts.provide(roots[0])
    deployment.find_shared_windows(str(roots[0] / program) for program in programs)
    items: list[Item] = []
    for test in in_shard:
        if reason := reasons[test.name]:
            items.append(NotRun(test.name, reason))
        elif error := errors.get(test.program):
            items.append(NotRun(test.name, f"it does not compile: {error}", Outcome.ERROR))
        elif not context.dry_run and not (roots[0] / test.program).exists():
            items.append(NotRun(test.name, f"{test.program} has not been made", Outcome.ERROR))
        else:
            items.append(_test(deployment, roots[0], test))
    return items


def _roots(deployment: Deployment) -> Sequence[Path]:
    """Return the directories that hold the lists. A home that the user gives is a built tree."""
    deployment.find_home(["{home}"])
    if deployment.build and (entry := deployment.build.entry):
        return [entry.tree, entry.source]
    home = Path(deployment.values["home"])
    if deployment.context.dry_run:
        return [home]
    return [prefix_for_hosts(deployment.context, home, is_under_test=False).prefix]


def _test(deployment: Deployment, root: Path, test: ListedTest) -> Test:
    options, program = deployment.context.settings.middleware, root / test.program
    limit, env = options.timeout or test.time_limit, dict(test.env)
    if test.program == TEST_OF_THE_TIME_LIMIT:
        env["MPIEXEC_TIMEOUT"] = str(math.ceil(min(limit / 2, test.time_limit)))
    own = Command([str(program), *test.arguments, *options.args], env, program.parent)
    ppn = options.ppn or deployment.cell.suite.ppn
    paths = deployment.data_paths(own.argv, test.ranks, ppn)
    command = deployment.under_launcher(
        deployment.with_environment(own, {}, paths),
        test.ranks,
        ppn,
        limit,
        alone=False,
        more=test.launcher_arguments,
    )
    must_fail = test.expect is not ExpectedResult.NO_ERRORS
    review = OutputCheck(
        deployment.proof(test.ranks, paths, deployment.cell.suite.traffic),
        check=lambda output: judge(test, output),
        is_cut_short=must_fail,
    )
    side = Side("launcher", command)
    return Test(
        test.name,
        [dataclasses.replace(side, expect=Expect(FAILING_CODES)) if must_fail else side],
        limit,
        review=review.verdict,
        metrics=metrics_of(deployment.cell.suite.metrics),
        noise=DEBUG_OUTPUT,
        cores_per_side=test.ranks,
        # Tests of I/O and of names share files in their directory.
        exclusive=[f"mpich {name}" for name in (test.lock, _shared_files(test)) if name],
    )


def _shared_files(test: ListedTest) -> str:
    """Return the name of a lock for tests that share files, or an empty string."""
    return "files" if {"io", "spawn"} & set(Path(test.program).parts) else ""
