import subprocess
from pathlib import Path

import pytest

from tests.lab.workspace import ROOT, lacking, require


@pytest.fixture(scope="session")
def binary(tmp_path_factory):
    """The lab's googletest program, alone in its directory."""
    require("g++", "gdb")
    if not Path("/usr/include/gtest/gtest.h").exists():
        lacking("libgtest-dev")
    path = tmp_path_factory.mktemp("gtest") / "my tests"
    source = ROOT / "tests/lab/gtest_program.cc"
    subprocess.run(["g++", "-g", source, "-o", path, "-lgtest", "-pthread"], check=True)
    return path
