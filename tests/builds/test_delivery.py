"""Builds on hosts that share no files with the controller, or not its platform."""

import os
import shlex

import pytest

from tests.lab.hosts import lab
from tests.lab.projects import stand_in_fabtests, stand_in_libfabric
from tests.lab.workspace import Workspace

ECHO = "#!/bin/sh\nhostname; echo $1"
WHERE = 'echo "$0 $(cat "${0%/*}/version")"'


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    private = tmp_path_factory.mktemp("private")
    with lab(tmp_path_factory.mktemp("hosts"), 2, "--private", private) as hosts:
        yield hosts, private


@pytest.fixture
def remote(apart, request):
    hosts, private = apart
    workspace = Workspace(private / request.node.name)
    workspace.env |= {**hosts.env, "FABCI_SSH_SCRATCH": str(private)}
    yield workspace
    assert not workspace.leftovers()


def said(ws, name):
    return ws.log(ws.cases()[name]["outputs"][0]).split()


def on(hosts, name, code):
    done = hosts.ssh(name, code)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_a_prefix_is_copied_past_a_stale_one_and_the_copy_goes(remote, apart):
    prefix = stand_in_fabtests(remote, unit={"fi_where": WHERE})
    remote.write("ofi/bin/version", "new")
    stale = (
        f"mkdir -p {prefix}/bin && cd {prefix}/bin && echo stale > version && cp /bin/true fi_where"
    )
    on(apart[0], "h1", stale)
    remote.run("run-fabtests", "--prefix", prefix, "--suite", "unit", "--hosts", "h1,h2")
    program, version = said(remote, "fi_where")
    assert version == "new" and program != str(prefix / "bin/fi_where")
    assert "fabci-" not in on(apart[0], "h1", f"ls {apart[1]}")


def test_a_prefix_that_only_the_hosts_have_is_used_in_place(remote, apart):
    there = remote.path / "only there"
    files = {
        "runfabtests.sh": 'unit_tests=(\n"fi_where"\n)',
        "fi_where": f"#!/bin/sh\n{WHERE}",
        "version": "theirs",
    }
    writes = [f"printf '%s\\n' {shlex.quote(text)} > {name}" for name, text in files.items()]
    place = shlex.quote(f"{there}/bin")
    on(apart[0], "h1", " && ".join([f"mkdir -p {place}", f"cd {place}", *writes, "chmod +x *"]))
    flags = ["run-fabtests", "--prefix", there, "--suite", "unit", "--hosts"]
    remote.run(*flags, "h1")
    assert " ".join(said(remote, "fi_where")) == f"{there}/bin/fi_where theirs"
    assert "here or on h2" in remote.run(*flags, "h1,h2", code=2).stderr


def test_a_program_named_by_its_path_is_copied(remote):
    other = f"/mnt{remote.write('mine', ECHO, 0o755)}"
    remote.run(
        "run-loopback-app", "--command", f"./mine {other}", "--hosts", "h2", "--name", "mine"
    )
    assert said(remote, "mine") == ["h2", other]


def test_a_host_of_another_platform_builds_for_itself_once(remote, apart):
    source = stand_in_libfabric(remote)
    remote.write("libfabric/bin/fi_first", f"#!/bin/sh\n{WHERE}", 0o755)
    configure = (source / "configure").read_text()
    (source / "configure").write_text(configure + 'hostname > "$(dirname "$0")/bin/version"\n')
    release = f"{remote.tmp}/release"
    disguise = f"mkdir -p {remote.tmp} && echo 'ID=other VERSION_ID=9' > {release}"
    on(apart[0], "h2", f"{disguise} && mount --bind {release} /etc/os-release")
    try:
        flags = ["run-fabtests", "--source", source, "--suite", "unit", "--filter", "first"]
        remote.run(*flags, "--hosts", "h2")
        assert said(remote, "fi_first")[1] == "h2"
        (build,) = [name for name in remote.suites() if name.startswith("build")]
        assert build.endswith("-other-9)")
        shared = remote.run(*flags, "--hosts", "h1,h2", env={"FABCI_SSH_SCRATCH": "/tmp"}, code=65)
        assert "ssh.scratch is shared between platforms" in shared.text
        remote.write("other.toml", "[compilers.absent]\ncc = 'absent-cc'")
        absent = ["--config", "other.toml", "--compiler", "absent", "--out", "absent"]
        refused = remote.run(*flags, "--hosts", "h2", *absent, code=None)
        assert refused.returncode and "but h2 has no absent-cc" in refused.text
        again = remote.run("new-report", *flags, "--hosts", "h1,h2")
    finally:
        on(apart[0], "h2", "umount /etc/os-release")
    assert said(remote, "fi_first")[1] == os.uname().nodename
    assert remote.suites()[build]["cases"][0]["reason"] == "from the cache", again.text
