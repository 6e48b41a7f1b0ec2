"""A Python process that has imported fabci, and forks a copy of itself for each command.

`tests.lab.forking` starts it and sends it the commands. A copy takes on the command's arguments,
environment, directory and standard streams, runs the console script, and exits as Python does.
"""

import atexit
import collections
import contextlib
import ctypes
import gc
import importlib
import io
import mmap
import os
import pickle
import pkgutil
import re
import runpy
import socket
import sys
import tempfile
from pathlib import Path

from tests.lab import boto_models

MAX_REQUEST = 1 << 16
"""The most bytes that a command's arguments and environment may take."""
_LIBRARIES = (
    *("invoke.main", "nox.__main__", "sh", "boto3", "rich.live", "rich.progress_bar"),
    *("importlib.metadata", "urllib.request", "lzma", "charset_normalizer"),
)
"""What the console scripts import, and what fabci imports only inside functions."""
_NOT_FOR_IMPORT = ("pytest_plugin",)
"""Modules of fabci that only other programs load."""
_exit_code = None


def _import_fabci():
    import fabci

    names = [module.name for module in pkgutil.walk_packages(fabci.__path__, "fabci.")]
    for name in (*names, *_LIBRARIES):
        if not name.endswith(_NOT_FOR_IMPORT):
            # A broken module fails again, with its traceback, in the commands that need it.
            with contextlib.suppress(Exception):
                importlib.import_module(name)


def _fill_caches():
    """Work out once what each command would cache, as far as it depends only on fabci's code."""
    with contextlib.suppress(Exception):  # as for a broken module
        import msgspec

        from fabci.config import schema, settings
        from fabci.logs import diagnostics

        dict(schema.plain_keys(settings.Settings))
        diagnostics.patterns()
        for name, module in list(sys.modules.items()):
            for value in vars(module).values() if name.startswith("fabci.") else ():
                if isinstance(value, type) and issubclass(value, msgspec.Struct):
                    with contextlib.suppress(TypeError, NameError):  # not all are for decoding
                        msgspec.json.Decoder(value)


class _SharedPatterns:
    """Compiles in the server the regular expressions that its copies keep compiling."""

    def __init__(self):
        re._MAXCACHE = sys.maxsize
        self._message = mmap.mmap(-1, 1 << 20)  # shared with the copies
        self._uses = collections.Counter()
        self._known = len(re._cache)

    def send(self):
        """In a copy, name the patterns that it has added to the cache of `re`."""
        added = [key[1:] for key in list(re._cache)[self._known :]]
        if len(data := pickle.dumps(added)) <= len(self._message):
            self._message[: len(data)] = data

    def learn(self):
        """In the server, once the copy has ended."""
        with contextlib.suppress(pickle.UnpicklingError, EOFError):  # it was killed
            for key in pickle.loads(self._message):
                self._uses[key] += 1
                if self._uses[key] == 2:
                    re.compile(*key)
        self._message[0] = 0
        self._known = len(re._cache)


def _variables_read_by(function):
    """Call the function, and return the names that it looked up in the environment."""
    names, environ_class = set(), type(os.environ)
    look_up = environ_class.__getitem__

    def note(environ, name):
        names.add(os.fsdecode(name))
        return look_up(environ, name)

    environ_class.__getitem__ = note
    function()
    environ_class.__getitem__ = look_up
    return names


def _show_in_proc(argv, env):
    """Make /proc/PID/cmdline and /proc/PID/environ read as they would after an exec.

    The kernel reads them from the memory where this server's own arguments and environment were
    put. The server is started with padding in both, so there is room.
    """
    fields = Path("/proc/self/stat").read_text().rpartition(")")[2].split()
    argv_start, argv_end, env_start, env_end = map(int, fields[45:49])  # proc(5): fields 48 to 51
    for start, end, words in (
        (argv_start, argv_end, argv),
        (env_start, env_end, map("=".join, env.items())),
    ):
        block = b"\0".join(map(os.fsencode, words)).ljust(end - start, b"\0")
        ctypes.memmove(start, block, end - start)


def _reopen_standard_streams(descriptors):
    for number, (name, descriptor) in enumerate(
        zip(("stdin", "stdout", "stderr"), descriptors, strict=True)
    ):
        os.dup2(descriptor, number)
        os.close(descriptor)
        old = getattr(sys, name)
        is_unbuffered = old.write_through and name != "stdin"  # PYTHONUNBUFFERED
        stream = io.TextIOWrapper(
            open(number, old.buffer.mode, 0 if is_unbuffered else -1, closefd=False),  # noqa: SIM115
            old.encoding,
            old.errors,
            line_buffering=old.line_buffering,
            write_through=old.write_through,
        )
        setattr(sys, name, stream)
        setattr(sys, f"__{name}__", stream)


def _become(argv, env, cwd, descriptors):
    """Turn this forked copy into the command, and run it."""
    global _exit_code
    _reopen_standard_streams(descriptors)
    os.chdir(cwd)
    os.environ.clear()
    _show_in_proc([sys.executable, *argv], env)
    os.environ.update(env)
    tempfile.tempdir = None
    sys.argv[:] = argv
    sys.path[0] = str(Path(argv[0]).parent)
    try:
        runpy.run_path(argv[0], run_name="__main__")
    except SystemExit as stop:
        _exit_code = stop.code or 0
        raise


def _skip_module_teardown():
    """End the process after its threads and all other `atexit` handlers have ended.

    All that Python has left to do is to free every module, which costs more than most commands.
    """
    if isinstance(_exit_code, int):
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(_exit_code)


def _serve(connection):
    """Answer each request with a process id, and later with its exit status.

    Return the request in the forked copy. Return None in the server, once the tests have ended.
    """
    connection.send(pickle.dumps(_variables_read_by(_import_fabci)))
    boto_models.share_between_sessions()
    _fill_caches()
    patterns = _SharedPatterns()
    # A user's plug-in or tasks.py may have a package of this name.
    for name in [name for name in sys.modules if name.partition(".")[0] == "tests"]:
        del sys.modules[name]
    while True:
        gc.freeze()  # so that a copy does not write to, and so duplicate, all of this memory
        request, descriptors, _, _ = socket.recv_fds(connection, MAX_REQUEST, 3)
        if not request:
            return None
        if not (pid := os.fork()):
            atexit.register(patterns.send)
            return *pickle.loads(request), descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        connection.send(pickle.dumps(pid))
        connection.send(pickle.dumps(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])))
        patterns.learn()


if __name__ == "__main__":
    atexit.register(_skip_module_teardown)  # the first to be registered runs last
    sys.path[0] = str(Path(sys.executable).parent)  # as for a console script
    with socket.socket(fileno=int(sys.argv[1])) as _connection:
        _command = _serve(_connection)
    if _command:
        _become(*_command)
