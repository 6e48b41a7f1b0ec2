"""Which of fabtests' tests a run takes: sets, filter, excludes and shard."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.providers import Provider
from fabci.config.settings import Fabtests, Settings
from fabci.model.commands import Test
from fabci.model.errors import UsageError
from fabci.suites.fabtests.commands import SINGLE_SETS, TestMaker
from fabci.suites.fabtests.excludes import Exclude, parse_excludes, read_exclude_file
from fabci.suites.fabtests.exercised import Selected
from fabci.suites.fabtests.installation import Installation
from fabci.suites.fabtests.runfabtests import NEGATIVE
from fabci.suites.items import NotRun
from fabci.suites.shards import Shard


@dataclass(frozen=True)
class Selection:
    tests: Sequence[Test]
    skipped: Sequence[NotRun]
    sets: Mapping[str, str]
    """The set that each test is from, by name."""
    maker: TestMaker
    of_all_workers: Selected


def own_excludes(options: Fabtests) -> list[Exclude]:
    """The user's patterns and files."""
    excludes = [one for text in options.exclude for one in parse_excludes(text, "--exclude")]
    return excludes + [
        one for name in options.exclude_files for one in read_exclude_file(Path(name))
    ]


def select_tests(
    installation: Installation,
    provider: Provider,
    settings: Settings,
    share: Shard,
    hosts: Sequence[str],
) -> Selection:
    options = settings.fabtests
    lists = installation.test_lists()
    try:
        sets = lists.expand(options.suite, provider.core)
    except ValueError as problem:
        raise UsageError(f"{installation.script.name}: {problem}") from None
    lines = {
        line: name
        for name in sets
        if options.negative or name != NEGATIVE
        for line in lists.sets[name]
        if re.search(options.filter or "", line)
    }
    excludes = excludes_for(installation, provider, options)
    config = _complex_config(installation, provider, options)
    maker = TestMaker(installation, provider, options, config, len(hosts) or 1, bool(hosts))
    tests, skipped = [], []
    for line, name in lines.items():
        if hit := next((one for one in excludes if one.pattern.search(line)), None):
            skipped.append(NotRun(line, f'excluded by "{hit.text}" ({hit.origin})'))
        elif name == "complex" and not config:
            skipped.append(NotRun(line, f"fabtests has no such configuration for {provider}"))
        else:
            tests.append(maker.make(name, line))
    unwanted = own_excludes(options)
    pairs = [
        line
        for line, name in lines.items()
        if name not in SINGLE_SETS and not any(one.pattern.search(line) for one in unwanted)
    ]
    negative = [line for line, name in lines.items() if name == NEGATIVE]
    return Selection(
        tests=share.take(tests, lambda test: test.name),
        skipped=share.take(skipped, lambda skip: skip.name),
        sets=lines,
        maker=maker,
        of_all_workers=Selected(lines, pairs, negative),
    )


def excludes_for(
    installation: Installation, provider: Provider, options: Fabtests
) -> list[Exclude]:
    """As upstream, any exclude of the user's replaces the provider's own file."""
    if options.exclude or options.exclude_files or not options.default_excludes:
        return own_excludes(options)
    device = None if options.memory == "host" else options.device
    file = installation.exclude_file(provider, device)
    return list(read_exclude_file(file)) if file else []


def _complex_config(
    installation: Installation, provider: Provider, options: Fabtests
) -> Path | None:
    if options.complex_config:
        return Path(options.complex_config)
    if "verify" in options.suite:
        return installation.complex_config(provider, "verify")
    everything = "all" in options.suite or options.suite == ["complex"]
    quick = None if everything else installation.complex_config(provider, "quick")
    return quick or installation.complex_config(provider, "all")
