"""ucx_perftest on every device, with the batch files that UCX installs."""

import dataclasses
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.machine.view import Env
from fabci.logs.formats.ucx_perftest import PERFTEST
from fabci.logs.sections import tables_of
from fabci.model.commands import SERVER, Test, Verdict
from fabci.model.results import Measurement, Outcome
from fabci.suites.items import Item, NotRun
from fabci.suites.ucx.perftest_batch import BatchTest, error_outside_tests, steps_of
from fabci.suites.ucx.test_builder import UcxTestBuilder

_CONFIG, _IN_SOURCE = "share/ucx/perftest", "contrib/ucx_perftest_config"
_WITHOUT_CONFIG = {
    "test_types_uct": ["am_bcopy_bw -t am_bw -D bcopy"],
    "test_types_ucp": ["tag_lat -t tag_lat", "tag_bw -t tag_bw"],
    "test_types_ucp_rma": ["put_bw -t ucp_put_bw"],
    "msg_pow2": [f"{size} -s {size} -n 100" for size in (8, 256, 8192)],
}
"""For a distribution's package, which may leave UCX's batch files out."""
_KEPT = ("overall latency", "overall overhead", "overall bandwidth")


@dataclass(frozen=True)
class Device:
    name: str
    transports: Sequence[str]
    """How UCT's tests choose theirs."""
    env: Env


def devices(kit: UcxTestBuilder) -> Iterator[Device]:
    def device(name: str, transports: Sequence[str], tls: str, net: str | None = None) -> Device:
        return Device(name, transports, {"UCX_NET_DEVICES": net or name, "UCX_TLS": tls})

    yield device("memory", ["-x", "posix"], "shm", "all")
    for port in kit.job.network.ib_ports():
        if "mlx5" in port:
            listed = (line.split() for line in kit.lines_of(_config(kit, "transports")))
            tls = ",".join(words[2] for words in listed if len(words) > 2).replace("mlx5", "x")
            yield device(port, ["-b", _config(kit, "transports")], tls)
        else:
            yield device(port, ["-x", "rc_verbs"], "rc_v")
    for interface in kit.job.network.active_interfaces():
        yield device(interface, ["-x", "tcp"], "tcp")


def ucp_command(kit: UcxTestBuilder) -> list[str]:
    types = _types(kit, "ucp", ["ucp", "ucp_rma"], cuda=False)
    return _command(kit, types, _sizes(kit, "sizes", "-n 100"))


def perftest(kit: UcxTestBuilder) -> Iterator[Item]:
    ucp = ucp_command(kit)
    uct = _command(kit, _types(kit, "uct", ["uct"], cuda=False), _sizes(kit, "sizes", "-n 100"))
    for one in devices(kit):
        yield _pair(
            kit, f"{one.name} uct", [*uct, "-d", one.name, *one.transports], one.env, one.name
        )
        yield _pair(kit, f"{one.name} ucp", ucp, one.env, one.name)
        threaded = _pair(kit, f"{one.name} ucp 2 threads", [*ucp, "-T", "2"], one.env, one.name)
        # Unpinned, two threads that talk to each other may share a core and spin away their turns.
        yield dataclasses.replace(threaded, cores_per_side=2 if len(kit.job.cpus) >= 4 else 1)
        yield measured(
            kit, kit.single(f"ucx_perftest[{one.name} ucp loopback]", *ucp, "-l", env=one.env)
        )
    if not kit.job.network.ib_ports():
        yield NotRun("ucx_perftest[infiniband]", "no InfiniBand port is active")
    if missing := kit.job.cuda.missing:
        yield NotRun("ucx_perftest[cuda]", missing)
    else:
        yield from _with_cuda(kit)


