"""What fabci reads from a tree's scripts, on a small script in the style of UCX's."""

from pathlib import Path

import pytest
from packaging.version import Version

from fabci.builds.builder import BuildResult
from fabci.config.settings import Settings
from fabci.config.suites import Ucx
from fabci.execution.machine.view import Machine
from fabci.model.errors import MissingPart, UsageError
from fabci.suites.ucx import catalogue, checks, examples, facts, mpi, offload, perftest, selection
from fabci.suites.ucx.builder import UcxTestBuilder
from fabci.suites.ucx.installation import UcxInstallation
from fabci.suites.ucx.job import UcxJob
from fabci.suites.ucx.script import JENKINS, UcxScript
from tests.lab.hardware import cluster_node, write_all
from tests.lab.projects import commit
from tests.suites.ucx.test_commands import env, planned, words

SCRIPT = r"""
run_client_server() {
	msg_size_list="2 32"
	# api_list="commented out"
	api_list="tag rma"
}
run_ucp_hello() {
	for tls in self
	do
		for test_mode in -w proto; do :; done
	done
}
run_mpi_tests() {
	mpi_module=mpi/next
	build release-mt --with-mpi --enable-assertions
	./test/mpi/test_mpi_cuda
}
run_gtest_release() {
	env GTEST_FILTER=\*size\*:other.\* make test
}
test_ucm_hooks() {
    total=4
}
run_ucx_perftest_with_daemon() { :; }
run_valgrind_check() {
	module load valgrind/9
}
set_ucx_common_test_env() {
	export UCX_HANDLE_ERRORS=none
	export UCX_NEW=1
	export UCX_COMPUTED=$(date)
}
run_tests() {
	export UCX_PROTO_REQUEST_RESET=y
}
"""
NEWER = """
function test_teleport {
	./test/apps/test_teleport
}
test_init_mt() {
	./test/apps/test_init_mt; ./test/apps/test_init_fibers -b $ucx_inst_ptest/test_types_new
	GTEST_FILTER='fibers.*' make test
}
run_uct_hello() {
	for send_func in $(list_send_functions); do :; done
}
run_ucx_perftest_fault_tolerance() {
	:
}
"""


def tree(root, script=SCRIPT):
    files = {
        JENKINS: script,
        "buildlib/tools/common.sh": 'CUDA_MODULE="cuda/99"\nGDRCOPY_MODULE="gdr/99"\n',
        "configure.ac": "AC_INIT([ucx])\ndefine([ucx_ver_major], 1)\ndefine([ucx_ver_minor], 30)\n",
    }
    write_all(root, files)
    return root


@pytest.fixture
def job(tmp_path):
    def make(script=None, options=None, **environ):
        settings = Settings(cache="c", state="s", out="o", ucx=Ucx(**options or {}))
        script = script or UcxScript.read(tree(tmp_path / "ucx"))
        return UcxJob(settings, 7, environ, tmp_path / "node", read_script=lambda: script)

    return make


def builder_for(job):
    unbuilt = UcxInstallation.unbuilt(job.script.source, {})
    return UcxTestBuilder(unbuilt, job, Path("work"), Path("scratch"))


def names(suites):
    return [suite.name for suite in suites]


def test_the_cases_come_from_the_script(job):
    builder = builder_for(job())
    pairs = list(examples.client_server(builder, "127.0.0.1", "lo"))
    assert [test.name.partition("host ")[2] for test in pairs] == [
        *("tag 2]", "tag 32]", "rma 2]", "rma 32]")
    ]
    assert "-m host -c rma -s 32 -a 127.0.0.1" in words(pairs[-1])
    new_protocols = planned(examples.ucp_hello, builder)["ucp_hello[self proto host]"]
    assert env(new_protocols)["UCX_PROTO_ENABLE"] == "y" and "proto" not in words(new_protocols)
    assert len(planned(checks.ucm_hooks, builder)) == 4
    assert builder.job.script.words(facts.RELEASE_FILTER) == ["*size*:other.*"]
    assert not list(builder.job.script.gaps())


@pytest.mark.parametrize(("version", "count"), [(None, 1), ("1.13", 1), ("1.15", 15)])
def test_without_a_source_the_version_decides(job, version, count):
    builder = builder_for(job(UcxScript(version=version and Version(version))))
    found = [test.name for test in examples.client_server(builder, "127.0.0.1", "loopback")]
    assert len(found) == count and ("ucp_client_server[loopback host]" in found) == (count == 1)


