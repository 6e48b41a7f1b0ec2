"""What the suites would run on a machine with InfiniBand and GPUs, from its probes' output."""

from pathlib import Path

import pytest
from msgspec.structs import replace

from fabci.builds.builder import BuildResult
from fabci.config.settings import Settings
from fabci.config.suites import Ucx
from fabci.execution.machine.devices import Network
from fabci.model.results import Outcome
from fabci.suites.plan import NotRun
from fabci.suites.ucx import checks, examples, mpi, perftest, unit_tests
from fabci.suites.ucx.builder import UcxTestBuilder
from fabci.suites.ucx.installation import UcxInstallation
from fabci.suites.ucx.job import UcxJob
from tests.lab.hardware import cluster_node, write_all

CONFIG = {
    "msg_pow2": "".join(f"{2**n} -s {2**n} -n 2000000\n" for n in range(12)),
    "msg_pow2_large": "big -s 4194304 -n 100\n",
    "test_types_uct": "# a comment\nput -t put_bw\n",
    "test_types_ucp": "tag -t tag_bw\ntag_cuda -t tag_bw -m cuda\n",
    "test_types_ucp_rma": "get -t ucp_get\nget_cuda -t ucp_get -m cuda\n",
    "transports": "regular -x rc_verbs\naccelerated -x rc_mlx5\n",
}
PROGRAMS = """
    bin/ucx_info bin/ucx_perftest examples/ucp_hello_world examples/uct_hello_world
    examples/ucp_client_server test/apps/iodemo/io_demo test/apps/test_cuda_hook_dynamic
    test/apps/test_cuda_hook_static test/mpi/test_memhooks src/ucm/.libs/libucm.so test/gtest/gtest
    contrib/valgrind.supp test/apps/test_ucx_tls.py
"""


