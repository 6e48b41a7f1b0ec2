"""Tasks that start and end EC2 instances."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

from fabci.runtime.definition import RUNS_JOBS, Flag, Trait
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import DRY_RUN, FAIL_FAST, OUT, TAP, table_flag
from fabci.tasks.install import INSTALL_FLAGS, TARGET_FLAGS

if TYPE_CHECKING:
    from fabci.runtime.call import Call


_option = functools.partial(table_flag, "ec2")

REGION = _option("region", "AWS region. Default: AWS's own setting, else us-west-2.")
OWNER = _option("owner", "Value of the tag fabci:owner. Default: USER@HOST.")
_LIFETIME = _option("lifetime", "Time after which they expire, such as 90m. Default: 4h.")
_IDS = Flag("ids", "Instance ids, separated by commas. Default: those of --out.", kind=list)
_LAUNCH_FLAGS = (
    *TARGET_FLAGS,
    _option("nodes", "Number of instances. Default: 1."),
    _option("ami", "Image. Default: the newest for --label and --arch."),
    _option("security_group", "Id of the security group. Required."),
    _option("keypair", "Name of the key pair. Required."),
    Flag("identity", "Its private key. Default: ~/KEYPAIR.", "ssh.identity"),
    Flag("user", "Login user. Default: that of --label.", "ssh.user"),
    _option("subnet", "Subnets to try. Default: the security group's VPC's.", list, "subnets"),
    _option("zones", "Zones of those subnets, as names or letters. Default: a,b,c.", list),
    _option("instance_type", "Default: by architecture, provider and --gdr."),
    _option("placement_group", "Launch into a new cluster placement group.", bool),
    _option("user_data", "File of user data."),
    _option("volume_size", "GiB of the root volume. Default: 64 on x86_64, else the image's."),
    _option("capacity_reservation", "Id of a capacity reservation or Capacity Block to use."),
    _option("tag", "NAME=VALUE for every resource. Can be repeated.", list, "tags"),
    _option("capacity_timeout", "How long to keep trying the subnets. Default: 10m."),
    *(_LIFETIME, OWNER, REGION),
)


@fabci_task(*_LAUNCH_FLAGS, OUT, DRY_RUN, traits=Trait.ON_EC2 | Trait.COSTS_MONEY)
def create_instance(call: Call) -> None:
    """Launch EC2 instances, which become the hosts of later tasks. Prints their ids."""
    from fabci.cloud.launch import create_instances
    from fabci.runtime.teardown_guard import is_teardown_guarded

    call.answer = (
        " ".join(create_instances(call.context, is_kept=not is_teardown_guarded())) or None
    )
    _note_fleet(call)


@fabci_task(_LIFETIME, OWNER, REGION, OUT, DRY_RUN, traits=Trait.COSTS_MONEY)
def create_pg(call: Call) -> None:
    """Create a cluster placement group for the next `create-instance`. Prints its name."""
    from fabci.cloud.launch import create_group
    from fabci.runtime.teardown_guard import is_teardown_guarded

    call.answer = create_group(call.context, is_kept=not is_teardown_guarded()) or None
    _note_fleet(call)


@fabci_task(_IDS, REGION, OUT)
def get_instance_ip(call: Call) -> None:
    """Print the instances' private addresses, one per line, in the order of their launch."""
    from fabci.cloud.launch import instance_addresses

    call.print_answers(instance_addresses(call.context, _ids(call)))


@fabci_task(_IDS, REGION, OUT, DRY_RUN, traits=Trait.ALWAYS_RUNS)
def terminate_instances(call: Call) -> None:
    """Terminate instances, and wait until they are gone."""
    from fabci.cloud import teardown

    teardown.terminate_instances(call.context, _ids(call))


@fabci_task(Flag("name", "Placement group. Default: that of --out."), REGION, OUT, DRY_RUN)
def delete_pg(call: Call) -> None:
    """Delete a placement group, once its instances have let go of it."""
    from fabci.cloud import teardown

    teardown.delete_group(call.context, call.flags.get("name"))


@fabci_task(
    Flag("status", "Exit code of the run so far, which is kept. Default: the report's verdict."),
    Flag("dir", "Directory of temp_execute_*.txt logs to convert. Default: --out, if it has any."),
    _option("fleet", "Output directory whose instances to remove. Default: --out."),
    Flag("made_after", "Leave instances alone that are older than this, in Unix seconds."),
    *(TAP, OUT, DRY_RUN),
    traits=Trait.ALWAYS_RUNS,
)
def on_exit(call: Call) -> None:
    """Convert logs, finish the report, and remove the instances. It runs even after a failure."""
    from fabci.cloud import teardown
    from fabci.model import values

    context, status = call.context, call.value("status", values.whole_number, "0")
    since = call.value("made_after", values.decimal, "0")
    call.exit_code = teardown.on_exit(context, min(status, 255), since, lambda: _convert_logs(call))
    context.report.suites.clear()  # the whole report has decided, and not this task's part of it
    if not context.dry_run and context.report.out.exists:
        call.summarize(context.report.out.verdict())


def _convert_logs(call: Call) -> None:
    """Convert the logs into suites. A log that cannot be read becomes a failed case."""
    import contextlib
    from pathlib import Path

    from fabci.context.recorder import Reported
    from fabci.logs.reading import Expectations
    from fabci.reports.directory import SPLIT
    from fabci.suites import aws_logs, logs

    context = call.context
    directory, parts = (
        call.value("dir", Path, str(context.report.out.path)),
        context.report.out.path / SPLIT,
    )
    if "dir" in call.flags or any(directory.glob(f"{aws_logs.RAW_PREFIX}*")):
        with contextlib.suppress(Reported):
            aws_logs.split_files(
                context, aws_logs.SplitOptions(None, directory, parts, None, 2, False)
            )
            logs.convert_directory(context, parts, Expectations())


@fabci_task(
    Flag("use", "aws-multi-node (default), aws-single-node, or none for the settings' own jobs."),
    *_LAUNCH_FLAGS,
    *INSTALL_FLAGS,
    Flag("job", "Run only this job. Takes globs. Can be repeated.", "pipeline.select", list),
    Flag("retries", "How often a job's failed cases are tried again.", "pipeline.retries"),
    *(FAIL_FAST, TAP, OUT, DRY_RUN),
    traits=RUNS_JOBS | Trait.ON_EC2,
)
def run_tests(call: Call) -> None:
    """Run an AWS pipeline for one OS, architecture and provider, and add it to the report."""
    from fabci.cloud.cells import run_cell
    from fabci.config.loading import Override
    from fabci.runtime.execute import execute
    from fabci.tasks.pipeline import run_pipeline

    use = call.flags.get("use", "aws-multi-node")
    shared = {name: call.flags.get(name) for name in ("config", "dry_run")}
    under = [*call.overrides, Override("history.record", False, "ec2.run-tests")]

    def pipeline(out: str) -> int:
        flags = {**shared, "out": out, "use": None if use == "none" else use}
        return execute(run_pipeline, flags, under=under).code

    call.exit_code = run_cell(call.context, use, pipeline)


def _note_fleet(call: Call) -> None:
    settings = call.context.settings
    call.fleet = None if call.context.dry_run else settings.ec2.fleet or settings.out


def _ids(call: Call) -> list[str]:
    return [name for given in call.values("ids", str) for name in given.replace(",", " ").split()]


TASKS = (create_pg, delete_pg, get_instance_ip, run_tests)
