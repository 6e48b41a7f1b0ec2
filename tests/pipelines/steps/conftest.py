import os
from types import SimpleNamespace

import pytest

from fabci.model.results import Case, Outcome, Suite
from fabci.reports.directory import OutputDirectory
from fabci.runtime.execute import execute
from fabci.tasks import namespace
from tests.lab.changes import project


@pytest.fixture
def step(ws, monkeypatch, capfd):
    """Runs a task in this process, which spares each test the start of Python."""
    for name in ("FABCI_CACHE", "FABCI_STATE", "LAB_WORKSPACE", "no_proxy"):
        monkeypatch.setenv(name, ws.env[name])
    monkeypatch.chdir(ws.path)

    def run(name, *words, code=0, env=None, cwd=None):
        task = namespace[name if name in namespace.task_names else f"pipeline.{name}"]
        capfd.readouterr()
        with monkeypatch.context() as inner:
            inner.chdir(cwd or ws.path)
            for variable, value in (env or {}).items():
                inner.setenv(variable, os.fspath(value))
            status = execute(task, task.parse(list(map(str, words)))).code
        out, err = capfd.readouterr()
        assert status == code, out + err
        return SimpleNamespace(lines=out.splitlines(), stderr=err, text=out + err)

    return run


@pytest.fixture
def upstream(tmp_path):
    return project(tmp_path / "upstream")


@pytest.fixture
def report(ws):
    """An output directory with one pass and one failure."""
    out = OutputDirectory(ws.path / "fabci-out")
    cases = [Case("good", Outcome.PASSED), Case("<b>bad</b>", Outcome.FAILED, "größe <script>")]
    out.save(Suite("unit", "here", 1798192800.0, cases))
    return out
