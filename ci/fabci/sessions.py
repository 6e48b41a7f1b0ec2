"""Nox sessions, one per matrix cell. A noxfile.py needs only to call `register()`."""

import contextlib
import glob
import logging
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import nox
from msgspec.structs import replace
from nox.command import CommandFailed

from fabci.config.files import FILE_NAME
from fabci.config.loading import load_settings
from fabci.config.matrix import cells, ec2_cells, ucx_cells
from fabci.config.project_matrix import cell_arguments, project_cells, session_kind
from fabci.config.settings import Settings
from fabci.model.errors import EXIT_USAGE, UsageError
from fabci.model.results import Report, ShardScope, TaskState, bad_cases, tally_all
from fabci.nox_selection import NoxRun
from fabci.pipelines.jobs import expand

__all__ = ["register"]

_PARENT_CHECK = 0.2


def register() -> None:
    """Define `fabtests(COMPILER-MODE-PROVIDER)`, `ucx(COMPILER-MODE-SHARD)` and
    `ec2(OS-ARCH-PROVIDER)` from the settings, and `job(NAME)` for each job of their pipeline.

    A bare `nox` runs UCX's where the settings' project is ucx, and otherwise libfabric's. Any
    other project has `tests(COMPILER-MODE)` in place of the first three.
    """
    # Nox shows every logger's debug messages, and Invoke's repeat each argument unmasked.
    for library in ("invoke", "charset_normalizer"):
        logging.getLogger(library).setLevel(logging.WARNING)
    try:
        settings = load_settings()
        is_own, own_kind = settings.has_own_project, session_kind(settings)
        own_by_id = {cell.id: cell for cell in project_cells(settings)} if is_own else {}
        by_id = {} if is_own else {cell.id: cell for cell in cells(settings)}
        ucx_by_id = {} if is_own else {cell.id: cell for cell in ucx_cells(settings)}
        ec2_by_id = {} if is_own else {cell.id: cell for cell in ec2_cells(settings)}
        jobs = expand(settings, FILE_NAME)
    except UsageError as error:
        from fabci.runtime.refusals import record_refusal

        print(f"fabci: {error}", file=sys.stderr)
        record_refusal("nox", {}, error, is_parsed=False)
        raise SystemExit(EXIT_USAGE) from None
    nox_run, is_ucx = NoxRun(), settings.project == "ucx"
    known: dict[str, Iterable[str]] = {"fabtests": by_id, "ucx": ucx_by_id, "ec2": ec2_by_id}
    known[own_kind] = own_by_id
    known_cells = {(kind, cell) for kind, of_kind in known.items() for cell in of_kind}
    known_cells |= {("job", one.name) for one in jobs}
    begun: set[tuple[str, str]] = set()

    def words(kind: str, cell: str) -> list[str]:
        from fabci.pipelines.planning import fabtests_arguments, ucx_arguments

        if kind == "fabtests":
            return fabtests_arguments(by_id[cell], list(by_id.values()), settings)
        if kind == own_kind:
            return cell_arguments(own_by_id[cell], settings)
        if kind == "ucx":
            return ucx_arguments(ucx_by_id[cell], settings)
        if kind == "job":
            return ["run-pipeline", "--job", glob.escape(cell), "--keep-report"]
        axes = [f"--{axis}={value}" for axis, value in vars(ec2_by_id[cell]).items()]
        return ["ec2.run-tests", *axes] if nox_run.asks_for_ec2 else []

    def play(session: nox.Session, kind: str, cell: str) -> None:
        def others() -> list[list[str]]:
            selected = nox_run.selected(f"{kind}({cell})", session.invoked_from)
            due = (words(*one) for one in selected if one in known_cells and one not in begun)
            return list(filter(None, due))

        has_company = any(words(*one) for one in begun)
        begun.add((kind, cell))
        if own := words(kind, cell):
            _run(session, own, others, settings, nox_run)
        else:
            end = session.skip if has_company or others() else session.error
            end("instances are started only for a selection that says ec2")

    def fabtests(session: nox.Session, cell: str) -> None:
        """Build libfabric through the cache and run fabtests."""
        play(session, "fabtests", cell)

    def ucx(session: nox.Session, cell: str) -> None:
        """Build UCX through the cache and run a share of its suites."""
        play(session, "ucx", cell)

    def ec2(session: nox.Session, cell: str) -> None:
        """Run the AWS pipeline on new instances."""
        play(session, "ec2", cell)

    def tests(session: nox.Session, cell: str) -> None:
        """Build the project through the cache and run its tests."""
        play(session, "tests", cell)

    def build(session: nox.Session, cell: str) -> None:
        """Build the project through the cache. The settings give it no tests."""
        play(session, "build", cell)

    def job(session: nox.Session, cell: str) -> None:
        """Run a job of the pipeline, after those that it needs."""
        play(session, "job", cell)

    own_tags = {name: cell.tags for name, cell in own_by_id.items()}
    _define(tests if own_kind == "tests" else build, own_tags, default=True)
    _define(fabtests, {name: cell.tags for name, cell in by_id.items()}, default=not is_ucx)
    _define(ucx, {name: cell.tags for name, cell in ucx_by_id.items()}, default=is_ucx)
    _define(ec2, {name: cell.tags for name, cell in ec2_by_id.items()}, default=False)
    _define(job, {one.name: one.tags for one in jobs}, default=False)