def test_the_scripts_variables_reach_the_tests_unless_fabci_sets_them(job):
    usual, under_asan = job().env, job(ASAN_CHECK="yes").env
    assert (usual["UCX_NEW"], usual["UCX_HANDLE_ERRORS"]) == ("1", "bt")
    assert usual.keys() - under_asan.keys() == {"UCX_PROTO_REQUEST_RESET"}
    assert not {"UCX_COMPUTED", "UCX_IB_ROCE_LOCAL_SUBNET"} & usual.keys()
    assert job(UcxScript()).env["UCX_IB_ROCE_LOCAL_SUBNET"] == "y"


def test_what_is_not_understood_is_named(tmp_path):
    gaps = dict(UcxScript.read(tree(tmp_path, SCRIPT + NEWER)).gaps())
    assert list(gaps) == [
        "test_teleport",
        "test_init_mt[test_init_fibers]",
        "test_init_mt[test_types_new]",
        "test_init_mt[fibers.*]",
        "run_ucx_perftest_fault_tolerance",
        "run_uct_hello[-i -b -z]",
    ]


def test_a_task_from_another_file_and_a_newer_ucx_without_its_script_are_named(tmp_path):
    tasks = "".join(
        f"do_distributed_task 0 4 {name}\n" for name in ("test_init_mt", "test_sourced")
    )
    source = tree(tmp_path, f"run_tests() {{\n{tasks}}}\n")
    assert list(dict(UcxScript.read(source).gaps())) == ["run_tests[test_sourced]"]
    (source / JENKINS).unlink()  # as in a release's tarball
    assert list(dict(UcxScript.read(source).gaps())) == [JENKINS]
    assert not list(UcxScript(version=Version(facts.NEWEST)).gaps())


@pytest.mark.slow
def test_wire_compat_refuses_the_commit_under_test_before_it_builds(ws):
    source = tree(ws.tmp / "ucx")
    commit(source)
    said = ws.run("ucx.wire-compat", "--source", source, "--against", "HEAD", code=2).text
    assert "is the commit under test" in said and not list(ws.cache.glob("builds/*"))


@pytest.mark.slow
def test_run_tests_reports_a_new_function_and_can_fail_for_it(ws):
    source = tree(ws.tmp / "ucx", "run_valgrind_check() {\nmodule load v\n}\ntest_new() {\n:\n}\n")
    write_all(ws.path, {"prefix/bin/ucx_info": "#!/bin/sh\n"}, 0o755)
    ws.write("tree/Makefile", f"abs_top_srcdir = {source}\n")
    task = ["ucx.run-tests", "--prefix", "prefix", "--tree", "tree", "--no-valgrind"]
    only_valgrind = {"VALGRIND_CHECK": "yes"}
    said = ws.run(*task, "--allow-empty", env=only_valgrind).stderr
    assert "does not know the function test_new" in said
    assert ws.outcomes("ucx.not-replaced") == {"test_new": "skipped"}
    ws.run(*task, "--allow-empty", "--missing", "error", env=only_valgrind, code=1)
    assert ws.outcomes("ucx.not-replaced") == {"test_new": "error"}


