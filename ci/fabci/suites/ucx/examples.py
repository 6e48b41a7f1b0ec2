"""The suites that run UCX's examples and io_demo, each as a server with its client."""

import dataclasses
import itertools
import signal
from collections.abc import Iterator, Sequence

from fabci.config.suites import Ucx
from fabci.execution.machine.view import Env
from fabci.model.commands import ANY_EXIT, PORT, SERVER, Expect, Ready, Test
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx.builder import LOCALHOST, UcxTestBuilder, expecting, output_matches
from fabci.suites.ucx.job import ucx_tls_for

_TRANSPORTS = ("all", "tcp,cuda", "shm,cuda")
_MODES = ("-w", "-f", "-b", "-erecv", "-esend", "-ekeepalive")
_SEND_FUNCTIONS = ("-i", "-b", "-z")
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
_IO_DEMO = ("-o", "write,read", "-d", "128:4194304", "-P", "2", "-i", "10000", "-w", "10")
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
    if test.timeout == Ucx().timeout:
        test = dataclasses.replace(test, timeout=_HELLO_LIMIT)
    if api == "uct":  # it exits 0 without sending if the transport does not support the message
        test = dataclasses.replace(test, review=output_matches("UCT TEST SUCCESS"), reviewed_side=0)
    if not dies:
        return test
    return expecting(test, **{"server": ANY_EXIT, "client": ANY_EXIT, dies: _KILLED})


def ucp_hello(builder: UcxTestBuilder) -> Iterator[Item]:
    output = builder.output_of(builder.installed("bin/ucx_info"), "-e", "-u", "twe")
    if error := next((line for line in output.splitlines() if "ERROR" in line), None):
        yield NotRun("ucp_hello", f"UCP cannot create an endpoint here: {error}")
        return
    memories, no_cuda = _memories(builder, "ucp_hello")
    for tls, mode, memory in itertools.product(_TRANSPORTS, _MODES, memories):
        env = {**_UCP_HELLO, "UCX_TLS": tls}
        yield hello(builder, "ucp", [mode, "-m", memory], env, f"{tls} {mode} {memory}")
    for transport, mode in itertools.product(builder.job.ib_transports, _MODES):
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
    for send in _SEND_FUNCTIONS:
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
        yield _client_server(builder, address, label or address, memory)


def _client_server(
    builder: UcxTestBuilder, address: str, label: str, memory: str, env: Env | None = None
) -> Test:
    argv = [builder.example("ucp_client_server"), "-m", memory]
    test = builder.pair(f"ucp_client_server[{label} {memory}]", argv, ["-a", address], env)
    ready = Ready([PORT], log="server is listening on")
    return dataclasses.replace(test, ready=ready, stop_server=True)


def ucp_client_server(builder: UcxTestBuilder) -> Iterator[Item]:
    addresses, absent = _addresses(builder, "ucp_client_server")
    for label, address in addresses.items():
        yield from client_server(builder, address, label)
    for transport in builder.job.ib_transports if "rdma" in addresses else ():
        # Left to itself, UCP connects and sends over TCP if it cannot use the RDMA device.
        env = {"UCX_TLS": ucx_tls_for(transport), "UCX_SOCKADDR_TLS_PRIORITY": "rdmacm"}
        test = _client_server(builder, addresses["rdma"], f"rdmacm {transport}", "host", env)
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
    for memory, (label, address) in itertools.product(memories, addresses.items()):
        if memory == "host" or address != LOCALHOST:
            argv = [program, *arguments, *_IO_DEMO, "-m", memory, "-q"]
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
