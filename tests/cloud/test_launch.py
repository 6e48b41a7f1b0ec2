"""What is sent to EC2, and how its answers are taken. Waits run on a fake clock."""

import base64
import email
import gzip
import json
import os
import re
import shutil
import subprocess

import pytest

from fabci.cloud import removal
from fabci.cloud.api import AwsTimeouts
from fabci.cloud.fleet import VERSION, Fleet
from fabci.cloud.launch import FleetLauncher, addresses
from fabci.cloud.request import InstanceSpec, LaunchRequest, user_data
from fabci.config.ec2 import Ec2
from fabci.config.settings import Settings
from fabci.model.errors import FabciError, InfrastructureError, Interrupted, UsageError
from tests.lab.aws import ARM, X86, Fault
from tests.lab.workspace import ROOT, eventually, require

NO_ROOM, NOT_FOUND = "InsufficientInstanceCapacity", "InvalidInstanceID.NotFound"


class Attempt:
    def __init__(self, account, provider="tcp", **options):
        options = {"security_group": account.server.group, "keypair": "ci", "nodes": 2, **options}
        self.settings = Settings("c", "s", "o", provider=provider, ec2=Ec2(**options))
        self.aws = aws = account.connect()
        self.fleet = Fleet(
            VERSION, os.urandom(8).hex(), aws.region, aws.endpoint, aws.timeouts, 4e9
        )
        self.written = []
        self.launcher = FleetLauncher(
            aws, self.fleet, lambda: self.written.append(list(self.fleet.instances)), print
        )

    def launch(self):
        self.request = LaunchRequest.of(InstanceSpec.of(self.settings), self.aws)
        if self.settings.ec2.placement_group:
            self.launcher.create_group(self.settings.ec2)
        self.subnet = self.launcher.create_instances(self.request)
        return self

    def remove(self):
        removal.remove_all(self.aws, self.fleet)
        assert self.fleet.is_empty


def sent_subnets(aws):
    zones = {subnet: zone for zone, subnet in aws.server.subnets.items()}
    return "".join(
        zones[c.parameters["NetworkInterface.1.SubnetId"]] for c in aws.sent("RunInstances")
    )


@pytest.mark.parametrize(
    ("provider", "options", "kind", "image", "efas", "volume"),
    [
        ("efa", {}, "c5n.18xlarge", X86, 1, "64"),
        ("tcp", {}, "c5.18xlarge", X86, 0, "64"),
        ("shm", {"volume_size": 100}, "c5.18xlarge", X86, 0, "100"),
        ("efa", {"gdr": True}, "p4d.24xlarge", X86, 4, "64"),
        ("efa", {"arch": "aarch64"}, "c6gn.16xlarge", ARM, 1, "15"),
        ("tcp", {"arch": "aarch64"}, "c6g.4xlarge", ARM, 0, "15"),
        ("udp", {"instance_types": {"x86_64-udp": "m5.large"}}, "m5.large", X86, 0, "64"),
    ],
)
def test_the_type_image_and_interfaces_follow_the_table(
    aws, provider, options, kind, image, efas, volume
):
    attempt = Attempt(aws, provider, **options).launch()
    (call,) = aws.sent("RunInstances")
    sent = call.parameters
    assert (sent["InstanceType"], sent["ImageId"]) == (kind, image)
    assert (sent["MinCount"], sent["MaxCount"], sent["KeyName"]) == ("2", "2", "ci")
    assert call.listed("NetworkInterface.").count("efa") == efas
    assert sent.get("BlockDeviceMapping.1.Ebs.VolumeSize") == volume
    assert sent["InstanceInitiatedShutdownBehavior"] == "terminate"
    assert attempt.request.warnings == []
    if efas > 1:
        places = [
            [sent[f"NetworkInterface.{n}.{k}Index"] for k in ("NetworkCard", "Device")]
            for n in (1, 2, 4)
        ]
        assert places == [["0", "0"], ["1", "1"], ["3", "1"]]
    attempt.remove()


