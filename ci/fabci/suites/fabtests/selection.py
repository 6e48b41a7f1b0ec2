"""Selects fabtests' tests by set, filter, excludes and shard, and requires that one passes.

Unit tests pass without sending a byte, and negative tests pass even where the provider offers
nothing at all. So a run that selected client/server pairs has to pass one of them.
"""

import os
import re
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.builds.device_memory import requested_devices
from fabci.config.providers import HARDWARE, Provider
from fabci.config.references import selected_provider
from fabci.config.settings import Settings
from fabci.config.suites import Fabtests
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.model.commands import Test
from fabci.model.errors import UsageError
from fabci.model.results import Case, Outcome
from fabci.model.text import read_text
from fabci.suites.excludes import note_unused_excludes
from fabci.suites.fabtests.commands import FabtestsTestBuilder
from fabci.suites.fabtests.installation import IO_URING, FabtestsInstallation
from fabci.suites.fabtests.lists import NEGATIVE, Kind
from fabci.suites.fabtests.pytest_tree import is_device_marker
from fabci.suites.plan import NotRun
from fabci.suites.shards import Shard

_IO_URING = "FI_TCP_IO_URING"
_EFA_LOSES_DATAGRAMS = "it waits for every packet, and efa may drop datagrams"
_ONLY_UPSTREAM = "fabci does not know how runfabtests.sh runs it. Use --runner upstream"
# Bash matches POSIX extended expressions. These are the parts that Python spells differently.
_POSIX = {
    "[:alpha:]": "a-zA-Z",
    "[:alnum:]": "a-zA-Z0-9",
    "[:digit:]": "0-9",
    "[:xdigit:]": "0-9a-fA-F",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:space:]": r"\s",
    "[:blank:]": r" \t",
    "[:punct:]": r"!-/:-@\[-`{-~",
    "[:graph:]": "!-~",
    "[:print:]": " -~",
    r"\<": r"\b(?=\w)",
    r"\>": r"\b(?<=\w)",
}


@dataclass(frozen=True)
class Exclude:
    """An unanchored pattern. As in runfabtests.sh, it is matched before `-p` is added to a test."""

    text: str
    origin: str
    pattern: re.Pattern[str]


def parse_excludes(text: str, origin: str) -> Iterator[Exclude]:
    """Yield the patterns in a text. Commas separate them, and spaces are part of a pattern."""
    for piece in filter(str.strip, text.split(",")):
        translated = piece
        for posix, python in _POSIX.items():
            translated = translated.replace(posix, python)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", FutureWarning)
                pattern = re.compile(translated)
        except (re.error, OverflowError) as error:
            raise UsageError(f'{origin}: "{piece}" is not a valid pattern: {error}') from None
        yield Exclude(piece, origin, pattern)


def read_exclude_file(path: Path) -> Iterator[Exclude]:
    """Yield a file's patterns. As upstream, a `#` anywhere makes the whole line a comment."""
    for number, line in enumerate(read_text(path).split("\n"), start=1):
        if "#" not in line:
            yield from parse_excludes(line.strip(), f"{path.name}:{number}")


@dataclass(frozen=True)
class SelectedNames:
    """The names of the tests that a run selected, before they were divided among the workers."""

    tests: Collection[str]
    pairs: Collection[str]
    """The tests of more than one process, except those that the user excluded."""
    negative: Collection[str] = ()

    @property
    def decisive(self) -> set[str]:
        """The tests of which one must pass: the pairs, else the unit tests, else any."""
        return set(self.pairs) or set(self.tests) - set(self.negative) or set(self.tests)


def require_a_pass(context: Context, recorder: Recorder, selected: SelectedNames) -> None:
    """Add a failure, with its likely cause, to a suite in which no decisive test passed."""
    options, suite, decisive = context.settings.fabtests, recorder.suite, selected.decisive
    if options.allow_empty:
        suite.may_be_empty = True
        return
    cases = [case for case in suite.cases if case.name in decisive]
    is_a_shard = len(cases) < len(decisive) and context.settings.nworkers > 1
    if any(c.outcome.bad for c in suite.cases) or any(c.outcome is Outcome.PASSED for c in cases):
        return
    if is_a_shard and not cases:
        cause = "no test that moves data fell to this worker"
    elif not cases:
        cause = f'no test matches "{options.filter}"' if options.filter else "no test is selected"
    elif selected.pairs:
        cause = f"every client/server test was skipped ({_commonest_reason(cases)})"
        cause += "".join(f". {guess}" for guess in _likely_causes(context, cases))
    else:
        aside = ", negative tests aside" if len(decisive) < len(selected.tests) else ""
        cause = f"every test was skipped{aside} ({_commonest_reason(cases)})"
    recorder.nothing_passed(cause, context.reproduce(), is_a_shard=is_a_shard)


def _commonest_reason(skips: Sequence[Case]) -> str:
    reasons = ("a known failure" if c.known_failure else c.reason.partition("\n")[0] for c in skips)
    ((reason, count),) = Counter(reasons).most_common(1)
    return f"{count} of {len(skips)}: {reason}"


def _likely_causes(context: Context, skips: Sequence[Case]) -> list[str]:
    """Return the mistakes in the settings that make fabtests call every pair unsupported."""
    if all(case.known_failure for case in skips):
        return []
    settings, causes = context.settings, []
    if device := device_memory_in_use(context):
        causes.append(
            f"The tests ask for {device} memory, and libfabric or fabtests is probably built "
            f"without {device.upper()}: configure both with --with-{device}"
        )
    provider = selected_provider(settings)
    has_address = settings.fabtests.server_interface or (
        context.hosts.names and (settings.ssh.interface or settings.ssh.addresses)
    )
    if provider.core in HARDWARE and not (has_address or settings.fabtests.oob):
        causes.append(
            f"The address in use is probably not on the {provider.core} device: name the fabric's "
            "interface with --interface on --hosts, or give its address as --server-interface"
        )
    return causes


