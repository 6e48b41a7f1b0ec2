import json
import os
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from invoke import Context, Exit

from fabci.tasks import namespace

SAMPLES = Path(__file__).with_name("samples")


@pytest.fixture
def restore(ws):
    """Puts the sample project into the workspace, and gives a function that adds a sample."""
    shutil.copytree(SAMPLES / "project", ws.path, dirs_exist_ok=True)
    ws.env["SAMPLE_PROJECT"] = str(ws.path)

    def restore_sample(sample, **placeholders):
        placeholders = {
            "ROOT": ws.path.parent,
            "VENV": sys.prefix,
            "PATH": ws.env["PATH"],
            "HOST": socket.gethostname(),
            "BOOT": Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            "PID_NAMESPACE": Path("/proc/self/ns/pid").readlink(),
            "EXPIRES": time.time() + 3600,
            **placeholders,
        }
        for name, (modified, text) in json.loads((SAMPLES / f"{sample}.json").read_text()).items():
            for placeholder, value in placeholders.items():
                text = text.replace(f"@{placeholder}@", str(value))
            path = ws.path.parent / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
            os.utime(path, (modified, modified))

    return restore_sample


@pytest.fixture
def call(ws, capfd, monkeypatch):
    """Calls a task in the workspace through the Python interface, which is quicker than `ws.run`.

    It checks the exit code, and returns what the task printed.
    """

    def call_task(task, /, *, code=0, **flags):
        capfd.readouterr()
        with monkeypatch.context() as patch:
            patch.chdir(ws.path)
            patch.setattr(tempfile, "tempdir", str(ws.tmp))
            for variable in os.environ.keys() - ws.env.keys():
                patch.delenv(variable)
            for variable, value in ws.env.items():
                patch.setenv(variable, value)
            try:
                namespace[task](Context(), **flags)
                actual = 0
            except Exit as failure:
                actual = failure.code
        stdout, stderr = capfd.readouterr()
        assert actual == code, stdout + stderr
        return SimpleNamespace(stdout=stdout, text=stdout + stderr)

    return call_task
