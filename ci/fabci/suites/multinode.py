"""fi_multinode in performance mode, with any number of ranks on each host."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.builder import Build
from fabci.execution.files import short_digest
from fabci.logs.tables.multinode import MULTINODE
from fabci.logs.tables.own import figures_of, tables_of
from fabci.model import values
from fabci.model.commands import SERVER, Command, Test, Verdict
from fabci.model.errors import FabciError, UsageError
from fabci.model.providers import Provider
from fabci.model.references import selected_provider
from fabci.model.results import Measurement, Outcome
from fabci.run import Run
from fabci.suites import subject
from fabci.suites.fabtests.installation import Installation
from fabci.suites.naming import build_choices, name_suite
from fabci.suites.preview import preview
from fabci.suites.ranks import ranks_test

PROGRAM = "fi_multinode"


@dataclass(frozen=True)
class Program:
    argv: Sequence[str]
    env: Mapping[str, str | None]

    def capability_flag(self, run: Run) -> str:
        """Newer versions take -x, and -C means something else to them."""
        if run.dry_run and (run.hosts.names or not Path(self.argv[-1]).exists()):
            return "-x"
        say_all = ["sh", "-c", '"$@" -h 2>&1 </dev/null; true', "sh"]
        usage = run.hosts[0].ask(*say_all, *self.argv, env=self.env) or ""
        if "usage" not in usage.lower():
            where = run.hosts[0].label(" ".join(self.argv))
            raise FabciError(f"cannot run {where}: {usage.strip() or 'it prints no usage'}")
        return "-x" if re.search(r"^\s*-x <", usage, re.MULTILINE) else "-C"


def run_multinode(run: Run, ci: str | None, variant: str | None) -> None:
    """`ci` is what the original puts before the program's name: a directory, or a launcher."""
    settings, options = run.settings, run.settings.multinode
    provider = selected_provider(settings)
    _hosts_of_ranks(run)
    subject.check_usage(run, provider)
    cell = {"provider": provider.label} if ci is not None else subject.cell_of(settings, provider)
    shape = f"{len(run.hosts)}x{options.processes_per_node}"
    chosen = [variant] if variant else [f"{k}={v}" for k, v in sorted(options.env.items())]
    parts = [*subject.cell_parts(settings, cell), shape, options.capability, options.pattern]
    parts += [ci and short_digest(ci)]
    command = [ci and _named(ci), options.iterations, sorted(options.env.items())]
    named = name_suite(
        run, "multinode", list(filter(None, [*parts, *chosen])), [command, build_choices(settings)]
    )
    name = named.text
    build = None
    with contextlib.suppress(subject.CannotRun):
        with subject.preparing(run, name, cell | named.properties, may_skip=False):
            subject.require_devices(run, [provider.core])
            build = subject.libfabric(run) if ci is None else None
        program = program_of(build) if build else _named(ci or "")
        if run.dry_run:
            run.console.say(preview(multinode_test(run, program, provider), run.hosts.names))
            return
        properties = subject.properties_of(build, cell) if build else cell
        with run.suite(name, properties | named.properties) as recorder:
            test = multinode_test(run, program, provider)
            try:
                recorder.run_tests([test], lambda _: run.reproduce())
            finally:
                _keep_under_original_name(run, recorder.logs)


def program_of(build: Build) -> Program:
    installation = Installation(build.prefix)
    return Program([installation.program(PROGRAM)], installation.env())


def multinode_test(run: Run, program: Program, provider: Provider) -> Test:
    options = run.settings.multinode
    hosts = _hosts_of_ranks(run)
    argv = [*program.argv, "-n", str(len(hosts)), "-s", SERVER, "-p", str(provider)]
    argv += [program.capability_flag(run), options.capability]
    argv += ["-z", options.pattern] if options.pattern else []
    argv += ["-I", str(options.iterations), "-T"]
    command = Command(argv, {**program.env, **options.env})
    test = ranks_test(PROGRAM, command, hosts, options.timeout)
    return dataclasses.replace(test, review=_review, reviewed_side=0, measure=_measure)


def _hosts_of_ranks(run: Run) -> list[int]:
    each = run.settings.multinode.processes_per_node
    if len(run.hosts) * each < 2:
        raise UsageError("fi_multinode needs two ranks: give more hosts, or more ranks on each")
    return [host for host in range(len(run.hosts)) for _ in range(each)]


def _named(before: str) -> Program:
    try:
        command = values.command(f"{before}{PROGRAM}")
    except ValueError as problem:
        raise UsageError(f"--ci: {problem}") from None
    *launcher, program = command.argv
    if not program.endswith(f"/{PROGRAM}") and program != PROGRAM:  # a directory without its slash
        program = f"{program.removesuffix(PROGRAM)}/{PROGRAM}"
    program = str(Path(program).absolute()) if "/" in program else program
    return Program([*launcher, program], command.env)


def _review(log: Path, verdict: Verdict) -> Verdict:
    if verdict.outcome is not Outcome.PASSED:
        return verdict
    tables = tables_of(log, MULTINODE)
    problems = [f"{table.name}: {table.reason}" for table in tables if table.outcome.bad]
    if problems or not tables:
        return Verdict(Outcome.FAILED, "; ".join(problems) or "rank0 reported no pattern")
    return verdict


def _measure(log: Path) -> list[Measurement]:
    return figures_of(tables_of(log, MULTINODE), PROGRAM)


def _keep_under_original_name(run: Run, logs: Path) -> None:
    name = f"multinode_server_{len(run.hosts)}_{run.settings.multinode.processes_per_node}.log"
    kept = (run.out.path / name).absolute()
    kept.unlink(missing_ok=True)
    if (log := logs / f"{PROGRAM}.rank0.log").exists():
        shutil.copyfile(log, kept)
        run.console.say(f"Output: {kept}")
