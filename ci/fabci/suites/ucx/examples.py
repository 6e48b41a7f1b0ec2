"""The suites that run UCX's examples and io_demo, each as a server with its client."""

import dataclasses
import itertools
import signal
from collections.abc import Iterator, Sequence
from pathlib import Path

from fabci.config.suites import Ucx
from fabci.execution.machine.view import Env
from fabci.model.commands import ANY_EXIT, PORT, SERVER, CaseVerdict, Expect, Ready, Test
from fabci.model.results import Outcome
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx import facts
from fabci.suites.ucx.builder import (
    LOCALHOST,
    UcxTestBuilder,
    expecting,
    line_matching,
    output_matches,
)
from fabci.suites.ucx.job import ucx_tls_for

_NEW_PROTOCOLS = "proto"
"""A mode in the scripts of UCX 1.13 to 1.16 that stands for a variable, and not for an argument."""
_DEVICE_MEMORY = ("cuda", "cuda-managed")
_UCP_HELLO = {
    "UCX_KEEPALIVE_INTERVAL": "1s",
    "UCX_KEEPALIVE_NUM_EPS": "10",
    "UCX_LOG_LEVEL": "info",
    "UCX_MM_ERROR_HANDLING": "y",
}
_SHORT_TIMEOUTS = {"UCX_UD_TIMEOUT": "15s", "UCX_RC_TIMEOUT": "1ms", "UCX_RC_RETRY_COUNT": "4"}
_KILLED_SIDE = {"send": "server", "recv": "client", "keepalive": "client"}
_KILLED = Expect(frozenset({-signal.SIGKILL}))
_HELLO_LIMIT = 120.0
"""Seconds for a hello world, unless the user has changed the time limit."""
_RDMACM_START_UP = 15.0
"""Seconds to give a listener on an RDMA address, if the host cannot show such listeners."""


def hello(
    builder: UcxTestBuilder,
    api: str,
    arguments: Sequence[str],
    env: Env | None = None,
    label: str = "",
) -> Test:
    """Return a test of ucp_hello_world or uct_hello_world.

    In error emulation (-e), one side kills itself, and the other has to notice that and exit.
    """
    text = " ".join(arguments)
    dies = next(
        (role for mode, role in _KILLED_SIDE.items() if f"-e{mode}" in text.replace("-e ", "-e")),
        None,
    )
    argv = [builder.example(f"{api}_hello_world"), *arguments]
    env = {**(env or {}), **(_SHORT_TIMEOUTS if dies else {})}
    device = next((name for flag, name in itertools.pairwise(arguments) if flag == "-d"), None)
    test = builder.pair(f"{api}_hello[{label or text}]", argv, ["-n", SERVER], env, device)
    test = with_short_limit(test)
    if api == "uct":
        test = dataclasses.replace(test, review=_review_uct_server, reviewed_side=0)
    if not dies:
        return test
    return expecting(test, **{"server": ANY_EXIT, "client": ANY_EXIT, dies: _KILLED})


def with_short_limit(test: Test) -> Test:
    is_default = test.timeout == Ucx().timeout
    return dataclasses.replace(test, timeout=_HELLO_LIMIT) if is_default else test


def _review_uct_server(log: Path, verdict: CaseVerdict) -> CaseVerdict:
    """uct_hello_world exits 0 whenever it sends nothing, so only its output tells why.

    A transport that cannot register the memory for zero-copy is a skip. A device that does not
    exist, or a message that is too long, is a failure.
    """
    has_left_early = verdict.reason.endswith("ended with exit 0 before it was ready")
    if has_left_early and (line := line_matching(log, "^Unsupported memory type ")):
        return CaseVerdict(Outcome.SKIPPED, f"not supported: {line}")
    return output_matches("UCT TEST SUCCESS")(log, verdict)


def ucp_hello(builder: UcxTestBuilder) -> Iterator[Item]:
    output = builder.output_of(builder.installed("bin/ucx_info"), "-e", "-u", "twe")
    if error := next((line for line in output.splitlines() if "ERROR" in line), None):
        yield NotRun("ucp_hello", f"UCP cannot create an endpoint here: {error}")
        return
    memories, no_cuda = _memories(builder, "ucp_hello")
    script = builder.job.script
    modes = script.words(facts.HELLO_MODES)
    for tls, mode, memory in itertools.product(
        script.words(facts.HELLO_TRANSPORTS), modes, memories
    ):
        env, arguments = {**_UCP_HELLO, "UCX_TLS": tls}, [mode, "-m", memory]
        if mode == _NEW_PROTOCOLS:
            env, arguments = {**env, "UCX_PROTO_ENABLE": "y"}, arguments[1:]
        yield hello(builder, "ucp", arguments, env, f"{tls} {mode} {memory}")
    flags = [mode for mode in modes if mode != _NEW_PROTOCOLS]
    for transport, mode in itertools.product(builder.job.ib_transports, flags):
        env = {**_UCP_HELLO, "UCX_TLS": ucx_tls_for(transport)}
        test = hello(builder, "ucp", [mode, "-m", "host"], env, f"{transport} {mode} host")
        yield builder.over(transport, test)
    if builder.job.settings.ucx.ib_transports and not builder.job.ib_transports:
        yield NotRun("ucp_hello[infiniband]", "no InfiniBand port is active")
    yield from no_cuda


