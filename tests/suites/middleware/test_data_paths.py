"""What a case claims about the path of its data, given what the ranks reported."""

import os
import subprocess
from importlib.resources import files

import pytest

from fabci.config.files import read_toml
from fabci.config.providers import parse_provider
from fabci.execution.machine.view import Machine
from fabci.model.commands import CaseVerdict
from fabci.model.results import Outcome
from fabci.suites.middleware import traffic
from fabci.suites.middleware.data_paths import (
    IntelMpiPaths,
    MpichPaths,
    NcclPaths,
    OneCclPaths,
    OpenMpiPaths,
    OpenMpiShmemPaths,
    SandiaShmemPaths,
)
from fabci.suites.middleware.review import LibfabricProof, OutputCheck
from fabci.suites.middleware.witness import RankReports, Window, witness_env, witnessed
from tests.lab.hardware import rdma_port
from tests.lab.middleware import compile_c

SHIPPED = read_toml(files("fabci.config") / "middleware.toml")["suites"]
CLOSED = "passed: other paths closed; traffic not measured"
BYPASSED = "failed: the data bypassed libfabric: "
UNPROVED = "failed: nothing shows that the data went through libfabric: "
NO_OTHER_WAY = "skipped: the data bypassed libfabric: "


def ranks_on(hosts, *lines):
    """The witness's lines for a rank on each host. The first rank also reports `lines`."""
    found = [f"{host} used the libfabric under test" for host in hosts]
    found += [f"{hosts[0]} {line}" for line in lines]
    return "".join(f"fabci: a rank on {line}\n" for line in found)


def judged(kind, hosts, *lines, provider="tcp", major=4, output="", **options):
    paths = [kind(parse_provider(provider), major)] if kind else []
    proof = LibfabricProof(parse_provider(provider), None, len(hosts), paths=paths, **options)
    verdict = proof.verdict(output + ranks_on(hosts, *lines))
    said = (
        verdict.reason.partition("; ")[2] if verdict.outcome is Outcome.PASSED else verdict.reason
    )
    return f"{verdict.outcome.value}: {said}"


@pytest.mark.parametrize(
    ("hosts", "lines", "expected"),
    [
        ("aa", [], CLOSED),
        ("aa", ["called MPI_Win_allocate"], CLOSED),
        ("aa", ["had OMPI_MCA_osc=sm"], CLOSED),  # it has no window
        ("aa", ["had OMPI_MCA_osc=sm", "called MPI_Win_allocate"], BYPASSED),
        ("aa", ["had OMPI_MCA_osc=", "called mpi_win_allocate_cptr_"], BYPASSED),
        ("aa", ["had OMPI_MCA_osc=^ucx", "called MPI_Win_allocate"], BYPASSED),
        ("aa", ["had OMPI_MCA_osc=^ucx", "called MPI_Win_create"], "passed: only loaded: with"),
        ("aa", ["had OMPI_MCA_osc=sm,pt2pt", "called MPI_Win_create"], CLOSED),
        ("aa", ["had OMPI_MCA_osc=^ucx", "linked MPI_Win_allocate"], "passed: only loaded: with"),
        ("ab", ["had OMPI_MCA_osc=sm,pt2pt", "called MPI_Win_allocate"], CLOSED),
        ("aab", ["had OMPI_MCA_osc=^ucx", "called MPI_Win_allocate"], "passed: only loaded"),
        ("ab", ["had OMPI_MCA_osc=ucx", "called MPI_Win_create_dynamic"], BYPASSED),
        ("ab", ["had OMPI_MCA_osc=ucx,pt2pt", "called MPI_Win_create"], "passed: only loaded"),
        ("aa", ["had OMPI_MCA_osc=rdma", "had OMPI_MCA_btl=", "called MPI_Win_create"], BYPASSED),
        ("aa", ["called MPI_Win_allocate_shared"], "passed: only loaded: the windows of"),
        ("aa", ["had OMPI_MCA_coll=^hcoll"], "passed: only loaded: OMPI_MCA_coll=^hcoll leaves"),
        ("aa", ["had OMPI_MCA_coll=basic,libnbc,self"], CLOSED),
        ("ab", ["had OMPI_MCA_pml=^ucx"], "passed: only loaded: OMPI_MCA_pml=^ucx leaves the pml"),
        ("ab", ["had OMPI_MCA_mtl=ofi,psm2"], "passed: only loaded"),
        ("a", ["had OMPI_MCA_osc=ucx", "called MPI_Win_create"], "passed: only loaded"),
    ],
)
def test_open_mpi_4(hosts, lines, expected):
    assert judged(OpenMpiPaths, hosts, *lines).startswith(expected)


