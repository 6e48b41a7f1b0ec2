"""A user's own Invoke tasks, beside fabci's in one tasks.py."""

import pytest

from tests.lab.projects import stand_in_libfabric

TASKS = """
from invoke import Exit, task
from fabci import tasks as fabci


@task
def mine(c, code="0"):
    print("my own task ran")
    raise Exit(code=int(code))


fabci.namespace.add_task(mine)
namespace = fabci.namespace
"""


@pytest.fixture(autouse=True)
def _tasks(ws):
    ws.write("tasks.py", TASKS)


@pytest.mark.parametrize("code", [0, 3])
def test_as_a_job_it_decides_the_exit_status(ws, code):
    ws.write("fabci.toml", f'[[job]]\nname = "own"\ntask = "mine --code {code}"\n')
    ws.run("run-pipeline", program="inv", code=min(code, 1))
    ws.run("exit-status", code=min(code, 1))
    case = ws.cases("pipeline")["own"]
    assert "my own task ran" in ws.log(case["outputs"][0])


@pytest.mark.parametrize("code", [0, 3])
def test_as_a_step_it_decides_the_exit_status(ws, code):
    settings = (
        f'[[pipeline.after]]\ntask = "mine --code {code}"\n[[job]]\nname = "a"\nrun = "true"\n'
    )
    ws.write("fabci.toml", settings)
    assert "my own task ran" in ws.run("run-pipeline", program="inv", code=min(code, 1)).text
    ws.run("exit-status", code=min(code, 1))


def test_a_misspelt_one_is_refused_before_anything_runs(ws):
    ws.write("fabci.toml", '[[job]]\nname = "own"\ntask = "mnie"\n')
    assert '"mine"' in ws.run("run-pipeline", program="inv", code=2).stderr


def test_fabcis_tasks_return_their_results(ws):
    calls = f"""
@task
def both(c):
    prefix = fabci.build(c, source="{stand_in_libfabric(ws)}")
    result = fabci.run_loopback_app(c, command=f"test -d {{prefix}}/bin")
    print("got", prefix.is_dir(), result.verdict, result.failed, [1 for _ in result.cases])

namespace.add_task(both)
"""
    ws.write("tasks.py", TASKS + calls)
    assert "got True passed 0 [1]" in ws.run("both", program="inv").stdout
