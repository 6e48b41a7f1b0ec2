"""The tasks on EC2, as a user calls them."""

import base64
import json
import shutil
import signal
import subprocess

import pytest

from tests.cloud.test_launch import parts_of
from tests.lab.aws import ARM, Fault
from tests.lab.workspace import BIN, ROOT, eventually

LONG_AGO, FAR_AHEAD = "2001-01-01T00:00:00Z", "2101-01-01T00:00:00Z"
OWN_TASKS = """
import pathlib, time
from invoke import task
from fabci.tasks import namespace

@task
def broken(c):
    c.run("exit 7")

@task
def stuck(c):
    pathlib.Path("stuck").touch()
    time.sleep(600)

namespace.add_task(broken)
namespace.add_task(stuck)
"""


def expire(ws, out="fabci-out"):
    (ledger,), fleet = ws.state.glob("ledgers/*"), ws.path / out / ".fabci/fleet.json"
    for path, key in ((ledger, "kept_until"), (fleet, "expires")):
        path.write_text(json.dumps({**json.loads(path.read_text()), key: 1.0}))


def test_instances_that_are_gone_but_still_in_their_file_hold_nothing_up(ws, aws):
    ws.run("create-instance")
    stale = (path := ws.path / "fabci-out/.fabci/fleet.json").read_bytes()
    ws.run("terminate-instances")
    path.write_bytes(stale)
    ws.run("create-instance", "terminate-instances")
    assert len(aws.sent("RunInstances")) == 2


def test_bare_instances_are_kept_until_they_are_terminated(ws, aws):
    group = ws.run("ec2.create-pg").stdout.strip()
    ids = ws.run("create-instance", "--nodes", 3).stdout.split()
    assert set(ids) == set(aws.instances()) and list(aws.groups) == [group]
    assert aws.sent("RunInstances")[0].parameters["Placement.GroupName"] == group
    wanted = [aws.instances()[name]["PrivateIpAddress"] for name in ids]
    assert ws.run("ec2.get-instance-ip").stdout.split() == wanted
    assert ", ".join(wanted) in ws.run("new-report", "test-ssh", "--dry-run").stdout
    assert "it is kept until" in ws.run("cleanup").stdout
    assert "has instances already" in ws.run("create-instance", code=2).stderr
    assert "first" in ws.run("ec2.delete-pg", code=2).stderr
    ws.run("on-exit", "--dry-run")
    assert len(aws.left()) == 4
    ws.run("terminate-instances")
    assert aws.left() == [group]
    ws.run("ec2.delete-pg")
    assert "no instances" in ws.run("terminate-instances", "ec2.delete-pg", "on-exit").stdout


def test_the_scripts_variables_work(ws, aws):
    ws.write("data.sh", "#!/bin/sh\necho ours\n")
    del ws.env["FABCI_EC2_SECURITY_GROUP"], ws.env["FABCI_EC2_KEYPAIR"]
    env = {
        "PROVIDER": "efa",
        "NODES": "2",
        "label": "al2023",
        "ami_arch": "aarch64",
        "slave_security_group": aws.server.group,
        "slave_keypair": "ci",
        "BUILD_SUBNET_ID": f"{aws.server.subnets['d']}\t{aws.server.subnets['a']}",
        "BUILD_GDR": "0",
        "ENABLE_PLACEMENT_GROUP": "1",
        "USER_DATA_FILE": "data.sh",
        "CapacityReservationId": "cr-12",
    }
    aws.reservation["instanceType"] = "c6gn.16xlarge"
    ws.run("create-instance", "--tag", "a-b=c=d", "on-exit", env=env)
    (call,) = aws.sent("RunInstances")
    wanted = {"c6gn.16xlarge", ARM, "2", "efa", aws.server.subnets["d"], "cr-12", "c=d"}
    assert wanted <= set(call.parameters.values()) and "Placement.GroupName" in call.parameters
    data = base64.b64decode(call.parameters["UserData"])
    assert any(b"echo ours" in text for _, text in parts_of(data))
    ws.run("doctor", env={"NODES": "node1,node2", "label": "a b"})


