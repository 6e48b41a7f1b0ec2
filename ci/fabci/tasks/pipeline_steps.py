"""The steps of a pipeline that are not jobs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag, Trait
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import DRY_RUN, OUT, TAP
from fabci.tasks.reports import RELEASE, VERBOSE

if TYPE_CHECKING:
    from fabci.pipelines.steps.summary import ReportSummary
    from fabci.runtime.call import Call

REPO = Flag("repo", "Checkout of the change. Default: the one around here.", "change.repo")
TARGET = Flag("target", "Branch that it is for. Default: CHANGE_TARGET, or main.", "change.target")
BASE = Flag("base", "Ref of the checkout that stands for the target branch.", "change.base")
UPSTREAM = Flag(
    "upstream", "Repository of the target branch. Default: UPSTREAM.", "change.upstream"
)
CHANGE_FLAGS = (REPO, TARGET, BASE, UPSTREAM)
WEEKLY = Flag("weekly", "This is the weekly run, which never skips.", "middleware.weekly", bool)
WORKSPACE = Flag("workspace", "The run's directory. Default: WORKSPACE.", "workspace.root")
_CI_RESOURCES = Flag(
    "ci_resources", "The site's own repository. Default: CI_RESOURCES.", "workspace.ci_resources"
)


@fabci_task(UPSTREAM, TARGET, WORKSPACE, DRY_RUN)
def checkout_upstream(call: Call) -> None:
    """Clone the target branch to upstream/PROJECT in the workspace, and print that path."""
    from fabci.pipelines.steps import workspace

    call.print_answers(
        [workspace.check_out(call.context, workspace.upstream(call.context.settings))]
    )


@fabci_task(_CI_RESOURCES, WORKSPACE, DRY_RUN)
def checkout_ci_resources(call: Call) -> None:
    """Clone the site's own repository to ci_resources in the workspace, and print that path."""
    from fabci.pipelines.steps import workspace

    call.print_answers(
        [workspace.check_out(call.context, workspace.ci_resources(call.context.settings))]
    )


@fabci_task(_CI_RESOURCES, UPSTREAM, TARGET, WORKSPACE, DRY_RUN)
def checkout_external_resources(call: Call) -> None:
    """Do checkout-ci-resources and checkout-upstream."""
    from fabci.pipelines.steps import workspace

    clones = [
        workspace.ci_resources(call.context.settings),
        workspace.upstream(call.context.settings),
    ]
    call.print_answers(workspace.check_out(call.context, clone) for clone in clones)


@fabci_task(TARGET)
def check_target(call: Call) -> None:
    """Print the branch that the change is for."""
    from fabci.config.pipeline import target_branch

    call.answer = target_branch(call.context.settings.change)


@fabci_task(*CHANGE_FLAGS, Flag("to", "Also write them to commit_id in this directory."), DRY_RUN)
def generate_diff(call: Call) -> None:
    """Print the files that have changed since the merge base with the target branch."""
    from fabci.pipelines.steps.change import list_changes

    call.say(list_changes(call.context, _to(call)))


@fabci_task(
    *CHANGE_FLAGS,
    Flag("to", "Also write release_num.txt and the build files' diffs to this directory."),
    DRY_RUN,
)
def generate_release_num(call: Call) -> None:
    """Print the version that configure.ac declares."""
    from fabci.pipelines.steps.change import release_number

    call.answer = release_number(call.context, _to(call))


@fabci_task(
    *CHANGE_FLAGS,
    Flag("paths", "Globs of the files that mark a release.", "change.release", list),
    OUT,
    DRY_RUN,
)
def release(call: Call) -> None:
    """Print true if the change is a release, else false, and note that for the summaries."""
    from fabci.pipelines.steps.change import examine_change, remember_release

    change = examine_change(call.context)
    remember_release(call.context, change)
    call.answer = "true" if change.is_release else "false"


