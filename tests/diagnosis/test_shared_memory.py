"""The shared memory of tests that fabci stops."""

import random
import signal
import subprocess
import uuid
from pathlib import Path

import pytest

from tests.lab.workspace import eventually, require

SHM = Path("/dev/shm")


class Names:
    """Names for files in /dev/shm and keys for System V segments that only one test uses."""

    def __init__(self, ws):
        self._ws = ws
        self._prefix, self._key = f"fabci test {uuid.uuid4().hex} ", random.randrange(1, 1 << 30)

    def file(self, name):
        return self._prefix + name

    def key(self, number):
        return self._key + number

    def left(self):
        rows = output_of(self._ws, "cat /proc/sysvipc/shm").splitlines()[1:]
        numbers = {int(row.split()[0]) - self._key for row in rows} & set(range(9))
        files = output_of(self._ws, "ls /dev/shm").splitlines()
        return {one.removeprefix(self._prefix) for one in files if self._prefix in one} | numbers


def output_of(ws, code):
    return subprocess.check_output([*ws.shell, code], text=True)


@pytest.fixture
def names(anywhere):
    yield (names := Names(anywhere))
    for one in names.left():
        file = SHM / names.file(str(one))
        output_of(anywhere, f"ipcrm -M {names.key(one)}" if one in range(9) else f'rm "{file}"')


def sharing(ws, steps, pair, names):
    """A pair in which each side uses what the other has made. It creates `up`, and hangs."""
    server = steps(
        *("create-and-map", names.file("server's"), "attach", names.key(0), "serve", "{port}"),
        *("map", names.file("client's"), "touch", ws.path / "up", "hang"),
    )
    client = steps(
        *("create", names.file("client's"), "map", names.file("server's"), "attach", names.key(0)),
        *("call", "{port}", "hang"),
    )
    return pair(server, client)


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGKILL, marks=pytest.mark.slow)]
)
def test_what_both_sides_have_made_is_removed(anywhere, steps, pair, names, ending):
    process = anywhere.start(*sharing(anywhere, steps, pair, names))
    eventually((anywhere.path / "up").exists)
    assert names.left() == {"server's", "client's", 0}
    process.send_signal(ending)
    anywhere.finish(process, code=None)
    eventually(lambda: not anywhere.leftovers())
    eventually(lambda: not names.left(), 30)  # a host cleans up by itself after SIGKILL


def test_what_others_have_made_or_still_use_stays(anywhere, steps, names):
    def stranger(*words):
        return subprocess.Popen([*anywhere.shell, steps(*words)])

    ws = anywhere
    assert stranger("create", names.file("old"), "attach", names.key(0)).wait() == 0
    ours = steps(
        *("create", names.file("own"), "create", names.file("lent"), "attach", names.key(1)),
        *("attach", names.key(2), "touch", ws.path / "1", "await", ws.path / "2"),
        *("map", names.file("old"), "map", names.file("new"), "attach", names.key(0)),
        *("attach", names.key(3), "touch", SHM / names.file("log"), "touch", ws.path / "3", "hang"),
    )
    process = ws.start("run-loopback-app", "--command", ours)
    eventually((ws.path / "1").exists)
    assert stranger("create", names.file("unrelated"), "attach", names.key(3)).wait() == 0
    user = stranger(
        *("create", names.file("new"), "map", names.file("lent"), "attach", names.key(2)),
        *("touch", ws.path / "2", "await", ws.path / "4"),
    )
    try:
        eventually((ws.path / "3").exists)
        process.send_signal(signal.SIGINT)
        ws.finish(process, code=130)
        assert names.left() == {"old", "new", "lent", "unrelated", "log", 0, 2, 3}
    finally:
        ws.write("4", "")
        user.wait()


@pytest.mark.slow
@pytest.mark.parametrize("anywhere", ["here"], indirect=True)  # UCX 1.13 crashes on the lab's hosts
def test_a_perftest_that_times_out_leaves_nothing(anywhere, pair):
    require("ucx_perftest")

    def made():
        return set(output_of(anywhere, "find /dev/shm -name 'ucx_*' -size 8000000c").split())

    server, before = "ucx_perftest -p {port}", made()
    client = f"{server} 127.0.0.1 -t put_bw -x posix -d memory -D bcopy -s 8000000 -n 999999999"
    process = anywhere.start(
        *pair(server, client), "--timeout", "8", "--env", "UCX_POSIX_USE_PROC_LINK=n"
    )
    eventually(lambda: made() - before, 30)
    assert "timed out" in anywhere.finish(process, code=1).stdout
    assert made() <= before
