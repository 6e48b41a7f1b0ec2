"""A googletest program: the commands that list and run its tests, and reading the list."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.host import Host
from fabci.logs.gtest_list import UnreadableListing, filter_for, listed_tests, tests_in_json
from fabci.model.commands import Command
from fabci.model.errors import FabciError, UsageError
from fabci.model.text import excerpt, printable
from fabci.suites.wrapper import Wrapper

VALGRIND = (
    *("valgrind", "--tool=memcheck", "--leak-check=full", "--track-origins=yes"),
    *("--fair-sched=try", "--num-callers=25", "--error-exitcode=1"),
    "--child-silent-after-fork=yes",
)
_RESERVED_FLAGS = (
    *("filter", "repeat", "brief", "list_tests", "shuffle", "random_seed", "output", "flagfile"),
    *("total_shards", "shard_index", "internal_run_death_test", "help"),
)
"""Flags that users may not pass: they change which tests a process runs, or what it prints."""
_FLAG = re.compile(r"--?gtest[_-](\w+)(?:=(.*))?", re.DOTALL)
_BAZEL_VARIABLES = ("TESTBRIDGE_TEST_ONLY", "TESTBRIDGE_TEST_RUNNER_FAIL_FAST", "XML_OUTPUT_FILE")
"""googletest takes its default filter, fail-fast and output file from these."""
_UNSET = dict.fromkeys(
    [
        *(f"GTEST_{name.upper()}" for name in (*_RESERVED_FLAGS, "tap", "fail_fast")),
        *_BAZEL_VARIABLES,
    ]
)
_REPLACED_VARIABLES = {
    "GTEST_TOTAL_SHARDS": ("1", "--nworkers"),
    "GTEST_SHARD_INDEX": ("0", "--worker"),
    "GTEST_REPEAT": ("1", "--repeat or --until-fail"),
    "GTEST_SHUFFLE": ("0", "--shuffle"),
    "GTEST_RANDOM_SEED": ("0", "--seed"),
    "GTEST_FAIL_FAST": ("0", "--fail-fast"),
    "GTEST_OUTPUT": ("", "junit.xml in the output directory"),
}
"""The value with which each changes nothing, and what takes its place."""
_RUN_DISABLED = "also_run_disabled_tests"

_MIN_LISTING_TIMEOUT = 60.0
"""Listing the tests gets at least this many seconds, even if the limit for a test is shorter."""


@dataclass(frozen=True)
class GtestProgram:
    """A googletest program, and how its tests are to be run."""

    command: Command
    timeout: float
    """The limit for each test, and for the time before a process's first test and after its last.
    """
    filter: str | None = None
    launcher: Sequence[str] = ()
    """Words that go before the command when tests are run, such as valgrind and its flags."""
    seed: int | None = None
    """The seed to shuffle the tests with. None keeps their order."""
    wrapper: Wrapper | None = None
    """It goes between the launcher and the command."""

    def __post_init__(self) -> None:
        for word in self.command.argv[1:]:
            if word == "--help" or ((flag := _FLAG.fullmatch(word)) and flag[1] in _RESERVED_FLAGS):
                raise UsageError(
                    f"--args: fabci cannot pass on {word}, as it runs tests in batches"
                )
        if self._switch("fail_fast"):
            raise UsageError(
                "--args: fabci cannot pass on --gtest_fail_fast, as the rest of a batch would be "
                "skipped even after a known failure. Use --fail-fast"
            )

    @property
    def is_under_valgrind(self) -> bool:
        return VALGRIND[0] in self.launcher

    @property
    def runs_disabled_tests(self) -> bool:
        if (by_flag := self._switch(_RUN_DISABLED)) is not None:
            return by_flag
        variable = {**os.environ, **self.command.env}.get(f"GTEST_{_RUN_DISABLED.upper()}")
        return variable not in (None, "0")

    def list_command(self, json_file: Path | None = None) -> Command:
        flags = [f"--gtest_output=json:{json_file}"] if json_file else []
        flags += ["--gtest_list_tests", *([f"--gtest_filter={self.filter}"] if self.filter else [])]
        return self._with_argv([*self.command.argv, *flags])

    def filter_without(self, names: Sequence[str]) -> str:
        """Return a filter for all that the program's own selects, except these tests."""
        wanted, _, unwanted = (self.filter or "").partition("-")
        return f"{wanted or '*'}-{':'.join(filter(None, [unwanted, filter_for(names)]))}"

    def run_command(
        self, names: Sequence[str], stem: Path = Path("wrapper"), wider_filter: str | None = None
    ) -> Command:
        """Return the command that runs some tests. `stem` starts the paths of a wrapper's files."""
        flags = ["--gtest_shuffle", f"--gtest_random_seed={self.seed}"] if self.seed else []
        if self._switch(_RUN_DISABLED) is None and self.runs_disabled_tests:
            flags.append(f"--gtest_{_RUN_DISABLED}")  # a host does not inherit the variable
        flags.append(f"--gtest_filter={wider_filter or filter_for(names)}")
        command = self._with_argv([*self.command.argv, *flags])
        command = self.wrapper.around(command, stem) if self.wrapper else command
        return dataclasses.replace(command, argv=[*self.launcher, *command.argv])

    def ignored_variables(self) -> list[str]:
        """Return a warning for each of googletest's variables that is set, and has no effect."""
        given = {**os.environ, **self.command.env}
        return [
            f"{name} is ignored, as fabci runs tests in batches. Use {flags}"
            for name, (default, flags) in _REPLACED_VARIABLES.items()
            if given.get(name) not in (None, "", default)
        ]

    def _switch(self, name: str) -> bool | None:
        """Whether the arguments turn one of googletest's switches on, or None if they lack it."""
        for flag in map(_FLAG.fullmatch, reversed(self.command.argv[1:])):
            if flag and flag[1] == name:
                return not (flag[2] or "").startswith(("0", "f", "F"))
        return None

    def _with_argv(self, argv: Sequence[str]) -> Command:
        return dataclasses.replace(self.command, argv=argv, env={**self.command.env, **_UNSET})