def test_every_resource_is_tagged(aws, monkeypatch):
    monkeypatch.setenv("BUILD_NUMBER", "7")
    attempt = Attempt(aws, placement_group=True, owner="us", tags={"cost-center": "a, b"}).launch()
    (call,), (group,) = aws.sent("RunInstances"), aws.sent("CreatePlacementGroup")
    kinds = [call.parameters[f"TagSpecification.{n}.ResourceType"] for n in (1, 2, 3)]
    assert kinds == ["instance", "volume", "network-interface"]
    assert call.tags(1) == call.tags(2) == call.tags(3) == group.tags()
    assert call.tags() == {
        "Name": f"fabci-{attempt.fleet.id}",
        "Build_Number": "7",
        "cost-center": "a, b",
        "fabci:owner": "us",
        "fabci:run": attempt.fleet.id,
        "fabci:expires": "2096-10-02T07:06:40Z",
    }
    assert group.parameters["Strategy"] == "cluster"
    assert call.parameters["Placement.GroupName"] == group.parameters["GroupName"]
    attempt.remove()


def test_a_reservation_is_a_target_in_its_own_zone(aws):
    Attempt(aws, capacity_reservation="cr-1").launch().remove()
    assert aws.sent("RunInstances")[0].listed("CapacityReservation") == ["cr-1"]
    assert sent_subnets(aws) == "d" and not aws.sent("RunInstances")[0].listed("InstanceMarket")


@pytest.mark.parametrize(
    ("kind", "market", "is_placed"),
    [
        ({"reservationType": "capacity-block"}, "capacity-block", False),
        ({"interruptible": "true"}, "interruptible-capacity-reservation", True),
    ],
)
def test_a_reservations_kind_picks_the_market(aws, kind, market, is_placed):
    aws.reservation |= kind
    subnets = [aws.server.subnets["d"]]
    Attempt(
        aws, capacity_reservation="cr-1", subnets=subnets, placement_group=True
    ).launch().remove()
    (call,) = aws.sent("RunInstances")
    assert call.parameters["InstanceMarketOptions.MarketType"] == market
    assert call.listed("CapacityReservation") == ["cr-1"]
    assert bool(call.listed("Placement.")) == is_placed


@pytest.mark.parametrize(
    ("facts", "code", "message"),
    [
        ({"instanceType": "p5.48xlarge"}, 2, "Give --instance-type p5.48xlarge"),
        ({"state": "scheduled", "startDate": "2031-02-03T11:30:00Z"}, 65, "at 2031-02-03 11:30"),
        ({"state": "expired"}, 65, "cr-1 is expired"),
    ],
)
def test_a_reservation_that_cannot_be_used_is_not_waited_for(aws, facts, code, message):
    aws.reservation |= facts
    with pytest.raises(FabciError, match=message) as raised:
        Attempt(aws, capacity_reservation="cr-1").launch()
    assert raised.value.exit_code == code and not aws.sent("RunInstances")


@pytest.mark.parametrize(
    ("options", "image"),
    [
        ({"label": "ubuntu2204"}, X86),
        ({"label": "ubuntu2404", "arch": "aarch64"}, ARM),
        ({"label": "rhel9"}, "ami-0000000000000a910"),
        ({"label": "rhel9", "arch": "aarch64"}, "ami-0000000000000b910"),
        ({"label": "rocky9"}, "ami-0000000000000c906"),
        ({"label": "alinux", "arch": "aarch64"}, ARM),
        ({"label": "rhel9", "parameter": "/ec2-imagebuilder/alinux2-{arch}/latest"}, X86),
    ],
)
def test_a_label_finds_its_image(aws, options, image):
    attempt = Attempt(aws, **options)
    assert LaunchRequest.of(InstanceSpec.of(attempt.settings), attempt.aws).image == image


def test_efa_in_a_closed_security_group_gets_a_warning(aws):
    attempt = Attempt(aws, "efa", security_group=aws.server.closed_group)
    assert (
        "all traffic"
        in LaunchRequest.of(InstanceSpec.of(attempt.settings), attempt.aws).warnings[0]
    )


@pytest.mark.parametrize(
    ("provider", "options", "message"),
    [
        ("tcp", {"label": "rhel"}, "no parameter /ec2-imagebuilder/rhel7-x86_64/latest"),
        ("tcp", {"label": "rocky9", "arch": "aarch64"}, "792107900819 has no image Rocky-9"),
        ("tcp", {"ami": ARM}, "is for aarch64"),
        ("tcp", {"ami": "ami-0123456789abcdef0"}, "ami-0123456789abcdef0"),
        ("efa", {"instance_type": "t3.micro"}, "t3.micro has no EFA"),
        ("tcp", {"zones": ["f"]}, "no subnet in us-west-2f"),
        ("tcp", {"volume_size": 1}, "at least"),
    ],
)
def test_what_ec2_shows_to_be_impossible_is_bad_usage(aws, provider, options, message):
    with pytest.raises(FabciError, match=message) as caught:
        Attempt(aws, provider, **options).launch()
    assert caught.value.exit_code == 2 and not aws.sent("RunInstances")


