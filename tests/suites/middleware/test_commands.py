"""The exact commands of launchers and suites, and how their recorded output is judged."""

import re

import pytest

from tests.lab import samples
from tests.lab.middleware import library
from tests.lab.netns import own_network
from tests.lab.workspace import peer

OSU = "libexec/osu-micro-benchmarks/mpi"
OMPI_TCP = "[n:1] mtl_ofi_component.c:337: mtl:ofi:prov: tcp\n"


def program_of(line):
    return re.sub(r".*witness\.sh ofi |  # on .*| &", "", line).replace("'", "")


@pytest.mark.parametrize(
    ("flags", "launch"),
    [
        (
            ["--mpi", "ompi"],
            "-np 4 --map-by ppr:2:node:OVERSUBSCRIBE --host a:2,b:2 --mca plm rsh "
            "--mca plm_rsh_agent '{ssh}' --mca plm_rsh_no_tree_spawn 1 --leave-session-attached",
        ),
        (
            ["--mpi", "ompi5"],
            "-np 4 --map-by ppr:2:node:OVERSUBSCRIBE --host a:2,b:2 --prtemca plm ssh "
            "--prtemca plm_ssh_agent '{ssh}' --prtemca plm_ssh_no_tree_spawn 1",
        ),
        (
            ["--mpi", "mpich"],
            "-n 4 -ppn 2 -hosts a,b -localhost a -launcher ssh -launcher-exec '{ssh}' sh",
        ),
        (["--mpi", "impi"], "I_MPI_OFI_LIBRARY=ofi/lib/libfabric.so.1"),
        (
            ["--mpi", "mpich", "--launcher", "srun"],
            "srun --mpi=pmi2 --ntasks=4 --export=ALL --overlap --overcommit --kill-on-bad-exit=1 "
            "--nodes=2 --nodelist=a,b --distribution=plane=2 --time=31 sh",
        ),
    ],
)
def test_launchers(middleware, flags, launch):
    middleware.install("bin/ring")
    more = ["--hosts", "a,b", "--ppn", "2", "--provider", "tcp-rxm", "--env", "API_TOKEN=s3cret-1"]
    (line,) = middleware.commands("ring", *flags, *more)
    assert launch in line.replace(" --bind-to none", "") and "FI_PROVIDER='tcp;ofi_rxm'" in line
    assert line.count("API_TOKEN=") == 1 and "s3cret" not in line


def test_imbs_groups(middleware):
    def group(number):
        lines = middleware.commands("IMB", "--group", number, "--hosts", "a,b")
        assert all("-n 4 -ppn 1 " in line for line in lines)
        return sorted(program_of(line).removeprefix("HOME/bin/IMB-") for line in lines)

    assert group("1") == [
        "MPI1 -iter 100 -include Biband,Uniband,PingPongAnySource,PingPingAnySource,"
        "PingPongSpecificSource,PingPingSpecificSource",
        "P2P -iter 100",
    ]
    assert group("2") == ["EXT -iter 100", "IO -iter 100"]
    assert group("3") == [
        "MT",
        "NBC -iter 100",
        "RMA -iter 100 -exclude Accumulate,Get_accumulate,Fetch_and_op,Compare_and_swap",
    ]


def test_osu_runs_each_program_with_its_ranks_and_keeps_the_figures(middleware, ws):
    names = ["pt2pt/osu_bw", "collective/blocking/osu_bcast", "one-sided/osu_put_bw"]
    middleware.install(*(f"{OSU}/{name}" for name in names))
    middleware("osu", says=OMPI_TCP + samples.OSU, code=1)
    assert ws.outcomes() == {
        "pt2pt osu_bw": "passed",
        "congestion *": "skipped",
        "collective osu_bcast": "passed",
        "one-sided osu_put_bw": "skipped",
        "startup *": "error",
    }
    bcast = ws.cases()["collective osu_bcast"]
    assert bcast["reason"].startswith("4 ranks") and len(bcast["measurements"]) == 6