def _define(body: Callable[..., None], tags: Mapping[str, list[str]], *, default: bool) -> None:
    # Parameters are plain strings, since `nox -j` and `--report` serialise them.
    if parameters := [nox.param(name, id=name, tags=its) for name, its in tags.items()]:
        define = nox.session(python=False, allow_parallel=True, default=default)
        define(nox.parametrize("cell", parameters)(body))


def _run(
    session: nox.Session,
    words: list[str],
    others: Callable[[], list[list[str]]],
    settings: Settings,
    nox_run: NoxRun,
) -> None:
    """Run the task in this process, so that a signal to Nox is a signal to fabci.

    The first cell to start stores the `others` in the plan, and the last to end judges them all.
    """
    from fabci.model.secrets import Secrets
    from fabci.reports.directory import OutputDirectory
    from fabci.runtime.execute import execute
    from fabci.runtime.planning import TaskGroup, cell_of
    from fabci.runtime.refusals import record_refusal
    from fabci.runtime.task_settings import settings_of
    from fabci.tasks import namespace

    if nox_run.is_worker:
        threading.Thread(target=_end_with, args=(nox_run.pid,), daemon=True).start()
    name, *arguments = [*words, *session.posargs]
    task = namespace[name]
    secrets = Secrets()
    secrets.learn(os.environ)
    secrets.learn_from_words(arguments)
    session.log(secrets.mask(shlex.join(["fabci", name, *arguments])))
    group, flags = TaskGroup(nox_run.id, records_refusals=True), task.parse(words[1:])
    try:
        flags = task.parse(arguments)
        out = OutputDirectory(Path(flags.get("out", settings.out)))
        if not flags.get("dry_run") and not out.has_planned(group.id):
            group = group._replace(later=[_planned(one, session.posargs) for one in others()])
    except UsageError as error:
        print(f"fabci: {secrets.mask(str(error))}", file=sys.stderr)
        cell = cell_of(task, settings_of(task, flags))
        record_refusal(name, flags, error, group, secrets, cell=cell, is_parsed=False)
        raise SystemExit(EXIT_USAGE) from None
    code, skipped, *_ = execute(task, flags, inherit=False, group=group)
    if code == EXIT_USAGE or code > 128:
        raise SystemExit(code)  # Nox would go on to the next session, and then exit 1
    if code:
        raise CommandFailed(f"exit {code}")
    if not flags.get("dry_run") and (problem := _problem_of_all(out.read(), group.id)):
        session.error(problem)
    if skipped:
        session.skip(skipped)


def _planned(words: list[str], posargs: list[str]) -> tuple[Any, dict[str, Any]]:
    """Describe a session for the plan. If `posargs` do not suit it, it is refused when it runs."""
    from fabci.tasks import namespace

    task = namespace[words[0]]
    with contextlib.suppress(UsageError):
        return task, task.parse([*words[1:], *posargs])
    return task, task.parse(words[1:])


def _problem_of_all(report: Report, group: str) -> str:
    """What is wrong with a Nox run whose cells have all ended without a failure of their own."""
    from fabci.results.verdict import judge

    tasks = {task.id: task for task in report.plan.tasks if task.group == group}
    if not all(task.state is TaskState.FINISHED for task in tasks.values()):
        return ""
    ours = {name for name, planned in report.plan.suites.items() if planned.task in tasks}
    suites = [suite for suite in report.suites if suite.name in ours]
    if not suites or tally_all(suites).bad:
        return ""
    # Other machines may run the other shards.
    verdict = judge([replace(suite, shard_scope=ShardScope.SELECTED) for suite in suites])
    if not verdict.exit_code:
        return ""
    reasons = [f"{case.name}: {case.reason}" for _, case in bad_cases(verdict.suites)]
    return "; ".join(reasons) or "no test passed in any of the selected sessions"


def _end_with(parent: int) -> None:
    """End this worker when its parent ends. A killed `nox -j` would leave it running."""
    while os.getppid() == parent:
        time.sleep(_PARENT_CHECK)
    os.kill(os.getpid(), signal.SIGTERM)
