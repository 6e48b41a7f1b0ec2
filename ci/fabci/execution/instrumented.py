"""The variables that every process of a suite gets when the builds under test are instrumented."""

import contextlib
import dataclasses
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.instrumentation import INSTRUMENTED
from fabci.model.commands import Command

COUNTS = "counts"
"""The directory for gcov's counts, below the run's directory on an SSH host."""
_PRELOADING = re.compile(r"\bstdbuf |\bLD_PRELOAD=")


@dataclass
class InstrumentedTests:
    """What a task has found out about the instrumentation of its programs.

    `builds.under_test` fills it in. This machine and the SSH hosts ask it about each command that
    they start, and a launcher's daemons are such commands, so MPI ranks inherit the variables.
    """

    modes: set[str] = field(default_factory=set)
    suppressions: dict[str, Path] = field(default_factory=dict)
    """For each variable of a sanitizer, the file of suppressions."""
    counts: Path | None = None
    """Where the processes of this machine write gcov's counts."""
    counted: dict[Path, Mapping[str, str]] = field(default_factory=dict)
    """The properties of each build whose counts are collected, by its entry in the cache."""
    _is_in_suite: bool = False
    _accepts_reports: bool = False

    @contextlib.contextmanager
    def in_suite(self, *, is_of_tests: bool, accepts_reports: bool) -> Iterator[None]:
        """Give the variables to the commands that start within the block, unless it is a build."""
        before = self._is_in_suite, self._accepts_reports
        self._is_in_suite, self._accepts_reports = is_of_tests, accepts_reports
        try:
            yield
        finally:
            self._is_in_suite, self._accepts_reports = before

    def add_to(self, command: Command, log: Path, host_directory: Path | None = None) -> Command:
        """Return the command with the variables. `host_directory` is the run's on an SSH host."""
        if not (self.modes and self._is_in_suite):
            return command
        given = {**os.environ, **command.env}
        # A sanitizer takes the last value of an option, so the user's own come after fabci's.
        env = {
            name: ":".join(filter(None, [*options, given.get(name)]))
            for name, options in self._options(preloads=_preloads(command, given)).items()
        }
        if self.counts:
            env["GCOV_PREFIX"] = str(host_directory / COUNTS if host_directory else self.counts)
            env["GCOV_PREFIX_STRIP"] = "0"
            env["GCOV_FABCI_TEST"] = f"{log.parent.name}/{log.stem}"
        return dataclasses.replace(command, env={**command.env, **env})

    def _options(self, *, preloads: bool) -> dict[str, list[str]]:
        options: dict[str, list[str]] = {}
        for mode in (INSTRUMENTED[name] for name in sorted(self.modes)):
            for name, value in mode.options.items():
                options[name] = [value]
            if mode.variable and self._accepts_reports:
                options[mode.variable].append(mode.to_accept_reports)
            if mode.variable and preloads:
                options[mode.variable] += filter(None, [mode.to_allow_preloads])
        for name, path in self.suppressions.items():
            plain = re.fullmatch(r"[\w/.+@=-]+", str(path))
            options.setdefault(name, []).append(
                f"suppressions={path}" if plain else f'suppressions="{path}"'
            )
        return options


def _preloads(command: Command, env: Mapping[str, str | None]) -> bool:
    """Tell whether a library is loaded before the sanitizer's runtime. stdbuf does that too."""
    return bool(env.get("LD_PRELOAD") or _PRELOADING.search(" ".join(command.argv)))
