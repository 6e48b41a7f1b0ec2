"""Real Environment Modules for jobs, compilers and suites. Spack is a stand-in."""

import shlex

import pytest

from fabci.execution.machine.modules import HostSoftware, SoftwareEnvironment
from fabci.execution.short_commands import check_output
from fabci.model.errors import MissingPart
from tests.lab.hosts import lab
from tests.lab.pipelines import job, toml
from tests.lab.projects import quick_project, stand_in_fabtests
from tests.lab.workspace import require

SPACK = """#!/bin/sh
[ "$1 $2 $3 $4" = "env activate --sh --" ] && [ -d "$5" ] ||
    { echo "==> Error: No such environment: '$5'" >&2; exit 1; }
echo "export SPACK_ENV=$5;"; echo "alias despacktivate='spack env deactivate';"
echo "export PATH=$5/view/bin:$PATH;"
"""


def modulefile(directory, version):
    return f"#%Module\nprepend-path PATH {directory}/bin\nsetenv TOOL_VERSION {version}\n"


@pytest.fixture
def modules(ws):
    """The modules tool/1 and tool/2, each with a program `tool` and a compiler `toolcc`."""
    require("modulecmd")
    for version in "12":
        ws.write(f"modules/tool/{version}", modulefile(ws.path / f"tool{version}", version))
        ws.write(f"tool{version}/bin/tool", f"#!/bin/sh\necho tool {version}\n", 0o755)
        compiler = '#!/bin/sh\n[ -n "$TOOL_VERSION" ] && exec gcc "$@"\n'
        ws.write(f"tool{version}/bin/toolcc", compiler, 0o755)
    ws.env |= {"MODULEPATH": str(ws.path / "modules"), "HOME": str(ws.path)}
    return ws


@pytest.fixture
def spack(modules):
    """The module `spack`, and the environment `./stack` with the compiler `stackcc`."""
    modules.write("modules/spack", modulefile(modules.path / "spack", 0))
    modules.write("spack/bin/spack", SPACK, 0o755)
    modules.write("stack/view/bin/stackcc", '#!/bin/sh\nexec gcc "$@"\n', 0o755)
    modules.write("stack/spack.lock", "first")
    return modules


def test_a_job_loads_its_modules_and_spack_environment_or_does_not_run(spack):
    jobs = [
        job("each", 'test "$(tool)" = "tool {v}"', matrix={"v": ["1", "2"]}, modules=["tool/{v}"]),
        job("stack", "command -v stackcc", modules=["spack"], spack="./stack"),
        job("typo", "touch ran", modules=["tool/3"]),
        job("gone", "touch ran", modules=["spack"], spack="other"),
    ]
    spack.write("fabci.toml", toml(*jobs))
    said = spack.run("run-pipeline", code=1).stderr
    passed = dict.fromkeys(["each(1)", "each(2)", "stack"], "passed")
    assert spack.outcomes() == {**passed, "typo": "failed", "gone": "failed"}
    assert "the module tool/3 cannot be loaded" in said and "No such environment" in said
    assert not (spack.path / "ran").exists()
    assert spack.cases()["each(2)"]["outputs"][0]["command"].endswith("# modules: tool/2")


def test_a_modules_directories_come_between_a_commands_own_and_the_inherited(modules, monkeypatch):
    monkeypatch.setenv("MODULEPATH", modules.env["MODULEPATH"])
    monkeypatch.setenv("PATH", "/usr/bin:/bin")
    env = HostSoftware(SoftwareEnvironment(["tool/1"]), check_output, "").under(
        {"PATH": "/own:/usr/bin:/bin"}
    )
    assert env["PATH"] == f"/own:{modules.path}/tool1/bin:/usr/bin:/bin"
    with pytest.raises(MissingPart, match=r"the module a;b cannot be loaded on n1 \(.*a;b"):
        SoftwareEnvironment(["a;b"]).load(host="n1")


@pytest.mark.slow
def test_a_compiler_comes_from_its_module_or_environment_and_keys_the_build(spack):
    settings = """
        [recipes.hello]
        [compilers]
        one = {cc = "toolcc", modules = ["tool/1"]}
        stack = {cc = "stackcc", modules = ["spack"], spack = "./stack"}
        typo = {cc = "gcc", modules = ["tool/3"]}
    """
    spack.write("fabci.toml", settings)
    build = ("build", "--project", "hello", "--source", quick_project(spack), "--compiler")

    def prefix(compiler, **env):
        return spack.run(*build, compiler, env=env).stdout.splitlines()[-1]

    first = prefix("one")
    assert prefix("one", PATH=f"{spack.env['PATH']}:/elsewhere") == first
    with (spack.path / "modules/tool/1").open("a") as file:
        file.write("setenv CFLAGS -DLOUD\n")
    assert check_output(f"{prefix('one')}/bin/hello") == "HELLO\n"
    before = prefix("stack")
    spack.write("stack/spack.lock", "concretized again")
    assert prefix("stack") != before
    assert "the module tool/3 cannot be loaded" in spack.run(*build, "typo", code=65).text


@pytest.mark.slow
def test_each_host_loads_its_own_modules(ws, tmp_path):
    require("modulecmd")
    (site := tmp_path / "site").mkdir()
    with lab(tmp_path, 2, "--slurm", "--private", site) as hosts:
        for name in hosts.names:
            files = {
                "modules/tool": modulefile(site / name, name),
                f"{name}/bin/tool": '#!/bin/sh\necho "tool of $TOOL_VERSION"',
            }
            for path, text in files.items():
                write = (
                    f"install -D /dev/null {site / path} && echo {shlex.quote(text)} >{site / path}"
                )
                assert hosts.ssh(name, write).returncode == 0
        ws.env |= hosts.env
        names = f'modules = ["{site}/modules", "tool"]'

        ws.write("fabci.toml", names)
        pair = (
            "--server",
            "sh -c 'tool; sleep 1'",
            "--client",
            "tool",
            "--ready",
            "log:tool",
        )
        ws.run("run-client-server-app", *pair, "--hosts", "h1,h2")
        logs = [ws.log(output) for output in ws.only_case()["outputs"]]
        assert logs == ["tool of h1\n", "tool of h2\n"]
        here = ws.run("run-loopback-app", "--command", "true", "--out", "here", code=65)
        assert "cannot be loaded" in here.text

        suite = 'runner = "command"\nwitness = false\ntests.one.command = "tool"'
        ws.write("fabci.toml", f"[suites.with]\n{suite}\n{names}\n[suites.without]\n{suite}")
        ws.write("ofi/bin/fi_info", "#!/bin/sh\n", 0o755)
        prefix = stand_in_fabtests(ws)
        flags = ("--test", "with,without", "--prefix", prefix, "--hosts", "h2", "--out", "suites")
        ws.run("run-middleware", *flags, code=1)
        assert ws.outcomes("with(", "suites") == {"one": "passed"}
        assert ws.outcomes("without(", "suites") != {"one": "passed"}

        ws.write("fabci.toml", toml(job("node", "tool", partition="b")) + names)
        assert "node | tool of h2" in ws.run("run-pipeline", "--scheduler", "slurm").stderr
