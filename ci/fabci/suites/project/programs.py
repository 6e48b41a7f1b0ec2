"""Turns the tables under `[tests]` into tests: programs, pairs and MPI jobs."""

import dataclasses
import functools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from fabci.config.project import ProjectTest
from fabci.config.settings import Settings
from fabci.config.suites import Mpi
from fabci.context.context import Context
from fabci.execution.host import on_each
from fabci.model import commands, values
from fabci.model.commands import EVERY_CORE, WRAPPER, CaseVerdict, Command, Side, Test
from fabci.model.errors import MissingPart, UsageError, unknown
from fabci.model.metrics import metrics_of
from fabci.model.results import Outcome
from fabci.suites.apps import default_readiness
from fabci.suites.middleware.mpi import KINDS, LAUNCHERS, MpiInstallation, MpiJob
from fabci.suites.middleware.review import OutputCheck
from fabci.suites.middleware.selection import PLACEHOLDER
from fabci.suites.project import googletest
from fabci.suites.project.under_test import ProjectUnderTest

_LINGER = 10.0
"""Seconds for which a server may outlive its client."""
_OF_THE_RUNNER = (*commands.PLACEHOLDERS, commands.CLIENT, commands.SSH, WRAPPER)


def check_placeholders(settings: Settings) -> None:
    """Raise for a misspelt placeholder, before anything is built."""
    known = {"build", "source", "prefix", *settings.all_needs()}
    known |= {one.strip("{}") for one in _OF_THE_RUNNER}
    for name, test in settings.tests.items():
        for word in PLACEHOLDER.findall(
            " ".join([test.command, test.client or "", *test.env.values()])
        ):
            if word not in known:
                raise UsageError(f"tests.{name}: {unknown('placeholder', word, known)}")


def idle_limits(settings: Settings) -> Iterator[str]:
    """Yield a warning for each limit that names a metric of these tests, but applies to none."""
    for limit in settings.limits:
        names = [
            name
            for name, test in settings.tests.items()
            for metric in metrics_of(test.metrics)
            if metric.name.lower() == limit.measurement.lower()
        ]
        if not names:
            continue
        said = f'the limit on "{limit.measurement}" of "{limit.test}" does not apply to {names[0]}'
        if not any(name == limit.test or fnmatchcase(name, limit.test) for name in settings.tests):
            yield f"{said}, since its `test` matches no name under [tests]"
        elif limit.provider:
            yield f"{said}, since the tests under [tests] have no provider"


@dataclass
class ProjectPrograms:
    """Makes the tests of one build."""

    context: Context
    project: ProjectUnderTest

    def test(self, name: str) -> Test:
        """Return the test of this name under `[tests]`."""
        spec, command = self.context.settings.tests[name], self._command
        sides = [Side("test", command(spec, spec.command), fails=spec.fails)]
        if spec.client:
            client = Side("client", command(spec, spec.client), host=1, fails=spec.fails)
            sides = [dataclasses.replace(sides[0], role="server"), client]
        elif spec.ranks:
            launch = self._under_launcher(sides[0].command, spec.ranks, spec.ppn)
            sides = [Side("launcher", launch, fails=spec.fails)]
        passes = [pattern.replace("{ranks}", str(spec.ranks or 1)) for pattern in spec.passes]
        check = OutputCheck(None, spec.reader, passes)
        is_measured = spec.metrics or spec.reader not in ("none", "gtest", "tap")
        return Test(
            name,
            sides,
            self.project.choices.timeout or spec.timeout,
            default_readiness(sides[0].command),
            stop_server=spec.stop_server,
            linger=_LINGER,
            review=functools.partial(_review, check),
            measure=check.measurements,
            metrics=metrics_of(spec.metrics),
            cores_per_side=EVERY_CORE if is_measured else spec.ranks or 1,
        )

    def _command(self, spec: ProjectTest, text: str) -> Command:
        """Split the command before filling it in, so that each path stays one word."""
        project, parsed = self.project, values.command(text)
        places = {name: build.prefix for name, build in project.needs.items()}
        places |= {
            "build": project.tree,
            "source": project.entry.source,
            "prefix": project.build.prefix,
        }

        def fill(word: str) -> str:
            return PLACEHOLDER.sub(lambda found: str(places.get(found[1], found[0])), word)

        own = {name: value and fill(value) for name, value in {**spec.env, **parsed.env}.items()}
        env = {**project.environment(with_own_prefix=True), **own, **project.choices.env}
        return Command(list(map(fill, parsed.argv)), env, project.tree)

    def _under_launcher(self, command: Command, ranks: int, ppn: int) -> Command:
        context, mpi = self.context, self._mpi
        hosts = context.hosts
        is_real = not context.dry_run
        job = MpiJob(
            [*[WRAPPER] * (WRAPPER not in command.argv), *command.argv],
            ranks,
            ppn,
            command.env,
            [host.address for host in hosts.remote] if is_real and hosts.names else hosts.names,
            bind=False,
            is_root=(hosts[0] if is_real else hosts.local).facts.is_root,
            scratch=self._scratch,
        )
        return dataclasses.replace(LAUNCHERS[mpi.kind.style](mpi, job), cwd=command.cwd)

    @functools.cached_property
    def _scratch(self) -> Path | None:
        """A directory on every host, so that a launcher that is killed leaves no files."""
        context = self.context
        if context.dry_run:
            return None
        directory = context.held.enter_context(context.hosts[0].scratch())
        on_each(set(context.hosts), lambda host: host.check_output("true", cwd=directory))
        return directory

    @functools.cached_property
    def _mpi(self) -> MpiInstallation:
        """The MPI whose mpiexec comes first on PATH, where builds look for theirs too."""
        context, env = self.context, self.project.environment()
        host = context.hosts.local if context.dry_run else context.hosts[0]
        launcher = (host.check_output("sh", "-c", "command -v mpiexec", env=env) or "").strip()
        if not launcher:
            raise MissingPart(f"{host.name or 'this machine'} has no mpiexec on PATH")
        version = host.check_output(launcher, "--version", env=env) or ""
        for name, kind in KINDS.items():
            if re.search(kind.version_pattern, version):
                home = Path(launcher).parent.parent
                return MpiInstallation(name, kind, home, launcher, version, Mpi(), {})
        raise MissingPart(
            f"{launcher} is not Open MPI's, MPICH's or Intel MPI's. "
            "Leave out `ranks`, and put the launcher into the test's command"
        )


def _review(check: OutputCheck, log: Path, verdict: CaseVerdict) -> CaseVerdict:
    verdict = check.verdict(log, verdict)
    if verdict.outcome is not Outcome.PASSED:
        return verdict
    # The reason of a pass is about libfabric, of which these tests promise nothing.
    output = log.read_text("utf-8", "replace")
    return googletest.unless_nothing_ran(output, CaseVerdict(Outcome.PASSED))
