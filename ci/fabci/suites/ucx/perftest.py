"""Runs ucx_perftest on every device with UCX's batch files, with a case for each test in them.

ucx_perftest runs every combination of the lines of its batch files. If one of them fails, it prints
an error, goes on to the next, and still exits 0. So each is judged by its output.
"""

import dataclasses
import itertools
import re
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.context.context import Context
from fabci.context.recorder import Recorder
from fabci.execution.machine.view import Env
from fabci.logs.formats.ucx_perftest import PERFTEST, THREADS
from fabci.logs.sections import tables_of
from fabci.model import values
from fabci.model.commands import SERVER, CaseVerdict, Test
from fabci.model.results import Case, Measurement, NotRunReason, Outcome, Output
from fabci.model.text import head_and_tail, printable
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx import facts
from fabci.suites.ucx.builder import UcxTestBuilder
from fabci.suites.ucx.job import ucx_tls_for

_HEADING = re.compile(r"\+([^-+\s][^+\s]*?)-*(?:\+-+)*\+$")
_ROW = re.compile(r"(Final:|\[thread \d+\])?\s*\d[\d,]*\s+(?:\d[\d,]*\.\d+|inf|-?nan)\s")
_ERROR = re.compile(r" UCX +(?:ERROR|FATAL) +(.*)")
_UNSUPPORTED = re.compile(
    r"(?:does not|doesn't|do not) support |is not supported as |Unsupported memory type"
    r"|is (?:larger|smaller) than (?:max|min) supported|Wrong number of IOV entries"
    r"|AM header size .*larger than|Atomic size should be|without OpenMP"
    r"|^Cannot use |^\S+ \S+ was not found"
)
"""What libperf.c says when it finds, before it starts, that a transport cannot run a test."""

_CONFIG, _IN_SOURCE = "share/ucx/perftest", "contrib/ucx_perftest_config"
_WITHOUT_CONFIG = {
    "test_types_uct": ["am_bcopy_bw -t am_bw -D bcopy"],
    "test_types_ucp": ["tag_lat -t tag_lat", "tag_bw -t tag_bw"],
    "test_types_ucp_rma": ["put_bw -t ucp_put_bw"],
    "msg_pow2": [f"{size} -s {size} -n 100" for size in (8, 256, 8192)],
}
"""Batch files to use with a distribution's package, which may leave UCX's own out."""
_THREADS = re.compile(r" -T *(\d+)")
_KEPT_METRICS = ("overall latency", "overall overhead", "overall bandwidth")


@dataclass(frozen=True)
class BatchTest(Test):
    """One run of ucx_perftest. Its own case says how the run ended, and holds the measurements."""

    steps: Sequence[tuple[str, str]] = ()
    """For each step, in order: the heading that ucx_perftest prints, and the name of its case."""

    @property
    def case_names(self) -> list[str]:
        return list(dict.fromkeys(name for _, name in self.steps))


def case_names_of(item: Item) -> list[str]:
    """Return an item's own name, and for a batch the names of the tests in it too."""
    return [item.name, *(item.case_names if isinstance(item, BatchTest) else ())]


class BatchResults:
    """Records a case for each test in a suite's batches, once the batches have run."""

    def __init__(
        self, context: Context, tests: Sequence[Test], reproduce: Callable[[str], str]
    ) -> None:
        self._context, self._reproduce = context, reproduce
        self._batches = [test for test in tests if isinstance(test, BatchTest)]
        self._began = time.time()

    def begin(self, recorder: Recorder) -> None:
        """In a retry, have each batch run again in which a test is to be repeated."""
        self._batches = [b for b in self._batches if any(map(recorder.wants, case_names_of(b)))]
        for batch in self._batches:
            if not recorder.wants(batch.name):
                recorder.expect_again(batch.name)

    def record(self, recorder: Recorder, other_cases: int) -> None:
        """Add the cases. `other_cases` is the number that the console has expected so far."""
        ran = {case.name: case for case in recorder.suite.cases if case.started >= self._began}
        found = [
            (batch, case)
            for batch in self._batches
            if batch.name in ran
            for case in batch_cases(batch, ran[batch.name], self._context.report.out.path)
        ]
        if found:
            self._context.console.expect(other_cases + len(found))
        for batch, case in found:
            case.reproduce = self._reproduce(batch.name) if case.outcome.bad else ""
            recorder.add(case, one_of_many=True)


def steps_of(label: str, batch_files: Sequence[Sequence[str]]) -> list[tuple[str, str]]:
    """Return `BatchTest.steps`, given the lines of each batch file.

    The second file has the message sizes, and all sizes of a test make one case.
    """
    names = [[line.split()[0] for line in lines] for lines in batch_files]
    return [
        ("/".join(step), f"{' '.join([step[0], *step[2:]])}[{label}]")
        for step in itertools.product(*names)
    ]