@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (["--arch", "aarch64", "--provider", "udp"], {}, "no instance type for udp on aarch64"),
        (["--arch", "aarch64", "--gdr"], {}, "GPUDirect on aarch64"),
        ([], {"ami_arch": "ppc"}, "ami_arch: unknown value"),
        (["--label", "ubunto"], {}, 'Did you mean "ubuntu"?'),
        ([], {"FABCI_EC2_KEYPAIR": ""}, "--keypair is required"),
        (["--user-data", "none"], {}, "cannot read the user data"),
        (["--tag", "fabci:owner=you"], {}, "is reserved"),
    ],
)
def test_the_impossible_is_refused_before_any_call(ws, aws, arguments, env, message):
    assert message in ws.run("create-instance", *arguments, env=env, code=2).stderr
    assert not aws.calls


def test_missing_credentials_and_permissions_say_which(ws, aws):
    none = {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}
    assert "no AWS credentials" in ws.run("create-instance", env=none, code=65).text
    aws.faults["GetParameters"] = [Fault("AccessDeniedException")]
    assert "permission ssm:GetParameters" in ws.run("create-instance", code=65).text


def test_exhausted_capacity_exits_65_and_leaves_no_group(ws, aws):
    aws.faults["RunInstances"] = [Fault("InsufficientInstanceCapacity")] * 99
    ws.run("create-instance", "--placement-group", "--capacity-timeout", "0.1", code=65)
    assert ws.only_case()["infrastructure"] and aws.sent("CreatePlacementGroup")
    # The tests that were meant for them do not run on this machine instead.
    assert "are not all there" in ws.run("run-loopback-app", "--command", "true", code=65).stderr


def test_one_bad_id_does_not_save_the_others(ws, aws):
    ids = f"{aws.launch()},i-0123456789abcdef0,nonsense,{aws.launch()}"
    result = ws.run("terminate-instances", "--ids", ids, code=2)
    assert "i-0123456789abcdef0: EC2 does not know it; nonsense" in result.stderr


@pytest.mark.parametrize(
    ("middle", "code"),
    [
        (["test-ssh", "--timeout", "nonsense"], 2),
        (["junit-xml", "--log", "bad.tap"], 1),
        (["broken"], 7),
    ],
)
def test_on_exit_runs_when_a_chain_fails(ws, aws, middle, code):
    ws.write("tasks.py", OWN_TASKS)
    ws.write("bad.tap", "1..1\nnot ok 1\n")
    chain = ["create-instance", "--placement-group", "--out", "o u t", *middle, "on-exit", "--tap"]
    ws.run(*chain, program="inv", code=code)
    assert not aws.left() and (ws.path / "o u t/results.tap").exists()
    teardown = ws.cases("ec2-teardown", "o u t")
    assert [case["outcome"] for case in teardown.values()] == ["passed", "passed"]
    assert (ws.path / "o u t" / teardown["instances"]["outputs"][0]["log"]).exists()
    ws.run("exit-status", "--out", "o u t", code=1)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_on_exit_runs_when_a_chain_is_ended(ws, aws, number):
    ws.write("tasks.py", OWN_TASKS)
    process = ws.start("create-instance", "stuck", "on-exit", program="inv")
    eventually((ws.path / "stuck").exists)
    assert "is still running" in ws.run("cleanup").stdout and aws.instances()
    process.send_signal(number)
    ws.finish(process, code=None)
    assert not aws.left()
    ws.run("exit-status", code=1)


def test_a_killed_launch_is_undone_by_its_watchdog(ws, aws):
    aws.faults["RunInstances"] = [Fault(acts=True, then=lambda: process.kill())]
    process = ws.start("create-instance", "--placement-group")
    ws.finish(process, code=-signal.SIGKILL)
    eventually(lambda: not ws.leftovers())


def test_on_exit_goes_on_after_a_step_fails_and_keeps_the_code(ws, aws):
    ws.run("create-instance", "--placement-group")
    aws.faults["DeletePlacementGroup"] = [Fault("UnauthorizedOperation")]
    ws.run("on-exit", "--dir", "missing", "--status", 3, code=3)
    assert ws.outcomes("ec2-teardown") == {
        "logs": "error",
        "instances": "passed",
        "placement group": "error",
    }
    assert len(aws.left()) == 1
    ws.run("cleanup")


def test_on_exit_converts_the_scripts_logs_and_exits_with_the_verdict(ws, aws):
    ws.run("create-instance")
    ws.write("fabci-out/temp_execute_ring_c_ompi.txt", "+ mpirun ring_c\nSegmentation fault\n")
    ws.run("on-exit", code=1)
    assert any("ring_c_ompi" in name for name in ws.suites())


