import subprocess

import pytest

from tests.lab.projects import quick_project, stand_in_libfabric
from tests.lab.workspace import require

CMAKE = """cmake_minimum_required(VERSION 3.13)
project(caller C)
find_program(HELLO hello REQUIRED)
add_executable(caller caller.c)
target_compile_definitions(caller PRIVATE HELLO="${HELLO}" ${EXTRA})
install(TARGETS caller)
"""


def test_a_cmake_recipe_is_built_against_its_needs_and_follows_their_changes(ws):
    require("cmake")
    quick_project(ws)
    ws.write("caller/CMakeLists.txt", CMAKE)
    ws.write(
        "caller/caller.c", "#include <stdlib.h>\nint main(void) { return system(HELLO) + CODE; }"
    )
    ws.write(
        "fabci.toml",
        '[recipes.hello]\nsource = "hello"\n[recipes.caller]\nsystem = "cmake"\nsource = "caller"\n'
        'needs = ["hello"]\nflags = ["-DEXTRA=CODE=0", "-DWHERE={hello}"]',
    )

    def greeting():
        prefix = ws.run("build", "--project", "caller").stdout.strip()
        return subprocess.check_output([f"{prefix}/bin/caller"], text=True)

    assert greeting() == "hello\n"
    quick_project(ws, greeting="changed")
    assert greeting() == "changed\n"
    assert f"-DWHERE={ws.cache}/builds/hello-" in str(ws.suites()["build(caller-gcc-reg)"])


def test_a_build_that_installs_nothing_fails(ws):
    quick_project(ws)
    ws.write("fabci.toml", '[recipes.hello]\nsource = "hello"\ncreates = ["lib/libhello.so"]')
    assert "did not install lib/libhello.so" in ws.run("build", "--project", "hello", code=1).stdout


@pytest.mark.parametrize(
    ("flags", "wanted", "unwanted"),
    [
        ([], ["--enable-tcp=yes", "--disable-verbs"], ["--enable-debug"]),
        (["--mode", "dbg"], ["--enable-debug"], []),
        (["--mode", "dl"], ["--enable-shm=dl"], ["--enable-shm=yes"]),
        (
            ["--enable", "verbs,efa", "--disable", "udp"],
            ["--enable-efa=yes", "--disable-udp"],
            ["--disable-verbs"],
        ),
        (["--configure-flags", "--enable-psm3=/opt --with-x"], ["--with-x"], ["--disable-psm3"]),
    ],
)
def test_libfabrics_modes_and_providers(ws, flags, wanted, unwanted):
    shown = ws.run("build", "--source", stand_in_libfabric(ws), "--dry-run", *flags).stdout
    words = next(line for line in shown.splitlines() if "--prefix=" in line).split()
    assert set(wanted) <= set(words) and not set(unwanted) & set(words)


def test_a_provider_that_configure_silently_drops_fails_the_build(ws):
    ws.run("build", "--source", stand_in_libfabric(ws), "--enable", "sm2", code=1)
    assert ws.only_case()["reason"] == "configure dropped the requested provider sm2"