@pytest.mark.parametrize(
    ("provider", "hosts", "lines", "expected"),
    [
        ("tcp", "ab", [], CLOSED),
        ("tcp", "ab", ["called MPI_Win_create"], f"{NO_OTHER_WAY}Open MPI 5 has no path"),
        ("verbs-rxm", "ab", ["linked MPI_Win_create"], "passed: only loaded"),
        ("efa", "ab", ["called MPI_Win_allocate"], CLOSED),
        ("efa", "aa", ["called MPI_Win_create"], CLOSED),
        ("efa", "aa", ["called MPI_Win_allocate"], f"{NO_OTHER_WAY}Open MPI keeps"),
        ("efa", "ab", ["had OMPI_MCA_btl=self,tcp", "called MPI_Win_create"], BYPASSED),
        ("efa", "ab", ["had OMPI_MCA_btl=^uct", "called MPI_Win_create"], "passed: only loaded"),
    ],
)
def test_open_mpi_5(provider, hosts, lines, expected):
    assert judged(OpenMpiPaths, hosts, *lines, provider=provider, major=5).startswith(expected)


@pytest.mark.parametrize(
    ("provider", "facts", "osc"),
    [
        ("tcp", {"one_rank_per_host": True}, "pt2pt"),
        ("tcp", {"needs_shared_windows": True}, "sm,pt2pt"),
        ("efa", {}, "pt2pt"),
        ("efa", {"one_rank_per_host": True}, "rdma,pt2pt"),
    ],
)
def test_the_osc_of_open_mpi_4(provider, facts, osc):
    assert OpenMpiPaths(parse_provider(provider), 4, **facts).switches["OMPI_MCA_osc"] == osc


@pytest.mark.parametrize(
    ("kind", "hosts", "lines", "expected"),
    [
        (IntelMpiPaths, "aa", ["had I_MPI_FABRICS=shm:ofi"], BYPASSED),
        (IntelMpiPaths, "aa", ["had I_MPI_FABRICS="], BYPASSED),
        (IntelMpiPaths, "aa", ["had I_MPI_FABRICS=shm:ofi", "had I_MPI_SHM=off"], CLOSED),
        (IntelMpiPaths, "ab", ["had I_MPI_FABRICS=shm:ofi"], CLOSED),
        (IntelMpiPaths, "aab", ["had I_MPI_FABRICS=shm:ofi"], "passed: only loaded"),
        (IntelMpiPaths, "aa", ["had I_MPI_OFFLOAD_IPC=1"], "passed: only loaded"),
        (MpichPaths, "aa", ["had MPIR_CVAR_NOLOCAL=0"], "passed: only loaded"),
        (MpichPaths, "aa", ["had MPIR_CVAR_NOLOCAL=yes"], CLOSED),
        (OneCclPaths, "aa", [], CLOSED),
        (OneCclPaths, "aa", ["had CCL_TOPO_ALGO=1"], "passed: only loaded"),
        (NcclPaths, "aa", ["had NCCL_P2P_DISABLE=0"], "passed: only loaded"),
        (NcclPaths, "ab", ["had NCCL_NET=Socket"], "passed: only loaded"),
        (NcclPaths, "ab", ["had NCCL_NET=AWS Libfabric"], CLOSED),
        (OpenMpiShmemPaths, "ab", ["moved 64 bytes"], "passed: only loaded: Open MPI's OpenSHMEM"),
        (None, "ab", [], "passed: only loaded"),
    ],
)
def test_the_other_libraries(kind, hosts, lines, expected):
    assert judged(kind, hosts, *lines).startswith(expected)


@pytest.mark.parametrize(
    ("flag", "expected"),
    [
        ("--with-cma", "passed: only loaded: this build has the on-node transport CMA"),
        ("--with-xpmem=/opt/xpmem", "passed: only loaded"),
        ("--with-xpmem=no", CLOSED),
        ("--without-cma", CLOSED),
    ],
)
def test_sandia_openshmem_names_its_on_node_transport(flag, expected):
    output = f"  Configure Args        '--with-ofi=/opt/ofi' '{flag}'\n"
    assert judged(SandiaShmemPaths, "aa", output=output).startswith(expected)


def channels(*transports):
    return "".join(
        f"n:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] {transport}\n" for transport in transports
    )


PLUGIN = "[send] via NET/Libfabric/0"


@pytest.mark.parametrize(
    ("transports", "expected"),
    [
        (
            [PLUGIN, "[receive] via NET/AWS Libfabric/1/GDRDMA"],
            "passed: traffic seen: 2 NCCL connections via libfabric; other paths closed",
        ),
        (
            [PLUGIN, "via P2P/CUMEM/read"],
            "passed: traffic seen: 1 NCCL connection via libfabric, "
            "but NCCL connected channels via P2P",
        ),
        (["via SHM/direct/direct"], f"{BYPASSED}NCCL connected channels via SHM"),
        (["[send] via NET/Socket/0"], f"{BYPASSED}NCCL connected channels via NET/Socket"),
    ],
)
def test_nccls_channels(transports, expected):
    assert judged(NcclPaths, "aa", output=channels(*transports)).startswith(expected)


