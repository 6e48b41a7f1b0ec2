"""UCX's tasks that only concern its build: prepare, make-clean and check-make-distcheck."""

import time
from pathlib import Path

from packaging.version import Version

from fabci.builds.builder import label_of
from fabci.builds.cache import BUILDS, WARM_TREES, Cache
from fabci.builds.sources import find_source
from fabci.config.references import compiler_label
from fabci.context.context import Context
from fabci.context.recorder import open_suite
from fabci.execution.machine.cpus import usable_cpus
from fabci.execution.machine.toolchain import find_toolchain
from fabci.execution.machine.view import version_in
from fabci.model.commands import Command, Side, Test
from fabci.model.results import WHOLE_SUITE, Case, Outcome, tally
from fabci.suites.naming import build_choices, name_suite
from fabci.suites.plan import preview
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
    """Run autogen, configure and `make distcheck` on a copy of the source, with a case for each."""
    settings = context.settings
    toolchain = find_toolchain(settings.compiler, settings)
    source = find_source(with_workspace(context), PROJECT)
    label = compiler_label(settings.compiler)
    named = name_suite(
        context, "ucx.distcheck", [label], build_choices(with_workspace(context).settings)
    )
    name = named.text
    version = version_in(toolchain.version)
    if not Shard.of(settings).take([f"ucx.distcheck({label})"], str):
        context.console.note(f"{name} falls to another worker")
        return
    env = {**toolchain.env, **settings.build.env, "CC": toolchain.cc, "CXX": toolchain.cxx}
    if context.dry_run:
        for step in _steps(context, Path("SOURCE"), env):
            context.console.say(preview(step))
        return
    with open_suite(
        context, name, {"source": source.description, **named.properties}, total=3
    ) as recorder:
        if "gcc" in label and version and version < _OLDEST_GCC:
            context.console.warn(reason := f"gcc {version} is older than {_OLDEST_GCC}")
            if allow_empty:
                recorder.add(Case(WHOLE_SUITE, Outcome.SKIPPED, reason, time.time()))
            else:
                recorder.nothing_passed(reason, context.reproduce())
            recorder.suite.may_be_empty = allow_empty
            return
        if not any(recorder.wants(step.name) for step in _steps(context, Path(), env)):
            return
        with context.supervisor.scratch() as scratch:
            source.unpack(scratch / "ucx")
            (scratch / "ucx/build-test").mkdir(exist_ok=True)
            for step in _steps(context, scratch / "ucx", env):
                passed = recorder.run_tests([step], lambda _: context.reproduce(), 1, as_steps=True)
                if not passed and tally(recorder.suite.cases).bad:  # a known failure goes on
                    break


def _steps(context: Context, source: Path, env: dict[str, str | None]) -> list[Test]:
    options, tree = context.settings.build, source / "build-test"
    flags = ["--without-java", *options.configure_flags]
    jobs = options.jobs or len(usable_cpus())
    again = " ".join(["--enable-gtest", *flags])
    autogen = ["true"] if (source / "configure").exists() else ["./autogen.sh"]
    commands = {
        "autogen": Command(autogen, env, source),
        "configure": Command(
            ["../contrib/configure-release", f"--prefix={tree}/install", *flags], env, tree
        ),
        "distcheck": Command(
            ["make", f"-j{jobs}", f"DISTCHECK_CONFIGURE_FLAGS={again}", "distcheck"], env, tree
        ),
    }
    return [Test(name, [Side(name, one)], options.timeout) for name, one in commands.items()]