def test_osus_congestion_programs_get_their_hosts_in_the_order_of_the_names(middleware):
    middleware.install(f"{OSU}/congestion/osu_bw_fan_in", f"{OSU}/pt2pt/osu_bw")
    flags = ["--filter", "osu_bw", "--mpi", "mpich", "--hosts"]
    plain, fan_in = middleware.commands("osu", *flags, "n9,n10")
    assert "-hosts n9,n10 -localhost n9 " in plain
    assert "-n 4 -ppn 2 -hosts n10,n9 -localhost n10 " in fan_in
    assert fan_in.endswith("osu_bw_fan_in'  # on n10")
    assert (
        "needs 2 hosts with different names" in middleware("osu", *flags, "a,a", "--dry-run").text
    )


def test_an_optional_test_is_skipped_without_its_programs(middleware, ws):
    middleware.install(f"{OSU}/pt2pt/osu_bw")
    toml = "[suites.osu.tests.congestion]\nhosts = 1"
    middleware("osu", "--filter", "osu_bw|congestion", says=OMPI_TCP + samples.OSU, toml=toml)
    case = ws.cases()["congestion *"]
    assert case["outcome"] == "skipped" and case["reason"].endswith("does not exist")


@pytest.mark.parametrize(
    ("says", "reason"),
    [
        (samples.OSU[:-25], "cut short"),
        ("", "holds no osu result"),
    ],
)
def test_a_benchmark_that_exits_0_without_its_table_fails(middleware, ws, says, reason):
    middleware.install(f"{OSU}/pt2pt/osu_bw")
    middleware("osu-short", "--filter", "osu_bw", says=OMPI_TCP + says, code=1)
    assert reason in ws.only_case()["reason"]


def test_nccl(middleware, ws):
    middleware.install("bin/all_reduce_perf")
    (line,) = middleware.commands("nccl", "--hosts", "a,b", "--provider", "efa")
    assert program_of(line) == "HOME/bin/all_reduce_perf -b 8 -e 1G -f 2 -g 1 -c 1 -n 100"
    closed = ("NCCL_P2P_DISABLE=1", "NCCL_SHM_DISABLE=1")
    for part in ("-np 16 ", "ppr:8:node", "OMPI_MCA_pml=ob1", "FI_EFA_USE_DEVICE_RDMA=1", *closed):
        assert part in line
    chosen = "n:1:1 [0] NCCL INFO NET/OFI Selected Provider is tcp (found 1 nics)\n"
    middleware("nccl", "--ppn", "2", says=chosen + samples.NCCL)
    wrong = samples.NCCL.replace("0.18      0", "0.18      5")
    middleware("nccl", "--ppn", "2", says=chosen + wrong, code=1)
    assert "validation failed at size 2048" in ws.only_case()["reason"]


def test_oneccl_on_gpus(middleware, ws):
    programs = list(map(program_of, middleware.commands("onecclgpu")))
    assert len(programs) == 25 and "HOME/tests/functional/bcast_test" in programs
    assert "HOME/_install/examples/sycl/sycl_allgatherv_custom_usm_test gpu device" in programs
    assert "HOME/_install/examples/sycl/sycl_reduce_test gpu default" in programs
    middleware.install("tests/functional/bcast_test")
    chosen = "|CCL_INFO| provider: tcp2026:01:01-00:00:00: 7:[1] |CCL_INFO| coord\n"
    middleware("onecclgpu", "--filter", "bcast", says=f"{chosen}[  PASSED  ] 1 test.\n")
    said = f"{chosen}[  PASSED  ] 1 test.\n[  FAILED  ] 1 test\n"
    middleware("onecclgpu", "--filter", "bcast", says=said, code=1)
    assert ws.only_case()["reason"] == "it printed: [  FAILED  ] 1 test"