@pytest.mark.parametrize(("hosts", "outcome"), [("aa", Outcome.PASSED), ("ab", Outcome.FAILED)])
def test_gpudirect_is_asked_for_only_on_several_hosts(tmp_path, hosts, outcome):
    nccl = SHIPPED["nccl"]
    check = OutputCheck(
        None, passes_on_hosts=(nccl["provider_passes_hosts"], nccl["provider_passes"]["efa"])
    )
    log, passed = tmp_path / "log", CaseVerdict(Outcome.PASSED)
    log.write_text(channels(PLUGIN) + ranks_on(hosts))
    assert check.verdict(log, passed).outcome is outcome
    log.write_text(channels(f"{PLUGIN}/GDRDMA") + ranks_on(hosts))
    assert check.verdict(log, passed).outcome is Outcome.PASSED


@pytest.mark.parametrize(
    ("hosts", "rule", "moved", "expected"),
    [
        ("aa", "required", 4096, "passed: traffic seen: 4,096 bytes in libfabric's trace; other"),
        ("aa", "required", 0, f"{BYPASSED}0 bytes in libfabric's trace"),
        ("a", "required", 0, "passed: other paths closed; no traffic seen"),
        ("aa", "auto", 0, "passed: other paths closed; no traffic seen"),
        ("aa", "optional", 0, "passed: other paths closed; no traffic seen"),
    ],
)
def test_a_test_that_sent_nothing(hosts, rule, moved, expected):
    assert judged(MpichPaths, hosts, f"moved {moved} bytes", rule=rule).startswith(expected)


@pytest.mark.parametrize(
    ("kind", "hosts", "lines", "expected"),
    [
        (MpichPaths, "aa", ["had MPIR_CVAR_NOLOCAL=0"], UNPROVED),
        (MpichPaths, "aa", ["had MPIR_CVAR_NOLOCAL=0", "moved 9 bytes"], "passed: traffic seen"),
        (MpichPaths, "aab", ["had MPIR_CVAR_NOLOCAL=0"], "passed: only loaded"),
        (OpenMpiPaths, "aa", ["had OMPI_MCA_osc=sm", "linked MPI_Win_allocate"], UNPROVED),
        (OpenMpiPaths, "aa", ["had OMPI_MCA_coll=^hcoll"], "passed: only loaded"),
        (OpenMpiPaths, "ab", ["had OMPI_MCA_pml=ucx,cm"], UNPROVED),
        (OpenMpiPaths, "ab", ["had OMPI_MCA_pml=ucx,cm", "moved 9 bytes"], "passed: traffic seen"),
        (OpenMpiPaths, "ab", ["had OMPI_MCA_mtl=psm2,ofi"], UNPROVED),
        (NcclPaths, "aa", ["had NCCL_SHM_DISABLE=0"], UNPROVED),
        (NcclPaths, "ab", ["had NCCL_NET=Socket"], UNPROVED),
        (NcclPaths, "ab", ["had NCCL_NET=Libfabric"], CLOSED),
    ],
)
def test_a_likely_bypass_fails_a_test_that_requires_traffic(kind, hosts, lines, expected):
    assert judged(kind, hosts, *lines, rule="required").startswith(expected)


def test_an_optional_test_may_bypass_but_claims_nothing():
    claim = judged(IntelMpiPaths, "aa", "had I_MPI_FABRICS=shm:ofi", rule="optional")
    assert claim == "passed: only loaded: I_MPI_FABRICS=shm:ofi leaves shared memory open"


@pytest.mark.parametrize(
    ("hosts", "before", "after", "lines", "expected"),
    [
        ("ab", 10, 1510, [], "passed: traffic seen: 3,000 packets sent by the RDMA ports; other"),
        ("ab", 10, 10, [], f"{BYPASSED}0 packets sent by the RDMA ports"),
        ("ab", 10, 1510, ["had OMPI_MCA_pml="], UNPROVED),  # they may be UCX's
        ("ab", 10, 1510, ["had OMPI_MCA_coll="], "passed: only loaded"),
        ("aa", 10, 10, [], CLOSED),
        ("ab", 0, 0, [], CLOSED),  # the driver does not count
        ("ab", 10, 5, [], CLOSED),  # the counter was reset
    ],
)
def test_the_counters_of_rdma_ports(tmp_path, monkeypatch, hosts, before, after, lines, expected):
    monkeypatch.setattr(traffic, "Machine", lambda host: Machine(tmp_path))
    counters = traffic.PortCounters(["a", "b"])
    rdma_port(tmp_path, "rxe0", hw_counters__sent_pkts=before)
    counters.start()
    rdma_port(tmp_path, "rxe0", hw_counters__sent_pkts=after)
    claim = judged(OpenMpiPaths, hosts, *lines, rule="required", counters=counters)
    assert claim.startswith(expected)