@dataclass
class _BatchStep:
    """What ucx_perftest printed for one test at one size."""

    lines: list[str] = field(default_factory=list)
    has_result: bool = False
    errors: list[str] = field(default_factory=list)
    unsupported: str = ""


def error_outside_tests(client_log: Path, server_log: Path) -> str | None:
    """Return an error that belongs to no test of the batch, if there is one.

    The server does not print which test it runs, so its errors count only if the client had none.
    """
    lines = _lines(client_log)
    before_tests = _errors(itertools.takewhile(lambda line: not _HEADING.match(line), lines))
    on_server = [] if _errors(lines) else _errors(_lines(server_log))
    return next(iter([*before_tests, *(f"on the server: {one}" for one in on_server)]), None)


def _errors(lines: Iterable[str]) -> list[str]:
    messages = (found[1] for found in map(_ERROR.search, lines) if found)
    return [message for message in messages if not _UNSUPPORTED.search(message)]


def batch_cases(test: BatchTest, whole: Case, out: Path) -> Iterator[Case]:
    """Yield a case for each test of the batch. `whole` is the stored case of its processes."""
    if not whole.outputs:  # it never started
        return
    output = whole.outputs[-1]
    printed, occurrences = _read_steps(_lines(out / output.log)), Counter[str]()
    by_case: dict[str, list[tuple[str, _BatchStep | None]]] = defaultdict(list)
    stopped_in = None
    for heading, name in test.steps:
        step = printed.get((heading, occurrences[heading]))
        occurrences[heading] += 1
        by_case[name].append((heading, step))
        if step and (step.has_result or step.errors or step.unsupported):
            stopped_in = None
        else:
            stopped_in = stopped_in or name
    for name, steps in by_case.items():
        case = _judge(name, steps, whole, is_last_started=name == stopped_in)
        shown = "\n".join(line for _, step in steps if step for line in step.lines)
        excerpt = head_and_tail(shown) if case.outcome.bad else ""
        case.outputs = [Output(output.role, log=output.log, excerpt=excerpt)]
        yield case


def _judge(
    name: str, steps: Sequence[tuple[str, _BatchStep | None]], whole: Case, *, is_last_started: bool
) -> Case:
    def case(outcome: Outcome, reason: str = "") -> Case:
        return Case(name, outcome, reason, time.time())

    for heading, step in steps:
        if step and step.errors:
            return case(Outcome.FAILED, f"{heading}: {step.errors[0]}")
    done = [step for _, step in steps if step and (step.has_result or step.unsupported)]
    silent = [heading for heading, s in steps if not (s and (s.has_result or s.unsupported))]
    if silent and whole.outcome is Outcome.PASSED:
        return case(Outcome.FAILED, f"{silent[0]} printed no result")
    if silent and not whole.outcome.bad:  # a hang or a crash that is a known failure
        return case(Outcome.SKIPPED, f"{whole.name} ended before it had a result")
    if silent and is_last_started and whole.outcome is Outcome.FAILED:
        return case(Outcome.FAILED, f"{silent[0]} printed no result: {whole.reason}")
    if silent:
        lost = case(Outcome.ERROR, f"not run: {whole.name} ended before it had a result")
        lost.infrastructure, lost.not_run = whole.infrastructure, NotRunReason.PREREQUISITE
        return lost
    if any(step.has_result for step in done):
        return case(Outcome.PASSED)
    return case(Outcome.SKIPPED, f"not supported: {done[0].unsupported}")


def _read_steps(lines: Iterable[str]) -> Mapping[tuple[str, int], _BatchStep]:
    """Return the steps by their heading, and by how many with that heading came before."""
    steps: dict[tuple[str, int], _BatchStep] = {}
    occurrences, step = Counter[str](), _BatchStep()
    for line in lines:
        if heading := _HEADING.match(line):
            step = steps[heading[1], occurrences[heading[1]]] = _BatchStep()
            occurrences[heading[1]] += 1
        elif error := _ERROR.search(line):
            if _UNSUPPORTED.search(error[1]):
                step.unsupported = error[1]
            else:
                step.errors.append(error[1])
        elif row := _ROW.match(line):  # early versions do not label their last row
            step.has_result |= row[1] in (None, "Final:")
        step.lines.append(line)
    return steps


def _lines(log: Path) -> list[str]:
    text = log.read_text("utf-8", "replace") if log.exists() else ""
    return printable(text).splitlines()


@dataclass(frozen=True)
class PerftestDevice:
    """A network device or shared memory, and how to make ucx_perftest use it."""

    name: str
    transports: Sequence[str]
    """The arguments that choose the transports of UCT's tests."""
    env: Env
    transport: str = ""
    """One of the user's `ib_transports`. It is empty for what test_jenkins.sh chooses."""

    @property
    def label(self) -> str:
        return f"{self.name} {self.transport}".strip()