@pytest.fixture
def builder(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", cluster_node(tmp_path / "node"))
    ucx = tmp_path / "ucx"
    write_all(ucx / "share/ucx/perftest", CONFIG)
    write_all(ucx, dict.fromkeys(PROGRAMS.split(), "#!/bin/sh\n"), 0o755)

    def make(seed=7, options=None, **environ):
        options = Ucx(**options or {})
        settings = Settings(cache="c", state="s", out="o", worker=2, nworkers=3, ucx=options)
        job = UcxJob(settings, seed, environ, tmp_path / "node")
        return UcxTestBuilder(
            UcxInstallation(ucx, ucx, ucx, BuildResult(ucx, {})), job, Path("work"), Path("scratch")
        )

    return make


def planned(suite, builder):
    items = [builder.runnable(item) for item in suite(builder)]
    assert len({item.name for item in items}) == len(items)
    return {item.name: item for item in items}


def words(test, side=-1):
    argv = test.sides[side].command.argv
    return " ".join([Path(argv[0]).name, *argv[1:]])


def env(test):
    return test.sides[-1].command.env


def test_ucp_hello_is_transports_by_modes_by_memories(builder):
    tests = planned(examples.ucp_hello, builder(EXECUTOR_NUMBER="3"))
    assert len(tests) == 3 * 6 * 3
    plain, send = tests["ucp_hello[all -w host]"], tests["ucp_hello[shm,cuda -esend cuda-managed]"]
    assert words(send) == "ucp_hello_world -esend -m cuda-managed -n 127.0.0.1 -p {port}"
    assert (env(send)["UCX_TLS"], env(send)["UCX_RC_TIMEOUT"]) == ("shm,cuda", "1ms")
    assert "UCX_RC_TIMEOUT" not in env(plain) and env(plain)["UCX_HANDLE_ERRORS"] == "bt"
    assert env(plain)["UCX_TCP_PORT_RANGE"] == "33300-34300"
    assert [str(side.expect) for side in send.sides] == ["SIGKILL", "any exit code"]
    assert [str(side.expect) for side in tests["ucp_hello[all -erecv host]"].sides] == [
        "any exit code",
        "SIGKILL",
    ]


def test_uct_hello_covers_ports_and_interfaces(builder):
    tests = planned(examples.uct_hello, builder())
    assert len(tests) == 3 * (2 * 3 + 2)
    assert {"uct_hello[-d mlx4_0:1 -t rc_verbs -z -m cuda]", "uct_hello[-d ib1 -t tcp -i]"} < set(
        tests
    )


def test_client_server_and_io_demo_use_each_kind_of_address(builder):
    pairs = planned(examples.ucp_client_server, builder())
    assert len(pairs) == 9 and all(test.stop_server for test in pairs.values())
    assert words(pairs["ucp_client_server[rdma cuda]"]).endswith("-m cuda -a 203.0.113.7 -p {port}")
    demos = planned(examples.io_demo, builder())
    assert len(demos) == 7 and words(demos["io_demo[ethernet cuda]"]) == (
        "io_demo -o write,read -d 128:4194304 -P 2 -i 10000 -w 10 -m cuda -q 198.51.100.7 -p {port}"
    )


def test_perftest_on_every_device(builder):
    tests = planned(perftest.perftest, made := builder())
    transports = {
        device: env(tests[f"ucx_perftest[{device} ucp]"])["UCX_TLS"]
        for device in ("memory", "mlx5_0:1", "mlx4_0:1", "eno1", "ib1")
    }
    assert list(transports.values()) == ["shm", "rc_verbs,rc_x", "rc_v", "tcp", "tcp"]
    assert "-d mlx4_0:1 -x rc_verbs" in words(tests["ucx_perftest[mlx4_0:1 uct]"])
    assert sorted(made.files[Path("work/ucp.batch")].splitlines()) == [
        "get -t ucp_get",
        "tag -t tag_bw",
    ]
    assert made.files[Path("work/sizes.batch")].count("-n 100\n") == 12


def test_named_transports_are_tested_one_by_one_and_have_to_be_there(builder, tmp_path):
    offered = "#!/bin/sh\nprintf '#  Transport: %s\\n' tcp rc_verbs ud_verbs\n"
    write_all(tmp_path / "ucx", {"bin/ucx_info": offered}, 0o755)
    made, tests = builder(options={"ib_transports": ["rc_verbs", "ud_verbs", "dc_mlx5"]}), {}
    for suite in (examples.ucp_hello, examples.uct_hello, examples.ucp_client_server):
        tests |= planned(suite, made)
    tests |= planned(perftest.perftest, made)
    for name in ("ucp_hello[{} -w host]", "ucp_client_server[rdmacm {} host]"):
        chosen = [env(tests[name.format(one)])["UCX_TLS"] for one in ("rc_verbs", "ud_verbs")]
        assert chosen == ["rc_v", "ud_verbs"]
    assert "-d mlx5_0:1 -x ud_verbs" in words(tests["ucx_perftest[mlx5_0:1 ud_verbs uct]"])
    assert "uct_hello[-d mlx4_0:1 -t ud_verbs -z -m host]" in tests
    refused = {name: item for name, item in tests.items() if isinstance(item, NotRun)}
    assert refused.keys() == {name for name in tests if "dc_mlx5" in name}
    for item in refused.values():
        assert item.outcome is Outcome.ERROR and "lists rc_verbs, tcp, ud_verbs" in item.reason


@pytest.mark.parametrize(("options", "limit"), [({}, 120), ({"timeout": 400.0}, 400)])
def test_a_hello_world_gets_two_minutes_unless_a_limit_is_given(builder, options, limit):
    assert examples.hello(builder(options=options), "ucp", ["-w"]).timeout == limit


def test_perftest_can_be_shortened(builder):
    made = builder(options={"perftest_iterations": 3, "perftest_max_size": "1K"})
    planned(perftest.perftest, made)
    lines = made.files[Path("work/sizes.batch")].splitlines()
    assert set(lines) == {f"{2**n} -s {2**n} -n 3" for n in range(11)}


def test_perftest_with_cuda_runs_the_cuda_tests_over_cuda_ipc(builder):
    tests = planned(perftest.perftest, made := builder())
    cuda = [test for name, test in tests.items() if name.startswith("ucx_perftest[cuda")]
    assert len(cuda) == 8 and {env(test)["CUDA_VISIBLE_DEVICES"] for test in cuda} == {"2,0"}
    for test in cuda:
        assert all("cuda" in line for line in made.files[Path(words(test).split()[2])].splitlines())
    assert sum("msg_pow2_large" in words(test) for test in cuda) == 2


def test_the_seed_decides_the_order_of_a_batch(builder):
    def order(seed):
        planned(perftest.perftest, made := builder(seed))
        return made.files

    assert order(1) == order(1) != order(2)


def test_mpi(builder):
    tests = planned(mpi.mpi_tests, builder())
    assert len(tests) == 1 + 5 * 2 + 10
    line = words(tests["ucx_perftest[mlx4_0:1 ucp mpi]"])
    assert "-mca pml ob1" in line and "-np 2 -x UCX_NET_DEVICES=mlx4_0:1 -x UCX_TLS=rc_v" in line
    assert "libucm.so" in words(tests["memhooks[malloc_hooks bistro LD_PRELOAD]"])


def test_mpi_ranks_cross_where_a_pair_would(builder, monkeypatch):
    monkeypatch.setattr(UcxJob, "can_use_second_host", lambda _, tls, device: tls != "shm")
    tests = planned(mpi.mpi_tests, builder())
    line = words(tests["ucx_perftest[eno1 ucp mpi]"])
    assert "--host {server},{client}" in line and "plm_rsh_agent {ssh}" in line
    assert "--leave-session-attached" in line and "-x UCX_TCP_PORT_RANGE" in line
    for name in ("memory ucp mpi", "eno1 ucp mpi loopback"):
        assert "--host" not in words(tests[f"ucx_perftest[{name}]"])


def test_static_cuda_must_fail_under_reloc_only(builder):
    tests = planned(checks.malloc_hook, builder())
    passes = [
        0 in tests[f"cuda_hook[static {m}]"].sides[0].expect.statuses for m in ("reloc", "bistro")
    ]
    assert passes == [False, True] and isinstance(tests["test_tcmalloc"], NotRun)


def test_the_transport_check_needs_no_infiniband(builder, monkeypatch):
    monkeypatch.setattr(Network, "ib_ports", lambda *_: [])
    assert words(planned(checks.tl_check, builder())["transport selection"]).startswith(
        "test_ucx_tls.py -p"
    )


@pytest.mark.parametrize(
    ("environ", "retries"),
    [
        ({}, True),
        ({"BUILD_NUMBER": "5"}, False),
        ({"BUILD_NUMBER": "5", "JENKINS_TEST_PERF": "1"}, True),
        ({"BUILD_NUMBER": "5", "TEST_PERF": "1"}, True),
        ({"TEST_PERF": "0"}, False),
        ({"TEST_PERF": "1", "VALGRIND_CHECK": "yes"}, False),
    ],
)
def test_gtest(builder, environ, retries):
    command = unit_tests.UNDER_VALGRIND.program(builder(**environ)).run_command(["a.b"])
    assert ("-p 10 -i 2.0" in str(command)) == retries and "valgrind.supp" in str(command)
    assert command.env["CUDA_VISIBLE_DEVICES"] == "2" and "--gtest_random_seed=7" in command.argv
    assert command.env["LD_LIBRARY_PATH"].partition(":")[0].endswith("src/ucs/.libs")


def test_a_program_that_is_gone_is_an_error_that_says_so(builder):
    (gone, _) = planned(checks.ucs_dlopen, builder()).values()
    assert gone.outcome is Outcome.ERROR and "renamed or dropped" in gone.reason


def test_freeze_is_on_request(builder):
    settings = builder().job.settings
    frozen = UcxJob(replace(settings, ucx=replace(settings.ucx, freeze=True)), 1, {})
    assert frozen.env["UCX_HANDLE_ERRORS"] == "freeze,bt"
