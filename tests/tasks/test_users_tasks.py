"""A user's own Invoke tasks, beside fabci's in one tasks.py."""

import pytest

TASKS = """
from invoke import Exit, task
from fabci.tasks import *
from fabci import tasks as fabci


@task
def mine(c, code="0"):
    print("my own task ran")
    raise Exit(code=int(code))
"""


@pytest.fixture(autouse=True)
def _tasks(ws):
    ws.write("tasks.py", TASKS)


@pytest.mark.parametrize("code", [0, 3])
def test_as_a_job_it_decides_the_exit_status(ws, code):
    ws.write("fabci.toml", f'[pipeline.jobs.own]\ntask = "mine --code {code}"\n')
    ws.run("run-pipeline", program="inv", code=min(code, 1))
    ws.run("exit-status", code=min(code, 1))
    (case,) = ws.cases("own").values()
    assert "my own task ran" in ws.log(case["outputs"][0])


@pytest.mark.parametrize("code", [0, 3])
def test_as_a_step_it_decides_the_exit_status(ws, code):
    settings = f'[pipeline]\nafter = ["mine --code {code}"]\n[pipeline.jobs.a]\nrun = "true"\n'
    ws.write("fabci.toml", settings)
    assert "my own task ran" in ws.run("run-pipeline", program="inv", code=min(code, 1)).text
    ws.run("exit-status", code=min(code, 1))


def test_a_misspelt_one_is_refused_before_anything_runs(ws):
    ws.write("fabci.toml", '[pipeline.jobs.own]\ntask = "mnie"\n')
    assert '"mine"' in ws.run("run-pipeline", program="inv", code=2).stderr


def test_fabcis_tasks_return_their_results(ws):
    from tests.lab.projects import stand_in_libfabric

    calls = f"""
@task
def both(c):
    prefix = fabci.build(c, source="{stand_in_libfabric(ws)}")
    result = fabci.run_loopback_app(c, cmd=f"test -d {{prefix}}/lib")
    print("got", prefix.is_dir(), result.verdict, result.failed, [1 for _ in result.cases])
"""
    ws.write("tasks.py", TASKS + calls)
    assert "got True passed 0 [1]" in ws.run("both", program="inv").stdout
