"""`run-perftest`: the RDMA benchmarks of the perftest package, with only the public API."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal

from fabci.suites.registry import suite

if TYPE_CHECKING:
    from fabci.suites.api import Pair, Skip, SuiteContext

_VERBS = ("write", "read", "send")
_VERBS_OF = {"UC": ("write", "send"), "UD": ("send",), "SRD": ("read", "send")}
"""The connection types that cannot do every verb."""
_WITHOUT_RDMA_CM = ("XRC", "DC", "SRD")
_ALL = "all"
_SIZE_OF_A_UNIT = {"": 1, "K": 1 << 10, "M": 1 << 20}
_ITERATIONS, _TIMEOUT = 1000, 600
# Soft-RoCE under emulation moves a few MB/s, so all sizes up to 8 MiB would take hours.
_SOFTWARE_SIZES, _SOFTWARE_ITERATIONS = (64, 4096, 65536), 100
_SOFTWARE_DATAGRAM_SIZES = (64, 1024)
"""A datagram has to fit into the port's MTU, which is 1,024 bytes on plain Ethernet."""
_LIMITS = {"port": (1, 255), "gid_index": (0, 255), "iterations": (5, 100_000_000)}


def _help(text: str) -> dict[str, str]:
    return {"help": text}


@dataclass(eq=False)
class PerftestOptions:
    """The options of `ib_write_bw` and the other benchmarks of perftest."""

    device: str | None = field(
        default=None, metadata=_help("RDMA device, such as mlx5_0. Default: a host's active one.")
    )
    port: int | None = field(
        default=None, metadata=_help("Port of the RDMA device. Default: its active one.")
    )
    gid_index: int | None = field(
        default=None,
        metadata=_help("GID index. Default: on RoCE, the RoCE v2 GID of the port's address."),
    )
    sizes: list[str] = field(
        default_factory=list,
        metadata=_help("Message sizes, such as 64,4K,1M. Default: all, or a few on Soft-RoCE."),
    )
    iterations: int | None = field(
        default=None, metadata=_help("Messages of each size. Default: 1000, or 100 on Soft-RoCE.")
    )
    connection: Literal["RC", "UC", "UD", "XRC", "DC", "SRD"] = field(
        default="RC", metadata=_help("Connection type: RC, UC, UD, XRC, DC or SRD.")
    )
    rdma_cm: bool = field(default=False, metadata=_help("Connect the queue pairs with rdma_cm."))
    args: str | None = field(
        default=None, metadata=_help("More arguments for both sides, such as '--report_gbits'.")
    )

    def __post_init__(self) -> None:
        for name, (least, most) in _LIMITS.items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                flag = name.replace("_", "-")
                raise ValueError(f"--{flag} must be from {least} to {most:,}, and is {value}")
        if self.rdma_cm and self.connection in _WITHOUT_RDMA_CM:
            raise ValueError(f"--rdma-cm does not work with --connection {self.connection}")
        if self.rdma_cm and self.gid_index is not None:
            raise ValueError("--gid-index does not go with --rdma-cm, which chooses the GID itself")
        if _ALL in self.sizes and len(self.sizes) > 1:
            raise ValueError('--sizes takes either "all" or a list of sizes')
        _bytes(self.sizes)
        _extra_arguments(self)


def _bytes(sizes: list[str]) -> list[int]:
    """Return the sizes in ascending order, or nothing for "all"."""
    found = set()
    for text in (text for text in sizes if text != _ALL):
        parts = re.fullmatch(r"([0-9]{1,10})(?:([KM])(?:I?B)?)?", text.upper())
        size = int(parts[1]) * _SIZE_OF_A_UNIT[parts[2] or ""] if parts else 0
        if not 0 < size < 1 << 31:
            raise ValueError(f'--sizes: "{text}" is not a size below 2048M, such as 64, 4K or 1M')
        found.add(size)
    return sorted(found)


def _extra_arguments(options: PerftestOptions) -> list[str]:
    try:
        return shlex.split(options.args or "")
    except ValueError as problem:
        raise ValueError(f"--args cannot be split into words: {str(problem).lower()}") from None


def _choose_sizes(options: PerftestOptions, is_software: bool) -> tuple[list[str], list[int]]:
    """Return either the argument that runs all sizes at once, or the sizes to run one by one."""
    extra = _extra_arguments(options)
    if options.sizes:
        return ["-a"] * (options.sizes == [_ALL]), _bytes(options.sizes)
    if any(re.match(r"-[sa]|--(size|all)\b", word) for word in extra):
        return [], []
    if is_software:
        return [], [*(_SOFTWARE_DATAGRAM_SIZES if options.connection == "UD" else _SOFTWARE_SIZES)]
    is_timed = any(re.match(r"-D|--duration\b", word) for word in extra)  # perftest refuses -a
    return ["-a"] * (not is_timed), []


@suite("perftest", options=PerftestOptions)
def perftest(context: "SuiteContext", options: PerftestOptions) -> Iterator["Pair | Skip"]:
    """Measure RDMA bandwidth and latency with ib_write_bw, ib_send_lat and their siblings."""
    from fabci.suites.api import MESSAGE_SIZE, PORT, SERVER, Command, Pair, Skip

    ports = [context.rdma_port(host, options.device, options.port) for host in (0, 1)]
    is_software = any(port and port.is_software for port in ports)
    all_sizes, sizes = _choose_sizes(options, is_software)
    iterations = options.iterations or (_SOFTWARE_ITERATIONS if is_software else _ITERATIONS)
    # -F silences a warning about the CPU's frequency, which would come before every row.
    common = ["-p", PORT, "-F", "-c", options.connection, "-n", str(iterations), *all_sizes]
    common += ["-s", MESSAGE_SIZE] * bool(sizes) + ["-R"] * options.rdma_cm
    sides = []
    for port in ports:  # a dry run knows no ports
        device = port.device if port else options.device or "{device}"
        own = ["-d", device, "-i", str(port.number if port else options.port or 1)]
        gid_index = port.gid_index if port and options.gid_index is None else options.gid_index
        if gid_index is not None and not options.rdma_cm:
            own += ["-x", str(gid_index)]
        sides.append([*own, *common, *_extra_arguments(options)])
    # rdma_cm finds the device by the address. Otherwise that only serves to exchange parameters.
    address = (options.rdma_cm and ports[0] and ports[0].address) or SERVER
    for kind in ("bw", "lat"):
        for verb in _VERBS:
            program = f"ib_{verb}_{kind}"
            if verb not in _VERBS_OF.get(options.connection, _VERBS):
                yield Skip(program, f"perftest cannot {verb} over {options.connection}")
                continue
            yield Pair(
                program,
                server=Command([program, *sides[0]]),
                client=Command([program, *sides[1], address]),
                timeout=_TIMEOUT,
                log_format="perftest",
                sizes=sizes,
                package="perftest",
                exclusive=True,
            )
