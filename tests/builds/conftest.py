import subprocess
from pathlib import Path

import pytest

from tests.lab.workspace import require


class Builder:
    """Builds the project `hello` in a workspace, and counts how often configure runs."""

    def __init__(self, ws):
        self.ws = ws
        self.tally = ws.tmp / "tally"
        ws.env["TALLY"] = str(self.tally)
        ws.env["FABCI_CONFIG"] = str(
            ws.write(
                "fabci.toml",
                'project = "hello"\n[recipes.hello]\ncreates = ["bin/hello"]\n'
                'modes = { reg = [], dbg = ["CFLAGS=-DLOUD"] }\n',
            )
        )

    def __call__(self, *flags, **options):
        return Path(self.ws.run("build", *flags, **options).stdout.splitlines()[-1])

    def greeting(self, *flags, **options):
        return subprocess.check_output([self(*flags, **options) / "bin/hello"], text=True).strip()

    def count(self):
        return len(self.tally.read_text().splitlines()) if self.tally.exists() else 0


@pytest.fixture
def build(ws):
    require("gcc", "make", "git")
    return Builder(ws)
