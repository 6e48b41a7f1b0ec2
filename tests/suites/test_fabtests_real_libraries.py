"""--libfabric and --against, with real libfabric 2.1.0 and conda-forge's 2.6."""

import shlex
import shutil
from pathlib import Path

import pytest

from tests.lab.hosts import lab
from tests.lab.projects import stand_in_fabtests
from tests.lab.workspace import from_conda_forge

SLOW = pytest.mark.slow
THREE = ("--filter", "^fi_(rdm|msg|cq_test)$")
PAIRS = {"fi_msg": "passed", "fi_rdm": "passed"}


@pytest.fixture(scope="module")
def conda(tmp_path_factory):
    """The package has the library alone, without headers, fi_info or fabtests."""
    return from_conda_forge(tmp_path_factory.mktemp("conda") / "ofi26", "libfabric=2.6.0")


@pytest.fixture
def built(real):
    return Path(real.run("build", "--out", real.tmp / "build").stdout.strip())


def outcomes_by_suite(ws):
    suites = {name: suite for name, suite in ws.suites().items() if name.startswith("fabtests")}
    return {n: {case["name"]: case["outcome"] for case in s["cases"]} for n, s in suites.items()}


def versions_in(ws, output):
    """Return the version that libfabric itself logged in a test's process."""
    text = ws.log(output)
    return {version for version in ("201.0", "206.0") if f"tcp ({version})" in text}


@SLOW
def test_only_fabtests_are_built_and_they_run_on_the_installed_library(real, conda):
    flags = ["--libfabric", conda, "--env", "FI_LOG_LEVEL=info", "--build-env", "CFLAGS=-O0"]
    assert "has no include/rdma/fabric.h" in real.run("run-fabtests", *flags, *THREE).stderr
    build, suite = real.suites().values()
    assert build["name"] == "build(fabtests-gcc-reg)"
    assert not [*Path(build["properties"]["prefix"]).rglob("libfabric.so*")]
    assert suite["properties"]["libfabric"] == str(conda / "lib/libfabric.so.1")
    assert real.outcomes("fabtests") == {"fi_cq_test": "passed", **PAIRS}
    for output in real.cases()["fi_rdm"]["outputs"]:
        assert versions_in(real, output) == {"206.0"}


@SLOW
def test_each_side_runs_its_own_version_both_ways(real, conda):
    real.run("run-fabtests", "--against", conda, "--env", "FI_LOG_LEVEL=info", *THREE)
    assert list(outcomes_by_suite(real).values()) == [PAIRS, PAIRS]
    ways = {"as-client)": [{"201.0"}, {"206.0"}], "as-server)": [{"206.0"}, {"201.0"}]}
    for ending, versions in ways.items():
        (suite,) = (suite for name, suite in real.suites().items() if name.endswith(ending))
        assert [versions_in(real, one) for one in suite["cases"][0]["outputs"]] == versions


@SLOW
def test_hosts_get_both_libraries(real, built, conda, tmp_path):
    with lab(tmp_path, 2, "--private", real.cache) as hosts:
        flags = ["--prefix", built, "--against", conda, "--hosts", ",".join(hosts.names)]
        real.run("run-fabtests", *flags, *THREE, env=hosts.env)
    assert list(outcomes_by_suite(real).values()) == [PAIRS, PAIRS]


@pytest.fixture
def copy(real, built):
    """Another prefix with only a library, which differs from the built one in one last byte."""
    (real.path / "copy/lib64").mkdir(parents=True)
    library = (built / "lib/libfabric.so.1").read_bytes()
    (real.path / "copy/lib64/libfabric.so.1").write_bytes(library + b"\0")
    return real.path / "copy"


@pytest.mark.parametrize("variable", ["LD_PRELOAD", "LD_LIBRARY_PATH"])
def test_a_side_that_would_load_another_library_is_an_error(real, built, copy, variable):
    value = built / ("lib/libfabric.so.1" if variable == "LD_PRELOAD" else "lib")
    flags = ["--prefix", built, "--against", copy]
    real.run("run-fabtests", *flags, "--env", f"{variable}={value}", *THREE, code=1)
    case = real.only_case()
    assert f"loads {built}/lib/libfabric.so.1, and not {copy}/lib64/" in case["reason"]


@SLOW
def test_a_failure_is_reproduced_against_its_own_version_only(real, built, copy):
    second = shutil.copytree(copy, real.path / "second")
    flags = ["--prefix", built, "--against", copy, "--against", second, "--client-args=-h"]
    real.run("run-fabtests", *flags, "--filter", "^fi_rdm$", code=1)
    for suite, other in zip(real.suites().values(), (copy, copy, second, second), strict=True):
        words = shlex.split(suite["cases"][0]["reproduce"])
        assert [words[at + 1] for at, word in enumerate(words) if word == "--against"] == [
            str(other)
        ]


def test_programs_that_load_no_libfabric_prove_nothing(real, copy):
    prefix = stand_in_fabtests(real, unit={"fi_script": "true"})
    real.run("run-fabtests", "--prefix", prefix, "--libfabric", copy, code=1)
    assert "fi_script cannot load" in real.only_case()["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--libfabric", "."], "has no libfabric"),
        (["--against", "./gone"], "is not a directory"),
        (["--against", "v2.0.0", "--runner", "upstream"], "needs --runner native"),
        (["--against", "v2.0.0", "--suite", "unit"], "a server and a client"),
        (["--runner-args", "-G"], "add --runner upstream"),
    ],
)
def test_mistakes_are_refused_before_the_build(ws, flags, message):
    assert message in ws.run("run-fabtests", *flags, code=2).stderr
    assert not list(ws.cache.glob("builds/*"))