def test_no_room_moves_to_the_next_subnet_at_once(aws):
    aws.faults["RunInstances"] = [Fault(NO_ROOM), Fault("Unsupported")]
    attempt = Attempt(aws).launch()
    assert (sent_subnets(aws), aws.clock.waited) == ("abc", 0)
    assert {one["SubnetId"] for one in aws.instances().values()} == {attempt.subnet}
    assert len({call.parameters["ClientToken"] for call in aws.sent("RunInstances")}) == 3
    attempt.remove()


@pytest.mark.parametrize(
    ("kind", "arch"),
    [("c7gn.16xlarge", "x86_64"), ("hpc6a.48xlarge", "aarch64"), ("c5n.9xlarge", "aarch64")],
)
def test_a_type_of_another_architecture_is_refused_before_any_call(aws, kind, arch):
    with pytest.raises(UsageError, match=f"{kind} is for .*--arch is {arch}"):
        Attempt(aws, instance_type=kind, arch=arch).launch()
    assert not aws.calls
    assert (
        InstanceSpec.of(Attempt(aws, instance_type="g4dn.metal").settings).instance_type
        == "g4dn.metal"
    )


def test_no_room_that_shows_after_the_launch_moves_to_the_next_subnet(aws):
    attempt = Attempt(aws)
    listed = attempt.aws.instances

    def one_has_ended(filters):
        attempt.aws.instances = listed
        found = listed(filters)
        ended = {"State": {"Name": "shutting-down"}, "StateReason": {"Code": f"Server.{NO_ROOM}"}}
        return found | {min(found): ended}

    attempt.aws.instances = one_has_ended
    attempt.launch()
    assert sent_subnets(aws) == "ab" and set(aws.instances()) == set(attempt.fleet.instances)
    attempt.remove()


def test_exhausted_capacity_names_each_subnets_last_error(aws):
    aws.faults["RunInstances"] = [Fault(NO_ROOM), Fault("Unsupported")] * 50
    attempt = Attempt(aws, subnets=[aws.server.subnets["d"], aws.server.subnets["a"]])
    with pytest.raises(InfrastructureError, match=f"(?s)in 600 s.*{NO_ROOM}.*Unsupported"):
        attempt.launch()
    assert sent_subnets(aws).startswith("dadada") and aws.clock.waited == pytest.approx(600)
    assert attempt.fleet.is_empty


@pytest.mark.parametrize(
    "faults",
    [
        [Fault("RequestLimitExceeded")] * 5,
        [Fault(acts=True)],
        [Fault()],
        [Fault("InternalError", acts=True), Fault("Unavailable")],
    ],
    ids=["throttled", "reply lost", "request lost", "error after the fact"],
)
def test_a_repeated_launch_is_the_same_request(aws, faults):
    aws.faults["RunInstances"] = list(faults)
    attempt = Attempt(aws).launch()
    first, *others = aws.sent("RunInstances")
    assert others == [first] * len(faults) and aws.clock.waited > 0
    assert set(aws.instances()) == set(attempt.fleet.instances) and len(aws.instances()) == 2
    attempt.remove()


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("VcpuLimitExceeded", "VcpuLimitExceeded"),
        ("UnsupportedOperation", "UnsupportedOperation"),
        ("UnauthorizedOperation", "lack the permission ec2:RunInstances"),
        ("AuthFailure", "does not accept the credentials"),
    ],
)
def test_any_other_error_stops_at_once(aws, code, message):
    aws.faults["RunInstances"] = [Fault(code)]
    with pytest.raises(InfrastructureError, match=message):
        Attempt(aws).launch()
    assert (len(aws.sent("RunInstances")), aws.clock.waited) == (1, 0)


def test_a_launch_that_is_never_answered_is_found_by_its_tag(aws):
    aws.faults["RunInstances"] = [Fault(acts=True)] * 100
    attempt = Attempt(aws)
    with pytest.raises(InfrastructureError, match="did not get through in 300 s"):
        attempt.launch()
    assert len(aws.instances()) == 2 and not attempt.fleet.instances
    attempt.remove()


