"""Ends what a dead run left on a host, over a connection of its own."""

import subprocess
from collections.abc import Sequence

from fabci.execution.ssh import shell
from fabci.execution.ssh.destination import UNSHARED, ssh_argv
from fabci.model.errors import InfrastructureError

_LIMIT = 120.0


def sweep(options: Sequence[str], destination: str, **variables: object) -> None:
    try:
        done = subprocess.run(
            ssh_argv([*UNSHARED, *options], destination, "exec sh"),
            input=shell.script("_sweep", **variables),
            capture_output=True,
            timeout=_LIMIT,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise InfrastructureError(f"no answer in {_LIMIT:g} s") from None
    said = done.stderr.decode(errors="replace").strip()
    if f"{shell.TOKEN} clean" not in said:
        raise InfrastructureError(said.rpartition("\n")[2] or "processes survived SIGKILL")
