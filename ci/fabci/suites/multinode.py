"""Runs fi_multinode in performance mode, with any number of ranks on each host."""

import contextlib
import dataclasses
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.builder import BuildResult
from fabci.config.providers import Provider
from fabci.config.references import selected_provider
from fabci.context.context import Context
from fabci.execution.files import short_digest
from fabci.logs.formats.fabtests_programs import MULTINODE
from fabci.logs.sections import measurements_of, tables_of
from fabci.model import values
from fabci.model.commands import SERVER, WRAPPER, CaseVerdict, Command, Test
from fabci.model.errors import FabciError, UsageError
from fabci.model.results import Measurement, Outcome
from fabci.suites import library_under_test
from fabci.suites.fabtests.addressing import FabricAddresses, fabric_addresses, own_name_server
from fabci.suites.fabtests.commands import ranks_test
from fabci.suites.fabtests.installation import FabtestsInstallation
from fabci.suites.naming import build_choices, name_suite, network_choices
from fabci.suites.plan import SuitePlan, leave_to_verdict, run_plan

PROGRAM = "fi_multinode"


@dataclass(frozen=True)
class MultinodeProgram:
    """The command that starts fi_multinode, without its arguments."""

    argv: Sequence[str]
    env: Mapping[str, str | None]

    def capability_flag(self, context: Context) -> str:
        """Return the flag that selects the capability.

        Older versions use -C. Newer ones use -x, and give -C another meaning.
        """
        if context.dry_run and (context.hosts.names or not Path(self.argv[-1]).exists()):
            return "-x"
        print_usage = ["sh", "-c", '"$@" -h 2>&1 </dev/null; true', "sh"]
        usage = context.hosts[0].check_output(*print_usage, *self.argv, env=self.env) or ""
        if "usage" not in usage.lower():
            where = context.hosts[0].label(" ".join(self.argv))
            raise FabciError(f"cannot run {where}: {usage.strip() or 'it prints no usage'}")
        return "-x" if re.search(r"^\s*-x <", usage, re.MULTILINE) else "-C"


def run_multinode(context: Context, ci: str | None, variant: str | None) -> None:
    """Run fi_multinode as a suite of one test.

    `ci` goes before the program's name, as in libfabric's runmultinode.sh: it is a directory or a
    launcher. Without it, the program comes from the libfabric under test.
    """
    settings, options = context.settings, context.settings.multinode
    provider = selected_provider(settings)
    _hosts_of_ranks(context)
    library_under_test.check_usage(context, provider)
    cell = (
        {"provider": provider.label}
        if ci is not None
        else library_under_test.cell_of(settings, provider)
    )
    shape = f"{len(context.hosts)}x{options.processes_per_node}"
    chosen = [variant] if variant else [f"{k}={v}" for k, v in sorted(options.env.items())]
    parts = [
        *library_under_test.name_parts_of_cell(settings, cell),
        shape,
        options.capability,
        options.pattern,
    ]
    parts += [ci and short_digest(ci)]
    command = [ci and _program_from_ci_flag(ci), options.iterations, sorted(options.env.items())]
    named = name_suite(
        context,
        "multinode",
        list(filter(None, [*parts, *chosen])),
        [command, build_choices(settings), *network_choices(settings)],
    )
    name = named.text
    build = None
    with contextlib.suppress(library_under_test.CannotRun):
        with library_under_test.recording_failure(
            context, name, cell | named.properties, may_skip=False
        ):
            library_under_test.require_devices(context, [provider.core])
            fabric = fabric_of_ranks(context, provider)
            build = library_under_test.libfabric(context) if ci is None else None
        program = built_program(build) if build else _program_from_ci_flag(ci or "")
        properties = library_under_test.suite_properties(build, cell) if build else cell
        plan = SuitePlan(
            name,
            properties=properties | named.properties,
            uses_all_hosts=True,
            # Making the test asks a host for the program's usage, which may fail.
            complete=lambda plan, _: dataclasses.replace(
                plan, items=[multinode_test(context, program, provider, fabric)]
            ),
            collect=lambda recorder: _keep_under_original_name(context, recorder.logs),
            require_pass=leave_to_verdict,
        )
        run_plan(context, plan)


