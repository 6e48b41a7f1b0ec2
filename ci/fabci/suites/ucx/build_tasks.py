"""UCX's tasks that only concern its build: prepare, make-clean and check-make-distcheck."""

import time
from pathlib import Path

from packaging.version import Version

from fabci.builds.builder import label_of
from fabci.builds.cache import BUILDS, WARM_TREES, Cache
from fabci.config.references import compiler_label
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.execution.machine.toolchain import find_toolchain
from fabci.execution.machine.view import version_in
from fabci.model.results import WHOLE_SUITE, Case, Outcome
from fabci.suites.build_checks.distribution import check_distcheck
from fabci.suites.build_checks.driver import run_in_scratch
from fabci.suites.shards import Shard
from fabci.suites.ucx import catalogue, selection
from fabci.suites.ucx.installation import PROJECT, build_ucx, read_script, with_workspace
from fabci.suites.ucx.job import UcxJob

_OLDEST_GCC = Version("4.8.5")
"""Older versions miscompile gtest."""


def prepare(context: Context, mode: str | None) -> Path:
    """Build UCX as most suites need it, and return its install prefix."""
    job = UcxJob(context.settings, seed=1, read_script=lambda: read_script(context))
    mode = selection.mode_for(context, job, mode)
    return build_ucx(context, catalogue.GTEST.configuration(job, mode)).prefix


def make_clean(context: Context, mode: str | None) -> list[str]:
    """Remove UCX's builds from the cache, and return the lines to print."""
    cache, lines = Cache(Path(context.settings.cache)), []
    for item in cache.items((BUILDS, WARM_TREES)):
        label = label_of(item.path)
        if label.startswith(f"{PROJECT}-") and label.endswith(f"-{mode}" if mode else ""):
            gone = cache.remove(item.path, dry_run=context.dry_run)
            done = "would remove" if context.dry_run else "removed"
            lines.append(f"{done} {item.path}" if gone else f"kept {item.path}: it is in use")
    return lines or ["the cache has no such build of UCX"]


def distcheck(context: Context, *, allow_empty: bool) -> None:
    """Run the build check `distcheck` on the release configuration, if it falls to this worker."""
    context = with_workspace(context).with_settings(mode="release")
    settings, label = context.settings, compiler_label(context.settings.compiler)
    version = version_in(find_toolchain(settings.compiler, settings).version)
    if not Shard.of(settings).take([name := f"ucx.distcheck({label})"], str):
        context.console.note(f"{name} falls to another worker")
    elif "gcc" in label and version and version < _OLDEST_GCC and not context.dry_run:
        with open_suite(context, name, {}) as recorder:
            context.console.warn(reason := f"gcc {version} is older than {_OLDEST_GCC}")
            if allow_empty:
                recorder.add(Case(WHOLE_SUITE, Outcome.SKIPPED, reason, time.time()))
            else:
                recorder.nothing_passed(reason, context.reproduce())
            recorder.suite.may_be_empty = allow_empty
    else:
        run_in_scratch(context, "ucx.distcheck", check_distcheck, label=label)
