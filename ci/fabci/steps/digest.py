"""The report as it is passed on to people, by mail or in a repository."""

import os
from dataclasses import dataclass

from fabci.model.results import Report
from fabci.reports.release import noted_version, release_title, title_for
from fabci.reports.summary import summary
from fabci.results.verdict import Verdict
from fabci.run import Run
from fabci.steps.change import package_of


@dataclass(frozen=True)
class Digest:
    report: Report
    verdict: Verdict
    job: str
    release: str
    """Such as `Release 2.1.0`, or nothing."""
    text: str


def release_of(run: Run, report: Report, *, forced: bool) -> str:
    """`forced` calls it a release whatever an earlier step found."""
    if forced:
        return title_for(noted_version(report) or package_of(run).version)
    return release_title(report)


def digest_of(run: Run, *, release: bool = False, verbose: bool = False) -> Digest:
    report, mask = run.out.read(), run.supervisor.secrets.mask_all
    verdict = run.out.verdict()
    job = mask(os.environ.get("JOB_NAME") or run.settings.project)
    title = release_of(run, report, forced=release)
    heading = "\n".join(filter(None, [job, title, report.ci_build]))
    lines = [heading, *summary(verdict, run.out.path, verbose=verbose)]
    return Digest(report, verdict, job, title, mask("\n".join(lines) + "\n"))
