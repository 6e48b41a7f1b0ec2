"""A moto server on loopback, behind a front that does what moto does not, and injects faults.

The front keeps placement groups and client tokens, terminates nothing when one id is wrong,
lets instances take their time to shut down, and knows capacity reservations and the public
parameters of images.
"""

import io
import json
import logging
import os
import threading
import time
from collections import defaultdict
from dataclasses import dataclass
from urllib.parse import parse_qsl
from xml.sax.saxutils import escape

from fabci.cloud.api import Aws, AwsTimeouts, Clock
from tests.lab import boto_models

REGION, ZONES = "us-west-2", "abcd"
X86, ARM = "ami-0000000000000aaaa", "ami-0000000000000bbbb"
RED_HAT, ROCKY = "309956199498", "792107900819"
PUBLIC = {
    "ami-0000000000000a904": ("x86_64", "RHEL-9.4.0_HVM-20261201-x86_64-0-Hourly2-GP3", RED_HAT),
    "ami-0000000000000a910": ("x86_64", "RHEL-9.10.0_HVM-20261101-x86_64-0-Hourly2-GP3", RED_HAT),
    "ami-0000000000000b910": ("arm64", "RHEL-9.10.0_HVM-20261102-arm64-0-Hourly2-GP3", RED_HAT),
    "ami-0000000000000a911": ("x86_64", "RHEL-9.11.0_HVM_BETA-20261202-x86_64-0", RED_HAT),
    "ami-0000000000000f999": ("x86_64", "RHEL-9.99.0_HVM-20261203-x86_64-0", "111111111111"),
    "ami-0000000000000c906": ("x86_64", "Rocky-9-EC2-Base-9.6-20250531.0.x86_64", ROCKY),
}
"""Images that are found by their owner and name. One is a beta, and one a stranger's."""
_UBUNTU = "/aws/service/canonical/ubuntu/server"
PUBLIC_PARAMETERS = {
    "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-x86_64": X86,
    "/aws/service/ami-amazon-linux-latest/al2023-ami-kernel-default-arm64": ARM,
    f"{_UBUNTU}/22.04/stable/current/amd64/hvm/ebs-gp2/ami-id": X86,
    f"{_UBUNTU}/24.04/stable/current/arm64/hvm/ebs-gp3/ami-id": ARM,
}
CREDENTIALS = {"AWS_ACCESS_KEY_ID": "fake-id", "AWS_SECRET_ACCESS_KEY": "fake-secret"}


class FakeClock(Clock):
    def __init__(self):
        super().__init__()
        self.time = self.began = time.time()

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.check()
        self.time += seconds

    @property
    def waited(self):
        return self.time - self.began


@dataclass
class Fault:
    """What becomes of one call."""

    code: str = ""
    """The error that it is answered with. Without one, the connection is dropped."""
    acts: bool = False
    """It is carried out first."""
    then: object = None
    """Called before the answer."""


@dataclass
class Call:
    action: str
    parameters: dict

    def listed(self, prefix):
        return [value for key, value in self.parameters.items() if key.startswith(prefix)]

    def tags(self, number=1):
        values = self.listed(f"TagSpecification.{number}.Tag.")
        return dict(zip(values[::2], values[1::2], strict=True))


