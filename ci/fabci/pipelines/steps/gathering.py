"""`gather-logs`: fetches the reports of other clusters over SSH, and merges them into this one."""

import re
import socket
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.hosts import is_host_name
from fabci.context.context import Context
from fabci.execution.files import remove_tree
from fabci.execution.host import on_each
from fabci.execution.ledger import Directory
from fabci.execution.ssh import copies
from fabci.execution.ssh.host import SshHost
from fabci.model.errors import FabciError, InfrastructureError, UsageError, explain
from fabci.model.results import BUILD, WHOLE_SUITE, Case, Outcome, Suite, tally_all
from fabci.reports.summary import totals
from fabci.results.file_format import UnreadableReport
from fabci.results.merging import import_suites
from fabci.results.report_file import LOGS, RESULTS
from fabci.results.store import load_report
from fabci.results.verdict import Status, judge

_SITE = re.compile(r"(?P<name>\w[\w.-]*)=(?P<host>(?:[^@:]+@)?\[[^]]+\]|[^:]+):(?P<path>.+)", re.A)
_SITES = "@sites"
"""The directory below logs/ for the copies. No suite's directory can have this name."""
_SITE_PROPERTY = "site"
"""The property that says which site a suite came from."""


@dataclass(frozen=True)
class ReportSource:
    """A site whose report is to be fetched."""

    name: str
    host: str
    directory: Path
    """The site's output directory. A relative path starts at the login directory."""

    @classmethod
    def parse(cls, text: str) -> "ReportSource":
        if not (found := _SITE.fullmatch(text)):
            raise ValueError(f'"{text}" is not of the form NAME=[USER@]HOST:DIR')
        if not is_host_name(host := re.sub(r"[][]", "", found["host"])):
            raise ValueError(f'"{host}" is not a host name')
        return cls(found["name"], host, Path(found["path"].removeprefix("~/")))


def gather(context: Context, sites: Sequence[ReportSource]) -> None:
    """Fetch and merge each site's report.

    A site that gives no results is recorded as an error in the report, and the others go on.
    """
    names = [site.name for site in sites]
    for name in (name for name in names if names.count(name) > 1):
        raise UsageError(f'two sites are called "{name}"')
    if context.dry_run:
        for site in sites:
            context.console.say(f"would fetch {site.name} from {site.host}:{site.directory}")
        return
    context.report.task.start()
    with context.hosts.others([site.host for site in sites], context.settings.ssh) as hosts:
        down = hosts.wait_for_all(0)

        def fetch(site: ReportSource) -> str:
            """Return the reason if the fetch failed, and otherwise an empty string."""
            if problem := down[site.host]:
                return str(problem)
            try:
                _fetch(context, hosts.reached(site.host), site)
            except (FabciError, OSError) as error:
                return explain(error)
            return ""

        problems = on_each(sites, fetch)
    for site, problem in zip(sites, problems, strict=True):
        if problem:
            _record_missing(context, site, problem)
        else:
            _merge(context, site)


def _copy_of(context: Context, site: ReportSource) -> Path:
    return context.report.out.path / LOGS / _SITES / site.name


def _fetch(context: Context, host: SshHost, site: ReportSource) -> None:
    """Copy a site's report and logs. An earlier copy stays until the new one has been checked."""
    copy, there = _copy_of(context, site), f"{site.host}:{site.directory}"
    draft = copy.with_name(f"fabci-{context.supervisor.run_id}-{site.name}")
    if host.check_output("test", "-f", site.directory / RESULTS) is None:
        raise InfrastructureError(f"{there} has no {RESULTS}")
    with context.supervisor.ledger.holding(Directory(str(draft))):
        copies.fetch(context.supervisor, host, site.directory, [RESULTS, LOGS], draft)
        # A CI server that publishes the logs would follow a link to this machine's files.
        for link in [path for path in draft.rglob("*") if path.is_symlink()]:
            link.unlink(missing_ok=True)
        try:
            report = load_report(draft / RESULTS)
            tally_all(report.suites)  # a large report's cases are only decoded now
        except UnreadableReport as error:
            raise InfrastructureError(error.problem.replace(str(draft), there)) from None
        if not report.suites:
            raise InfrastructureError(f"the report in {there} is empty")
        ours = context.report.out.read().ci_build
        if ours and not report.ci_build:
            raise InfrastructureError(
                f"{there} names no CI build, so it may be an old one. Run fabci there with {ours}"
            )
        if ours and report.ci_build != ours:
            raise InfrastructureError(f"{there} is from another build, {report.ci_build}")
        remove_tree(copy)
        draft.rename(copy)


def _merge(context: Context, site: ReportSource) -> None:
    """Add a site's suites to the report, in place of any that were gathered from it before."""
    copy = _copy_of(context, site)
    report = load_report(copy)
    suites = import_suites(context.report.out, report, copy, site.name)
    present = context.report.out.read().suites
    earlier = {suite.name for suite in present if suite.properties.get(_SITE_PROPERTY) == site.name}
    taken = {suite.name for suite in present} - earlier
    if judge(report.suites, as_one_cell=True).status is Status.NO_TEST_PASSED:
        suites.append(_error(site, f"no test passed on {site.name}", infrastructure=False))
    for suite in suites:
        suite.properties = {**suite.properties, _SITE_PROPERTY: site.name}
        # A build that passed on one side must not replace one that failed on the other.
        passed = all(case.outcome is Outcome.PASSED for case in suite.cases)
        if suite.name in taken or (suite.kind == BUILD and not passed):
            suite.name = f"{site.name}/{suite.name}"
    context.report.out.save(*suites, in_place_of=earlier)
    context.console.say(f"{site.name}: {totals(tally_all(suites))}")


def _record_missing(context: Context, site: ReportSource, problem: str) -> None:
    reason = context.supervisor.secrets.mask_all(f"no results from {site.name}: {problem}")
    context.console.warn(reason)
    context.report.out.save(_error(site, reason, infrastructure=True))


def _error(site: ReportSource, reason: str, *, infrastructure: bool) -> Suite:
    now, name = time.time(), f"gather-logs({site.name})"
    case = Case(WHOLE_SUITE, Outcome.ERROR, reason, now, infrastructure=infrastructure)
    return Suite(name, socket.gethostname(), now, [case], {_SITE_PROPERTY: site.name})
