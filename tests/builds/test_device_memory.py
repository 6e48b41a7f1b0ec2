"""Building for device memory, and refusing a libfabric or fabtests that lacks it."""

from pathlib import Path

import pytest

from fabci.builds.device_memory import check_prefix, device_flags
from fabci.config.suites import Fabtests
from fabci.model.errors import UsageError
from tests.lab.hardware import write_all
from tests.lab.projects import stand_in_fabtests, stand_in_libfabric

CUDA, ROCR = Fabtests(memory="d2d"), Fabtests(memory="h2d", device="rocr")


def test_the_flag_names_the_toolkit_and_yields_to_the_users(tmp_path, monkeypatch):
    write_all(tmp_path, {"cuda/bin/nvcc": "", "cuda/include/cuda.h": ""}, 0o755)
    monkeypatch.setenv("PATH", str(tmp_path / "cuda/bin"))
    monkeypatch.delenv("CUDA_HOME", raising=False)
    assert device_flags(CUDA, []) == [f"--with-cuda={tmp_path}/cuda"]
    monkeypatch.setenv("CUDA_HOME", "/opt/cuda")
    assert device_flags(CUDA, ["--with-cuda-arch=90"]) == ["--with-cuda=/opt/cuda"]
    assert device_flags(Fabtests(client_args=["-D", "ZE"]), []) == ["--with-ze"]
    assert device_flags(CUDA, ["--with-cuda=/mine"]) == device_flags(Fabtests(), []) == []
    for refusal in ("--without-cuda", "--with-cuda=no"):
        with pytest.raises(UsageError, match=f"a build that has {refusal}"):
            device_flags(CUDA, [refusal])


def test_both_the_programs_and_the_library_need_the_device(tmp_path):
    usage = "\x7fELF\0Specify device interface: e.g. cuda, rocr (default: None).\0"
    program = {"bin/fi_rdm_pingpong": f"{usage}libhsa-runtime64.so\0"}
    write_all(tmp_path, {**program, "lib64/libfabric.so.1": "\x7fELF\0libcudart.so.12\0"})
    with pytest.raises(UsageError, match="fi_rdm_pingpong was built without it"):
        check_prefix(CUDA, tmp_path)
    with pytest.raises(UsageError, match=r"libfabric\.so\.1 was built without it.* --with-rocr"):
        check_prefix(ROCR, tmp_path)
    write_all(tmp_path, {"lib64/libfabric.so.1": "\x7fELF\0libhsa-runtime64.so.1\0"})
    check_prefix(ROCR, tmp_path)


@pytest.mark.parametrize(
    ("options", "name"),
    [
        (Fabtests(memory="d2d", client_args=["-D", "rocr"]), "rocr"),
        (Fabtests(server_args=["-Dcuda"], client_args=["-Drocr"]), "rocr"),
        (Fabtests(client_args=["-D", "hip"]), "hip"),
    ],
)
def test_every_device_that_a_side_names_must_be_known(tmp_path, options, name):
    program = "\x7fELF\0Specify device interface: e.g. cuda, ze (default: None).\0libcudart.so\0"
    write_all(tmp_path, {"bin/fi_rdm": program})
    with pytest.raises(UsageError, match=f"do not know the device {name}, and would test host"):
        check_prefix(options, tmp_path)


def test_each_side_can_have_its_own_kind_of_device(monkeypatch):
    monkeypatch.setenv("CUDA_HOME", "/opt/cuda")
    options = Fabtests(server_args=["-D", "ze"], client_args=["-D", "cuda", "-D", "hip"])
    assert device_flags(options, []) == ["--with-ze", "--with-cuda=/opt/cuda"]


def test_a_device_that_no_test_would_use_is_refused(ws):
    prefix = stand_in_fabtests(ws, unit={"fi_u": "true"})
    flags = ["run-fabtests", "--prefix", prefix, "--dry-run", "--device", "rocr"]
    assert "--device rocr would test host memory" in ws.run(*flags, code=2).stderr
    ws.run(*flags, "--memory", "host")
    ws.run(*flags, env={"FABCI_FABTESTS_MEMORY": "d2d"})


@pytest.mark.slow
def test_real_libfabric_without_devices_is_refused(real):
    prefix = Path(real.run("build").stdout.strip())
    run = ["run-fabtests", "--prefix", prefix, "--memory", "d2d"]
    assert "--with-cuda" in real.run(*run, code=2).stderr
    assert "Use fabtests 2.5 or newer" in real.run(*run, "--device", "rocr", code=2).stderr
    assert "needs an NVIDIA GPU" in real.run(*run, "--missing", "skip", "--out", "o").text


def test_both_configure_scripts_get_the_flag(ws):
    flags = ["--source", stand_in_libfabric(ws), "--memory", "d2d", "--dry-run"]
    shown = ws.run("run-fabtests", *flags, env={"CUDA_HOME": "/opt/cuda"}).stdout
    configures = [line for line in shown.splitlines() if "/configure " in line]
    assert [line.endswith(" --with-cuda=/opt/cuda") for line in configures] == [True, True]


@pytest.mark.slow
def test_rocr_is_refused_before_an_older_fabtests_is_built(ws):
    rocr = ["run-fabtests", "--memory", "d2d", "--device", "rocr"]
    assert "libfabric v2.1.0 do not know the device rocr" in ws.run(*rocr, code=2).stderr
    assert "v2.4.0 do not know" in ws.run(*rocr, "--ref", "v2.4.0", code=2).stderr
    source, tally = stand_in_libfabric(ws), ws.path / "configured"
    build = ["run-fabtests", "--source", source, "--client-args=-D rocr"]
    ws.write("libfabric/fabtests/common/shared.c", 'strncasecmp("cuda", optarg, 4)')
    assert "Use fabtests 2.5" in ws.run(*build, env={"TALLY": tally}, code=2).text
    assert not tally.exists()
    ws.write("libfabric/fabtests/common/shared.c", 'strncasecmp("rocr", optarg, 4)')
    ws.run(*build, env={"TALLY": tally})
    assert "--with-rocr" in tally.read_text()