def test_a_damaged_report_does_not_keep_instances_alive(ws, aws):
    ws.run("create-instance")
    ws.write("fabci-out/results.json", "{")
    assert "the report is not complete" in ws.run("on-exit", code=None).stderr


def test_expired_instances_are_no_hosts_and_cleanup_removes_them(ws, aws):
    ws.run("create-instance", "--placement-group")
    expire(ws)
    assert "expired" in ws.run("test-ssh", code=65).stderr
    shutil.rmtree(ws.path / "fabci-out")
    assert "would remove" in ws.run("cleanup", "--dry-run").stdout and len(aws.left()) == 2
    ws.run("cleanup")


def test_without_a_ledger_cleanup_removes_only_our_own_that_has_expired(ws, aws):
    ws.env["FABCI_EC2_OWNER"] = "ci"
    ws.run("create-instance", "--placement-group", "--lifetime", "1")
    shutil.rmtree(ws.state)
    ours = set(aws.left())
    others = {
        aws.launch(),
        aws.launch(fabci_owner="ci-2", fabci_run="1", fabci_expires=LONG_AGO),
        aws.launch(fabci_owner="ci", fabci_run="2", fabci_expires=FAR_AHEAD),
        aws.launch(fabci_owner="ci", fabci_run="3", fabci_expires="soon"),
    }
    aws.groups["theirs"] = {"fabci:owner": "ci-2", "fabci:run": "1", "fabci:expires": LONG_AGO}
    calls = len(aws.calls)
    ws.run("cleanup", env={"FABCI_EC2_SECURITY_GROUP": ""})
    assert len(aws.calls) == calls  # nothing names EC2
    eventually(lambda: ws.run("cleanup", "--dry-run").stdout.count("would remove") == 2)
    assert ours < set(aws.left())
    ws.run("cleanup")
    assert set(aws.left()) == {*others, "theirs"}
    aws.empty()
    aws.groups.clear()


@pytest.mark.parametrize("lifetime", ["1", "1h"])
def test_another_containers_ledger_protects_its_instances_until_they_expire(ws, aws, lifetime):
    ws.run("create-instance", "--placement-group", "--lifetime", lifetime)
    (ledger,) = ws.state.glob("ledgers/*")
    record = json.loads(ledger.read_text())
    record["lease"]["pid_namespace"] = "pid:[1]"
    ledger.write_text(json.dumps(record))
    if lifetime == "1":
        eventually(lambda: ws.run("cleanup", "--dry-run").stdout.count("would remove") == 2)
    assert "another container" in ws.run("cleanup").stdout
    assert len(aws.left()) == (0 if lifetime == "1" else 2)
    ws.run("on-exit")


def test_an_installers_query_is_masked_when_the_launch_fails(ws, aws):
    aws.faults["RunInstances"] = [Fault("VcpuLimitExceeded")]
    env = {"EFA_INSTALLER_URL": "file:///efa.tgz?k=Qx81hidden"}
    texts = [ws.run("create-instance", env=env, code=65).text]
    texts += [one.read_text() for one in (ws.path / "fabci-out").rglob("*") if one.is_file()]
    assert any("efa.tgz?***" in text for text in texts)
    assert not any("Qx81hidden" in text for text in texts)


def test_the_makefile_runs_on_exit_after_a_recipe_fails(ws, aws):
    make = ["make", "-C", ROOT, "-o", "setup", "ec2", f"INV={BIN / 'fabci'}"]
    env = {**ws.env, "FABCI_OUT": str(ws.path / "fabci-out"), "FABCI_SSH_CONFIG": "/missing"}
    done = subprocess.run(make, env=env, capture_output=True, text=True)
    assert done.returncode and "/missing does not exist" in done.stderr
    assert ws.outcomes("ec2-teardown") == {"instances": "passed"}
    ws.run("exit-status", code=1)


def test_it_works_on_plain_moto(ws, aws):
    # The public parameters in moto name images that this server does not have.
    env = {"AWS_ENDPOINT_URL": aws.server.back}
    ws.run("create-instance", "--nodes", 2, "--label", "alinux", "on-exit", env=env)
    assert ws.outcomes("ec2-teardown") == {"instances": "passed"} and not aws.calls


def test_on_exit_leaves_alone_what_its_chain_did_not_launch(ws, aws):
    ws.write("tasks.py", OWN_TASKS)
    process = ws.start("create-instance", "stuck", "on-exit", program="inv")
    eventually((ws.path / "stuck").exists)
    assert "left alone" in ws.run("create-instance", "on-exit", code=2).stderr
    assert "still going" in ws.run("terminate-instances", code=2).stderr
    assert len(aws.instances()) == 1
    process.terminate()
    ws.finish(process, code=None)


