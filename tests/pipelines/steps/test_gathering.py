"""Against real sshds."""

import socket

import pytest

from fabci.model.results import BUILD, Case, Outcome, Output, Suite
from fabci.reports.directory import OutputDirectory
from fabci.results.merging import import_suites
from fabci.results.store import load_report
from tests.lab.hosts import lab


@pytest.fixture(scope="module")
def hosts(tmp_path_factory):
    with lab(tmp_path_factory.mktemp("sites"), 1) as up:
        yield up


def site_report(path, *names):
    out = OutputDirectory(path)
    out.reset()
    out.save(Suite("build(x)", "there", 1.0, [Case("make", Outcome.PASSED)], kind=BUILD))
    for name in names:
        (path / f"logs/{name}.log").write_text(f"output of {name}")
        outputs = [Output("", log=f"logs/{name}.log"), Output("", log="../../../../secret")]
        case = Case(name, Outcome.PASSED, outputs=outputs)
        out.save(Suite(name, "there", 1.0, [case]))
    return path


def test_adopted_suites_point_into_their_own_directory(tmp_path):
    out = OutputDirectory(tmp_path)
    there = site_report(tmp_path / "logs/a", "ze")
    build, tests = import_suites(out, load_report(there), there, "gpu")
    assert (build.name, tests.name) == ("build(x)", "gpu/ze") and not out.exists
    assert [output.log for output in next(iter(tests.cases)).outputs] == ["logs/a/logs/ze.log", ""]


def test_a_site_that_is_down_is_a_warning_and_an_error_in_the_report(step, ws, hosts, tmp_path):
    there = site_report(tmp_path / "the gpu's", "ze", "old")
    (there / "logs/link").symlink_to(ws.path / "tasks.py")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        down = f"Host down\n HostName 127.0.0.1\n Port {closed.getsockname()[1]}\nHost *\n"
        env = {"FABCI_SSH_CONFIG": ws.write("ssh", down + hosts.config.read_text())}
        sites = [f"--site=gpu={hosts.names[0]}:{there}", "--site=daos=down:/out"]
        step("gather-logs", *sites, "--dry-run", env=env)
        assert not (ws.path / "fabci-out").exists()
        assert "warning: no results from daos" in step("gather-logs", *sites, env=env).stderr
    assert set(ws.suites()) == {"build(x)", "gpu/ze", "gpu/old", "gather-logs(daos)"}
    assert ws.log(ws.cases()["ze"]["outputs"][0]) == "output of ze"
    assert not list(ws.path.rglob("link")) and ws.junit().get("errors") == "1"
    step("exit-status", code=65)

    site_report(there, "ze")
    step("gather-logs", sites[0], f"--site=daos={hosts.names[0]}:{there}", env=env)
    assert set(ws.suites()) == {"build(x)", "gpu/ze", "daos/build(x)", "daos/ze"}
    step("exit-status")


def test_a_report_that_is_missing_broken_empty_or_stale_is_an_error(
    step, ws, hosts, tmp_path, monkeypatch
):
    site_report(tmp_path / "unnamed", "ze")
    monkeypatch.setenv("BUILD_NUMBER", "6")
    site_report(tmp_path / "stale", "ze")
    monkeypatch.setenv("BUILD_NUMBER", "7")
    OutputDirectory(tmp_path / "empty").reset()
    (site_report(tmp_path / "broken") / "results.json").write_text("{")
    causes = {"missing": "has no results.json", "broken": "not a fabci report"}
    causes |= {"empty": "is empty", "stale": "another build, BUILD_NUMBER=6"}
    causes |= {"unnamed": "Run fabci there with BUILD_NUMBER=7"}
    sites = [f"--site={name}={hosts.names[0]}:{tmp_path / name}" for name in causes]
    step("gather-logs", *sites, env=hosts.env)
    for name, cause in causes.items():
        assert cause in ws.cases(f"gather-logs({name})")["(suite)"]["reason"]
    step("exit-status", code=65)


def test_a_later_build_here_does_not_replace_one_that_failed_there(step, ws, hosts, tmp_path):
    def build(outcome):
        return Suite("build(x)", "any", 1.0, [Case("make", outcome, "make said so")], kind=BUILD)

    OutputDirectory(site_report(tmp_path / "gpu", "ze")).save(build(Outcome.FAILED))
    step("gather-logs", f"--site=gpu={hosts.names[0]}:{tmp_path / 'gpu'}", env=hosts.env)
    OutputDirectory(ws.path / "fabci-out").save(build(Outcome.PASSED))
    step("exit-status", code=1)


@pytest.mark.parametrize(
    ("sites", "message"),
    [
        ([], "--site is required"),
        (["a=host"], "NAME=[USER@]HOST:DIR"),
        (["../a=host:/x"], "NAME=[USER@]HOST:DIR"),
        (["a=-oX:/x"], "not a host name"),
        (["a=ci@[::1]:/x", "a=localhost:/y"], 'two sites are called "a"'),
    ],
)
def test_bad_sites(step, sites, message):
    flags = [f"--site={site}" for site in sites]
    assert message in step("gather-logs", *flags, "--dry-run", code=2).stderr