def list_tests(host: Host, program: GtestProgram, log: Path) -> list[str]:
    """Return the full names of the tests that the program's filter selects.

    Since version 1.8.1, googletest also writes the listing to a file, where the program's other
    output cannot spoil it. For a program that writes none, the printed listing is all there is.
    """
    with host.scratch() as scratch:
        file = scratch / "tests.json"
        ended = host.run(
            program.list_command(file), log, max(program.timeout, _MIN_LISTING_TIMEOUT)
        )
        if ended.status or ended.stopped:
            raise FabciError(f"listing the tests ended with {ended}\n{excerpt(log)}".rstrip())
        written = _read_from_host(host, file)
    try:
        if written is None:
            return _printed_tests(log)
        names = tests_in_json(written)
    except UnreadableListing as problem:
        raise FabciError(
            f"cannot tell which tests the program has: {problem}. Keep the program from printing "
            f"anything else under --gtest_list_tests, or end that output with a newline\n"
            f"{excerpt(log)}".rstrip()
        ) from None
    # A script that starts several programs prints all their tests, but the file has the last one's.
    with contextlib.suppress(UnreadableListing):
        return max(names, _printed_tests(log), key=len)
    return names


def _printed_tests(log: Path) -> list[str]:
    with log.open(encoding="utf-8", errors="replace") as lines:
        return listed_tests(map(printable, lines))


def _read_from_host(host: Host, file: Path) -> bytes | None:
    """Return a file's content, or None if the host has no such file."""
    if not host.name:
        return file.read_bytes() if file.exists() else None
    text = host.check_output("cat", file)
    return None if text is None else os.fsencode(text)