def witness(tmp_path, *argv, switches=None, trace=False, **env):
    own = {name: value for name, value in witness_env(switches or {}, trace=trace).items() if value}
    env = {"PATH": os.environ["PATH"], "FABCI_WITNESS_DIR": str(tmp_path), **own, **env}
    done = subprocess.run(witnessed(tmp_path, argv), env=env, capture_output=True, text=True)
    assert not list(tmp_path.glob("trace.*"))
    return done, RankReports.parse(done.stderr)


def test_the_witness_reports_the_switches_that_a_rank_really_had(tmp_path):
    switches = {"KEPT": "^a,b", "CHANGED": "1", "REMOVED": "1", "WATCHED": "", "OMPI_MCA_osc": "x"}
    parameters = 'echo "osc=sm (override)" >"$OMPI_MCA_mpi_show_mca_params_file"'
    env = {"KEPT": "^a,b", "CHANGED": "a $(b) *", "OMPI_MCA_osc": "x"}
    env |= {"OMPI_MCA_pml": "cm", "OMPI_MCA_mtl": "ofi"}
    _, reports = witness(tmp_path, "sh", "-c", parameters, switches=switches, **env)
    assert reports.changed == {"CHANGED": "a $(b) *", "REMOVED": "", "OMPI_MCA_osc": "sm"}


def test_the_witness_tells_a_window_that_was_created_from_one_that_is_only_linked(tmp_path):
    functions = "void MPI_Win_allocate(void) {}\nvoid MPI_Win_create(void) {}\n"
    own_use = "void *table[] = {MPI_Win_create};\n"
    mpi = compile_c(functions + own_use, tmp_path / "libmpi.so", "-shared", "-fPIC")
    source = """void MPI_Win_allocate(void), MPI_Win_create(void);
    int main(int argc, char **argv) { if (argc > 1) MPI_Win_create(); MPI_Win_allocate(); }"""

    def windows(binding):
        program = compile_c(source, tmp_path / "a rank", "-xnone", mpi, f"-Wl,-z,{binding}")
        reports = witness(tmp_path, program, switches={"OMPI_MCA_osc": ""})[1]
        return reports.called, reports.linked

    assert windows("lazy") == ({Window.ALLOCATED}, {Window.ALLOCATED})
    assert windows("now") == (set(), {Window.ALLOCATED, Window.CREATED})


def test_the_witness_counts_the_trace_and_passes_on_the_rest(tmp_path):
    log = """\
libfabric:7:1::ofi_rxm:fabric:hook_trace_fabric():9<trace> Installing trace hook
libfabric:7:1::ofi_rxm:ep_data:trace_trecv():9<trace> buf 0x1 len 5000 addr 0 data 0
libfabric:7:1::ofi_rxm:ep_data:trace_tsend():9<trace> buf 0x1 len 100 addr 0 data 0
libfabric:7:1::tcp:ep_data:trace_send():9<trace> buf 0x1 len 164 addr 0 data 0
libfabric:7:1::ofi_rxm:ep_data:trace_readmsg():9<trace> buf 0x1 len 20 addr 0 raddr 8
"""
    script = '[ "$FI_HOOK" != trace ] || printf %s "$1" >&2; echo out; echo err >&2; exit 3'
    done, reports = witness(tmp_path, "sh", "-c", script, "sh", log, trace=True)
    assert (done.returncode, done.stdout, reports.traced_bytes) == (3, "out\n", [120])
    assert done.stderr.startswith("err\nfabci: a rank")
    # The user's own log level stays, and a build without the hook has measured nothing.
    assert not witness(tmp_path, "sh", "-c", script, "sh", log, trace=True, FI_LOG_LEVEL="info")[
        1
    ].traced_bytes
    assert not witness(tmp_path, "true", trace=True)[1].traced_bytes


def test_a_benchmark_that_gave_up_on_a_size_says_so(tmp_path):
    (log := tmp_path / "log").write_text("""\
# Benchmarking PingPong
       #bytes #repetitions      t[usec]   Mbytes/sec
            0           66     53078.87         0.00
        16384 time-out.; Time limit (secs_per_sample * msg_sizes_list_len) is over
""")
    verdict = OutputCheck(None, "imb").verdict(log, CaseVerdict(Outcome.PASSED))
    assert verdict.outcome is Outcome.PASSED
    assert verdict.reason.endswith(
        "; it skipped 1 result, starting with IMB PingPong, 16384 bytes (unmeasured: time-out)"
    )


def test_no_shipped_benchmark_is_traced():
    for suite in SHIPPED.values():
        assert not (suite.get("trace") and suite.get("reader"))
