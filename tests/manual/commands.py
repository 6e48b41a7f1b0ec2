"""The commands in a page, and a shell to type them into."""

import json
import re
import shlex
import shutil
import subprocess
import sys

from tests.lab.projects import stand_in_fabtests, stand_in_libfabric
from tests.lab.workspace import BIN, require
from tests.manual.pages import ROOT, blocks

ON_EC2 = "inv create-instance"
"""The README's command that tests/cloud runs, where the moto server is."""
_CHECKOUT = ("Makefile", "pyproject.toml", "constraints.txt", "fabci.toml", "README.md", "LICENSE")
_SAVE = "import json, os, sys; json.dump([os.getcwd(), dict(os.environ)], open(sys.argv[1], 'w'))"
_PINGPONG = """#!/bin/sh
while [ $# -gt 0 ]; do
    case $1 in -B) role=serve port=$2 ;; -P) role=call port=$2 ;; esac
    shift
done
exec %s "$role" tcp "$port"
"""


def commands(code):
    """Those of a block of shell code, each on one line and with its comment."""
    lines = (line.strip() for line in re.sub(r"\s*\\\n\s*", " ", code).splitlines())
    return [line for line in lines if line and not line.startswith("#")]


def commands_of(page):
    """Every block counts as commands unless its language says otherwise."""
    found = blocks(page.read_text())
    return [one for kind, code in found if kind not in ("text", "toml") for one in commands(code)]


def words(command):
    return shlex.split(command, comments=True)


class Shell:
    """bash in a workspace. Variables and the directory last between commands."""

    def __init__(self, ws, *, checkout=True, installed=True):
        """With `checkout`, the workspace is a copy of fabci's checkout, and otherwise it is empty.

        If `installed`, the checkout's .venv leads to the fabci under test, and is up to date.
        """
        require("bash", "make")
        self.ws, self.directory = ws, ws.path
        self._saved = ws.tmp / "shell.json"
        ws.env["FABCI_NO_INSTALL"] = "1"
        if not checkout:
            ws.env.pop("PYTHONPATH", None)
            for name in ("tasks.py", "noxfile.py"):
                (ws.path / name).unlink()
            return
        for name in _CHECKOUT:
            shutil.copy(ROOT / name, ws.path)
        if not installed:
            ws.env.pop("PYTHONPATH", None)
            shutil.copytree(ROOT / "ci", ws.path / "ci")
            return
        (ws.path / "ci").symlink_to(ROOT / "ci")
        programs = ws.path / ".venv/bin"
        ws.write(".venv/bin/activate", f"export PATH={shlex.quote(str(programs))}:$PATH\n")
        for name in ("fabci", "inv", "nox"):
            (programs / name).symlink_to(BIN / name)
        for name in ("bin/pip", ".run", ".test"):
            ws.write(f".venv/{name}", "")

    def type(self, command):
        """It must exit 0, or as its comment `# exits N` says."""
        code = re.search(r"# exits (\d+)", command)
        save = shlex.join([sys.executable, "-SIc", _SAVE, str(self._saved)])
        done = self.ws.run(
            *("-aec", f"trap {shlex.quote(save)} EXIT\n{command}"),
            program=shutil.which("bash"),
            cwd=self.directory,
            code=None,
        )
        assert done.returncode == (int(code[1]) if code else 0), f"{command}\n{done.text}"
        self.directory, self.ws.env = json.loads(self._saved.read_text())
        return done


def build_wheel(directory):
    """Build fabci's wheel from this checkout."""
    offline = ("--no-index", "--no-deps", "--no-build-isolation")
    pip = (sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check")
    subprocess.run([*pip, "wheel", *offline, "-w", directory, ROOT], check=True)


def small_libfabric(ws):
    """A source that builds in a moment, with the tests that the README and the tutorial name."""
    source = stand_in_libfabric(ws)
    ends, kinds = ("msg", "rdm", "dgram"), ("senddata", "writedata")
    unit = {f"fi_cq_data -e {end} -o {kind}": "" for end in ends for kind in kinds}
    stand_in_fabtests(ws, "libfabric", unit={**unit, "fi_rdm": ""}, neg_unit={"fi_rdm g00n13s": ""})
    negative = "case $* in *g00n13s*) case $* in *shm*) sleep 600 ;; esac; exit 61 ;; esac"
    ws.write("libfabric/bin/fi_rdm", f"#!/bin/sh\n{negative}\n", 0o755)
    ws.write("libfabric/bin/fi_cq_data", "#!/bin/sh\n", 0o755)
    ws.write("libfabric/prov/tcp/src/xnet_progress.c", "")
    peer = shlex.join([sys.executable, "-SI", str(ROOT / "tests/lab/peer.py")])
    ws.write("libfabric/bin/fi_pingpong", _PINGPONG % peer, 0o755)
    # These tests do not spin, so they need not wait for the cores that other runs hold.
    ws.env |= {"FABCI_SOURCE": str(source), "FABCI_FABTESTS_JOBS": "2"}
    return source