def test_the_trees_modules_go_first_unless_the_user_names_one(job, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", cluster_node(tmp_path / "node"))
    present = {"cuda/99", "dev/cuda11.4", "hpcx-gcc", "mine"}

    def load(_, name, earlier=None):
        if name not in present:
            raise MissingPart(f"no module {name}")
        return {**(earlier or {}), name: "loaded"}

    monkeypatch.setattr(Machine, "load", load)
    assert set(job().load("mpi_module")) == {"cuda/99", "hpcx-gcc"}
    present |= {"mpi/next"}
    present -= {"cuda/99"}
    assert set(job().load("mpi_module")) == {"dev/cuda11.4", "mpi/next"}
    assert "mine" in job(options={"mpi_module": "mine"}).load("mpi_module")
    with pytest.raises(MissingPart, match="valgrind/9"):
        job().load("valgrind_module")


def test_mpi_gets_the_scripts_build_and_its_cuda_tests(job, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", cluster_node(tmp_path / "node"))
    monkeypatch.setattr(mpi, "open_mpi", lambda _: {})
    build = catalogue.BY_TASK["run-mpi-tests"][0].configuration(job())
    assert build.script == "contrib/configure-release-mt" and "--enable-assertions" in build.flags
    tests = planned(mpi.mpi_tests, builder_for(job()))
    assert sum(name.startswith(("test_mpi_cuda", "test_rma_cuda")) for name in tests) == 3
    line = words(tests["test_mpi_cuda[UCX_TLS=^cuda_ipc]"])
    assert "-np 2 -x UCX_TLS=^cuda_ipc" in line and "ob1" not in line


def test_run_tests_has_the_suites_that_the_script_has(job):
    new, old = (names(selection.of_run_tests(one, None)) for one in (job(), job(UcxScript())))
    assert set(new) - set(old) == {"ucm-hooks", "perftest-daemon"}
    assert set(old) - set(new) == {"gtest-valgrind", "armclang-gtest-valgrind"}


def test_the_switches_select_what_the_script_runs(job):
    assert names(selection.of_run_tests(job(VALGRIND_CHECK="yes"), None)) == ["gtest-valgrind"]
    assert names(selection.of_run_tests(job(ASAN_CHECK="yes", VALGRIND_CHECK="yes"), None)) == [
        *("watchdog", "gtest", "gtest-mallopt", "gtest-mmap-ptrs", "memtrack", "memtrack-limit")
    ]
    without = selection.of_run_tests(job(UcxScript(), VALGRIND_CHECK="no"), None)
    assert "gtest" in names(without) and "gtest-valgrind" not in names(without)
    with pytest.raises(UsageError, match="VALGRIND_CHECK"):
        selection.of_run_tests(job(VALGRIND_CHECK="yes"), "release")


def test_proto_enable_acts_only_where_the_script_has_it(job, tmp_path):
    assert "UCX_PROTO_ENABLE" not in job(PROTO_ENABLE="no").env
    script = UcxScript.read(tree(tmp_path / "old", "run_test_proto_disable() {\n:\n}\n"))
    switched = job(script, PROTO_ENABLE="no")
    assert switched.env["UCX_PROTO_ENABLE"] == "n"
    assert "ucx-info" not in names(selection.of_run_tests(switched, None))


def test_a_name_that_a_batch_lists_again_with_threads_gets_a_name_of_its_own(job, tmp_path):
    batches = {
        "test_types_ucp": "lat -t tag_lat\nlat -t tag_lat -T 2\nlat -t am_lat\nbw -t tag_bw -T 2\n",
        "msg_pow2": "8 -s 8 -n 5\n",
    }
    write_all(tmp_path / "ucx/contrib/ucx_perftest_config", batches)
    batch = planned(perftest.perftest, builder_for(job()))["ucx_perftest[memory ucp]"]
    headings = sorted(heading for heading, _ in batch.steps)
    assert headings == ["bw/8", "lat/8", "lat_2/8", "lat_2_threads/8"]


def test_the_daemons_run_on_each_bluefield_port(job, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", cluster_node(tmp_path / "node"))
    with pytest.raises(MissingPart, match="BlueField"):
        offload.bluefield(job())
    with (tmp_path / "node/bin/ibv_devinfo").open("a") as tool:
        tool.write('case $* in *-i*) printf "\\tvendor_part_id:\\t\\t\\t41692\\n" ;; esac\n')
    files = ("bin/ucx_perftest", "bin/ucx_perftest_daemon")
    write_all(prefix := tmp_path / "prefix", dict.fromkeys(files, ""))
    write_all(prefix, {"share/ucx/perftest/test_types_ucp_daemon": "bw_1 -t ucp_am_bw\n"})
    installed = UcxInstallation(prefix, None, None, BuildResult(prefix, {}))
    tests = planned(offload.with_daemons, UcxTestBuilder(installed, job(), Path(), Path()))
    test = tests["ucx_perftest[mlx5_0:1 daemon]"]
    assert "-g 203.0.113.7:{spare_port} -G 203.0.113.7:{name_server_port}" in words(test)
    assert test.case_names == ["bw_1[mlx5_0:1 daemon]"]
    assert "no IPv4 address" in tests["ucx_perftest[mlx4_0:1 daemon]"].reason
