import os
import signal
import subprocess

import pytest

from tests.lab.projects import HELLO, quick_project
from tests.lab.workspace import eventually, require


@pytest.fixture(autouse=True)
def source(ws):
    ws.env["FABCI_SOURCE"] = str(quick_project(ws))
    return ws.path / "hello"


def test_an_unchanged_build_is_reused_and_keeps_its_tree_read_only(ws, build, source):
    prefix = build()
    os.utime(source / "hello.c", (1, 1))
    assert build("--jobs", "7", env={"UNRELATED": "1"}) == prefix
    assert build.count() == 1
    assert (prefix.parent / "build/hello").stat().st_mode & 0o222 == 0
    assert len(ws.only_case()["outputs"]) == 3  # still the case with the logs of the real build


def test_everything_that_can_change_the_result_changes_the_key(ws, build, source):
    require("clang")
    prefixes = [
        build(),
        build("--compiler", "clang"),
        build("--mode", "dbg"),
        build("--configure-flags", "--with-x"),
        build("--build-env", "ANY=1"),
        build("--hardware", "water"),
        build(env={"CFLAGS": "-O1"}),
    ]
    (source / "hello.c").write_text(HELLO % "howdy")
    prefixes.append(build())
    for version in ("1.0", "2.0"):
        ws.write("mycc", f'#!/bin/sh\n[ $1 = --version ] && exec echo {version}\ngcc "$@"', 0o755)
        prefixes.append(build("--compiler", "./mycc"))
    assert len(set(prefixes)) == len(prefixes) == build.count()


def test_concurrent_requests_build_once(ws, build):
    gate = ws.tmp / "gate"
    runs = [ws.start("build", env={"GATE": str(gate)}) for _ in range(3)]
    eventually(build.count)
    gate.touch()
    assert len({ws.finish(run).stdout for run in runs}) == 1
    assert build.count() == 1


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_build_is_never_reused(ws, build, number):
    run = ws.start("build", env={"GATE": str(ws.tmp / "never")})
    eventually(build.count)
    run.send_signal(number)
    ws.finish(run, 130 if number == signal.SIGINT else -9)
    ws.run("exit-status", code=1)
    assert build.greeting() == "hello"
    assert build.count() == 2


def test_a_failed_build_is_a_case_with_the_compilers_error_and_is_not_kept(ws, build, source):
    (source / "hello.c").write_text("int main(void) { return nothing; }")
    for _ in range(2):
        result = ws.run("build", code=1)
    assert build.count() == 2
    assert "hello.c:1:25: error:" in result.stdout
    assert "hello.c:1:25: error:" in ws.junit().find("*/testcase/failure").get("message")
    assert not list(ws.cache.glob("builds/hello*"))


def test_a_build_that_runs_out_of_time_fails(ws, build):
    ws.run("build", "--timeout", "1", env={"GATE": str(ws.tmp / "never")}, code=1)
    assert ws.only_case()["reason"] == "timed out after 1 s in configure"


def test_a_prefix_that_was_written_to_is_rebuilt(build):
    (build() / "bin/hello").unlink()
    assert build.greeting() == "hello"
    (program := build() / "bin/hello").chmod(0o755)
    program.write_text("#!/bin/sh\necho tampered\n")
    assert build.greeting() == "hello"


def test_a_calling_makes_variables_do_not_leak_in(ws, build):
    env = {"DESTDIR": str(ws.tmp / "wrong"), "MAKEFLAGS": "-n"}
    assert build.greeting(env=env) == "hello"


def test_ccache_is_used_when_present_and_shares_objects_between_entries(ws, build, source):
    require("ccache")
    configure = (source / "configure").read_text()
    two_steps = configure.replace("-o hello $(dirname", "-c $(dirname").replace(
        ".c\n", ".c && $CC -o hello hello.o\n"
    )
    (source / "configure").write_text(two_steps)
    build(), build("--hardware", "other"), build("--hardware", "third", "--no-ccache")
    stats = subprocess.check_output(["ccache", "--print-stats"], env=ws.env, text=True)
    assert "direct_cache_hit\t1\n" in stats


def test_a_missing_compiler_is_the_machines_fault(ws, build):
    ws.run("build", "--compiler", "gcc-0", code=65)
    assert ws.only_case()["infrastructure"]


def test_listing_and_pruning(ws, build):
    old, new = build("--mode", "dbg").parent, build().parent
    os.utime(old, (1, 1))
    listing = ws.run("cache.list").stdout
    assert 0 < listing.index(new.name) < listing.index(old.name)
    assert f"would remove builds/{old.name}" in ws.run("cache.prune", "--dry-run").stdout
    assert old.exists()
    ws.run("cache.prune")
    assert new.exists() and not old.exists()
    ws.run("cache.prune", "--max-size", "1K")
    assert not new.exists()


def test_pruning_spares_a_build_in_progress(ws, build):
    gate = ws.tmp / "gate"
    run = ws.start("build", env={"GATE": str(gate)})
    eventually(build.count)
    assert "in use" in ws.run("cache.prune", "--all").stdout
    gate.touch()
    ws.finish(run)


def test_a_dry_run_prints_the_commands_and_builds_nothing(ws, build):
    shown = ws.run("build", "--mode", "dbg", "--dry-run").stdout
    assert "/prefix/lib CFLAGS=-DLOUD\n" in shown and " make install\n" in shown
    assert not ws.cache.exists() and not (ws.path / "fabci-out").exists()


def test_a_cache_that_was_moved_is_built_again_and_one_behind_a_link_is_not(ws, build):
    source = quick_project(ws)
    build("--source", source)
    (link := ws.path / "link").symlink_to(ws.cache)
    build("--source", source, env={"FABCI_CACHE": str(link)})
    assert build.count() == 1
    build("--source", source, env={"FABCI_CACHE": str(ws.cache.rename(ws.path / "moved"))})
    assert build.count() == 2
