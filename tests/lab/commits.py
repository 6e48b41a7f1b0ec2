"""Git histories to search and compare: of a miniature libfabric, and of the real one."""

import os
import subprocess

from tests.lab.projects import git, stand_in_fabtests, stand_in_libfabric
from tests.lab.workspace import require

# $ROLLS counts a test's runs, so that "sometimes" is the same in every run of the suite.
_ROLL = 'echo >> "$TMPDIR/rolls"; ROLLS=$(wc -l < "$TMPDIR/rolls"); . "${0%/*}/behaviour"'
_HEADER = "bytes   iters   total       time     MB/sec    usec/xfer   Mxfers/sec"


class History:
    def __init__(self, path):
        self.path = path
        self.git("init", "-q", "-b", "main")

    def git(self, *arguments):
        return git(self.path, *arguments)

    def save(self, subject):
        self.git("add", "-Af")
        self.git("commit", "-q", "-m", subject, "--author", "Ada <ada@example.invalid>")
        return self.git("rev-parse", "HEAD")

    def edit(self, name, old, new):
        text = (self.path / name).read_text()
        assert old in text
        (self.path / name).write_text(text.replace(old, new, 1))

    def state(self):
        """All that a task must leave as it is."""
        files = (path for path in self.path.rglob("*") if path.is_file())
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


class Miniature(History):
    """`fi_probe` and `fi_twin` run the shell code in bin/behaviour. `fi_plain` only passes."""

    def __init__(self, ws):
        path = stand_in_libfabric(ws)
        unit = {"fi_probe": _ROLL, "fi_twin": _ROLL, "fi_plain": "true"}
        stand_in_fabtests(ws, "libfabric", unit=unit)
        ws.write("libfabric/bin/behaviour", "true\n")
        # Each build runs make, but only a cold one runs configure.
        tally, configure = ws.path / "tally", path / "configure"
        configure.write_text(configure.read_text().replace("; true", f"; echo made >> {tally}"))
        ws.write("fabci.toml", 'source = "libfabric"\n[fabtests]\nsuite = ["unit"]\n')
        super().__init__(path)
        self._tally, self._serial = tally, 0

    def commit(self, behaviour=None, *, builds=True):
        self._serial += 1
        (self.path / f"change-{self._serial}").touch()
        if behaviour is not None:
            self.behave(behaviour)
        makefile = "echo 'all install: ;" + ("" if builds else " false") + "' > Makefile"
        (self.path / "fabtests/configure").write_text(f"#!/bin/sh\n{makefile}\n")
        return self.save(f"Change {self._serial}")

    def behave(self, code):
        (self.path / "bin/behaviour").write_text(f"{code}\n")

    def merge(self, branch):
        self.git("merge", "-q", "--no-ff", "-X", "theirs", "-m", f"Merge {branch}", branch)
        return self.git("rev-parse", "HEAD")

    @property
    def builds(self):
        return len(self._tally.read_text().splitlines()) if self._tally.exists() else 0


def benchmark(small=100, large=1000, noise=1):
    """Prints fabtests' table with these latencies, each off by up to `noise` percent."""
    row = '"%-8s10      1m          0.01s %10.2f %10.2f %10.2f\\n"'
    rows = "".join(
        f"t = {time} * (1 + {noise} * (2 * rand() - 1) / 100); "
        f"printf {row}, {size}, 100 * {size} / t, t, 10000 / t; "
        for size, time in ((64, small), (4096, large))
    )
    return f"echo '{_HEADER}'; awk -v seed=$ROLLS 'BEGIN {{ srand(seed); rand(); {rows}}}'"


_UNPACK = '''from pathlib import Path
from fabci.builds.sources import find_source
from fabci.tasks.definition import fabci_task

@fabci_task()
def unpack(call):
    """Unpack libfabric's release."""
    find_source(call.context, "libfabric").unpack(Path("libfabric").absolute())
'''
_UNWANTED = "udp,shm,sockets,sm2,lnx,rxm,rxd,mrail,perf,trace,profile,hook_debug,hook_hmem"
_PROGRESS, _MESSAGES = "prov/tcp/src/xnet_progress.c", "prov/tcp/src/xnet_msg.c"


class Libfabric(History):
    """The release and a dozen commits, and the branch `delay` from the release."""

    QUICK_BUILD = (
        *("--disable", f"{_UNWANTED},dmabuf_peer_mem", "--build-env", "CFLAGS=-O0"),
        "--configure-flags=--disable-static --disable-dependency-tracking",
    )
    UNBUILDABLE, BREAKING = 6, 9
    BROKEN_TEST = "fi_cq_data -e msg -o senddata"

    def __init__(self, ws):
        require("autoreconf", "automake", "libtoolize", "apt-get")
        if kept := os.environ.get("TEST_FABCI_CACHE"):
            ws.env |= {"FABCI_CACHE": kept, "CCACHE_DIR": f"{kept}/ccache"}
        ws.write("tasks.py", _UNPACK)
        ws.run("unpack", program="inv")
        super().__init__(ws.path / "libfabric")
        # With configure committed and never made again, no build spends time on the autotools.
        for part in (".", "fabtests"):
            self.edit(f"{part}/configure.ac", "tar-pax])\n", "tar-pax])\nAM_MAINTAINER_MODE\n")
            subprocess.run(["./autogen.sh"], cwd=self.path / part, check=True, capture_output=True)
            subprocess.run(["rm", "-r", "autom4te.cache"], cwd=self.path / part, check=True)
        self.commits = [self.save("libfabric 2.1.0")]
        self.git("checkout", "-q", "-b", "delay")
        wait = "for (uint64_t t = ofi_gettime_ns(); ofi_gettime_ns() - t < 20000;);"
        sending = "if (!ep->cur_tx.entry) {\n\t\tep->cur_tx.entry = tx_entry;"
        self.edit(_PROGRESS, sending, f"{wait}\n\t{sending}")
        self.save("prov/tcp: Wait 20 us before each send")
        self.git("checkout", "-q", "main")
        self.commits += [self.save(self._change(number)) for number in range(1, 13)]

    def _change(self, number):
        if number == self.UNBUILDABLE:
            self.edit("src/fabric.c", "void fi_ini(void)", "void fi_ini(void) oops")
            return "core: Make a slip"
        if number == self.UNBUILDABLE + 1:
            self.edit("src/fabric.c", " oops", "")
            return "core: Mend the slip"
        if number == self.BREAKING:
            flags = "cq_data_hdr.base_hdr.flags = "
            self.edit(_MESSAGES, f"{flags}XNET_REMOTE_CQ_DATA;", f"{flags}0;")
            return "prov/tcp: Forget to flag remote CQ data"
        self.edit(_MESSAGES, "/*", f"/* Note {number} */\n/*")
        return f"prov/tcp: Add note {number}"
