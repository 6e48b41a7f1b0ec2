"""The suites in which ucx_perftest leaves the sending to a BlueField's daemon or a CUDA kernel."""

import dataclasses
import re
from collections.abc import Iterator

from fabci.execution.machine.view import Env
from fabci.model.commands import NAME_SERVER_PORT, SERVER, SPARE_PORT
from fabci.model.errors import MissingPart
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx import facts, shell
from fabci.suites.ucx.builder import LOCALHOST, UcxTestBuilder
from fabci.suites.ucx.job import UcxJob
from fabci.suites.ucx.perftest import batch_file, measured

DOCA = "opt/mellanox/doca"
_BLUEFIELD_3 = re.compile(r"vendor_part_id:\s*41692\b")
_CLIENT_DAEMON, _SERVER_DAEMON = SPARE_PORT, NAME_SERVER_PORT
"""The two further ports that a test can reserve."""


def _bluefield_ports(job: UcxJob) -> list[str]:
    def is_bluefield(port: str) -> bool:
        device, _, number = port.partition(":")
        described = job.machine.check_output("ibv_devinfo", "-d", device, "-i", number)
        return bool(_BLUEFIELD_3.search(described or ""))

    return list(filter(is_bluefield, job.network.ib_ports()))


def bluefield(job: UcxJob) -> Env:
    """Raise MissingPart without a BlueField, as the daemon needs its exported memory keys."""
    if not _bluefield_ports(job):
        raise MissingPart("no port of a BlueField-3 is active")
    return {}


def with_daemons(builder: UcxTestBuilder) -> Iterator[Item]:
    """Yield a test for each BlueField port. Its server's side starts and ends both daemons."""
    argv = [builder.installed("bin/ucx_perftest"), "-b"]
    argv += [batch_file(builder, "test_types_ucp_daemon")]
    daemons = [builder.installed("bin/ucx_perftest_daemon"), _SERVER_DAEMON, _CLIENT_DAEMON]
    for port in _bluefield_ports(builder.job):
        name = f"ucx_perftest[{port} daemon]"
        if not (address := builder.job.network.rdma_address(port.partition(":")[0])):
            yield NotRun(name, f"{port} has no IPv4 address")
            continue
        places = ["-g", f"{address}:{_CLIENT_DAEMON}", "-G", f"{address}:{_SERVER_DAEMON}"]
        test = builder.pair(name, argv, [*places, LOCALHOST], {"UCX_NET_DEVICES": port})
        server, client = test.sides
        wrapped = ["sh", "-c", shell.WITH_TWO_DAEMONS, "sh", *daemons, *server.command.argv]
        command = dataclasses.replace(server.command, argv=wrapped)
        sides = [dataclasses.replace(server, command=command), client]
        # The daemons poll too, so the server's side must not be pinned to one core.
        yield measured(builder, dataclasses.replace(test, sides=sides, pin=False, cores_per_side=2))


def doca(job: UcxJob) -> Env:
    """Raise MissingPart unless a CUDA kernel can drive an adapter here."""
    if job.cuda.missing:
        raise MissingPart(job.cuda.missing)
    if not job.machine.glob(DOCA):
        raise MissingPart(f"DOCA is not installed in /{DOCA}")
    return {}


def from_cuda_kernels(builder: UcxTestBuilder) -> Iterator[Item]:
    argv = [builder.installed("bin/ucx_perftest"), "-b"]
    argv += [batch_file(builder, "test_types_ucp_device_cuda")]
    for transports in builder.job.script.words(facts.DEVICE_TRANSPORTS):
        name, env = f"ucx_perftest[cuda device {transports}]", {"UCX_TLS": transports}
        yield measured(builder, builder.pair(name, argv, ["-a", "cuda:0", SERVER], env))