def test_sandia_openshmem(middleware, ws):
    middleware.install("bin/shmem_ring")
    lines = middleware.commands("shmem", "--path", "isx=/isx", "--path", "prk=/prk")
    assert "/isx/SHMEM/bin/isx.weak_iso 33554432 output_weak_iso" in map(program_of, lines)
    assert "/prk/SHMEM/Synch_p2p/p2p 10 1000 1000" in map(program_of, lines)
    assert len(lines) == 7 and all("SHMEM_OFI_PROVIDER=tcp" in line for line in lines)
    middleware(
        "shmem", says="[0000] DEBUG: OFI provider: tcp, fabric: x\nshmem_ring: 4 PEs agree\n"
    )
    assert sorted(ws.outcomes().values()) == ["passed", *["skipped"] * 6]


def test_sandia_openshmem_is_built_in_the_mode_that_the_provider_needs(ws, site):
    flags = ["run-middleware", "--test", "shmem", "--prefix", site / "ofi", "--dry-run"]
    ws.write("sos/configure", "", 0o755)
    ws.write("fabci.toml", 'recipes.sos.source = "sos"\n')
    shown = ws.run(*flags, "--providers", "verbs-rxm,tcp").stdout
    verbs, tcp = re.findall(r".*/configure .*--with-ofi=.*", shown)
    assert "--enable-ofi-mr=basic" in verbs and "--enable-ofi-mr" not in tcp
    ws.write("fabci.toml", 'mpis.sos.provider_mode.any = "basic"\n')
    assert 'Did you mean "basic-mr"?' in ws.run(*flags, code=2).stderr


@pytest.mark.parametrize(("provider", "value"), [("shm", 1), ("tcp", 0)])
def test_oneccls_switch_for_shm_is_on_only_for_that_provider(middleware, provider, value):
    (line,) = middleware.commands("oneccl", "--provider", provider, "--path", "ccl=/ccl")
    assert f" CCL_ATL_SHM={value} " in line


CART_YAML = """ENV:
  default:
    - {interface}: "eth0"
env_{provider}: !mux
  sm:
    {provider}: "sm"
  ofi_tcp:
    {provider}: "ofi+tcp"
timeout: 600
"""


def install_daos(middleware, text):
    middleware.install("lib/daos/TESTING/ftest/launch.py")
    (middleware.home / "prereq/debug").mkdir(parents=True)
    return middleware.ws.write(f"{middleware.home}/lib/daos/TESTING/ftest/cart/iv/a.yaml", text)


@pytest.mark.parametrize(
    ("provider", "interface", "flags"),
    [
        ("D_PROVIDER", "D_INTERFACE", ["--interface", "lo"]),
        ("CRT_PHY_ADDR_STR", "OFI_INTERFACE", []),
    ],
)
def test_carts_tests_get_the_provider_in_copies_of_their_files(
    middleware, provider, interface, flags
):
    file = install_daos(
        middleware, text := CART_YAML.format(provider=provider, interface=interface)
    )
    said = "RESULTS    : PASS 1 | ERROR 0 | FAIL 0 | SKIP 0 | WARN 0 | INTERRUPT 0\n"
    flags = ["--filter", "server-client iv", "--provider", "tcp-rxm", *flags]
    middleware("daos", *flags, says=said)
    assert file.read_text() == text
    assert file.with_suffix(".fabci-tcp.yaml").read_text() == (
        text.replace(f'  sm:\n    {provider}: "sm"\n', "")
        .replace("ofi+tcp", "ofi+tcp;ofi_rxm")
        .replace("eth0", "lo" if "lo" in flags else "eth0")
    )
    file.write_text(text.replace(provider, "A_LATER_NAME"))
    assert "fabci finds no provider in" in middleware("daos", *flags, says=said, code=1).text


