"""What a suite is called in the report, and how to run it again."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from fabci.config.compilers import compiler_label
from fabci.context.context import Context
from fabci.execution.files import short_digest
from fabci.suites.naming import PROGRAM, build_choices, digest_of, name_suite
from fabci.suites.shards import Shard
from fabci.suites.ucx.catalogue import IN_RUN_TESTS, Suite
from fabci.suites.ucx.installation import with_workspace
from fabci.suites.ucx.job import Job


@dataclass(frozen=True)
class Naming:
    context: Context
    job: Job
    share: Shard
    variant: str | None
    mode: str | None

    def cell(self, suite: Suite) -> dict[str, str]:
        compiler = compiler_label(self.context.settings.compiler)
        return {"compiler": compiler, "mode": self.mode or suite.family, "suite": suite.name}

    def properties(self, suite: Suite) -> dict[str, str]:
        return self.cell(suite) | {PROGRAM: digest_of(self._program(suite))}

    def name(self, suite: Suite, share: Shard) -> str:
        options, parts = self.context.settings.ucx, [self.cell(suite)["compiler"], self.mode]
        if options.prefix:
            parts = [Path(options.prefix).name, short_digest(options.prefix)]
        parts += [self.variant, *(f"{name}={value}" for name, value in sorted(options.env.items()))]
        with self.context.hosts.only_first(suite.hosts):
            named = [*filter(None, parts), *self.context.hosts.name_parts]
        return name_suite(
            self.context, f"ucx.{suite.name}", named, self._program(suite), share
        ).text

    def _program(self, suite: Suite) -> list[object]:
        settings = with_workspace(self.context).settings
        gtest = [settings.gtest.args, sorted(settings.gtest.env.items())] * suite.needs_gtest
        built = settings.ucx.tree if settings.ucx.prefix else build_choices(settings)
        return [built, list(suite.arguments), gtest]

    def reproduce(self, suite: Suite, **changes: object) -> str:
        """A failure in `run-tests` is reproduced by its own suite's task."""
        context, invocation = self.context, self.context.invocation
        changes |= {"seed": self.job.seed, **self.share.flags_for_all}
        task = invocation.task
        if task == "ucx.run-tests":
            task = next(name for name, suites in IN_RUN_TESTS.items() if suite in suites)
            changes |= {"mode": None, "project": "ucx" if task == "run-mpi-tests" else None}
            task = task if changes["project"] else f"ucx.{task}"
        variables = {**self.job.variables, **invocation.variables}
        invocation = dataclasses.replace(invocation, task=task, variables=variables)
        return dataclasses.replace(context, invocation=invocation).reproduce(**changes)