@pytest.mark.parametrize("refusal", [NO_ROOM, "InvalidPlacementGroup.Unknown"])
def test_a_lost_reply_and_then_a_refusal_leave_one_set_of_instances(aws, refusal):
    aws.faults["RunInstances"] = [Fault(acts=True), Fault(refusal)]
    attempt = Attempt(aws, placement_group=True).launch()
    assert set(aws.instances()) == set(attempt.fleet.instances) and len(aws.instances()) == 2
    attempt.remove()


def test_a_placement_group_may_be_late_or_made_twice(aws):
    aws.faults["CreatePlacementGroup"] = [Fault(acts=True)]
    aws.faults["RunInstances"] = [Fault("InvalidPlacementGroup.Unknown")] * 2
    attempt = Attempt(aws, placement_group=True).launch()
    assert (len(aws.groups), len(aws.instances())) == (1, 2)
    attempt.remove()


def test_new_instances_that_are_not_found_yet_are_launched_once(aws):
    aws.faults["DescribeInstances"] = [Fault(NOT_FOUND)] * 3
    attempt = Attempt(aws).launch()
    assert len(aws.sent("RunInstances")) == 1 and all(attempt.fleet.instances.values())
    ids = list(attempt.fleet.instances)[::-1]
    assert list(addresses(attempt.aws, ids)) == ids
    attempt.remove()


def test_an_interrupt_in_that_wait_still_terminates_them(aws):
    def interrupt():
        if aws.sent("DescribeInstances") and not aws.sent("TerminateInstances"):
            raise Interrupted(2)

    aws.faults["DescribeInstances"] = [Fault(NOT_FOUND)]
    aws.faults["TerminateInstances"] = [Fault(NOT_FOUND)] * 5
    attempt = Attempt(aws)
    aws.clock.check = interrupt
    with pytest.raises(Interrupted):
        attempt.launch()
    assert set(attempt.written[-1]) == set(aws.instances())
    attempt.remove()


def test_the_wait_for_an_address_is_bounded(aws):
    with pytest.raises(InfrastructureError, match="after 200 s, EC2 knows no i-0123"):
        addresses(aws.connect(), ["i-0123"])


def test_an_instance_that_dies_at_its_start_fails_the_launch(aws):
    aws.on_launch = lambda: aws.ec2.terminate_instances(InstanceIds=[min(aws.instances())])
    attempt = Attempt(aws)
    with pytest.raises(InfrastructureError, match="is terminated"):
        attempt.launch()
    attempt.remove()


def test_sixteen_minutes_of_shutting_down_are_survived(aws):
    attempt = Attempt(aws, placement_group=True).launch()
    aws.shutdown = 16 * 60
    attempt.remove()
    assert 16 * 60 <= aws.clock.waited <= 16 * 60 + 15


def test_a_group_is_deleted_once_it_is_no_longer_in_use(aws):
    attempt = Attempt(aws, placement_group=True).launch()
    aws.shutdown = 16 * 60
    removal.ask_to_terminate(attempt.aws, attempt.fleet.instances)
    removal.delete_group(attempt.aws, attempt.fleet.group)
    assert aws.clock.waited >= 16 * 60


def test_what_never_goes_is_named(aws):
    attempt = Attempt(aws, placement_group=True).launch()
    aws.shutdown, attempt.aws.timeouts = 900, AwsTimeouts(300, 0, 60)
    with pytest.raises(InfrastructureError, match="still shutting-down after 60 s"):
        attempt.remove()
    with pytest.raises(InfrastructureError, match=f"{attempt.fleet.group} is still in use"):
        removal.delete_group(attempt.aws, attempt.fleet.group)
    aws.clock.sleep(3600)
    attempt.remove()


@pytest.mark.parametrize("instances", [{"i-0123": ""}, {}])
def test_another_accounts_credentials_do_not_count_as_proof(aws, instances):
    attempt = Attempt(aws)
    attempt.fleet.instances, attempt.fleet.security_group = dict(instances), "sg-0123"
    attempt.fleet.group = "unseen"
    with pytest.raises(InfrastructureError, match="another account"):
        attempt.remove()
    assert (attempt.fleet.instances, attempt.fleet.group) == (instances, "unseen")
    attempt.fleet.security_group = aws.server.group
    attempt.remove()


