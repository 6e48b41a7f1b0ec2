"""A suite or scheduler is shipped by adding one file to the package."""

import json
import shutil
import subprocess
import sys

import pytest

from fabci.config.loading import load_settings
from fabci.model.errors import UsageError
from tests.lab.workspace import ROOT

SCHEDULER = '''
from dataclasses import dataclass
from fabci.pipelines.schedulers.api import Scheduler, scheduler

@dataclass
class Options:
    queue: str = ""
    """The queue of every job."""
    slots: int = 1

@scheduler("lsf", options=Options)
class Lsf(Scheduler):
    submit = poll = cancel = None

    def describe(self, submission):
        return f"bsub -q {self.options.queue} -n {self.options.slots}"
'''
SUITE = '''
from dataclasses import dataclass
from fabci.suites.registry import suite

@dataclass
class Options:
    word: str = "hello"

@suite("greet", options=Options)
def greet(context, options):
    """Greet."""
    from fabci.suites.api import Command, Program

    yield Program("echo", Command(["echo", options.word]))
'''


def test_one_new_file_ships_a_scheduler_or_a_suite_with_its_table(ws, tmp_path):
    package = shutil.copytree(ROOT / "ci/fabci", tmp_path / "copy/fabci")
    (package / "pipelines/schedulers/lsf.py").write_text(SCHEDULER)
    (package / "suites/shipped/greet.py").write_text(SUITE)
    ws.write("fabci.toml", 'lsf.queue = "short"\ngreet.word = "hi"\njob = [{name="a", run="true"}]')
    env = {"PYTHONPATH": str(package.parent), "FABCI_LSF_SLOTS": "4"}
    tasks = ["run-pipeline", "--scheduler", "lsf", "--dry-run", "run-greet", "--dry-run", "schema"]
    shown, _, schema = ws.run(*tasks, env=env, fork=False).stdout.partition("\n{\n")
    assert "bsub -q short -n 4" in shown and "echo hi" in shown
    tables = json.loads("{" + schema)["definitions"]
    assert tables["lsf_options"]["properties"]["queue"]["description"] == "The queue of every job."
    assert "greet_options" in tables


def test_only_the_scheduler_whose_table_is_used_is_imported(tmp_path):
    (tmp_path / "fabci.toml").write_text('slurm.options = "-A x"')
    code = (
        "import sys; from fabci.config.loading import load_settings;"
        "print(load_settings().slurm.options, 'fabci.pipelines.schedulers.pbs' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"['-A', 'x'] False\n"


@pytest.mark.parametrize(
    ("text", "env", "hint"),
    [
        ("[slrum]", {}, 'Did you mean "slurm"'),
        ("node_cores = 4", {}, r"under \[pbs\]"),
        ("", {"FABCI_SLURN_PARTITION": "a"}, 'Did you mean "FABCI_SLURM_PARTITION"'),
    ],
)
def test_a_misspelt_shipped_table_is_suggested(tmp_path, text, env, hint):
    (tmp_path / "fabci.toml").write_text(text)
    with pytest.raises(UsageError, match=hint):
        load_settings(str(tmp_path / "fabci.toml"), environ=env)
