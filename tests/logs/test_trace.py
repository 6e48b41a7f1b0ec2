import pytest

from tests.lab.logs import problem, read, verdicts
from tests.lab.samples import FABTESTS_PASSING, FABTESTS_SHORT, JUNIT, OSU, TRACE


def test_one_case_per_command_with_its_output():
    cases = read(TRACE)
    assert [c.name for c in cases] == ["cd /tmp", "nproc", "echo 'a: \"b\" <c>'", "cd /tmp #2"]
    assert cases[2].outputs[0].excerpt == 'a: "b" <c>'


@pytest.mark.parametrize(
    ("ending", "reason"),
    [
        ("+ exit 3\n", "exit 3"),
        ("+ ./configure\nbuild.sh: line 4: ./configure: No such file or directory\n", "No such"),
        ("+ make\nmake: *** [Makefile:9: all] Error 2\n", "Error 2"),
    ],
)
def test_a_script_that_ends_badly_fails(ending, reason):
    assert reason in problem(TRACE + ending)
    assert not problem(TRACE + ending.replace("exit 3", "true") + "+ exit 0\n")


def test_an_mpi_log_needs_its_marker_in_the_output():
    log = "+ mpirun -n 2 ./ring_c\nProcess 0 exiting\n+ grep 'Test Passed' out\n"
    assert '"Test Passed" is missing' in problem(log)
    assert not problem(log + "Test Passed\n")
    assert not problem(log, marker="")
    assert not problem("+ which mpirun\n/usr/bin/mpirun\n+ MPIRUN=/usr/bin/mpirun\n")


def test_an_mpi_log_gives_its_commands_and_its_tables():
    log = f"+ mpirun osu_bcast\n{OSU}+ echo done\nTest Passed\n"
    assert len(verdicts(log, marker="Test Passed")) == 3


def test_a_bad_exit_code_counts_where_the_log_shows_no_failure():
    assert "exit 139" in problem(OSU, status=139)
    assert "exit 2" in problem(OSU + "+ exit 2\n")
    assert verdicts(FABTESTS_SHORT, status=1) == verdicts(FABTESTS_SHORT)


@pytest.mark.parametrize("before", [TRACE, FABTESTS_PASSING, OSU])
def test_a_trap_does_not_hide_the_exit_before_it(before):
    trap = "+ tidy\n+ rm -v a\n" + "removed 'a'\n" * 3000
    assert "exit 4" in problem(before + "+ exit 4\n" + trap)
    assert not problem(before + "++ exit 4\n+ answer=\n" + trap)
    assert not problem(before + "+ exit 4\n+ true\n" + trap)


def test_an_exit_counts_whichever_format_is_asked_for():
    assert "exit 4" in problem("+ exit 4\n+ tidy\n", format="trace")
    passing = JUNIT.replace("failure", "system-err")
    assert "exit 4" in problem(passing + "+ exit 4\n+ tidy\n", format="junit")


@pytest.mark.parametrize("fatal", ["make: *** [all] Error 1", "go.sh: line 2: ./t: not found"])
def test_a_fatal_last_command_after_results_counts_unless_failed_tests_explain_it(fatal):
    ending = f"+ ./last\n{fatal}\n"
    assert fatal in problem(FABTESTS_PASSING + ending)
    assert not problem(FABTESTS_PASSING + ending + "+ date\n")
    assert (fatal in problem(FABTESTS_SHORT + ending)) == ("not found" in fatal)


def test_a_bullet_is_no_trace_and_one_command_is():
    assert "unrecognised" in problem("It broke.\n+ ask the owner of this job\n")
    assert not problem("+ make check\n") and not problem("+ echo this is the end\n")