def uct_hello(builder: UcxTestBuilder) -> Iterator[Item]:
    network, cuda = builder.job.network, builder.job.cuda
    memories, no_cuda = _memories(builder, "uct_hello")
    if not no_cuda and not cuda.has_peer_memory:
        memories, no_cuda = ["host"], [NotRun("uct_hello[cuda]", "no peer memory module is loaded")]
    transports = builder.job.ib_transports or ["rc_verbs"]
    for send in builder.job.script.words(facts.SEND_FUNCTIONS):
        for port, transport, memory in itertools.product(network.ib_ports(), transports, memories):
            test = hello(builder, "uct", ["-d", port, "-t", transport, send, "-m", memory])
            yield builder.over(transport, test)
        for interface in network.active_interfaces():
            yield hello(builder, "uct", ["-d", interface, "-t", "tcp", send])
    if not network.ib_ports():
        yield NotRun("uct_hello[rc_verbs]", "no InfiniBand port is active")
    if not network.active_interfaces():
        yield NotRun("uct_hello[tcp]", "no IP interface is up")
    yield from no_cuda


def client_server(
    builder: UcxTestBuilder, address: str, label: str | None = None
) -> Iterator[Test]:
    for memory in _memories(builder, "")[0]:
        yield from _client_server(builder, address, label or address, memory)


def _client_server(
    builder: UcxTestBuilder, address: str, label: str, memory: str, env: Env | None = None
) -> Iterator[Test]:
    """Yield a test for each API and message size, or one test if the script lists none."""
    apis, sizes = map(builder.job.script.words, (facts.APIS, facts.MESSAGE_SIZES))
    variants = {f" {a} {size}": ["-c", a, "-s", size] for a, size in itertools.product(apis, sizes)}
    for variant, arguments in (variants or {"": []}).items():
        argv = [builder.example("ucp_client_server"), "-m", memory, *arguments]
        name = f"ucp_client_server[{label} {memory}{variant}]"
        yield with_listener(builder.pair(name, argv, ["-a", address], env))


def with_listener(test: Test) -> Test:
    """Return a pair of ucp_client_server, whose server listens until it is stopped."""
    ready = Ready([PORT], log="server is listening on")
    return dataclasses.replace(test, ready=ready, stop_server=True)


def ucp_client_server(builder: UcxTestBuilder) -> Iterator[Item]:
    addresses, absent = _addresses(builder, "ucp_client_server")
    for label, address in addresses.items():
        yield from client_server(builder, address, label)
    for transport in builder.job.ib_transports if "rdma" in addresses else ():
        # Left to itself, UCP connects and sends over TCP if it cannot use the RDMA device.
        env = {"UCX_TLS": ucx_tls_for(transport), "UCX_SOCKADDR_TLS_PRIORITY": "rdmacm"}
        for test in _client_server(builder, addresses["rdma"], f"rdmacm {transport}", "host", env):
            yield builder.over(transport, test)
    yield from (*absent, *_memories(builder, "ucp_client_server")[1])


def io_demo(builder: UcxTestBuilder, arguments: Sequence[str] = ()) -> Iterator[Item]:
    addresses, absent = _addresses(builder, "io_demo")
    memories, no_cuda = _memories(builder, "io_demo")
    program = (
        builder.built("test/apps/iodemo/io_demo")
        if builder.ucx.tree
        else builder.installed("bin/io_demo")
    )
    usual = builder.job.script.words(facts.IO_DEMO)
    for memory, (label, address) in itertools.product(memories, addresses.items()):
        if memory == "host" or address != LOCALHOST:
            argv = [program, *arguments, *usual, "-m", memory, "-q"]
            test = builder.pair(f"io_demo[{label} {memory}]", argv, [address])
            delay = _RDMACM_START_UP if label == "rdma" else None
            ready = Ready([PORT], delay_if_rdma_is_hidden=delay)
            yield dataclasses.replace(test, ready=ready, stop_server=True)
    yield from (*absent, *no_cuda)


def _memories(builder: UcxTestBuilder, name: str) -> tuple[list[str], list[NotRun]]:
    """Return the kinds of memory to test, and a skip for CUDA if it is missing."""
    if missing := builder.job.cuda.missing:
        return ["host"], [NotRun(f"{name}[cuda]", missing)]
    return ["host", *_DEVICE_MEMORY], []


def _addresses(builder: UcxTestBuilder, name: str) -> tuple[dict[str, str], list[NotRun]]:
    """Return the addresses to test, and skips for the kinds that are missing.

    They are keyed by kind, so that a case has the same name on every machine.
    """
    network = builder.job.network
    found = {"rdma": network.rdma_address(), "ethernet": network.non_rdma_address()}
    reasons = {
        "rdma": "no RDMA device has an IP address",
        "ethernet": "no default route leads over plain Ethernet",
    }
    absent = [NotRun(f"{name}[{kind}]", reasons[kind]) for kind in found if not found[kind]]
    return {**{kind: one for kind, one in found.items() if one}, "loopback": LOCALHOST}, absent