def device_memory_in_use(context: Context) -> str | None:
    """Return the kind of device memory that --memory, a test set or fabtests' own -D asks for."""
    options = context.settings.fabtests
    sets = (name.removesuffix("_memory") for name in options.suite if is_device_marker(name))
    return next(iter([*requested_devices(options), *sets]), None)


@dataclass(frozen=True)
class FabtestsSelection:
    """This worker's tests from runfabtests.sh's lists."""

    tests: Sequence[Test]
    skipped: Sequence[NotRun]
    sets: Mapping[str, str]
    """The set that each test is from, by name."""
    kinds: Mapping[str, Kind]
    builder: FabtestsTestBuilder
    of_all_workers: SelectedNames
    not_understood: Sequence[str]


def user_excludes(options: Fabtests) -> list[Exclude]:
    """Return the patterns of the user's --exclude flags and exclude files."""
    excludes = [one for text in options.exclude for one in parse_excludes(text, "--exclude")]
    return excludes + [
        one for name in options.exclude_files for one in read_exclude_file(Path(name))
    ]


def check_user_excludes(context: Context, installation: FabtestsInstallation) -> None:
    """Warn of the user's patterns that match no test of any set."""
    options = context.settings.fabtests
    if not (excludes := user_excludes(options)):
        return
    names = {line for lines in installation.test_lists().sets.values() for line in lines}
    if options.runner == "pytest":  # It matches the commands that its tests hold as strings.
        for source in (installation.prefix / "share/fabtests/pytest").rglob("*.py"):
            names.update(re.findall(r"""["'](fi_[^"'\n]*)""", read_text(source)))
    patterns = {f'"{one.text}" ({one.origin})': one.pattern.search for one in excludes}
    note_unused_excludes(context, patterns, names)


def select_tests(
    installation: FabtestsInstallation,
    provider: Provider,
    settings: Settings,
    shard: Shard,
    hosts: Sequence[str],
    of_clients: FabtestsInstallation | None = None,
) -> FabtestsSelection:
    """Choose the tests. With `of_clients`, only those that have a client."""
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
        for line, kind in lists.sets[name].items()
        if re.search(options.filter or "", line) and not (of_clients and kind.is_one_process)
    }
    kinds = {line: lists.sets[name][line] for line, name in lines.items()}
    excludes = excludes_for(installation, provider, options)
    config = _complex_config(installation, provider, options)
    builder = FabtestsTestBuilder(
        installation, provider, options, config, len(hosts) or 1, bool(hosts), of_clients
    )
    tests, skipped = [], []
    for line, name in lines.items():
        if hit := next((one for one in excludes if one.pattern.search(line)), None):
            skipped.append(NotRun(line, f'excluded by "{hit.text}" ({hit.origin})'))
        elif kinds[line] is Kind.UNKNOWN and options.runner == "native":
            skipped.append(NotRun(line, _ONLY_UPSTREAM, Outcome.ERROR))
        elif kinds[line] is Kind.UBERTEST and not config:
            skipped.append(NotRun(line, f"fabtests has no such configuration for {provider}"))
        else:
            tests.append(builder.make(name, line, kinds[line]))
    unwanted = user_excludes(options)
    pairs = [
        line
        for line, kind in kinds.items()
        if not kind.is_one_process and not any(one.pattern.search(line) for one in unwanted)
    ]
    negative = [line for line, kind in kinds.items() if kind is Kind.NEGATIVE]
    return FabtestsSelection(
        tests=shard.take(tests, lambda test: test.name),
        skipped=shard.take(skipped, lambda skip: skip.name),
        sets=lines,
        kinds=kinds,
        builder=builder,
        of_all_workers=SelectedNames(lines, pairs, negative),
        not_understood=lists.not_understood,
    )


def excludes_for(
    installation: FabtestsInstallation, provider: Provider, options: Fabtests
) -> list[Exclude]:
    """Return the excludes in force. As upstream, any of the user's replace the provider's file."""
    if not options.default_excludes:
        return user_excludes(options)
    # runfabtests.py has a dgram_pingpong of its own for efa, which allows for lost packets.
    is_lossy = provider.core == "efa" and options.runner != "pytest"
    built_in = list(parse_excludes("dgram_pingpong", _EFA_LOSES_DATAGRAMS)) if is_lossy else []
    if options.exclude or options.exclude_files:
        return [*user_excludes(options), *built_in]
    file = installation.exclude_file(provider, _feature(provider, options))
    return [*(read_exclude_file(file) if file else []), *built_in]


def _feature(provider: Provider, options: Fabtests) -> str | None:
    """Return the device or the feature in use for which a provider may have an exclude file."""
    if options.memory != "host":
        return options.device
    uring = options.env.get(_IO_URING, os.environ.get(_IO_URING, "")).lower()
    return IO_URING if provider.core == "tcp" and uring in ("1", "yes", "true", "on") else None


def _complex_config(
    installation: FabtestsInstallation, provider: Provider, options: Fabtests
) -> Path | None:
    if options.complex_config:
        return Path(options.complex_config)
    if "verify" in options.suite:
        return installation.complex_config(provider, "verify")
    everything = "all" in options.suite or options.suite == ["complex"]
    quick = None if everything else installation.complex_config(provider, "quick")
    return quick or installation.complex_config(provider, "all")