@pytest.mark.parametrize(
    ("counts", "code"),
    [("2 | ERROR 0 | FAIL 0", 0), ("1 | ERROR 1 | FAIL 0", 1), ("0 | ERROR 0 | FAIL 0", 1)],
)
def test_daos(middleware, ws, site, counts, code):
    install_daos(middleware, CART_YAML.format(provider="D_PROVIDER", interface="D_INTERFACE"))
    said = f"RESULTS    : PASS {counts} | SKIP 0 | WARN 0 | INTERRUPT 0 | CANCEL 0\n"
    middleware("daos", "--filter", "corpc", says=said, code=code)
    assert (middleware.home / "prereq/debug/ofi").readlink() == site / "ofi"
    assert ws.cases()["two-servers corpc"]["reason"] == "needs 2 hosts"


def test_daos_commands(middleware):
    shown = middleware.commands("daos", "--hosts", "a,b", "--provider", "verbs-rxm")
    launch = "./launch.py '--provider=ofi+verbs;ofi_rxm' --yaml_extension=fabci-verbs -s cart,"
    lines = [line.partition(launch)[2] for line in shown if launch in line]
    assert len(lines) == 12
    assert lines[-2] == "iv,two_node --test_servers=a,b --test_clients=a  # on a"


@pytest.mark.parametrize("hosts", ["a", "a,b"])
def test_dmabuf_commands(middleware, hosts):
    lines = middleware.commands("dmabuf", "--hosts", hosts, "--provider", "verbs-rxm")
    assert len(lines) == 24 and lines[7].endswith(f"# on {hosts[-1]}")
    assert list(map(program_of, lines[6:8])) == [
        "ofi/bin/fi_xe_rdmabw -v -m device -d 0 -p verbs -t write",
        "ofi/bin/fi_xe_rdmabw -v -m malloc -p verbs -t write {server}",
    ]


def test_dmabuf_output(middleware, ws, site):
    table = "Using OFI device: tcp (lo)\n         1 (x 1000)       1.50 us         0.67 MB/s\n"
    library(ws.path / "ofi/lib/libfabric.so.1")
    client = f"{peer('call', 'tcp', '19876')} >/dev/null; exec {site}/program"
    server = peer("serve", "tcp", "19876")
    script = f'#!/bin/sh\ncase "$*" in *127.0.0.1) {client} ;; esac\necho "$SEES"; exec {server}\n'
    ws.write("ofi/bin/fi_xe_rdmabw", script, 0o755)
    flags = ["run-middleware", "--test", "dmabuf", "--prefix", "ofi", "--filter", "H2H read"]
    assert "ze needs an Intel GPU" in ws.run(*flags, "--missing", "skip", "--out", "o").text
    ws.write("fabci.toml", "suites.dmabuf.devices = []")
    ws.run(*flags, env={"SAYS": table}, within=own_network())
    ws.run(*flags, env={"SAYS": f"{table}Completion with error\n"}, within=own_network(), code=1)
    assert ws.only_case()["reason"] == "it printed: Completion with error"
    ws.run(*flags, env={"SAYS": table, "SEES": "3 mismatches found"}, within=own_network(), code=1)
    assert ws.only_case()["reason"] == "server printed: 3 mismatches found"


def test_multinode_performance(middleware):
    lines = middleware.commands("multinode", "--hosts", "a,b")
    assert len(lines) == 128 and lines[-1].endswith("-x msg -z full_mesh -I 1 -T  # on b")
    assert not middleware.commands("multinode", "--hosts", "a,b", "--exclude", "fi_multi")


SITE_SUITE = """
[suites.mine]
mpis = ["mpich", "impi"]
passes = ["fine"]
exclude.udp = ["large"]
tests.nightly = { command = "{home}/bin/mine", cadence = "weekly" }
tests.size = { command = "{home}/bin/mine {size}", each.size = ["small", "large"], ranks = 3 }
"""