def devices(builder: UcxTestBuilder) -> Iterator[PerftestDevice]:
    def device(
        name: str, transports: Sequence[str], tls: str, net: str | None = None
    ) -> PerftestDevice:
        return PerftestDevice(name, transports, {"UCX_NET_DEVICES": net or name, "UCX_TLS": tls})

    yield device("memory", ["-x", "posix"], "shm", "all")
    for port in builder.job.network.ib_ports():
        if chosen := builder.job.ib_transports:
            for transport in chosen:
                one = device(port, ["-x", transport], ucx_tls_for(transport))
                yield dataclasses.replace(one, transport=transport)
        elif "mlx5" in port:
            listed = (line.split() for line in builder.lines_of(batch_file(builder, "transports")))
            tls = ",".join(words[2] for words in listed if len(words) > 2).replace("mlx5", "x")
            yield device(port, ["-b", batch_file(builder, "transports")], tls)
        else:
            yield device(port, ["-x", "rc_verbs"], "rc_v")
    for interface in builder.job.network.active_interfaces():
        yield device(interface, ["-x", "tcp"], "tcp")


def ucp_command(builder: UcxTestBuilder) -> list[str]:
    types = _types(builder, "ucp", ["ucp", "ucp_rma"], cuda=False)
    return _command(builder, types, _host_sizes(builder))


def perftest(builder: UcxTestBuilder) -> Iterator[Item]:
    ucp = ucp_command(builder)
    uct = _command(builder, _types(builder, "uct", ["uct"], cuda=False), _host_sizes(builder))
    for one in devices(builder):
        yield from (builder.over(one.transport, test) for test in _on(builder, one, uct, ucp))
    if not builder.job.network.ib_ports():
        yield NotRun("ucx_perftest[infiniband]", "no InfiniBand port is active")
    if missing := builder.job.cuda.missing:
        yield NotRun("ucx_perftest[cuda]", missing)
    else:
        yield from _with_cuda(builder)


def _on(
    builder: UcxTestBuilder, device: PerftestDevice, uct: Sequence[str], ucp: Sequence[str]
) -> Iterator[Test]:
    def pair(kind: str, *argv: str) -> Test:
        return _pair(builder, f"{device.label} {kind}", argv, device.env, device.name)

    uct = [*uct, "-d", device.name, *device.transports]
    yield pair("uct", *uct)
    yield pair("ucp", *ucp)
    yield pair("ucp 2 threads", *ucp, "-T", "2")
    for api, argv in (("uct", uct), ("ucp", ucp)):
        name = f"ucx_perftest[{device.label} {api} loopback]"
        yield measured(builder, builder.single(name, *argv, "-l", env=device.env))


def _with_cuda(builder: UcxTestBuilder) -> Iterator[Test]:
    def pair(argv: Sequence[str], **env: str) -> Test:
        label = " ".join(f"{name.removeprefix('UCX_')}={value}" for name, value in env.items())
        return _pair(builder, f"cuda {label}", argv, {**builder.job.gpus(2), **env})

    types = _types(builder, "cuda", ["ucp"], cuda=True)
    sizes = _sizes(builder, "cuda-sizes", "-n 10 -w 1")
    usual = _command(builder, types, sizes)
    for cache in "yn":
        for direct in "ny" if builder.job.cuda.has_peer_memory else "n":
            yield pair(usual, UCX_MEMTYPE_CACHE=cache, UCX_IB_GPU_DIRECT_RDMA=direct)
    yield pair(usual, UCX_TLS="self,shm,cma,cuda_copy")
    large = _command(builder, types, batch_file(builder, "msg_pow2_large"))
    for cache in "yn":
        yield pair(large, UCX_TLS="self,sm,cuda_copy,cuda_ipc", UCX_CUDA_IPC_CACHE=cache)
    with_rma = _types(builder, "cuda-rma", ["ucp", "ucp_rma"], cuda=True)
    yield pair(_command(builder, with_rma, sizes), UCX_PROTO_ENABLE="y")
    if builder.job.script.has(facts.CUDA_ATOMICS):
        widths = builder.shuffled_file("atomic-sizes.batch", ["4 -s 4", "8 -s 8"])
        argv = [*_command(builder, batch_file(builder, "test_types_ucp_amo"), widths), "-n", "1000"]
        yield _pair(builder, "cuda atomics", argv, {**builder.job.gpus(2), "UCX_PROTO_ENABLE": "y"})


