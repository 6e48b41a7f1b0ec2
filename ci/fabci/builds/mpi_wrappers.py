"""What a build needs to know about a compiler that is an MPI's wrapper, such as mpicc."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from fabci.execution.machine.toolchain import Toolchain
from fabci.execution.probes import ask
from fabci.model.errors import UsageError

_CXX = {"mpicc": "mpicxx", "mpigcc": "mpigxx", "mpiicc": "mpiicpc", "mpiicx": "mpiicpx"}
_NAME = re.compile("|".join(_CXX))


def environment(toolchain: Toolchain) -> dict[str, str]:
    """Keeps a project's configure or Makefile from taking another MPI off PATH."""
    cc = Path(toolchain.cc)
    env = {"MPICC": str(cc)}
    sibling = cc.with_name(_NAME.sub(lambda name: _CXX[name[0]], cc.name))
    if cxx := toolchain.cxx or (sibling != cc and sibling.exists() and str(sibling)):
        env |= {"CXX": cxx, "MPICXX": cxx}
    # Intel's wrappers find their own installation only through this variable.
    if cc.resolve().with_name("mpigcc").exists():
        root = cc.resolve().parents[1]
        env["I_MPI_ROOT"] = str(root.parent if root.name == "intel64" else root)
    return env


def identity(toolchain: Toolchain) -> list[int]:
    """Changes when the MPI is upgraded in place. `--version` shows only the compiler behind it."""
    if not toolchain.is_local:
        return []
    status = Path(toolchain.cc).stat()
    return [status.st_size, int(status.st_mtime)]


def require(toolchain: Toolchain, env: Mapping[str, str | None]) -> None:
    probe = [toolchain.cc, "-E", "-include", "mpi.h", "-x", "c", os.devnull]
    if toolchain.is_local and ask(*probe, env=env) is None:
        raise UsageError(
            f"this project is built with an MPI compiler wrapper, and {toolchain.cc} cannot "
            "include mpi.h. Install the MPI's development package, or pass --compiler PATH/mpicc"
        )
