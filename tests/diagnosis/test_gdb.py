"""--gdb, with a real gdb on a pseudo-terminal."""

import contextlib
import os
import pty
import shlex
import termios
import time

import pytest

from tests.lab.workspace import eventually

SLOW = pytest.mark.slow


class Terminal:
    """Runs fabci on a terminal, at which a test can type."""

    def __init__(self, ws, *arguments, env=None):
        self._ws, self._screen = ws, ""
        self._keys, self.device = pty.openpty()
        os.set_blocking(self._keys, False)
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), self.device)
        env = {"TERM": "dumb", **(env or {})}
        self._process = ws.start(*arguments, env=env, within=["setsid", "--ctty"], **streams)

    def await_text(self, text):
        def is_shown():
            with contextlib.suppress(BlockingIOError):
                self._screen += os.read(self._keys, 1 << 16).decode()
                return text in self._screen
            assert text in self._screen or self._process.poll() is None, self._screen
            return text in self._screen

        eventually(is_shown, 120)
        self._screen = self._screen.partition(text)[2]

    def type(self, keys, then):
        self.await_text("(gdb) ")
        self.press(f"{keys}\n")
        self.await_text(then)

    def press(self, keys):
        os.write(self._keys, keys.encode())

    def quit(self, verdict):
        self.type("quit", verdict)
        code = self._process.wait()
        assert termios.tcgetattr(self.device)[3] & termios.ECHO
        os.close(self._keys)
        os.close(self.device)
        return code


@SLOW
@pytest.mark.parametrize("side", ["server", "client"])
def test_a_reproduce_line_opens_either_side(anywhere, steps, pair, side):
    commands = {"server": ["serve", "{port}"], "client": ["call", "{port}"]}
    commands[side].append("crash")
    anywhere.run(*pair(*(steps(*words) for words in commands.values())), "--timeout", "2", code=1)
    words = shlex.split(anywhere.only_case()["reproduce"])
    terminal = Terminal(anywhere, *words[words.index("run-client-server-app") :], "--gdb", side)
    terminal.type("break meet", "Breakpoint 1 at")
    terminal.type("run", "Breakpoint 1, ")
    time.sleep(2.5)  # the test's time limit does not run meanwhile
    terminal.type("continue", "SIGSEGV")
    terminal.type("backtrace", "main")
    terminal.type("set confirm off", "off")
    assert terminal.quit("FAILED") == 1
    (case,) = anywhere.cases(out="fabci-out-rerun").values()
    assert case["reason"].startswith(side) and "timed out" not in case["reason"]


@SLOW
def test_ctrl_c_goes_to_gdb_and_a_program_that_never_ended_has_not_passed(anywhere, steps):
    command = steps("say", "hanging", "hang")
    terminal = Terminal(anywhere, "run-loopback-app", "--command", command, "--gdb", "app")
    terminal.type("set confirm off", "off")
    terminal.type("run", "\nhanging")
    terminal.press("\x03")
    terminal.type("backtrace", "hang_in_main")
    assert terminal.quit("FAILED") == 1


@SLOW
def test_a_gtest_that_passes_in_gdb_passes(ws, binary):
    terminal = Terminal(ws, "run-gtest", "--binary", binary, "--gdb", "test", env={"TESTS": "A.a"})
    terminal.type("run", "exited normally")
    assert terminal.quit("PASSED") == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gdb", "server"], "needs a terminal"),
        (["--gdb", "sever", "--dry-run"], 'no side "sever". Give server or client'),
        (["--gdb", "server", "--repeat", "2"], "drop --repeat"),
        (["--gdb", "client", "--dry-run"], "cannot open the programs that mpirun starts"),
    ],
)
def test_what_gdb_cannot_do_is_refused(ws, pair, flags, message):
    assert message in ws.run(*pair("true", "mpirun {wrapper} true"), *flags, code=2).stderr
