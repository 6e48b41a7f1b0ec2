"""Runs the checks that the user chose, each as a suite of its own."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.builder import build_project, label_of, locate_project
from fabci.builds.other_versions import is_same_commit, other_version, version_label
from fabci.builds.sources import find_source
from fabci.context.context import Context
from fabci.context.recorder import Reported, open_suite
from fabci.model.errors import FabciError, MissingPart, UsageError
from fabci.results.attempts import SOURCE_DIGEST
from fabci.suites.build_checks.abi import ABI_TOOLS, check_abi, with_debug_information
from fabci.suites.build_checks.compiler_warnings import check_warnings
from fabci.suites.build_checks.distribution import (
    check_configure,
    check_deb,
    check_distcheck,
    check_rpm,
)
from fabci.suites.build_checks.recording import CheckRecorder, require_tools, run_check
from fabci.suites.build_checks.scratch_build import ScratchBuild, scratch_build
from fabci.suites.naming import build_choices, name_suite

ScratchCheck = Callable[[CheckRecorder, ScratchBuild], None]


@dataclass(frozen=True)
class CheckOptions:
    """The options that belong to one check each."""

    rpmbuild_args: Sequence[str] = ()
    against: str = ""
    """The ref or prefix that `abi` compares with."""
    is_merge_base: bool = False
    """`against` moves with the target branch, so it is no part of the suite's name."""
    suppressions: Sequence[Path] = ()


def run_checks(context: Context, checks: Sequence[str], options: CheckOptions) -> None:
    """Run each check, even if an earlier one has failed."""
    project = context.settings.project
    if (system := context.settings.recipes[project].system) != "autotools":
        raise UsageError(f"the build checks are for autotools, and {project} is built by {system}")
    in_scratch: dict[str, ScratchCheck] = {
        "configure": check_configure,
        "warnings": check_warnings,
        "distcheck": check_distcheck,
        "rpm": functools.partial(check_rpm, arguments=options.rpmbuild_args),
        "deb": check_deb,
    }
    for check in checks:
        with contextlib.suppress(Reported):  # it is in the report, which decides the exit code
            if check == "abi":
                _run_abi(context, options)
            else:
                arguments = options.rpmbuild_args if check == "rpm" else ()
                run_in_scratch(context, check, in_scratch[check], arguments)


def run_in_scratch(
    context: Context,
    kind: str,
    check: ScratchCheck,
    arguments: Sequence[str] = (),
    label: str | None = None,
) -> None:
    """Run a check on a copy of the source, as the suite `kind(label)`."""
    settings = context.settings
    if container := settings.build.container:
        raise UsageError(
            f"{kind} runs on this machine, and would not use the container {container}. "
            "Drop --container or build.container, and run it as a job that has a `container`"
        )
    build = locate_project(context, settings.project, {})
    source, configuration = find_source(context, settings.project), build.configuration
    assert build.entry and configuration
    program = [*_choices(context), *arguments]
    named = name_suite(context, kind, [label or label_of(build.entry.path)], program)
    properties = {
        **build.properties,
        "source": source.description,
        **source.properties,
        SOURCE_DIGEST: source.digest[:16],
        "compiler_version": configuration.toolchain.version,
        **named.properties,
    }

    def in_a_copy(commands: CheckRecorder) -> None:
        with scratch_build(context, source, configuration) as copy:
            check(commands, copy)

    run_check(context, named.text, properties, in_a_copy)


def _run_abi(context: Context, options: CheckOptions) -> None:
    project, with_types = context.settings.project, with_debug_information(context)
    located = locate_project(with_types, project, {})
    assert located.entry
    against = [] if options.is_merge_base else [version_label(options.against)]
    named = name_suite(context, "abi", [label_of(located.entry.path), *against], _choices(context))
    properties = {**located.properties, "against": options.against, **named.properties}
    require = functools.partial(require_tools, context, "the check abi", *ABI_TOOLS)
    try:
        require()
    except MissingPart:  # recorded before anything is built
        run_check(context, named.text, properties, lambda _: require())
        return
    own = find_source(context, project).properties
    if not context.dry_run and is_same_commit(context, project, options.against, own):
        with open_suite(context, named.text, properties):
            raise FabciError(
                f"the base {options.against} is the commit under test, so there is nothing to "
                "compare. Name an earlier one, such as the last release, with --against"
            )
    # A ref that does not exist is noticed before the first build.
    old = other_version(with_types, project, options.against)
    new = build_project(with_types, project, known_as="with -g")
    properties |= new.properties
    run_check(
        context,
        named.text,
        properties,
        lambda commands: check_abi(context, commands, old, new, options.suppressions),
    )


def _choices(context: Context) -> list[object]:
    build = context.settings.build
    return [*build_choices(context.settings), sorted(build.enable), sorted(build.disable)]