class Server:
    def __init__(self, directory):
        images = directory / "images.json"
        own = [_image(X86, "x86_64"), _image(ARM, "arm64")]
        images.write_text(json.dumps([*own, *(_image(ami, *rest) for ami, rest in PUBLIC.items())]))
        os.environ["MOTO_AMIS_PATH"] = str(images)
        from moto.server import DomainDispatcherApplication, create_backend_app
        from werkzeug.serving import make_server

        boto_models.share_between_sessions()
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.moto = DomainDispatcherApplication(create_backend_app)
        self.account = None
        self._servers = [
            make_server("127.0.0.1", 0, app, threaded=True)
            for app in (lambda *request: self.account(*request), self.moto)
        ]
        self.front, self.back = (f"http://127.0.0.1:{one.port}" for one in self._servers)
        for server in self._servers:
            threading.Thread(target=server.serve_forever, daemon=True).start()
        self.ec2, ssm = self._client("ec2"), self._client("ssm")
        for name, image in {
            "alinux2-x86_64": X86,
            "ubuntu1804-x86_64": X86,
            "alinux2-aarch64": ARM,
        }.items():
            ssm.put_parameter(Name=f"/ec2-imagebuilder/{name}/latest", Value=image, Type="String")
        self.ec2.create_key_pair(KeyName="ci")
        vpc = self.ec2.create_vpc(CidrBlock="10.0.0.0/16")["Vpc"]["VpcId"]
        self.subnets = {
            zone: self.ec2.create_subnet(
                VpcId=vpc, CidrBlock=f"10.0.{16 * n}.0/20", AvailabilityZone=REGION + zone
            )["Subnet"]["SubnetId"]
            for n, zone in reversed(list(enumerate(ZONES)))
        }
        self.group, self.closed_group = (
            self.ec2.create_security_group(GroupName=name, Description=name, VpcId=vpc)["GroupId"]
            for name in ("ci", "closed")
        )
        rules = [{"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": self.group}]}]
        self.ec2.authorize_security_group_ingress(GroupId=self.group, IpPermissions=rules)
        self.ec2.authorize_security_group_egress(GroupId=self.group, IpPermissions=rules)

    def close(self):
        for server in self._servers:
            server.shutdown()

    def _client(self, service):
        import boto3
        from botocore.config import Config

        keys = {name.lower(): value for name, value in CREDENTIALS.items()}
        direct = Config(proxies={})
        return boto3.client(service, REGION, endpoint_url=self.back, config=direct, **keys)


