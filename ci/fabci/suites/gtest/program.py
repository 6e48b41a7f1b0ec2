"""A googletest program, and how its tests are to be run."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from fabci.model.commands import Command
from fabci.model.errors import UsageError
from fabci.readers.gtest_list import filter_for

VALGRIND = (
    *("valgrind", "--tool=memcheck", "--leak-check=full", "--track-origins=yes"),
    *("--fair-sched=try", "--num-callers=25", "--error-exitcode=1"),
    "--child-silent-after-fork=yes",
)
# These would change which tests a process runs, or what it prints about them.
_OURS = ("filter", "repeat", "brief", "list_tests", "shuffle", "random_seed", "output", "flagfile")
_UNSET = dict.fromkeys(
    f"GTEST_{name.upper()}" for name in (*_OURS, "total_shards", "shard_index", "tap", "fail_fast")
)


@dataclass(frozen=True)
class Program:
    command: Command
    timeout: float
    """For each test, and for what a process does before its first and after its last."""
    filter: str | None = None
    launcher: Sequence[str] = ()
    """Goes before the command when tests are run."""
    seed: int | None = None
    """Set if the tests are shuffled."""

    def __post_init__(self) -> None:
        for word in self.command.argv[1:]:
            if word.partition("=")[0].removeprefix("--gtest_") in _OURS:
                raise UsageError(
                    f"--args: fabci cannot pass on {word}, as it runs tests in batches"
                )

    @property
    def is_under_valgrind(self) -> bool:
        return VALGRIND[0] in self.launcher

    @property
    def runs_disabled_tests(self) -> bool:
        return "--gtest_also_run_disabled_tests" in self.command.argv

    def listing(self) -> Command:
        chosen = [f"--gtest_filter={self.filter}"] if self.filter else []
        return self._with([*self.command.argv, "--gtest_list_tests", *chosen])

    def running(self, names: Sequence[str]) -> Command:
        shuffle = ["--gtest_shuffle", f"--gtest_random_seed={self.seed}"] if self.seed else []
        chosen = f"--gtest_filter={filter_for(names)}"
        return self._with([*self.launcher, *self.command.argv, *shuffle, chosen])

    def _with(self, argv: Sequence[str]) -> Command:
        return dataclasses.replace(self.command, argv=argv, env={**self.command.env, **_UNSET})
