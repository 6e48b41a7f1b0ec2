"""The shipped AWS pipelines, on moto's instances mapped onto lab hosts."""

import contextlib
import json
import re
import signal
from pathlib import Path

import pytest

from fabci.lab.ssh import user
from tests.lab.hosts import lab
from tests.lab.installer import Site, toml, write
from tests.lab.instances import map_instances
from tests.lab.workspace import eventually, require

# OSU's source is not to be had offline. This exchanges a message, and prints a table like its own.
OSU = r"""#include <mpi.h>
#include <stdio.h>
int main(int argc, char **argv) {
    int rank, sent = 1, got;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    double began = MPI_Wtime();
    MPI_Sendrecv(&sent, 1, MPI_INT, !rank, 0, &got, 1, MPI_INT, !rank, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    if (!rank)
        printf("# OSU MPI Latency Test v7.0\n# Size    Latency (us)\n4    %.2f\n",
               (MPI_Wtime() - began) * 1e6);
    return MPI_Finalize();
}
"""


@contextlib.contextmanager
def mapped(ws, aws, site, tmp_path):
    with lab(tmp_path, 2, *site.lab_flags) as hosts:
        map_instances(ws, aws, hosts)
        yield hosts


def configure(ws, site, more=None, **install):
    image = {"os": "alinux2", "user": user()}
    tables = {"install": site.settings(**install), "ec2.images.alinux": image}
    tables["ec2.images.al2023"] = image | {"os": "al2023"}
    ws.write("fabci.toml", toml(tables | (more or {})))


@pytest.fixture
def small(ws, aws, tmp_path):
    site = Site(tmp_path / "site")
    site.miniature_libfabric()
    configure(ws, site)
    with mapped(ws, aws, site, tmp_path):
        yield site


def jobs(ws, use, **env):
    shown = ws.run("run-pipeline", "--use", use, "--dry-run", env=env).stdout
    return re.findall(r"(?m)^# (\S+)$", shown)


def test_the_scripts_variables_choose_the_jobs(ws):
    ompi, impi = (
        [f"{mpi}({suite})" for suite in ("ring", "osu-short")] for mpi in ("ompi", "impi")
    )
    assert jobs(ws, "aws-multi-node") == ["fabtests", *ompi, *impi]
    assert jobs(ws, "aws-single-node", BUILD_GDR="1", RUN_IMPI_TESTS="0") == [
        "fabtests",
        *ompi,
        "nccl",
    ]
    assert jobs(ws, "aws-multi-node", TEST_SKIP_KMOD="1", ami_arch="aarch64") == ompi
    assert "fabtests" in jobs(ws, "aws-multi-node", TEST_SKIP_KMOD="1", PROVIDER="efa")


@pytest.mark.slow
def test_a_nox_cell_launches_installs_tests_and_tears_down(ws, aws, small):
    listed = json.loads(ws.run("-l", "--json", "-t", "ec2", program="nox").stdout)
    assert len(listed) == 24
    unasked = ["-j", 2, "-k", "alinux and tcp", "--", "--out", "ec2-user"]
    said = ws.run(*unasked, program="nox", code=1).text  # as no other cell has passed
    assert "only for a selection that says ec2" in said and not aws.calls
    cell = "ec2(alinux-x86_64-tcp)"
    env = {"ENABLE_PLACEMENT_GROUP": "1", "TARGET_BRANCH": "v2.1.x"}
    ws.run("-s", cell, "--", "--job", "fabtests", program="nox", env=env)
    assert aws.sent("RunInstances")[0].parameters["MinCount"] == "2"
    suites = {name.removeprefix(f"{cell}/"): suite for name, suite in ws.suites().items()}
    assert [name.partition("(")[0] for name in suites] == [
        *("ec2", "ssh", "install", "pipeline", "fabtests/fabtests", "ec2-teardown")
    ]
    addresses = [case["reason"] for case in suites["ec2"]["cases"]]
    (tests,) = (suite for name, suite in suites.items() if name.startswith("fabtests/"))
    assert tests["properties"]["hosts"] == addresses[0]  # a unit test needs only one
    assert all(ws.log(*case["outputs"]) is not None for case in tests["cases"])