def _with_cuda(kit: UcxTestBuilder) -> Iterator[Test]:
    def pair(argv: Sequence[str], **env: str) -> Test:
        label = " ".join(f"{name.removeprefix('UCX_')}={value}" for name, value in env.items())
        return _pair(kit, f"cuda {label}", argv, {**kit.job.gpus(2), **env})

    types, sizes = _types(kit, "cuda", ["ucp"], cuda=True), _sizes(kit, "cuda-sizes", "-n 10 -w 1")
    usual = _command(kit, types, sizes)
    for cache in "yn":
        for direct in "ny" if kit.job.cuda.has_peer_memory else "n":
            yield pair(usual, UCX_MEMTYPE_CACHE=cache, UCX_IB_GPU_DIRECT_RDMA=direct)
    yield pair(usual, UCX_TLS="self,shm,cma,cuda_copy")
    large = _command(kit, types, _config(kit, "msg_pow2_large"))
    for cache in "yn":
        yield pair(large, UCX_TLS="self,sm,cuda_copy,cuda_ipc", UCX_CUDA_IPC_CACHE=cache)
    with_rma = _types(kit, "cuda-rma", ["ucp", "ucp_rma"], cuda=True)
    yield pair(_command(kit, with_rma, sizes), UCX_PROTO_ENABLE="y")


def measured(kit: UcxTestBuilder, test: Test) -> BatchTest:
    """Return a test named `ucx_perftest[LABEL]` with its measurements and its batch's tests."""
    files = [file for flag, file in itertools.pairwise(test.sides[-1].command.argv) if flag == "-b"]
    lines = [kit.files.get(Path(file), "").splitlines() or kit.lines_of(file) for file in files]
    steps = steps_of(test.name.partition("[")[2].removesuffix("]"), lines)
    batch = BatchTest(**vars(test), steps=steps)
    return dataclasses.replace(batch, review=_review, measure=_measurements)


def _pair(
    kit: UcxTestBuilder, label: str, argv: Sequence[str], env: Env, device: str | None = None
) -> Test:
    return measured(kit, kit.pair(f"ucx_perftest[{label}]", argv, [SERVER], env, device))


def _command(kit: UcxTestBuilder, types: str, sizes: str) -> list[str]:
    return [kit.installed("bin/ucx_perftest"), "-b", types, "-b", sizes, "-w", "1"]


def _types(kit: UcxTestBuilder, name: str, files: Sequence[str], *, cuda: bool) -> str:
    sources = [f"test_types_{file}" for file in files]
    return _batch(kit, name, sources, lambda line: line if ("cuda" in line) == cuda else "")


def _sizes(kit: UcxTestBuilder, name: str, iterations: str) -> str:
    """No flag overrides the iterations that a batch file sets."""
    return _batch(kit, name, ["msg_pow2"], lambda line: re.sub(r"-n +\d+", iterations, line))


def _batch(
    kit: UcxTestBuilder, name: str, sources: Sequence[str], edit: Callable[[str], str]
) -> str:
    if not kit.ucx.tree and not (kit.ucx.prefix / _CONFIG).is_dir():
        own = [edit(line) for source in sources for line in _WITHOUT_CONFIG[source]]
        if any(own):
            return kit.shuffled_file(f"{name}.batch", filter(None, own))
    files = [_config(kit, source) for source in sources]
    lines = [edit(line) for file in files for line in kit.lines_of(file)]
    return kit.shuffled_file(f"{name}.batch", filter(None, lines), *files)


def _config(kit: UcxTestBuilder, name: str) -> str:
    """UCX 1.13 forgets to install the RMA tests, which its source has."""
    installed, in_source = kit.installed(f"{_CONFIG}/{name}"), kit.source(f"{_IN_SOURCE}/{name}")
    return in_source if kit.has(in_source) and not kit.has(installed) else installed


def _review(log: Path, verdict: Verdict) -> Verdict:
    if verdict.outcome is not Outcome.PASSED:
        return verdict
    if not _measurements(log):
        return Verdict(Outcome.FAILED, "it measured nothing")
    if error := error_outside_tests(log, log.with_suffix("").with_suffix(".server.log")):
        return Verdict(Outcome.FAILED, f"an error outside its tests: {error}")
    return verdict


def _measurements(log: Path) -> list[Measurement]:
    found = [
        Measurement(f"{table.name.partition(' ')[2]} {m.name}", m.size, m.value, m.unit, m.better)
        for table in tables_of(log, PERFTEST)
        for m in table.measurements
        if m.name in _KEPT
    ]
    return sorted(found, key=lambda one: (one.name, one.size or 0))
