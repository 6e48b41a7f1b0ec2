"""What runfabtests.sh and runfabtests.py both need, as each runs all of its tests in one go."""

import re
from collections.abc import Callable, Sequence

from fabci.config.settings import Fabtests
from fabci.context.context import Context
from fabci.execution.locks import take_turn_at
from fabci.model.commands import Command, Exit, Side, Test
from fabci.model.errors import UsageError
from fabci.suites.fabtests.commands import BUILT_IN_OOB_PORT, DEFAULT_PORT, UBERTEST_PORT, TestMaker
from fabci.suites.ranks import MULTINODE_PORT


def check_addresses(script: str, options: Fabtests) -> None:
    for address in (options.server_interface, options.client_interface, options.good_address):
        if address and not re.fullmatch(r"\w[\w.:%-]*|::[\w.:]*", address):
            raise UsageError(f'{script} would take "{address}" for shell code')


def in_turn(
    context: Context,
    script: str,
    maker: TestMaker,
    work: Callable[[], Exit],
    client_host: int = 0,
    exclusive: Sequence[str] = (),
) -> Exit:
    """Call `work` with the cores and the fixed ports that the script's tests use."""
    exits = []

    def play(_test: Test, _cpus: Sequence[int]) -> bool:
        with (
            take_turn_at(BUILT_IN_OOB_PORT, context.signals, context.hosts[0].port_scope),
            context.console.running(script, announce=True),
        ):
            exits.append(work())
        return True

    whole = Test(
        script,
        [Side("server", Command([])), Side("client", Command([]), host=client_host)],
        maker.options.timeout,
        exclusive=[DEFAULT_PORT, UBERTEST_PORT, MULTINODE_PORT, *exclusive],
        cores_per_side=maker.cores_per_side,
    )
    if context.pool(maker.options.jobs).run([whole], play):  # only a signal keeps it from starting
        context.signals.check()
    return exits[0]
