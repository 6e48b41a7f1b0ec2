"""What fabci reads from a libfabric tree that is newer than itself, and says of the rest."""

import dataclasses

import pytest

from fabci.builds.providers import ProviderChoice
from fabci.config.loading import Override, load_settings
from fabci.config.providers import Provider
from fabci.config.suites import Fabtests
from fabci.model.errors import UsageError
from fabci.suites.fabtests.commands import FabtestsTestBuilder
from fabci.suites.fabtests.installation import FabtestsInstallation
from fabci.suites.fabtests.lists import Kind, read_test_lists
from fabci.suites.fabtests.pytest_tree import PytestTree
from tests.lab.projects import stand_in_fabtests, stand_in_libfabric

SCRIPT = """
unit_tests=("fi_old")
solo_tests=("fi_solo")
soak_tests=("fi_soak")
prov_tcp_tests=("two_policies" "by_function" "fi_port $PORT")
gpu_cases=("fi_gpu")
function run_nic_affinity_tests {
    local test_names=("first" "second")
}
function prov_tcp_test {
    for test in "${prov_tcp_tests[@]}"; do
        if [[ "$test" == "two_policies" ]]; then
            run_nic_affinity_tests
        elif [[ "$test" == "by_function" ]]; then
            run_others
        else
            cs_test "$test"
        fi
    done
}
if [[ $1 == "quick" ]]; then
    local -r tests="unit solo"
fi
tests=$(echo $1 | sed 's/all/unit,solo,soak,fuzz/g')
case ${ts} in
    solo)
        for test in "${solo_tests[@]}"; do
            unit_test "$test" "0"
        done
    ;;
    soak)
        for test in "${soak_tests[@]}"; do
            soak_test "$test"
        done
    ;;
    fuzz)
        run_fuzzer
    ;;
esac
Options=$(getopt --options v,t:,Z: --longoptions pin-core:,hurry -- "$@")
"""
NEW = ("soak_test", "run_others", "$PORT", "set fuzz", "gpu_cases", "-Z", "--hurry")


def test_the_script_says_how_a_new_list_is_run_and_all_else_is_reported():
    lists = read_test_lists(SCRIPT)
    assert lists.sets["solo"] == {"fi_solo": Kind.SINGLE}
    assert lists.sets["prov_tcp"] == {
        **dict.fromkeys(["nic_affinity_first", "nic_affinity_second"], Kind.NIC_AFFINITY),
        **dict.fromkeys(["by_function", "fi_port $PORT"], Kind.UNKNOWN),
    }
    assert len(lists.not_understood) == len(NEW)
    assert all(word in line for word, line in zip(NEW, lists.not_understood, strict=True))


def test_what_fabci_cannot_run_is_an_error_and_the_report_lists_what_is_new(ws):
    affinity = 'case $* in "--test baseline") echo 2:a ;; "--expected 2:a --test first") ;; *) exit 1 ;; esac'  # noqa: E501
    programs = {"fi_old": "", "fi_solo": "", "fi_nic_affinity_test": affinity}
    prefix = stand_in_fabtests(ws, unit=programs)
    ws.write("ofi/bin/runfabtests.sh", SCRIPT)
    ws.write("ofi/share/fabtests/test_configs/tcp/ktls.exclude", "fi_old\n")
    done = ws.run("run-fabtests", "--prefix", prefix, "--suite", "all,provider", code=1)
    assert ws.outcomes() == {
        **dict.fromkeys(["fi_old", "fi_solo", "nic_affinity_first"], "passed"),
        "nic_affinity_second": "failed",
        **dict.fromkeys(["fi_soak", "fuzz", "by_function", "fi_port $PORT"], "error"),
    }
    (suite,) = ws.suites().values()
    for word in (*NEW, "tcp/ktls.exclude"):
        assert word in suite["properties"]["not_understood"] and word in done.stderr


@pytest.mark.parametrize(
    ("line", "given", "cores"), [("fi_mt -n 16 -g", None, 16), ("fi_mt -n 16", 4, 4)]
)
def test_a_threaded_test_gets_a_core_for_each_thread(tmp_path, line, given, cores):
    options = Fabtests(cores_per_side=given)
    builder = FabtestsTestBuilder(FabtestsInstallation(tmp_path), Provider("tcp"), options, None)
    assert builder.make("threaded", line, Kind.PAIR).cores_per_side == cores
    assert builder.make("short", line, Kind.PAIR).cores_per_side == (given or 1)