def test_a_running_chain_keeps_its_hold_and_what_it_holds(ws, aws):
    ws.write("tasks.py", OWN_TASKS)
    process = ws.start("create-instance", "--placement-group", "stuck", "on-exit", program="inv")
    try:
        eventually((ws.path / "stuck").exists)
        (held,) = aws.instances()
        ws.run("terminate-instances", "--ids", aws.launch())
        (ws.path / "link").symlink_to("fabci-out")
        for words in (
            ["terminate-instances", "--ids", held],
            ["terminate-instances", "--ids", held, "--out", "other"],
            ["ec2.delete-pg"],
            ["on-exit", "--out", "link"],
        ):
            assert "still going" in ws.run(*words, code=2).stderr
        assert "is still running" in ws.run("cleanup").stdout and held in aws.left()
    finally:
        process.terminate()
        ws.finish(process, code=None)


def test_removing_a_part_does_not_make_a_leak_kept(ws, aws):
    ws.run("create-instance", "--placement-group")
    aws.faults["DeletePlacementGroup"] = [Fault("UnauthorizedOperation")] * 2
    ws.run("on-exit", code=65)
    ws.run("ec2.delete-pg", code=65)
    ws.run("cleanup")
    assert not aws.left()


def test_a_chain_keeps_its_instances_whatever_happens_to_out(ws, aws):
    look = ["test-ssh", "--dry-run", "--out", "b"]
    done = ws.run("on-exit", "create-instance", *look, "on-exit", program="inv")
    assert "for 10.0." in done.stdout and ws.outcomes(out="b") == {"instances": "passed"}
    here = ["run-loopback-app", "--command", "true"]
    assert "no instances" in ws.run(*here, env={"FABCI_EC2_FLEET": "fabci-out"}, code=65).stderr


@pytest.mark.parametrize("damaged", ["fabci-out", "fabci-out/.fabci/fleet.json", "fabci.toml"])
def test_on_exit_needs_neither_the_directory_nor_the_settings_file(ws, aws, damaged):
    ws.run("create-instance", "--placement-group")
    shutil.rmtree(ws.path / damaged) if damaged == "fabci-out" else ws.write(damaged, "{")
    ws.run("on-exit")


CHAIN = ["create-instance", "--provider", "efa", "--nodes", 2, "--placement-group", "on-exit"]
CALLS = [
    *("GetParameters", "DescribeImages", "DescribeInstanceTypes", "DescribeSecurityGroups"),
    *("DescribeSubnets", "CreatePlacementGroup", "RunInstances", "DescribeInstances"),
    *("TerminateInstances", "DescribeInstances", "DescribeInstances", "DeletePlacementGroup"),
]
FAULTS = ["error", "error after it acted", "kill", "kill after it acted"]


def test_the_sweep_below_covers_every_call(ws, aws):
    ws.run(*CHAIN)
    assert [call.action for call in aws.calls] == CALLS


def sweep():
    for number, action in enumerate(CALLS, 1):
        for fault in FAULTS:
            is_quick = number in (6, 7, 9) and fault.endswith("acted")
            marks = [] if is_quick else [pytest.mark.slow]
            yield pytest.param(number, fault, marks=marks, id=f"{number} {action}: {fault}")


@pytest.mark.parametrize(("number", "fault"), list(sweep()))
def test_no_fault_at_any_call_leaves_anything_after_cleanup(ws, aws, number, fault):
    acts = fault.endswith("acted")
    if fault.startswith("kill"):
        aws.faults[number] = [Fault(acts=acts, then=ws.kill_everything)]
    elif acts:  # its reply is lost, and the call that repeats it is refused
        aws.faults |= {number: [Fault(acts=True)], number + 1: [Fault("UnauthorizedOperation")]}
    else:
        aws.faults[number] = [Fault("UnauthorizedOperation")]
    code = ws.run(*CHAIN, code=None).returncode
    assert not any(aws.faults.values())
    # The first request to terminate is only a head start on the second.
    # A group that is seen to be gone needs no second request.
    is_harmless = number == 9 or (number == 12 and acts)
    assert code == (-9 if fault.startswith("kill") else 0 if is_harmless else 65)
    ws.run("cleanup", env={"FABCI_EC2_SECURITY_GROUP": ""})
    assert not aws.left()