class Account:
    """The server, as one test has it."""

    def __init__(self, server):
        self.server, self.ec2, server.account = server, server.ec2, self
        self.calls, self.groups = [], {}
        self.faults = defaultdict(list)
        """By action, or by the number of a call: for its next calls."""
        self.clock = Clock()
        self.shutdown = 0
        """Seconds of `clock` for which an instance is shutting down."""
        self.on_launch = lambda: None
        self.reservation = {
            "availabilityZone": f"{REGION}d",
            "instanceType": "c5.18xlarge",
            "state": "active",
        }
        self._tokens, self._members, self._gone_at = {}, {}, {}
        self._lock = threading.Lock()
        self.env = {
            **CREDENTIALS,
            "AWS_ENDPOINT_URL": server.front,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "no_proxy": "127.0.0.1",
        }

    def connect(self):
        """For tests in this process, whose waits then take no time."""
        self.clock = FakeClock()
        return Aws(REGION, AwsTimeouts(300, 200, 3600), self.clock)

    def sent(self, action):
        return [call for call in self.calls if call.action == action]

    def instances(self):
        """Those that are not terminated, by id."""
        alive = [{"Name": "instance-state-name", "Values": ["pending", "running", "stopped"]}]
        batches = self.ec2.describe_instances(Filters=alive)["Reservations"]
        return {one["InstanceId"]: one for batch in batches for one in batch["Instances"]}

    def left(self):
        return [*self.instances(), *self.groups]

    def launch(self, **tags):
        """Behind fabci's back."""
        listed = [{"Key": key.replace("_", ":"), "Value": value} for key, value in tags.items()]
        marks = [{"ResourceType": "instance", "Tags": listed}] if tags else []
        reply = self.ec2.run_instances(ImageId=X86, MinCount=1, MaxCount=1, TagSpecifications=marks)
        return reply["Instances"][0]["InstanceId"]

    def empty(self):
        if left := list(self.instances()):
            self.ec2.terminate_instances(InstanceIds=left)

    def __call__(self, environ, start_response):
        body = environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        environ["wsgi.input"] = io.BytesIO(body)
        target = environ.get("HTTP_X_AMZ_TARGET", "").rpartition(".")[2]
        parameters = json.loads(body) if target else dict(parse_qsl(body.decode()))
        with self._lock:
            self.calls.append(call := Call(target or parameters["Action"], parameters))
            waiting = self.faults[len(self.calls)] or self.faults[call.action]
            fault = waiting.pop(0) if waiting else None
            if not fault or fault.acts:
                status, reply = self._answer(call, environ)
            if fault and fault.then:
                fault.then()
        if fault and not fault.code:
            environ["werkzeug.socket"].shutdown(2)
            raise ConnectionError
        if fault:
            status, reply = _error(fault.code, as_json=bool(target))
        start_response(f"{status} -", [("Content-Length", str(len(reply.encode())))])
        return [reply.encode()]

    def _answer(self, call, environ):
        def moto():
            said = []
            reply = b"".join(self.server.moto(environ, lambda status, *_: said.append(status)))
            return int(said[0][:3]), reply.decode()

        own = getattr(self, f"_{call.action}", None)
        return own(call, moto) if own else moto()

    def _RunInstances(self, call, moto):
        token, group = call.parameters["ClientToken"], call.parameters.get("Placement.GroupName")
        if token in self._tokens:
            first, answer = self._tokens[token]
            return answer if first == call else _error("IdempotentParameterMismatch")
        if group and group not in self.groups:
            return _error("InvalidPlacementGroup.Unknown")
        before = set(self.instances())
        self._tokens[token] = call, moto()
        self._members |= dict.fromkeys(set(self.instances()) - before, group)
        self.on_launch()
        return self._tokens[token][1]

    def _TerminateInstances(self, call, moto):
        ids, alive = call.listed("InstanceId."), self.instances()
        if not set(ids) <= {*alive, *self._gone_at}:
            return _error("InvalidInstanceID.NotFound")
        self._gone_at |= {n: self.clock.now() + self.shutdown for n in ids if n in alive}
        return moto()  # which, unlike EC2, refuses to do it twice

    def _DescribeInstances(self, call, moto):
        status, reply = moto()
        if any(self.clock.now() < end for end in self._gone_at.values()):
            reply = reply.replace("<name>terminated</name>", "<name>shutting-down</name>")
        return status, reply

    def _CreatePlacementGroup(self, call, moto):
        if (name := call.parameters["GroupName"]) in self.groups:
            return _error("InvalidPlacementGroup.Duplicate")
        self.groups[name] = call.tags()
        return _reply(call, "")

    def _DeletePlacementGroup(self, call, moto):
        if (name := call.parameters["GroupName"]) not in self.groups:
            return _error("InvalidPlacementGroup.Unknown")
        members = [one for one, group in self._members.items() if group == name]
        if any(
            one in self.instances() or self.clock.now() < self._gone_at.get(one, 0)
            for one in members
        ):
            return _error("InvalidPlacementGroup.InUse")
        del self.groups[name]
        return _reply(call, "")

    def _DescribePlacementGroups(self, call, moto):
        def item(name, tags):
            listed = (
                f"<item><key>{k}</key><value>{escape(v)}</value></item>" for k, v in tags.items()
            )
            return f"<item><groupName>{name}</groupName><tagSet>{''.join(listed)}</tagSet></item>"

        items = "".join(item(*group) for group in self.groups.items())
        return _reply(call, f"<placementGroupSet>{items}</placementGroupSet>")

    def _DescribeCapacityReservations(self, call, moto):
        item = "".join(f"<{key}>{value}</{key}>" for key, value in self.reservation.items())
        return _reply(call, f"<capacityReservationSet><item>{item}</item></capacityReservationSet>")

    def _GetParameters(self, call, moto):
        (name,) = call.parameters["Names"]
        if name not in PUBLIC_PARAMETERS:
            return moto()
        return 200, json.dumps({"Parameters": [{"Name": name, "Value": PUBLIC_PARAMETERS[name]}]})


def _reply(call, content):
    return 200, f"<{call.action}Response>{content}</{call.action}Response>"


def _error(code, as_json=False):
    status = 500 if code.startswith(("Insufficient", "Internal")) else 400
    if as_json:
        return status, json.dumps({"__type": code, "message": "injected"})
    error = f"<Error><Code>{code}</Code><Message>injected</Message></Error>"
    return status, f"<Response><Errors>{error}</Errors></Response>"


def _image(ami, arch, name="own", owner="123456789012"):
    return {
        **dict.fromkeys(("image_location", "description", "platform", "sriov")),
        "ami_id": ami,
        "name": name,
        "architecture": arch,
        "state": "available",
        "public": True,
        "owner_id": owner,
        "image_type": "machine",
        "hypervisor": "xen",
        "virtualization_type": "hvm",
        "root_device_type": "ebs",
        "root_device_name": "/dev/xvda",
    }
