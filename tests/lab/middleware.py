"""Stand-ins for MPIs and middleware that cannot be had, around a real dynamic loader."""

import re
import subprocess

from tests.lab.workspace import require

RING_BYTES = sum(32**power for power in range(5))
"""What each rank of fabci's ring sends."""
VERSIONS = {
    "ompi4": "mpirun (Open MPI) 4.1.4",
    "ompi5": "mpirun (Open MPI) 5.0.8",
    "mpich": "HYDRA build details:\n    Version:   4.0.2",
    "impi": "Intel(R) MPI Library for Linux* OS, Version 2021.9",
}
# It runs the ranks one after the other.
LAUNCHER = """#!/bin/sh
[ "$1" != --version ] || { echo '%s'; exit; }
while [ "$1" != sh ]; do case $1 in -n | -np) ranks=$2 ;; esac; shift; done
for RANK in $(seq 0 $((${STARTED:-$ranks} - 1))); do RANK=$RANK "$@" || exit; done
"""
# It looks libfabric up as MPIs do. Rank 0 prints $SAYS.
PROGRAM = """#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
int main(void) {
    const char *name = getenv("LOADS"), *rank = getenv("RANK"), *code = getenv("EXITS");
    void *library = dlopen(name ? name : "libfabric.so.1", RTLD_NOW);
    if (library && !getenv("SHADOWS")) dlsym(library, "fi_getinfo");
    if (getenv("ALSO")) dlopen(getenv("ALSO"), RTLD_NOW);
    if (!rank || !atoi(rank)) fputs(getenv("SAYS"), stdout);
    return code ? atoi(code) : 0;
}
"""


def traced_bytes(case):
    """The bytes that a case says went through libfabric."""
    found = re.search(r"([\d,]+) bytes in libfabric's trace", case["reason"])
    assert found, case["reason"]
    return int(found[1].replace(",", ""))


def compile_c(source, output, *flags):
    require("gcc")
    output.parent.mkdir(parents=True, exist_ok=True)
    subprocess.run(["gcc", "-xc", "-o", output, "-", *flags], input=source, text=True, check=True)
    return output


def library(path):
    return compile_c("int fi_getinfo(void) { return 0; }", path, "-shared", "-fPIC")


def stand_in_site(base):
    """A libfabric in ofi/, a program, and an MPI of each kind."""
    library(base / "ofi/lib/libfabric.so.1")
    compile_c(PROGRAM, base / "program", "-ldl")
    for name, version in VERSIONS.items():
        launcher = base / name / "bin" / ("mpirun" if "ompi" in name else "mpiexec.hydra")
        launcher.parent.mkdir(parents=True)
        launcher.write_text(LAUNCHER % version)
        launcher.chmod(0o755)
    return base