def measured(builder: UcxTestBuilder, test: Test) -> BatchTest:
    """Return a test named `ucx_perftest[LABEL]` with its measurements and its batch's tests."""
    files = [file for flag, file in itertools.pairwise(test.sides[-1].command.argv) if flag == "-b"]
    lines = [
        builder.files.get(Path(file), "").splitlines() or builder.lines_of(file) for file in files
    ]
    steps = steps_of(test.name.partition("[")[2].removesuffix("]"), lines)
    batch = BatchTest(**vars(test), steps=steps)
    # Two polling threads are very slow if they share a core, so each gets one if possible.
    is_threaded = _THREADS.search(" ".join(itertools.chain(test.sides[-1].command.argv, *lines)))
    cores = test.cores_per_side
    if is_threaded and len(builder.job.cpus) >= 2 * cores * len(test.sides):
        cores *= 2
    return dataclasses.replace(batch, review=_review, measure=_measurements, cores_per_side=cores)


def _pair(
    builder: UcxTestBuilder, label: str, argv: Sequence[str], env: Env, device: str | None = None
) -> Test:
    return measured(builder, builder.pair(f"ucx_perftest[{label}]", argv, [SERVER], env, device))


def _command(builder: UcxTestBuilder, types: str, sizes: str) -> list[str]:
    return [builder.installed("bin/ucx_perftest"), "-b", types, "-b", sizes, "-w", "1"]


def _types(builder: UcxTestBuilder, name: str, files: Sequence[str], *, cuda: bool) -> str:
    sources = [f"test_types_{file}" for file in files]
    return _batch(builder, name, sources, lambda line: line if ("cuda" in line) == cuda else "")


def _host_sizes(builder: UcxTestBuilder) -> str:
    return _sizes(builder, "sizes", f"-n {builder.job.settings.ucx.perftest_iterations}")


def _sizes(builder: UcxTestBuilder, name: str, iterations: str) -> str:
    """Return a batch file of message sizes with fewer iterations, which no flag can override."""
    limit = builder.job.settings.ucx.perftest_max_size

    def edit(line: str) -> str:
        size = re.search(r"-s +(\d+)", line)
        if limit and size and int(size[1]) > values.size(limit):
            return ""
        return re.sub(r"-n +\d+", iterations, line)

    return _batch(builder, name, ["msg_pow2"], edit)


def _batch(
    builder: UcxTestBuilder, name: str, sources: Sequence[str], edit: Callable[[str], str]
) -> str:
    if not builder.ucx.tree and not (builder.ucx.prefix / _CONFIG).is_dir():
        own = [edit(line) for source in sources for line in _WITHOUT_CONFIG[source]]
        if any(own):
            return builder.shuffled_file(f"{name}.batch", filter(None, own))
    files = [batch_file(builder, source) for source in sources]
    lines = [edit(line) for file in files for line in builder.lines_of(file)]
    return builder.shuffled_file(f"{name}.batch", _named_apart(filter(None, lines)), *files)


def _named_apart(lines: Iterable[str]) -> Iterator[str]:
    """Rename a test that has the name of an earlier one, so that each has its own measurements.

    UCX lists some tests twice, the second time with several threads.
    """
    seen = Counter[str]()
    for line in lines:
        name = listed = line.split()[0]
        if seen[name] and (threads := _THREADS.search(line)):
            name += f"_{threads[1]}_threads"
        seen[name] += 1
        yield line.replace(listed, name if seen[name] == 1 else f"{name}_{seen[name]}", 1)


def batch_file(builder: UcxTestBuilder, name: str) -> str:
    """Return the path of one of UCX's batch files.

    UCX 1.13 has its RMA tests only in the source.
    """
    if not builder.ucx.is_built and (source := builder.job.script.source):
        return str(source / _IN_SOURCE / name)
    installed = builder.installed(f"{_CONFIG}/{name}")
    in_source = builder.source(f"{_IN_SOURCE}/{name}")
    return in_source if builder.has(in_source) and not builder.has(installed) else installed


def _review(log: Path, verdict: CaseVerdict) -> CaseVerdict:
    if verdict.outcome is not Outcome.PASSED:
        return verdict
    if not _measurements(log):
        return CaseVerdict(Outcome.FAILED, "it measured nothing")
    if error := error_outside_tests(log, log.with_suffix("").with_suffix(".server.log")):
        return CaseVerdict(Outcome.FAILED, f"an error outside its tests: {error}")
    return verdict


def _measurements(log: Path) -> list[Measurement]:
    """Return a batch's figures. Its tests have different names, so threads need no mention."""
    found = [
        Measurement(f"{table.name.partition(' ')[2]} {name}", m.size, m.value, m.unit, m.better)
        for table in tables_of(log, PERFTEST)
        for m in table.measurements
        if (name := m.name.removesuffix(THREADS)) in _KEPT_METRICS
    ]
    return sorted(found, key=lambda one: (one.name, one.size or 0))
