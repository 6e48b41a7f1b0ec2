"""`check-build`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from fabci.model.errors import InfrastructureError, UsageError, unknown
from fabci.runtime.definition import REPEATABLE, Flag, Trait
from fabci.tasks.builds import BUILD_FLAGS
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import DRY_RUN, OUT, TAP

if TYPE_CHECKING:
    from fabci.context.context import Context
    from fabci.runtime.call import Call

_CHECKS = ("warnings", "distcheck", "rpm", "deb", "abi", "configure")
_USUAL_CHECKS = ("warnings", "distcheck")
_FLAGS_OF = {
    "rpm": [Flag("rpmbuild_args", "More arguments for rpmbuild.", kind=list)],
    "abi": [
        Flag(
            "against",
            "Git ref or prefix that abi compares with. "
            "Default: the merge base with the target branch.",
        ),
        Flag("suppressions", "Suppression file for abidiff. Can be repeated.", kind=list),
    ],
}


@fabci_task(
    Flag(
        "check",
        "Checks, separated by commas: warnings, distcheck, rpm, deb, abi, configure. "
        "Default: the first two.",
        kind=list,
    ),
    *(flag for flags in _FLAGS_OF.values() for flag in flags),
    *BUILD_FLAGS,
    Flag("jobs", "Parallel make jobs. Default: the usable cores.", "build.jobs"),
    Flag("timeout", "Time limit for each command, such as 30m. Default: 2h.", "build.timeout"),
    *(TAP, OUT, DRY_RUN),
    traits=REPEATABLE | Trait.KEEPS_PASSES,
)
def check_build(call: Call) -> None:
    """Check an autotools project's warnings, tarball, packages or ABI, with a case per finding."""
    from fabci.model import values
    from fabci.suites.build_checks.driver import CheckOptions, run_checks

    checks = _chosen_checks(call)
    suppressions = [path.resolve() for path in call.values("suppressions", Path)]
    for path in (path for path in suppressions if not path.is_file()):
        raise UsageError(f"--suppressions: {path} is not a file")
    against = call.value("against", str, "")
    options = CheckOptions(
        [word for words in call.values("rpmbuild_args", values.words) for word in words],
        against or (_merge_base(call.context) if "abi" in checks else ""),
        not against,
        suppressions,
    )
    run_checks(call.context, checks, options)


def _chosen_checks(call: Call) -> list[str]:
    from fabci.model import values

    given = [name for names in call.values("check", values.comma_list) for name in names]
    checks = list(dict.fromkeys(given if "check" in call.flags else _USUAL_CHECKS))
    for name in (name for name in checks or [""] if name not in _CHECKS):
        raise UsageError(f"--check: {unknown('check', name, _CHECKS)}")
    for check, flags in _FLAGS_OF.items():
        for flag in (flag for flag in flags if flag.name in call.flags and check not in checks):
            raise UsageError(f"{flag.option} is for the check {check}. Add --check {check}")
    return checks


def _merge_base(context: Context) -> str:
    """Return the commit at which the checkout under test left its target branch."""
    from msgspec.structs import replace

    from fabci.builds.sources import checkout_around
    from fabci.pipelines.steps.change import find_diff

    settings, problem = context.settings, "the source is not a checkout"
    recipe = settings.recipes[settings.project]
    source = settings.source or checkout_around(settings.project, any_name=not recipe.source)
    source = source or recipe.source
    if source and Path(source).is_dir() and not settings.ref:
        rules = replace(settings.change, repo=source)
        try:
            return find_diff(context.with_settings(change=rules)).base
        except InfrastructureError as error:
            problem = str(error)
    raise UsageError(f"the check abi has no base to compare with: {problem}. Give --against REF")
