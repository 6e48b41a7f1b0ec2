"""The functions of UCX's script that need a build tree, a GPU or an RDMA device, on stand-ins."""

import subprocess
import sys
from collections import Counter

import pytest

from fabci.execution.machine.view import Machine, may_ptrace
from tests.lab.hardware import cluster_node, write_all
from tests.lab.workspace import BIN, require
from tests.suites.ucx.test_script import tree

# With $SPOILT, they still exit as they should, and only their output is wrong.
PROGRAMS = {
    "prefix/bin/ucx_info": "",
    "prefix/bin/ucx_perftest": "",
    "prefix/bin/ucx_read_profile": '[ -n "$SPOILT" ] || cat "$2"',
    "tree/test/apps/test_ucs_dlopen": "",
    "tree/test/apps/test_dlopen_cfg_print": "",
    "tree/test/apps/test_ucp_dlopen": '[ -n "$SPOILT" ] || echo cma',
    "tree/test/apps/test_ucp_config": '[ -z "$SPOILT" ] || echo "# Component: ib"',
    "tree/test/apps/test_init_mt": '[ "$OMP_NUM_THREADS" -ge 1 ]',
    "tree/test/apps/test_tcmalloc": "",
    "tree/test/apps/test_memtrack_limit": """
        if [ "$UCX_MEMTRACK_LIMIT" = 512MB ]; then echo ${SPOILT:-SUCCESS}
        else echo ${SPOILT:-reached}; exit 1; fi""",
    "tree/test/mpi/test_memhooks": "",
    "tools/strace": '[ -z "$SPOILT" ] || echo "socket(AF_INET) = 3"; exec "$@"',
    "tools/mpirun": """
        [ "$1" != --version ] || exec echo "mpirun (Open MPI) 4.1.4"
        while [ "${1#/}" = "$1" ]; do shift; done; exec "$@" """,
    **{f"tools/{name}": "" for name in ("mpicc", "armclang", "ip", "ibdev2netdev", "nvidia-smi")},
    "tools/ibv_devinfo": "",
}
GTEST = """
import fnmatch, os, sys
TESTS = "a.b test_memtrack.sanity test_obj_size.size"
TESTS += " malloc_hook_cplusplus.mallopt malloc_hook_cplusplus.mmap_ptrs"
if limit := os.environ.get("WATCHDOG_GTEST_TIMEOUT_"):
    print("limit", limit, "sleep", os.environ["WATCHDOG_GTEST_SLEEP_TIME_"])
    sys.exit(os.environ.get("SPOILT", "Connection timed out - abort testing"))
wanted = [word.partition("=")[2] for word in sys.argv if word.startswith("--gtest_filter=")]
patterns = (wanted or ["*"])[-1].split(":")
chosen = [one for one in TESTS.split() if any(fnmatch.fnmatch(one, glob) for glob in patterns)]
if "--gtest_list_tests" in sys.argv:
    print(*(one.replace(".", ".\\n  ") for one in chosen), sep="\\n")
    sys.exit()
for one in chosen:
    print(f"[ RUN      ] {one}\\n[       OK ] {one} (0 ms)")
print(f"[==========] {len(chosen)} tests from 1 test suite ran.")
print(f"[  PASSED  ] {len(chosen)} tests.")
"""
IO_DEMO = """
import socket, sys, time
address = ("127.0.0.1", int(sys.argv[-1]))
if "127.0.0.1" in sys.argv:
    socket.create_connection(address)
else:
    with socket.create_server(address):
        time.sleep(600)
"""
PROFILING = """
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    const char *profile = getenv("UCX_PROFILE_FILE");
    return profile && fputs("printf calc_pi print_pi", fopen(profile, "w")) < 0;
}
"""


@pytest.fixture
def ucx(ws):
    """Runs a chain of tasks on a stand-in for UCX, and returns the programs' command lines."""
    require("gcc")
    note = 'echo "${0##*/}" "$@" >> "$TALLY"'
    scripts = {name: f"#!/bin/sh\n{note}\n{body}\n" for name, body in PROGRAMS.items()}
    for name, body in (("gtest/gtest", GTEST), ("apps/iodemo/io_demo", IO_DEMO)):
        scripts[f"tree/test/{name}"] = f"#!{sys.executable} -SI{body}"
    write_all(ws.path, scripts, 0o755)
    files = {
        "tree/Makefile": f"abs_top_srcdir = {ws.path}/source\ninstallcheck: ;\n",
        "tree/src/ucm/.libs/libucm.so": "",
        "source/test/apps/profiling/ucx_profiling.c": PROFILING,
        "prefix/lib/libucs.a": "!<arch>\n",
        "prefix/lib/ucx/libuct_cma.so.0": "",
        "fabci.toml": '[ucx]\nprefix = "prefix"\ntree = "tree"\nvalgrind = false\n',
    }
    write_all(ws.path, files)
    tally = ws.tmp / "tally"
    ws.env |= {"PATH": f"{ws.path}/tools:{ws.env['PATH']}", "TALLY": str(tally)}

    def run(*words, **options):
        ws.run(*words, **options)
        return tally.read_text().splitlines()

    return run


def having(outcome, ws):
    """The names of such cases, by their suite."""
    found = {
        name.partition("(")[0]: sorted(c["name"] for c in one["cases"] if c["outcome"] == outcome)
        for name, one in ws.suites().items()
    }
    return {name.removeprefix("ucx."): cases for name, cases in found.items() if cases}


