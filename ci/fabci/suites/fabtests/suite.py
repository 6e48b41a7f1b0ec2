"""Runs fabtests against a build or a prefix."""

import time
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.builds.builder import Build, build_at, build_project
from fabci.execution.files import short_digest
from fabci.machine.devices import missing_device
from fabci.machine.toolchain import find_toolchain
from fabci.model.commands import Command
from fabci.model.compilers import compiler_label
from fabci.model.errors import FabciError, Interrupted, MissingPart, UsageError, nearest, unknown
from fabci.model.providers import Provider, configure_name
from fabci.model.references import selected_provider
from fabci.model.results import WHOLE_SUITE, Case, Outcome
from fabci.model.settings import Fabtests, Settings
from fabci.model.values import exactly
from fabci.plan.shards import Share
from fabci.readers.runfabtests import NEGATIVE, USUAL_SETS
from fabci.readers.text import excerpt
from fabci.run import Recorder, Reported, Run
from fabci.suites.fabtests.installation import Installation
from fabci.suites.fabtests.selection import Selection, own_excludes, select_tests
from fabci.suites.preview import preview

if TYPE_CHECKING:
    from fabci.suites.fabtests.upstream import Script


def run_fabtests(run: Run, variant: str | None, *, skip_if_missing: bool) -> None:
    settings, options = run.settings, run.settings.fabtests
    provider = selected_provider(settings)
    _check_usage(settings, provider)
    build = build_at(run, Path(options.prefix)) if options.prefix else None
    cell = _cell(settings, provider, build)
    suite_name = f"fabtests({_cell_id(settings, cell, variant)})"
    try:
        _check_machine(run, provider)
        build = build or build_project(run, _project(settings))
    except (MissingPart, Reported, Interrupted) as problem:
        if run.dry_run:
            run.console.say(f"# {suite_name} cannot run here: {problem}")
            return
        with run.suite(suite_name, cell) as recorder:
            if not (isinstance(problem, MissingPart) and skip_if_missing):
                raise
            recorder.add(Case(WHOLE_SUITE, Outcome.SKIPPED, str(problem), time.time()))
        run.skipped = str(problem)
        return

    installation = Installation(build.prefix)
    if run.dry_run and not options.prefix and not installation.script.exists():
        run.console.say(f"# {suite_name}: its tests are known once {installation.script} is built")
        return
    selection = select_tests(installation, provider, settings)
    script = _script(selection) if options.runner == "upstream" else None
    if run.dry_run:
        for line, reason in selection.skipped:
            run.console.say(f"# {line}: {reason}")
        for test in selection.tests:
            run.console.say(f"# {test.name}" if script else preview(test))
        if script and selection.tests:
            run.console.say(str(script.command(Path("EXCLUDES"), selection.maker.complex_config)))
        return

    properties = {**build.properties, **cell, "prefix": str(build.prefix)}
    if named := "-".join(_variant(options, variant)):
        properties["variant"] = named
    properties |= Share.of(settings).properties
    with run.suite(
        suite_name, properties, len(selection.tests) + len(selection.skipped)
    ) as recorder:
        _check_provider(run, recorder, installation, provider)
        for line, reason in selection.skipped:
            recorder.add(Case(line, Outcome.SKIPPED, reason, time.time()))
        if script:
            script.run(run, recorder, lambda name: _reproduce(run, name))
        else:
            recorder.run_tests(selection.tests, lambda t: _reproduce(run, t.name), options.jobs)
        _check_something_passed(run, recorder, selection)


def _script(selection: Selection) -> "Script":
    from fabci.suites.fabtests.upstream import Script  # brings in every log reader

    return Script(selection)


def _project(settings: Settings) -> str:
    return settings.project if settings.recipes[settings.project].providers else "libfabric"


def _check_usage(settings: Settings, provider: Provider) -> None:
    """What can be refused before the build."""
    options = settings.fabtests
    own_excludes(options)
    if options.runner == "upstream":
        from fabci.suites.fabtests.upstream import check_usage

        check_usage(settings)
    for name in options.suite:  # a newer fabtests may have sets that are not listed here
        if name not in USUAL_SETS and nearest(name, USUAL_SETS, cutoff=0.8):
            raise UsageError(unknown("test set", name, USUAL_SETS))
    if options.complex_config and not Path(options.complex_config).is_file():
        raise UsageError(f"the ubertest configuration {options.complex_config} does not exist")
    if options.prefix and not Path(options.prefix).is_dir():
        raise UsageError(f"the prefix {options.prefix} is not a directory")
    for disabled in [] if options.prefix else settings.build.disable:
        if configure_name(disabled, settings.extra_providers) in provider.parts:
            raise UsageError(f"cannot test {provider} with a build that disables {disabled}")