@fabci_task(
    *CHANGE_FLAGS,
    Flag("paths", "Globs of the files that need no run.", "change.skip", list),
    Flag("provider", "The providers under test. Default: any may be.", "change.providers", list),
    WEEKLY,
)
def skip(call: Call) -> None:
    """Print skip if the change needs no testing, else run."""
    from fabci.pipelines.steps.change import examine_change

    if reason := examine_change(call.context).skip:
        call.context.console.note(reason)
    call.answer = "skip" if reason else "run"


@fabci_task(*CHANGE_FLAGS, OUT, DRY_RUN, traits=Trait.IGNORES_SETTINGS_FILE)
def trusted_settings(call: Call) -> None:
    """Write the target branch's settings file for an untrusted change, and print its path."""
    from fabci.pipelines.steps import trust

    path = trust.trusted_settings(call.context)
    call.answer = None if call.context.dry_run else str(path)


@fabci_task(
    Flag("to", "Addresses to send it to.", "mail.to", list),
    Flag("sender", "Address that it comes from.", "mail.sender"),
    Flag("smtp_host", "The mail server.", "mail.host"),
    Flag("smtp_port", "Its port. Default: 587, or 465 for ssl, or 25 for none.", "mail.port"),
    Flag("security", "starttls (default), ssl or none.", "mail.security"),
    Flag("user", "Log in as this user, with the password in SMTP_PASSWORD.", "mail.user"),
    *(RELEASE, VERBOSE, OUT, DRY_RUN),
)
def send_summary(call: Call) -> None:
    """Send the summary of the report by mail."""
    from fabci.pipelines.steps import mail

    mail.send_summary(call.context, _summary(call))


@fabci_task(
    Flag("repository", "Where summaries are kept. PAT holds its token.", "summaries.repository"),
    Flag("branch", "Branch to commit to. Default: the repository's own.", "summaries.branch"),
    *(RELEASE, VERBOSE, OUT, DRY_RUN),
)
def save_summary(call: Call) -> None:
    """Commit the summary to a git repository, and print its path there."""
    from fabci.pipelines.steps import archive

    call.answer = str(archive.save_summary(call.context, _summary(call)))


@fabci_task(
    Flag("site", "NAME=[USER@]HOST:DIR of an output directory. Can be repeated.", kind=list),
    Flag("identity", "Private key to log in with.", "ssh.identity"),
    *(TAP, OUT, DRY_RUN),
    traits=Trait.ADDS_RESULTS,
)
def gather_logs(call: Call) -> None:
    """Merge the reports of other clusters into this one. Missing results become errors in it."""
    from fabci.model.errors import UsageError
    from fabci.pipelines.steps.gathering import ReportSource, gather

    if not (sites := call.values("site", ReportSource.parse)):
        raise UsageError("--site is required")
    gather(call.context, sites)


@fabci_task(
    WORKSPACE,
    Flag("part", "Remove only this path in it. Can be repeated.", "workspace.parts", list),
    Flag("no_keep_report", "Remove the report too.", "workspace.keep_report", bool, turns_off=True),
    OUT,
    DRY_RUN,
)
def clean_workspace(call: Call) -> None:
    """Remove the workspace, except for the report. Nothing outside it is touched."""
    from fabci.pipelines.steps import workspace

    workspace.clean_workspace(call.context)


def _to(call: Call) -> Path | None:
    return next(iter(call.values("to", Path)), None)


def _summary(call: Call) -> ReportSummary:
    from fabci.pipelines.steps.summary import summarize_report

    release, verbose = (bool(call.flags.get(name)) for name in ("release", "verbose"))
    return summarize_report(call.context, release=release, verbose=verbose)


STEPS = (
    *(checkout_upstream, checkout_ci_resources, checkout_external_resources),
    *(check_target, generate_diff, generate_release_num, release, skip, trusted_settings),
    *(send_summary, save_summary, gather_logs, clean_workspace),
)
