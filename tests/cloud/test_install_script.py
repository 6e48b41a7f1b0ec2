"""The scripts, run on this machine in a home directory of their own."""

import dataclasses
import hashlib
import http.server
import itertools
import os
import shutil
import subprocess
import threading
from pathlib import Path

import pytest
from msgspec.structs import replace

from fabci.cloud import install
from fabci.cloud.install.script import efa_script, installs_fabtests, whole_script
from fabci.config.loading import load_settings
from tests.lab.installer import Site, toml, write
from tests.lab.projects import git
from tests.lab.workspace import require

HOSTILE = "-x '\"$(touch $HOME/pwned)`touch $HOME/pwned`; touch $HOME/pwned\\ \u2019 *"


class Host:
    def __init__(self, base):
        self.site = Site(base)
        self.site.miniature_libfabric()
        self.home, self.root = self.site.home, self.site.home / "fabci-install"

    def settings(self, provider="efa", tables=None, ec2=None, **changes):
        tables = {"install": self.site.settings(**changes), "ec2": ec2 or {}, **(tables or {})}
        file = write(self.site.base / "fabci.toml", f'provider = "{provider}"\n{toml(tables)}')
        return load_settings(str(file))

    def run(self, code=0, make=whole_script, env=None, **settings):
        return self.run_text(make(self.settings(**settings)).text(), code, env)

    def run_text(self, script, code=0, env=None):
        """Over standard input, as `ssh HOST bash -s` gives it."""
        done = subprocess.run(
            [shutil.which("bash"), "-s"],
            input=script,
            env={**self.site.env, **(env or {})},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == code, done.stdout
        assert not (self.home / "pwned").exists()
        return done.stdout

    def without(self, *programs):
        """Variables that hide these programs."""
        view = self.site.base / "view"
        view.mkdir()
        for path in Path("/usr/bin").iterdir():
            if path.name not in programs:
                (view / path.name).symlink_to(path)
        return {"PATH": f"{self.site.bin}:{view}"}

    def flags(self, project):
        return (self.home / f"configure-{project}").read_text().split("\0")[:-1]

    @property
    def calls(self):
        return (self.home / "calls").read_text().splitlines()

    @property
    def ref(self):
        return (self.root / "libfabric/ref").read_text()


@pytest.fixture
def host(tmp_path):
    require("git", "make")
    return Host(tmp_path / "site")


@pytest.fixture
def server(host):
    """Answers with its `codes`, and after those with the installer."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            made.requests.append(self.path)
            body = (host.site.base / "efa.tar.gz").read_bytes()
            self.send_response(made.codes.pop(0) if made.codes else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as made:
        made.codes, made.requests = [], []
        made.url = f"http://me:hunter22@127.0.0.1:{made.server_port}/efa.tar.gz?sig=0a1b2c3d"
        threading.Thread(target=made.serve_forever, args=(0.01,)).start()
        yield made
        made.shutdown()


@pytest.mark.parametrize("every", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_variants_and_the_files_pass_shellcheck(host, tmp_path, every):
    require("shellcheck")
    base = host.settings(ec2={"label": "ubuntu"})
    texts = ("repository", "fabtests_ref", "directory", "pull_request_ref", "etc_path")
    signed = {"installer_url": None}
    hostile = {
        **signed,
        **dict.fromkeys(texts, f"~/{HOSTILE}\n"),
        "configure_flags": [HOSTILE, "a\\"],
    }
    scripts = {}
    for provider, branch, path, skip_kmod, gdr, impi in itertools.product(
        ("efa", "tcp"), ("main", "v1.8.x"), (None, HOSTILE), *[(False, True)] * 3
    ):
        options = {"target_branch": branch, "libfabric_path": path, "skip_kmod": skip_kmod}
        options = replace(base.install, impi=impi, **options, **(hostile if gdr else {}))
        settings = replace(base, provider=provider, install=options, ec2=replace(base.ec2, gdr=gdr))
        for script in (whole_script(settings), efa_script(settings)):
            scripts[frozenset(step.file for step in script.steps)] = script
    by_size = sorted(scripts.values(), key=lambda script: len(script.steps))
    files = [
        write(tmp_path / f"{number}.sh", script.text(lambda value: value.endswith(".gz")))
        for number, script in enumerate(by_size if every else [by_size[0], *by_size[-2:]])
    ]
    files += Path(install.__file__).parent.glob("*.sh")
    done = subprocess.run(["shellcheck", *files], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout


def test_a_second_run_replaces_the_first(host):
    host.run(target_branch="v2.1.x")
    assert host.ref == "refs/heads/v2.1.x"
    stale = write(host.root / "libfabric/bin/fi_stale", "")
    host.run()
    assert host.ref == "main" and not stale.exists()
    assert {"--enable-efa", "--enable-debug", "--disable-verbs"} <= {*host.flags("libfabric")}
    assert f"--with-libfabric={host.root}/libfabric" in host.flags("fabtests")
    efa, intel, again = host.calls
    assert efa == again == "efa_installer.sh -y" and "--eula accept" in intel


@pytest.mark.parametrize(
    ("label", "branch", "version"),
    [
        ("al2023", "main", "latest"),
        ("rocky9", "v1.8.x", "latest"),
        ("suse", "v1.9.x", "latest"),
        ("alinux", "main", "1.49.0"),
        ("rhel", "main", "1.33.0"),
        ("centos", "main", "1.33.0"),
        ("ubuntu", "main", "1.22.1"),
        ("alinux", "v1.8.x", "1.7.1"),
    ],
)
def test_the_label_and_the_branch_pick_the_installer(label, branch, version):
    base = load_settings(os.devnull)
    install, ec2 = replace(base.install, target_branch=branch), replace(base.ec2, label=label)
    text = efa_script(replace(base, install=install, ec2=ec2)).text()
    assert f"/aws-efa-installer-{version}.tar.gz'" in text and "libfabric" not in text
    assert "    check_efa_signature\n    unpack_efa_installer\n" in text


def test_awss_installer_runs_only_with_awss_signature(host):
    require("gpg", "gpg-agent")
    served, fingerprint = host.site.aws_server()
    settings = host.settings()
    real = efa_script(replace(settings, install=replace(settings.install, installer_url=None)))
    ours = dataclasses.replace(
        real, variables={**real.variables, "EFA_KEY_FINGERPRINT": fingerprint}
    ).text()
    # The signature is good and the server has its key, but that key is not AWS's.
    assert "is not signed by AWS's key 4E9091BC" in host.run_text(real.text(), 65)
    archive = served / "aws-efa-installer-latest.tar.gz"
    genuine = archive.read_bytes()
    archive.write_bytes(genuine + b"\0")
    assert "is not signed by" in host.run_text(ours, 65)
    archive.write_bytes(genuine)
    signature = archive.with_suffix(".gz.sig")
    signature.rename(served / "away")
    assert "Set install.installer_sha256" in host.run_text(ours, 65)
    assert not (host.home / "calls").exists() and not list(host.root.glob("work/aws-*"))
    (served / "away").rename(signature)
    assert "efa-installer is verified by its signature" in host.run_text(ours)
    assert host.calls == ["efa_installer.sh -y"]


def test_a_sites_own_installer_is_verified_by_its_checksum(host):
    assert "does not have the checksum" in host.run(65, efa_script, installer_sha256="0" * 64)
    assert not (host.home / "calls").exists()
    checksum = hashlib.sha256((host.site.base / "efa.tar.gz").read_bytes()).hexdigest()
    assert "verified by its checksum" in host.run(0, efa_script, installer_sha256=checksum.upper())
    assert "efa-installer is not verified" in host.run(0, efa_script)


def test_the_installer_gets_fresh_package_lists_and_may_have_either_profile(host):
    write(host.home / "etc/os-release", "ID=ubuntu\n")
    assert "left no zippy_efa.sh" in host.run(1, efa_script, {"PROFILE": "other.sh"})
    assert host.calls == ["sudo apt-get update", "efa_installer.sh -y"]
    host.run(env={"PROFILE": "efa.sh"}, impi=False)  # the builds fail unless it has been read


def test_the_scripts_variables_choose_the_installer_and_the_pull_request(ws):
    env = {"EFA_INSTALLER_URL": "file:///ours.tgz", "PULL_REQUEST_ID": "4711"}
    assert "file:///ours.tgz" in (said := ws.run("ec2.script-builder", env=env).stdout)
    assert "refs/pull/4711/merge" in said
    env["PULL_REQUEST_REF"] = "origin/pr/4711/head"
    assert "refs/pull/4711/head" in ws.run("ec2.script-builder", env=env).stdout


@pytest.mark.parametrize(
    ("skip_kmod", "gdr", "flags"), [(False, True, "-y -g"), (True, True, "-y -k")]
)
def test_the_installers_flags(host, skip_kmod, gdr, flags):
    host.run(make=efa_script, skip_kmod=skip_kmod, ec2={"gdr": gdr})
    assert host.calls == [f"efa_installer.sh {flags}"]
    assert not (host.root / "libfabric").exists()


@pytest.mark.parametrize(
    ("name", "skip_kmod", "allowed"),
    [("SLES", False, True), ("SLES", True, False), ("openSUSE Leap", False, False)],
)
def test_sles_is_made_to_load_the_module(host, name, skip_kmod, allowed):
    write(host.home / "etc/os-release", f'NAME="{name}"\n')
    host.run(make=efa_script, skip_kmod=skip_kmod)
    written = [file.read_text() for file in host.home.glob("etc/modprobe.d/*")]
    assert written == ["allow_unsupported_modules 1\n"] * allowed


@pytest.mark.parametrize(
    ("label", "branch", "allowed"),
    [
        ("ubuntu", "v1.8.x", True),
        ("ubuntu", "v1.9.x", True),
        ("ubuntu", "main", False),
        ("rhel", "v1.9.x", False),
    ],
)
def test_old_branches(host, label, branch, allowed):
    host.run(target_branch=branch, ec2={"label": label})
    assert ("sudo sysctl -w kernel.yama.ptrace_scope=0" in host.calls) == allowed
    assert ("--enable-efa" in host.flags("libfabric")) == (branch != "v1.8.x")


@pytest.mark.parametrize(
    ("number", "ref", "built"),
    [
        ("7", None, "refs/pull/7/merge"),
        ("7", "origin/pr/7/head", "refs/pull/7/head"),
        (None, "origin/pr/7/merge", "refs/pull/7/merge"),
        ("7", "COMMIT", "refs/pull/7/head"),
        ("None", "origin/pr/7/head", "main"),
    ],
)
def test_a_pull_request_is_built(host, number, ref, built):
    ref = git(host.site.repository, "rev-parse", built) if ref == "COMMIT" else ref
    given = {"pull_request_id": number, "pull_request_ref": ref}
    host.run(**{key: value for key, value in given.items() if value})
    assert host.ref == built


def test_a_preinstalled_libfabric_gets_the_fabtests_of_its_version(host):
    theirs = shutil.copytree(host.site.repository / "files", host.home / "efa", symlinks=True)
    (theirs / "lib").rename(theirs / "lib64")
    host.run(libfabric_path=theirs)
    assert host.ref == "refs/heads/v2.1.x" and not (host.home / "configure-libfabric").exists()
    host.run(libfabric_path="~/efa", fabtests_ref="v1.9.x")
    assert host.ref == "refs/heads/v1.9.x"
    git(host.site.repository, "branch", "-D", "v2.1.x")
    assert "There is no v2.1.x. Taking main." in host.run(libfabric_path=theirs)
    assert "which this script replaces" in host.run(1, libfabric_path=host.root / "libfabric")
    shutil.rmtree(theirs)
    assert f"{theirs} has no libfabric.so.1" in host.run(1, libfabric_path=theirs)
    assert (host.root / "libfabric/lib/libfabric.so").read_text() == "a library"


def test_what_is_left_out(host):
    given = {"provider": "tcp", "skip_kmod": True, "ec2": {"arch": "aarch64"}}
    host.run(**given)
    assert not {"libfabric", "intel", "nccl"} & {path.name for path in host.root.iterdir()}
    assert not installs_fabtests(host.settings(**given))
    assert installs_fabtests(host.settings("udp", skip_kmod=True))


def test_the_nccl_stack(host):
    given = {"ec2": {"gdr": True}, "tables": host.site.nccl_stack()}
    host.run(**given)
    assert "code=sm_80" in (host.root / "nccl/lib/libnccl.so").read_text()
    assert (host.root / "nccl/bin/all_reduce_perf").exists()
    assert f"--with-libfabric={host.root}/libfabric" in host.flags("aws-ofi-nccl")
    assert f"--with-cuda={host.site.base}/cuda" in host.flags("libfabric")
    assert "GPUDirect needs CUDA" in host.run(65, cuda_path=host.home, **given)


@pytest.mark.slow
@pytest.mark.parametrize("has_headers", [True, False])
def test_hwlocs_headers_are_installed_for_the_nccl_plugin(host, has_headers):
    header = write(host.site.base / "include/hwloc.h", "" if has_headers else "#error missing\n")
    given = {"ec2": {"gdr": True}, "tables": host.site.nccl_stack(), "impi": False}
    host.run(env={"CPATH": str(header.parent)}, **given)
    assert host.calls[-1].endswith("install -y libhwloc-dev") != has_headers


def test_intel_mpi_is_checked_before_it_runs(host):
    assert "does not have the checksum" in host.run(65, impi_sha256="0" * 64)
    assert host.calls == ["efa_installer.sh -y"]


def test_missing_build_tools_are_installed(host):
    write(host.site.bin / "zypper", "#!/bin/sh\nexit 1\n")
    host.run(env=host.without("automake", "apt-get", "dnf", "yum"), impi=False)
    assert host.calls[1].startswith("sudo zypper install -y git") and "automake" in host.calls[1]


@pytest.mark.parametrize("tool", ["curl", "wget"])
def test_downloads_are_retried_and_keep_their_credentials(host, server, tool):
    require(tool)
    env = host.without("curl" if tool == "wget" else "wget")
    said = ""
    for codes, code, requests in [([503, 429], 0, 3), ([500] * 9, 65, 5), ([404], 65, 1)]:
        server.codes[:], server.requests[:] = codes, []
        said += host.run(code, efa_script, env, installer_url=server.url)
        assert server.requests == ["/efa.tar.gz?sig=0a1b2c3d"] * requests
    assert host.calls == ["efa_installer.sh -y"]
    assert "cannot download http://127.0.0.1" in said
    assert "hunter22" not in said and "0a1b2c3d" not in said


def test_a_printed_script_takes_secrets_from_its_environment(ws, host, server):
    ws.write("fabci.toml", toml({"install": host.site.settings(installer_url=server.url)}))
    printed = ws.run("ec2.script-builder").stdout
    assert "hunter22" not in printed and "0a1b2c3d" not in printed
    assert "EFA_INSTALLER_URL: holds a secret" in host.run_text(printed, 1)
    host.run_text(printed, env={"EFA_INSTALLER_URL": server.url})
    ws.run("ec2.script-builder", "--output", "install.sh")
    assert (ws.path / "install.sh").stat().st_mode & 0o777 == 0o700
    host.run_text((ws.path / "install.sh").read_text())
    assert len(server.requests) == 2


def test_a_script_that_is_cut_short_does_nothing(host):
    text = whole_script(host.settings()).text()
    host.run_text(text[: text.rindex("    build_fabtests")], 2)
    assert not host.root.exists()


@pytest.mark.parametrize("value", [HOSTILE, "a\nb'\ntouch $HOME/pwned\n'", "--upload-pack=false"])
def test_odd_values_stay_data(host, server, value):
    theirs = shutil.copytree(host.site.repository / "files", host.home / value.replace("/", "_"))
    archive = shutil.copy(host.site.base / "efa.tar.gz", theirs)
    host.run(libfabric_path=theirs.name, installer_url=Path(archive).as_uri())
    host.run(configure_flags=[value])
    assert host.flags("libfabric")[-1] == value
    for key in ("target_branch", "pull_request_ref"):
        assert f"has no {value.splitlines()[0]}" in host.run(1, **{key: value})
    assert "cannot download" in host.run(65, repository=value, attempts=1)
    if "\n" not in value:
        host.run(make=efa_script, installer_url=server.url + value.replace(" ", ""))
        assert value[:2] in server.requests[0]


def test_a_directory_with_other_files_is_left_alone(host):
    own = write(host.home / "work/notes", "mine")
    assert "holds other files" in host.run(1, directory=".")
    assert "autotools cannot build in" in host.run(1, directory=HOSTILE)
    assert own.read_text() == "mine"


def test_only_the_script_blames_the_machine(host):
    url = host.site.installer("broken", "exit 65")
    assert "exit 65 while running the EFA installer" in host.run(1, installer_url=url)
    assert "is not an archive" in host.run(65, installer_url=host.site.impi_url)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--pull-request-id", "7; true"], "is not a number"),
        (["--pull-request-id", "7", "--pull-request-ref", "pr/8/head"], "not of pull request 7"),
        (["--installer-url", "http://a/\nb"], "URL on one line"),
        (["--output", "no/such/file"], "--output: cannot write"),
    ],
)
def test_bad_usage(ws, arguments, message):
    assert message in ws.run("ec2.script-builder", *arguments, code=2).stderr