def test_a_site_adds_a_suite_that_runs_across_providers_and_mpis(middleware, ws):
    middleware.install("bin/mine")
    says = "libfabric provider: tcp\nfine\n"
    middleware("mine", "--providers", "tcp,udp", says=says, toml=SITE_SUITE, code=1)
    found = {
        (suite["properties"]["provider"], suite["properties"]["mpi"]): [
            case["outcome"] for case in suite["cases"]
        ]
        for suite in ws.suites().values()
    }
    assert found == {
        **{("tcp", mpi): ["passed", "passed"] for mpi in ("mpich", "impi")},
        **{("udp", mpi): ["skipped", "failed"] for mpi in ("mpich", "impi")},
    }
    again = ws.cases()["size small"]["reproduce"]
    assert "--mpi impi" in again and "--provider udp" in again and "--providers" not in again
    assert len(middleware.commands("mine", toml=SITE_SUITE, env={"WEEKLY": "true"})) == 6


def test_mpichs_lists_for_each_change_and_weekly(middleware, ws):
    middleware.install("pt2pt/one", "pt2pt/fatal", "rma/put")
    for name, text in {
        "testlist": "pt2pt\nrma\n",
        "pt2pt/testlist": "one 2\nfatal 1 resultTest=TestErrFatal\nabsent 2\n",
        "pt2pt/testlist.dtp": "one 3 arg=-type=MPI_INT\n",
        "rma/testlist": "put 2\n",
    }.items():
        (middleware.home / name).write_text(text)
    says = "==== Provider ====\nlibfabric provider: tcp\n==========\n No Errors\n"
    middleware("mpichtestsuite", says=says, code=1)
    assert ws.outcomes() == {
        "pt2pt/one 2": "passed",
        "pt2pt/fatal 1": "failed",
        "pt2pt/absent 2": "error",
        "rma/put 2": "skipped",
    }
    middleware("mpichtestsuite", "--filter", "fatal", says=says, env={"EXITS": "1"})
    middleware("mpichtestsuite", "--filter", "fatal", says="bad usage", env={"EXITS": "1"}, code=1)
    middleware("mpichtestsuite", "--weekly", "--filter", "one", "--out", "w", says=says)
    assert list(ws.outcomes(out="w")) == ["pt2pt/one 2", "pt2pt/one 3 -type=MPI_INT"]


@pytest.mark.parametrize(
    ("test", "flags", "toml", "message"),
    [
        ("imbb", [], "", 'Did you mean "imb"?'),
        ("imb", ["--group", "4"], "", 'unknown group "4"'),
        ("imb", ["--mpi", "intel"], "", 'unknown MPI "intel"'),
        ("x", [], '[suites.x.tests.a]\ncommand = "{hmoe}/a"', 'Did you mean "home"?'),
        ("x", [], '[suites.x.tests.a]\ncommand = "a | b"', "needs a shell"),
        ("x", [], '[suites.x]\nrunner = "pair"\ntests.a.command = "a"', "needs a client"),
    ],
)
def test_bad_usage(middleware, test, flags, toml, message):
    assert message in middleware(test, *flags, toml=toml, code=2).stderr


def test_a_missing_mpi_is_65_and_hides_no_other(middleware, ws):
    middleware.install("bin/ring")
    says = "libfabric provider: tcp\nring: 2 ranks passed every message on\n"
    toml = f'[mpis.gone]\nkind = "impi"\nhome = "{ws.path}"'
    done = middleware("ring", "--mpi", "gone,mpich", says=says, toml=toml, code=65)
    assert "no launcher of Intel MPI" in done.text and ws.outcomes()["ring"] == "passed"


def test_run_mpi_tests_over_libfabric_is_the_ring_and_osu(middleware, ws, site):
    flags = ["--prefix", site / "ofi", "--mpi", "impi", "--mpi-home", site / "impi", "--dry-run"]
    shown = ws.run("run-mpi-tests", "--project", "libfabric", *flags).stdout
    assert re.findall(r"^# (\w+)$", shown, re.M) == ["ring", "osu_latency", "osu_bw", "osu_mbw_mr"]
    refused = ws.run("run-mpi-tests", "--project", "ucx", "--ppn", "2", code=2)
    assert "--ppn does not go with --project ucx" in refused.stderr
