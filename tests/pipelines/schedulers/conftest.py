import os
import shlex

import pytest

_SLURM = ("sbatch", "scontrol", "squeue", "scancel", "sacct")
_PBS = ("qsub", "qrls", "qstat", "qdel", "qselect")


class StandIns:
    """Shell scripts in place of every scheduler command. `$D` is a directory that they share."""

    def __init__(self, path):
        self.path = path
        path.mkdir()
        (path / "calls").touch()
        for name in (*_SLURM, *_PBS):
            self.define(name, "")

    def define(self, name, body):
        log = f'line=$(printf "%s\\037" {name} "$@"); printf "%s\\n" "$line" >>"$D/calls"'
        draft = self.path / "draft"
        draft.write_text(f"#!/bin/sh\nD={shlex.quote(str(self.path))}\n{log}\n{body}\n")
        draft.chmod(0o700)
        draft.replace(self.path / name)

    @staticmethod
    def reply(out="", err="", code=0):
        return f"printf %s {shlex.quote(out)}; printf %s {shlex.quote(err)} >&2; exit {code}"

    def calls(self, *names):
        """The argument lists so far, of these commands or of all."""
        lines = (self.path / "calls").read_text().splitlines()
        found = [line.split("\037")[:-1] for line in lines]
        return [argv for argv in found if not names or argv[0] in names]

    def forget(self):
        (self.path / "calls").write_text("")


@pytest.fixture
def tools(tmp_path, ws, monkeypatch):
    """On the PATH of the test and of its workspace."""
    stand_ins = StandIns(tmp_path / "tools")
    ws.env["PATH"] = f"{stand_ins.path}:{os.environ['PATH']}"
    monkeypatch.setenv("PATH", ws.env["PATH"])
    return stand_ins