def test_instances_are_ordinary_hosts_for_separate_calls(ws, aws, small):
    ws.run("create-instance", "--nodes", 2, "--out", "o")
    ws.run("test-ssh", "--out", "o")
    pair = ("--server", "sleep 600", "--client", "false", "--ready", "delay:0.01")
    ws.run("run-client-server-app", *pair, "--out", "o", code=1)
    (case,) = ws.cases("client-server", "o").values()
    addresses = ws.run("ec2.get-instance-ip", "--out", "o").stdout.split()
    assert [one["role"].split()[-1] for one in case["outputs"]] == addresses
    assert "FABCI_EC2_FLEET=" in case["reproduce"]
    ws.run("on-exit", "--out", "o", code=1)


@pytest.mark.slow
def test_a_failed_installation_runs_no_job_and_can_be_run_again(ws, aws, small):
    good = (ws.path / "fabci.toml").read_text()
    # A site's own `after` replaces the shipped one, and `on-exit` runs all the same.
    configure(ws, small, {"pipeline": {"after": []}}, installer_url="file:///missing")
    ws.run(
        "run-pipeline", "--use", "aws-single-node", "--job", "fabtests", env={"NODES": "2"}, code=65
    )
    assert aws.sent("RunInstances")[0].parameters["MinCount"] == "1" and not aws.left()
    assert "`ec2.install` ended with exit 65" in ws.cases("pipeline")["(suite)"]["reason"]
    ws.write("fabci.toml", good)
    ws.run("rerun-failed")
    assert ws.outcomes("fabtests/") == {"fi_unit": "passed"}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_pipeline_that_is_ended_leaves_no_instance(ws, aws, small, number):
    configure(ws, small, installer_url=small.installer("slow", f"touch {ws.path}/up; sleep 600"))
    process = ws.start("run-pipeline", "--use", "aws-multi-node")
    eventually((ws.path / "up").exists)
    process.send_signal(number)
    ws.finish(process, code=143 if number == signal.SIGTERM else -9)
    assert not aws.left()
    eventually(lambda: not ws.leftovers())


@pytest.mark.slow
def test_the_multi_node_pipeline_on_real_libfabric(ws, aws, real_cache, intel_mpi_home, tmp_path):
    require("mpirun", "mpicc")
    ws.env["FABCI_CACHE"] = str(real_cache)
    prefix = Path(ws.run("build", "--out", "built").stdout.splitlines()[-1])
    site = Site(tmp_path / "site")
    site.real_libfabric(real_cache)
    link = f'for last; do :; done; mkdir -p "$last/mpi"; ln -s {intel_mpi_home} "$last/mpi/latest"'
    programs = "osu_latency osu_bw osu_mbw_mr"
    write(site.base / "osu/osu.c", OSU)
    write(site.base / "osu/Makefile", f"{programs}: ; $(CC) osu.c -o $@\n")
    osu = {
        "recipes.osu": {"system": "make", "source": site.base / "osu", "make": [programs]},
        "recipes.osu.copy": {'"libexec/osu-micro-benchmarks/mpi/pt2pt"': ["osu_*"]},
    }
    intel = write(site.base / "real-intel.sh", link).as_uri()
    configure(ws, site, osu, impi_url=intel)
    env = {"LIBFABRIC_INSTALL_PATH": str(prefix), "ENABLE_PLACEMENT_GROUP": "1", "PROVIDER": "tcp"}
    with mapped(ws, aws, site, tmp_path):
        ws.run("run-pipeline", "--use", "aws-multi-node", env=env)
    assert list(ws.outcomes("pipeline").values()) == ["passed"] * 5
    assert list(ws.outcomes("fabtests/").values()).count("passed") == 74
    assert ws.outcomes("ec2-teardown") == {"instances": "passed", "placement group": "passed"}