def test_the_small_programs(ws, ucx):
    tasks = "run-ucx-info build-ucx-profiling test-profiling test-ucs-load test-ucs-dlopen"
    tasks += " test-ucp-dlopen test-init-mt test-memtrack-limit test-malloc-hook run-io-demo"
    ran = ucx(*(f"ucx.{name}" for name in tasks.split()))
    traced = ["compile ucx_profiling", "loading libucs opens no socket"]
    assert having("passed", ws) == {
        "ucx-info": ["ucx_info"],
        "profiling-example": ["compile ucx_profiling"],
        "profiling": ["compile ucx_profiling", "read it", "record a profile"],
        **({"ucs-load": traced} if may_ptrace(Machine()) else {}),
        "ucs-dlopen": ["test_dlopen_cfg_print", "test_ucs_dlopen"],
        "ucp-dlopen": [
            "dlopen of UCP loads CMA",
            "modules by ucp_config_modify",
            "modules by variable",
        ],
        "init-mt": sorted(f"test_init_mt[{number}]" for number in range(1, 11)),
        "memtrack-limit": ["test_memtrack_limit[412MB]", "test_memtrack_limit[512MB]"],
        "malloc-hook": ["test_tcmalloc"],
        "io-demo": ["io_demo[loopback host]"],
    }
    assert "ucx_info -s -f -c -v -y -d -b -p -w -e -uart -m 20M -T -M" in ran
    assert "test_ucp_config -c UCX_MODULES=^ib,rdmacm" in ran and ran.count("test_init_mt") == 10


def test_the_runs_of_gtest(ws, ucx):
    tasks = ("test-memtrack", "run-gtest-release", "run-gtest-default", "run-gtest-armclang")
    times = ("--watchdog-timeout", "7", "--sleep-time", "2m")
    ucx(*(f"ucx.{name}" for name in tasks), "ucx.run-gtest-watchdog-test", *times, "--out", "dog")
    hooks = ["malloc_hook_cplusplus.mallopt", "malloc_hook_cplusplus.mmap_ptrs"]
    runs = {
        "watchdog": ["watchdog"],
        "gtest": ["a.b", *hooks, "test_memtrack.sanity", "test_obj_size.size"],
        "gtest-mallopt": hooks[:1],
        "gtest-mmap-ptrs": hooks[1:],
    }
    assert having("passed", ws) == {
        "memtrack": ["test_memtrack.sanity"],
        "gtest-release": ["test_obj_size.size"],
        **runs,
        **{f"armclang-{name}": cases for name, cases in runs.items()},
    }
    (output,) = ws.cases(out="dog")["watchdog"]["outputs"]
    assert "limit 7 sleep 120" in (ws.path / "dog" / output["log"]).read_text()


def test_the_memory_hooks_under_mpi(ws, ucx):
    only = ("--only", "installcheck|memhooks")
    ran = ucx("ucx.test-malloc-hooks-mpi", "run-mpi-tests", "--project", "ucx", *only)
    passed = having("passed", ws)
    assert len(passed["memhooks"]) == 10 and passed["mpi"] == ["installcheck", *passed["memhooks"]]
    counts = Counter(line for line in ran if line.startswith("test_memhooks"))
    assert len(counts) == 8 and counts["test_memhooks -t malloc_hooks -m bistro"] == 4


def test_a_program_that_ends_well_fails_by_what_it_prints(ws, ucx):
    only = "read it|socket|CMA|modify|memtrack_limit|^watchdog"
    ucx("ucx.run-tests", "--only", only, env={"SPOILT": "spoilt"}, code=1)
    assert having("failed", ws) == {
        "profiling": ["read it"],
        **({"ucs-load": ["loading libucs opens no socket"]} if may_ptrace(Machine()) else {}),
        "ucp-dlopen": ["dlopen of UCP loads CMA", "modules by ucp_config_modify"],
        "memtrack-limit": ["test_memtrack_limit[412MB]", "test_memtrack_limit[512MB]"],
        "watchdog": ["watchdog"],
    }


ON_THE_NODE = """
import pathlib
from fabci.execution.machine import view

class Node(view.Machine):
    def __init__(self):
        super().__init__(pathlib.Path("node").absolute())

view.Machine = Node
from fabci.tasks import namespace
"""
SCRIPT = """
inv machine.get-rdma-device-ip-addr
eval "$(inv machine.try-load-cuda-env)"
echo $have_cuda $have_gdrcopy $have_peer_memory $num_gpus $CUDA $GDR
eval "$(inv machine.unload-cuda-env)"
echo ${CUDA-unset} ${GDR-unset}
"""


@pytest.mark.parametrize("in_a_checkout", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_node_with_gpus_and_an_rdma_device(ws, in_a_checkout):
    require("modulecmd")
    modules = {"dev/cuda11.4": "CUDA cuda", "dev/gdrcopy2.3_cuda11.4": "GDR gdr"}
    if in_a_checkout:
        modules = {"dev/cuda11.4": "CUDA old", "cuda/99": "CUDA cuda", "gdr/99": "GDR gdr"}
        tree(ws.path)
    write_all(ws.path / "modules", {n: f"#%Module\nsetenv {one}\n" for n, one in modules.items()})
    ws.write("tasks.py", ON_THE_NODE)
    env = {**ws.env, "MODULEPATH": str(ws.path / "modules"), "HOME": str(ws.path)}
    env["PATH"] = f"{BIN}:{cluster_node(ws.path / 'node')}"
    said = subprocess.check_output(["sh", "-ec", SCRIPT], env=env, cwd=ws.path, text=True)
    assert said.splitlines() == ["203.0.113.7", "yes yes yes 3 cuda gdr", "unset unset"]