def _check_machine(run: Run, provider: Provider) -> None:
    settings, options = run.settings, run.settings.fabtests
    for name in [provider.core] if options.memory == "host" else [provider.core, options.device]:
        if problem := missing_device(name):
            if not run.dry_run:
                raise MissingPart(problem)
            run.console.warn(problem)
    if not options.prefix:
        find_toolchain(settings.compiler, settings)


def _cell(settings: Settings, provider: Provider, build: Build | None) -> dict[str, str]:
    if build is None:
        built = {"compiler": compiler_label(settings.compiler), "mode": settings.mode}
    else:
        built = {k: build.properties[k] for k in ("compiler", "mode") if k in build.properties}
    return {**built, "provider": provider.label}


def _cell_id(settings: Settings, cell: dict[str, str], variant: str | None) -> str:
    """Runs that test different things get different names, so neither replaces the other."""
    options = settings.fabtests
    parts = []
    if options.prefix and "mode" not in cell:
        parts = [Path(options.prefix).name, short_digest(options.prefix)]
    parts += cell.values()
    parts += _variant(options, variant)
    return "-".join([*parts, *Share.of(settings).name_parts])


def _variant(options: Fabtests, given: str | None) -> list[str]:
    sets = [] if options.suite == ["quick"] else ["+".join(options.suite)]
    return [*([given] if given else _differences(options)), *sets]


def _differences(options: Fabtests) -> list[str]:
    parts: list[str] = [] if options.memory == "host" else [options.device, options.memory]
    parts += [] if options.runner == "native" else [options.runner]
    parts += [word for word in ("oob", "strict") if getattr(options, word)]
    parts += [f"{name}={value}" for name, value in sorted(options.env.items())]
    rest = [options.server_interface, options.client_interface, options.complex_config]
    if any(rest := [*rest, *options.server_args, "", *options.client_args]):
        parts.append(short_digest(str(rest)))
    return parts


def _check_provider(
    run: Run, recorder: Recorder, installation: Installation, provider: Provider
) -> None:
    """Without the provider, most tests would be skips and the negative ones would pass."""
    fi_info = installation.prefix / "bin" / "fi_info"
    if not fi_info.exists():
        return
    options = run.settings.fabtests
    command = Command([str(fi_info), "-p", str(provider)], {**installation.env(), **options.env})
    log = recorder.logs / "fi_info.log"
    ended = run.supervisor.run(command, log, max(options.timeout, 30))
    if ended.status or ended.stopped:
        raise FabciError(
            f"the libfabric in {installation.prefix} does not offer {provider} here: "
            f"fi_info ended with {ended}\n{excerpt(log)}"
        )


def _check_something_passed(run: Run, recorder: Recorder, selection: Selection) -> None:
    options, cases = run.settings.fabtests, recorder.suite.cases
    # Negative tests pass when the provider offers nothing at all, so they prove little.
    names = {test.name for test in selection.tests}
    telling = {name for name in names if selection.sets[name] != NEGATIVE} or names
    if any(c.outcome.bad or (c.outcome is Outcome.PASSED and c.name in telling) for c in cases):
        return
    if options.allow_empty or selection.empty_shard:
        recorder.suite.may_be_empty = True
        return
    if cases:
        cause = "every test was skipped" + ("" if telling == names else ", negative tests aside")
    else:
        cause = f'no test matches "{options.filter}"' if options.filter else "no test is selected"
    reason = f"nothing passed: {cause}. --allow-empty accepts that"
    recorder.add(Case(WHOLE_SUITE, Outcome.FAILED, reason, time.time(), reproduce=run.reproduce()))


def _reproduce(run: Run, name: str) -> str:
    if name.startswith(WHOLE_SUITE):
        return run.reproduce()
    return run.reproduce(filter=exactly(name), **Share.of(run.settings).flags_for_all)