def test_under_a_policy_on_tags_what_is_gone_is_unauthorized(aws):
    attempt = Attempt(aws)
    attempt.fleet.instances, attempt.fleet.group = {"i-0123": ""}, "gone"
    for action in ("TerminateInstances", "DeletePlacementGroup"):
        aws.faults[action] = [Fault("UnauthorizedOperation")]
    attempt.remove()


def test_instances_that_only_their_tag_tells_go_too(aws):
    attempt = Attempt(aws).launch()
    aws.launch(fabci_run=attempt.fleet.id)
    attempt.remove()


def parts_of(data):
    whole = email.message_from_bytes(gzip.decompress(data) if data[:1] == b"\x1f" else data)
    leaves = [part for part in whole.walk() if not part.is_multipart()]
    return [(part.get_content_type(), part.get_payload(decode=True)) for part in leaves]


SCRIPT = "#!/bin/sh\necho 'grüß' {x}\n"
ARCHIVE = (
    'Content-Type: multipart/mixed; boundary="b"\nMIME-Version: 1.0\n\n'
    f"--b\nContent-Type: text/plain; charset=utf-8\n\n{SCRIPT}\n--b--\n"
)


@pytest.mark.parametrize(
    "saved",
    [
        SCRIPT.encode(),
        SCRIPT.replace("\n", "\r\n").encode("utf-8-sig"),
        SCRIPT.encode("utf-16"),
        gzip.compress(SCRIPT.encode(), mtime=0),
        ARCHIVE.encode(),
    ],
    ids=["plain", "Windows", "UTF-16", "gzip", "MIME"],
)
def test_the_users_data_goes_beside_the_expiry(tmp_path, saved):
    (tmp_path / "data").write_bytes(saved)
    hook, own = parts_of(user_data(tmp_path / "data", 1234))
    assert hook[0] == "text/cloud-boothook" and b'"1234"' in hook[1]
    assert own == ("text/plain", SCRIPT.encode())


def test_large_user_data_is_compressed_or_refused(tmp_path):
    (tmp_path / "data").write_text(long := SCRIPT + "true\n" * 3200)
    assert parts_of(user_data(tmp_path / "data", 0))[1][1] == long.encode()
    (tmp_path / "data").write_bytes(os.urandom(17000))
    with pytest.raises(UsageError, match="EC2 takes 16384"):
        user_data(tmp_path / "data", 0)


def test_an_instance_shuts_down_at_its_expiry_and_not_before(aws, tmp_path):
    """The script that was sent runs on a PATH that has only stand-ins for what matters."""
    require("shellcheck")
    attempt = Attempt(aws).launch()
    attempt.remove()
    ((_, hook),) = parts_of(base64.b64decode(aws.sent("RunInstances")[0].parameters["UserData"]))
    subprocess.run(["shellcheck", "-"], input=hook, check=True)
    now, down = tmp_path / "now", tmp_path / "down"
    now.write_text(f"{int(attempt.fleet.expires) - 60}\n")
    stand_ins = {
        "date": f"read t <{now}; echo $t",
        "sleep": f"read t <{now}; echo $((t + $1)) >{now}",
        "shutdown": f'read t <{now}; echo "$* $t" >{down}',
    }
    (programs := tmp_path / "bin").mkdir()
    for name, code in stand_ins.items():
        (programs / name).write_text(f"#!/bin/sh\n{code}\n")
        (programs / name).chmod(0o755)
    for name in ("sh", "setsid"):
        (programs / name).symlink_to(shutil.which(name))
    subprocess.run([programs / "sh"], input=hook, env={"PATH": str(programs)}, check=True)
    assert eventually(lambda: down.exists() and down.read_text()) == "-h now 4000000000\n"


def test_the_documented_policy_allows_exactly_the_calls_in_the_source():
    policy = json.loads((ROOT / "docs/ec2.md").read_text().split("```json")[1].split("```")[0])
    allowed = set(re.findall(r"\w+:(\w+)", str([rule["Action"] for rule in policy["Statement"]])))
    source = "".join(path.read_text() for path in (ROOT / "ci/fabci/cloud").glob("*.py"))
    called = re.findall(r'\.(?:call|find)\(\s*"(\w+)"', source)
    assert allowed == {"CreateTags", *(name.title().replace("_", "") for name in called)}
