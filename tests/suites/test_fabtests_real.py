"""Real libfabric 2.1.0, downloaded, built and tested."""

import os
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.lab.projects import UNOPTIMISED
from tests.lab.stranger import as_stranger
from tests.lab.workspace import require

ONE_UBERTEST = """{
    prov_name: tcp,
    test_type: [ FT_TEST_LATENCY, ],
    class_function: [ FT_FUNC_SEND, ],
    ep_type: [ FI_EP_MSG, ],
    comp_type: [ FT_COMP_QUEUE, ],
    test_class: [ FT_CAP_MSG, ],
    test_flags: [ FT_FLAG_QUICKTEST, ],
},
"""


def test_the_main_job_without_the_variations_of_its_tests(real):
    chosen = ["--filter", r"^(?!.*(multi_ep|rma_bw -e rdm| -[vU]\b))"]
    result = real.run("new-report", "run-fabtests", *chosen, program="inv", fork=False)
    assert Counter(real.outcomes("fabtests").values()) == {"passed": 33, "skipped": 24}
    assert result.stdout.endswith("PASSED: 33 tests passed, 24 skipped; 1 build passed\n")
    assert [real.junit().get(key) for key in ("tests", "failures", "errors")] == ["58", "0", "0"]
    assert "bytes" in real.log(real.cases()["fi_msg_pingpong -I 5"]["outputs"][1])


@pytest.mark.slow
def test_the_main_job(main_job):
    ws, result = main_job
    assert result.returncode == 0, result.text
    assert Counter(ws.outcomes("fabtests").values()) == {"passed": 74, "skipped": 28}
    assert result.stdout.endswith("PASSED: 74 tests passed, 28 skipped; 1 build passed\n")
    assert [ws.junit().get(key) for key in ("tests", "failures", "errors")] == ["103", "0", "0"]
    assert "bytes" in ws.log(ws.cases()["fi_msg_pingpong -I 5"]["outputs"][1])
    assert not ws.leftovers()


@pytest.mark.slow
def test_the_main_job_as_another_user_than_root(real_cache, ws):
    home = ws.path.parent
    shutil.copytree(real_cache / "downloads", ws.cache / "downloads")  # it has no network
    options = {"within": as_stranger(home), "env": {"HOME": home, **UNOPTIMISED}}
    result = ws.run("new-report", "run-fabtests", program="inv", **options)
    assert result.stdout.endswith("PASSED: 74 tests passed, 28 skipped; 1 build passed\n")
    assert (ws.path / "fabci-out/results.json").stat().st_uid != 0


def test_no_test_wrote_into_the_cache(real):
    entry = Path(real.run("build").stdout.strip()).parent
    assert real.only_case()["reason"] == "from the cache"
    sealed = (entry / "entry.json").stat().st_mtime
    assert not [path for path in entry.rglob("*") if path.lstat().st_mtime > sealed]


@pytest.mark.parametrize(
    "flags",
    [
        ["--provider", "udp"],
        ["--provider", "shm"],
        ["--provider", "sockets"],
        ["--provider", "tcp;ofi_rxm"],
        ["--provider", "udp", "--util", "rxd"],
        ["--provider", "shm", "--oob"],
        ["--server-interface", "localhost", "--strict"],
    ],
    ids=" ".join,
)
def test_providers_and_options(real, flags):
    real.run("run-fabtests", "--filter", "^fi_(rdm|cq_test|rdm_tagged_peek)$", *flags)
    assert list(real.outcomes("fabtests").values()) == ["passed"] * 3


@pytest.mark.parametrize("provider", ["tcp", "shm"])
def test_concurrent_runs_do_not_collide_on_fixed_ports_or_names(real, provider):
    flags = [
        "--provider",
        provider,
        "--jobs",
        "2",
        "--filter",
        "^fi_(rdm|rdm -U|.*peek|.*sockets)$",
    ]
    for run in [real.start("run-fabtests", *flags, "--variant", n) for n in range(3)]:
        real.finish(run)
    assert len(real.suites()) == 4


def test_enodata_is_a_skip_and_then_nothing_passed(real):
    real.run("run-fabtests", "--filter", "^fi_dgram$", "--no-default-excludes", code=1)
    assert real.outcomes("fabtests") == {"fi_dgram": "skipped", "(suite)": "failed"}


def test_a_provider_that_the_library_lacks_is_an_error(real):
    prefix = real.run("build").stdout.strip()
    result = real.run("run-fabtests", "--prefix", prefix, "--provider", "psm3", code=1)
    assert "does not offer psm3" in result.stdout


def test_the_hang_on_shm_is_reported_and_can_be_marked_as_known(real):
    regions = set(os.listdir("/dev/shm"))  # noqa: PTH208
    arguments = ["run-fabtests", "--provider", "shm", "--filter", "g00n13s|^fi_rdm$"]
    real.run(*arguments, "--timeout", "3", code=1)
    case = real.cases()["fi_rdm g00n13s"]
    assert case["reason"].startswith("timed out")
    again = subprocess.run(["sh", "-c", case["reproduce"]], cwd=real.path, env=real.env)
    assert again.returncode == 1
    assert real.outcomes("fabtests", "fabci-out-rerun") == {"fi_rdm g00n13s": "failed"}

    known = '[[known_failures]]\ntest = "fi_rdm g00n13s"\nreason = "hangs"\ntimeout = 1'
    real.write("fabci.toml", known)
    real.run(*arguments)
    assert real.cases()["fi_rdm g00n13s"]["outcome"] == "skipped"
    assert set(os.listdir("/dev/shm")) == regions  # noqa: PTH208


def test_the_regression_and_complex_sets(real):
    config = real.write("one.test", ONE_UBERTEST)
    real.run("run-fabtests", "--suite", "regression,complex", "--complex-config", config)
    assert real.outcomes("fabtests") == {"sighandler_test": "passed", "fi_ubertest": "passed"}
    assert real.cases()["fi_ubertest"]["reason"] == "Success 1"


@pytest.mark.slow
def test_the_standard_and_multinode_sets(real):
    flags = ["--suite", "standard,multinode", "--filter", "^fi_msg_bw$|-x msg", "--timeout", "10m"]
    real.run("run-fabtests", *flags)
    assert real.outcomes("fabtests") == {"fi_msg_bw": "passed", "fi_multinode -x msg": "passed"}


@pytest.mark.slow
def test_clang_with_loadable_providers_through_nox(real):
    require("clang")
    real.env |= UNOPTIMISED
    real.run("-s", "fabtests(clang-dl-tcp)", "--", "--filter", "^fi_(msg|rdm)$", program="nox")
    prefix = Path(real.suites()["fabtests(clang-dl-tcp)"]["properties"]["prefix"])
    assert b"clang version" in (prefix / "lib/libfabric/libtcp-fi.so").read_bytes()


@pytest.mark.slow
def test_a_provider_that_cannot_be_built_here_fails_the_build(real):
    real.run("build", "--enable", "cxi", code=1)
    assert "configure: error" in real.only_case()["reason"]
