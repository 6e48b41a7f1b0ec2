"""Prepares the summary of a report that is mailed to people or committed to a repository."""

import os
from dataclasses import dataclass

from fabci.context.context import Context
from fabci.model.results import Report
from fabci.pipelines.steps.change import package_of
from fabci.reports.summary import release_title, release_title_for, stored_version, summary
from fabci.results.verdict import Verdict


@dataclass(frozen=True)
class ReportSummary:
    """A report, its verdict, and its summary as text with the secrets masked."""

    report: Report
    verdict: Verdict
    job: str
    """The name of the CI job, or else of the project."""
    release: str
    """A title such as `Release 2.1.0`, or empty if this is no release."""
    text: str


def release_of(context: Context, report: Report, *, forced: bool) -> str:
    """Return the release's title. With `forced` there is one, whatever an earlier step found."""
    if forced:
        return release_title_for(stored_version(report) or package_of(context).version)
    return release_title(report)


def summarize_report(
    context: Context, *, release: bool = False, verbose: bool = False
) -> ReportSummary:
    """Summarize the report in the output directory. `release` labels it a release."""
    report, mask = context.report.out.read(), context.supervisor.secrets.mask_all
    verdict = context.report.out.verdict()
    job = mask(os.environ.get("JOB_NAME") or context.settings.project)
    title = release_of(context, report, forced=release)
    heading = "\n".join(filter(None, [job, title, report.ci_build]))
    lines = [heading, *summary(verdict, context.report.out.path, verbose=verbose)]
    return ReportSummary(report, verdict, job, title, mask("\n".join(lines) + "\n"))
