"""Makes sure that `on-exit` runs, however this process ends."""

import atexit
import contextlib
import subprocess
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from fabci.model.errors import EXIT_FAILED
from fabci.model.invocation import Invocation

ON_EXIT = "on-exit"
# This script reads fabci's exit code from stdin and runs `on-exit` with it. An empty line dismisses
# it. End of input means that fabci was killed, which it reports as 137.
_GUARD = 'read -r code || code=137; [ -z "$code" ] || exec "$@" --status "$code"'


@dataclass(eq=False)
class TeardownGuard:
    """A process that runs `on-exit` with these flags when this one ends, unless dismissed."""

    flags: Mapping[str, object]
    status: int = EXIT_FAILED

    def __post_init__(self) -> None:
        words = Invocation("", ON_EXIT, self.flags, {}).words(status=None)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _GUARD, "fabci-on-exit", sys.executable, "-m", "fabci", *words],
            stdin=subprocess.PIPE,
            start_new_session=True,
        )
        _waiting.append(self)
        atexit.register(self._call)

    def dismiss(self) -> None:
        atexit.unregister(self._call)
        _waiting.remove(self)
        self._process.communicate(b"\n")

    def _call(self) -> None:
        with contextlib.suppress(KeyboardInterrupt):  # the guard finishes without this process
            self._process.communicate(b"%d\n" % self.status)


_waiting: list[TeardownGuard] = []


def is_teardown_guarded() -> bool:
    return bool(_waiting)