def built_program(build: BuildResult) -> MultinodeProgram:
    installation = FabtestsInstallation(build.prefix)
    return MultinodeProgram([installation.program(PROGRAM)], installation.env())


def fabric_of_ranks(context: Context, provider: Provider) -> FabricAddresses:
    """Find the hosts' RDMA ports. The ranks meet out of band, so these need no address."""
    return fabric_addresses(context, provider, context.settings.multinode.env, is_needed=False)


def multinode_test(
    context: Context,
    program: MultinodeProgram,
    provider: Provider,
    fabric: FabricAddresses | None = None,
) -> Test:
    """Return the test. `fabric` is the result of `fabric_of_ranks`, if the caller has that."""
    fabric = fabric or fabric_of_ranks(context, provider)
    options = context.settings.multinode
    hosts = _hosts_of_ranks(context)
    argv = [
        *program.argv[:-1],
        WRAPPER,
        program.argv[-1],
        "-n",
        str(len(hosts)),
        "-s",
        SERVER,
        "-p",
        str(provider),
    ]
    argv += [program.capability_flag(context), options.capability]
    argv += ["-z", options.pattern] if options.pattern else []
    argv += ["-I", str(options.iterations), "-T"]
    command = Command(
        argv, {**own_name_server(provider), **fabric.env, **program.env, **options.env}
    )
    test = ranks_test(PROGRAM, command, hosts, options.timeout)
    return dataclasses.replace(
        test,
        server_address=next(iter(fabric.addresses), ""),
        review=_review,
        reviewed_side=0,
        measure=_measure,
    )


def _hosts_of_ranks(context: Context) -> list[int]:
    """Return the index of each rank's host."""
    each = context.settings.multinode.processes_per_node
    if len(context.hosts) * each < 2:
        raise UsageError("fi_multinode needs two ranks: give more hosts, or more ranks on each")
    return [host for host in range(len(context.hosts)) for _ in range(each)]


def _program_from_ci_flag(ci: str) -> MultinodeProgram:
    try:
        command = values.command(f"{ci}{PROGRAM}")
    except ValueError as problem:
        raise UsageError(f"--ci: {problem}") from None
    *launcher, program = command.argv
    if not program.endswith(f"/{PROGRAM}") and program != PROGRAM:  # a directory without its slash
        program = f"{program.removesuffix(PROGRAM)}/{PROGRAM}"
    program = str(Path(program).absolute()) if "/" in program else program
    return MultinodeProgram([*launcher, program], command.env)


def _review(log: Path, verdict: CaseVerdict) -> CaseVerdict:
    """Fail a run that exited 0, but reported a bad pattern or none."""
    if verdict.outcome is not Outcome.PASSED:
        return verdict
    tables = tables_of(log, MULTINODE)
    problems = [f"{table.name}: {table.reason}" for table in tables if table.outcome.bad]
    if problems or not tables:
        return CaseVerdict(Outcome.FAILED, "; ".join(problems) or "rank0 reported no pattern")
    return verdict


def _measure(log: Path) -> list[Measurement]:
    return measurements_of(tables_of(log, MULTINODE), PROGRAM)


def _keep_under_original_name(context: Context, logs: Path) -> None:
    """Copy rank 0's log to the file name that runmultinode.sh gives it."""
    name = (
        f"multinode_server_{len(context.hosts)}_{context.settings.multinode.processes_per_node}.log"
    )
    kept = (context.report.out.path / name).absolute()
    kept.unlink(missing_ok=True)
    if (log := logs / f"{PROGRAM}.rank0.log").exists():
        shutil.copyfile(log, kept)
        context.console.say(f"Output: {kept}")
