import pytest

from tests.lab.logs import problem, read, verdicts
from tests.lab.samples import FABTESTS_SHORT, OSU, TRACE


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
