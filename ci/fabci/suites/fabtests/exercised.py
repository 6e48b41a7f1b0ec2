"""Fails a fabtests run that did not exercise the provider, and names the likely cause.

Unit tests pass without sending a byte, and negative tests pass even where the provider offers
nothing at all. So a run that selected client/server pairs has to pass one of them.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from fabci.config.providers import HARDWARE
from fabci.config.references import selected_provider
from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.model.results import Case, Outcome


@dataclass(frozen=True)
class Selected:
    """The names of the tests that a run selected, before they were dealt to the workers."""

    tests: Collection[str]
    pairs: Collection[str]
    """Those of more than one process, less the ones that the user excluded."""
    negative: Collection[str] = ()

    @property
    def decisive(self) -> set[str]:
        """The tests of which one must pass: the pairs, else the unit tests, else any."""
        return set(self.pairs) or set(self.tests) - set(self.negative) or set(self.tests)


def require_a_pass(context: Context, recorder: Recorder, selected: Selected) -> None:
    """Add a failure to a suite in which none of the decisive tests passed."""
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
    if device := _device_memory(context):
        causes.append(
            f"The tests ask for {device} memory, and libfabric or fabtests is probably built "
            f"without {device.upper()}: configure both with --with-{device}"
        )
    provider = selected_provider(settings)
    has_address = settings.fabtests.server_interface or (
        context.hosts.names and (settings.ssh.interface or settings.ssh.addresses)
    )
    if provider.core in HARDWARE and not has_address:
        causes.append(
            f"The address in use is probably not on the {provider.core} device: name the fabric's "
            "interface with --interface on --hosts, or give its address as --server-interface"
        )
    return causes


def _device_memory(context: Context) -> str | None:
    """Return the kind of device memory that --memory, a test set or fabtests' own -D asks for."""
    options = context.settings.fabtests
    if options.memory != "host":
        return options.device
    for name in options.suite:
        if name.endswith("_memory"):
            return name.removesuffix("_memory")
    words = iter([*options.server_args, *options.client_args])
    for word in words:
        if word.startswith("-D"):
            return word[2:].strip() or next(words, None)
    return None