def test_files_that_are_not_installed_come_from_the_source_or_are_missed_aloud(ws):
    exclude = ws.write("source/fabtests/test_configs/sm2/sm2.exclude", "")
    config = ws.write("source/fabtests/test_configs/sm2/all.test", "")
    foreign, sm2 = FabtestsInstallation(ws.path / "ofi"), Provider("sm2")
    built = dataclasses.replace(foreign, source=ws.path / "source")
    assert built.exclude_file(sm2, None) == exclude and not [*built.not_understood(sm2)]
    assert [built.complex_config(sm2, "all")] == built.configs_not_installed(sm2) == [config]
    assert ["sm2.exclude" in line for line in foreign.not_understood(sm2)] == [True]


@pytest.fixture
def suite(ws):
    ws.write("ofi/bin/runfabtests.py", 'add_argument("-t", dest="t")\nadd_argument("-x", "--new")')
    directory = "ofi/share/fabtests/pytest"
    ws.write(f"{directory}/pytest.ini", "[pytest]\nmarkers =\n  unit: a\n  soak: b\njunit = c\n")
    options = "# a: b\ncore_list:\n  longform: --pin-core\nbe_quick:\n  type: int\n"
    ws.write(f"{directory}/options.yaml", options)
    ws.write(f"{directory}/default/test_a.py", "@pytest.mark.undeclared\n")
    return PytestTree(ws.path / "ofi")


def test_new_markers_and_options_are_accepted_and_reported(suite):
    suite.check_sets(["quick", "(soak or unit(size=1)) and not undeclared"])
    new = zip(("soak", "--new", "--be-quick"), suite.not_understood(), strict=True)
    assert all(word in line for word, line in new)


@pytest.mark.parametrize(
    ("expression", "message"), [("not saok", 'Did you mean "soak"'), ("quick or soak", "no marker")]
)
def test_an_expression_takes_only_the_suites_markers(suite, expression, message):
    with pytest.raises(UsageError, match=message):
        suite.check_sets([expression])


@pytest.fixture
def source(ws):
    ws.write("ofi/configure", "ac_user_opts='\nenable_tcp\nwith_build_id\n'\n")
    ws.write("ofi/fabtests/configure", "ac_user_opts='\nenable_gda\n'\n")
    setups = "".join(f"FI_PROVIDER_SETUP([{name}])\n" for name in ("tcp", "monitor", "warp"))
    return ws.write("ofi/configure.ac", setups).parent


def test_a_new_provider_can_be_named_and_a_misspelt_one_cannot(source):
    def load(**flags):
        given = [Override(key.replace("_", "."), value, "a flag") for key, value in flags.items()]
        return load_settings("/dev/null", given, environ={})

    assert load(source=str(source), provider="warp", build_enable="monitor").provider == "warp"
    assert load(ref="main", build_enable="warp").extra_providers == ["warp"]
    for flags in ({"source": str(source), "provider": "quux"}, {"ref": "main", "provider": "tpc"}):
        with pytest.raises(UsageError, match="unknown provider"):
            load(**flags)
    with pytest.raises(UsageError, match='Did you mean "warp"'):
        ProviderChoice(["tcp"], ["efa", "wrap"], False, []).check_source(source)


def test_a_build_checks_its_providers_and_reports_a_new_one_from_the_cache_too(ws):
    tree = stand_in_libfabric(ws)
    ws.write("libfabric/configure.ac", "FI_PROVIDER_SETUP([warp])\n")
    for out in ("built", "reused"):
        assert "the provider warp" in ws.run("build", "--source", tree, "--out", out).stderr
        (suite,) = ws.suites(out).values()
        assert "the provider warp" in suite["properties"]["not_understood"]
    assert '"monitor"' in ws.run("build", "--source", tree, "--enable", "monitor", code=2).text


def test_a_new_provider_and_an_ignored_option_are_reported(source):
    flags = ["--disable-tcp", "--with-build-id=1", "CFLAGS=-g", "--with-gone", "--enable-gda"]
    found = ProviderChoice(["tcp"], [], False, flags).not_understood(source)
    new = ("provider warp", "--with-gone", "--enable-gda, and ignored it. fabtests'")
    assert all(word in line for word, line in zip(new, found, strict=True))
