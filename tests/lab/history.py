"""Made-up results, put through the real tasks in this process."""

import contextlib
import itertools
import sqlite3
import time

import pytest

from fabci.model.results import Case, Outcome, Suite
from fabci.results.migration import with_not_run_reason
from fabci.runtime.execute import execute
from fabci.tasks import namespace
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import OUT

_TICKS = itertools.count()


def case(name, outcome="passed", reason="", **more):
    reason = reason or ("" if outcome == "passed" else "why")
    return with_not_run_reason(Case(name, Outcome(outcome), reason, **more))


def suite(name, *cases, days_ago=0, kind="tests", **properties):
    """A case may be just its name. Each suite starts later than the one before."""
    cases = [case(one) if isinstance(one, str) else one for one in cases]
    started = time.time() - days_ago * 86400 + next(_TICKS) * 1e-5
    return Suite(name, "node", started, cases, properties, kind)


class Desk:
    def __init__(self, ws, monkeypatch, capsys):
        self.ws, self.file, self._capsys = ws, ws.state / "history.sqlite", capsys
        monkeypatch.chdir(ws.path)
        for name in ("FABCI_STATE", "FABCI_CACHE"):
            monkeypatch.setenv(name, ws.env[name])

    def report(self, *suites, out="fabci-out", branch=None, **env):
        """A task with these results, in a fresh report."""

        @fabci_task(OUT)
        def produce(call):
            call.context.report.out.reset()
            call.context.report.out.save(*suites)
            call.context.report.suites += suites

        env |= {"FABCI_HISTORY_BRANCH": branch} if branch else {}
        return self._call(produce, {"out": out}, env)[1]

    def main(self, *suites, **env):
        return self.report(*suites, out="before", branch="main", **env)

    def run(self, name, *words, code=0, **env):
        ended, text = self._call(namespace[name], namespace[name].parse(words), env)
        assert ended == code, text
        return text

    def findings(self, *words, code=0):
        """By name, the kind of each finding that is a change."""
        self.run("compare", *words, code=code)
        kinds = {n: one["reason"].partition(":")[0] for n, one in self.ws.cases("compare").items()}
        return {name: kind for name, kind in kinds.items() if kind != "no change"}

    def sql(self, text):
        with contextlib.closing(sqlite3.connect(self.file)) as db, db:
            return db.execute(text).fetchall()

    def _call(self, task, flags, env):
        with pytest.MonkeyPatch.context() as patch:
            for name, value in env.items():
                patch.setenv(name, str(value))
            code = execute(task, flags).code
        return code, "".join(self._capsys.readouterr())


@pytest.fixture
def desk(ws, monkeypatch, capsys):
    return Desk(ws, monkeypatch, capsys)
