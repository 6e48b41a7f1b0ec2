"""Finds the processes that hold machine-wide locks, to tell a user who is being waited for."""

import contextlib
import os
from collections.abc import Collection

from fabci.execution.locks import claim_address


def describe_holders(names: Collection[str]) -> str:
    """Name the processes that have claimed any of `names`.

    Their command lines are not shown, because those may hold secrets.
    """
    import psutil  # slow to import, and needed only after a long wait

    # /proc shows the null byte that starts an abstract address as "@".
    addresses = {"@" + os.fsdecode(claim_address(name)[1:]) for name in names}
    holders = []
    with contextlib.suppress(psutil.Error, OSError):
        pids = {one.pid for one in psutil.net_connections("unix") if str(one.laddr) in addresses}
        holders = [_describe(pid) for pid in sorted(filter(None, pids))]
        if None in pids:
            holders.append("a fabci of another user or container")
    return ", ".join(holders) or "another fabci"


def _describe(pid: int) -> str:
    import psutil

    try:
        process = psutil.Process(pid)
        return f"pid {pid} ({process.name()} of {process.username()}, in {process.cwd()})"
    except psutil.Error:
        return f"pid {pid}"
