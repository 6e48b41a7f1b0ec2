"""Turn the `[ec2]` settings into the parameters of RunInstances.

`InstanceSpec` rejects whatever can be seen to be wrong without calling AWS. `LaunchRequest` then
looks up the image, the network cards and the subnets.
"""

import email
import gzip
import re
import zlib
from dataclasses import dataclass
from email.encoders import encode_base64
from email.mime.multipart import MIMEMultipart
from email.mime.nonmultipart import MIMENonMultipart
from email.mime.text import MIMEText
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from fabci.cloud import tags
from fabci.cloud.api import Aws
from fabci.cloud.fleet import Fleet
from fabci.cloud.images import image_source
from fabci.cloud.reservation import Reservation
from fabci.config.ec2 import Ec2
from fabci.config.references import selected_provider
from fabci.config.settings import Settings
from fabci.model.errors import UsageError, explain, unknown
from fabci.model.text import encoding_of

_LARGEST_USER_DATA = 16 << 10
_IS_MIME = re.compile(rb"(?i)(?:[\w-]+:.*\n(?:[ \t].*\n)*)*?mime-version:")


def user_data(user_file: Path | None, expires: float) -> bytes:
    """Return a MIME archive for cloud-init: the expiry hook, and then the user's own file."""
    hook = Path(__file__).with_name("expiry.sh").read_text()
    archive = MIMEMultipart()
    archive.attach(MIMEText(hook.replace("@EXPIRES@", str(int(expires))), "cloud-boothook"))
    if user_file and _IS_MIME.match(data := _read_user_data(user_file)):
        archive.attach(email.message_from_bytes(data))
    elif user_file and data.strip():
        # cloud-init tells the part's type from its first line.
        part = MIMENonMultipart("text", "plain")
        part.set_payload(data)
        encode_base64(part)
        archive.attach(part)
    whole = archive.as_bytes()
    packed = whole if len(whole) <= _LARGEST_USER_DATA else gzip.compress(whole)
    if len(packed) > _LARGEST_USER_DATA:
        raise UsageError(
            f"the user data {user_file} is {len(packed)} bytes, compressed and with fabci's own "
            f"part. EC2 takes {_LARGEST_USER_DATA}"
        )
    return packed


def _read_user_data(path: Path) -> bytes:
    """Read the user's file, without a byte order mark or CRLFs, which break scripts."""
    try:
        data = path.read_bytes()
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
        text = data.decode(encoding_of(data), "surrogateescape")  # a script may hold binary data
    except (OSError, EOFError, zlib.error, UnicodeDecodeError) as error:
        raise UsageError(f"cannot read the user data {path}: {explain(error)}") from None
    data = text.removeprefix("\ufeff").encode(errors="surrogateescape")
    return data.replace(b"\r\n", b"\n") if data.partition(b"\n")[0].endswith(b"\r") else data


_X86_ROOT_GIB = 64
"""The default size of the root volume on x86_64, which leaves room for CUDA."""
_ARCHS = {"x86_64": "x86_64", "arm64": "aarch64"}
_INSTANCE_TYPES_OF = {"aarch64": r"a1\.|[a-z]+\d+g", "x86_64": r"[a-z]+\d+[ai]|[cmrt][3-5][dn]*\."}
"""The letter after a type's generation names its processor: Graviton, AMD or Intel."""


@dataclass(frozen=True)
class InstanceSpec:
    """The instances that the settings ask for, checked as far as is possible without AWS."""

    options: Ec2
    instance_type: str
    has_efa: bool

    @classmethod
    def of(cls, settings: Settings) -> "InstanceSpec":
        options, core = settings.ec2, selected_provider(settings).core
        for flag, variable, value in (
            ("--security-group", "slave_security_group", options.security_group),
            ("--keypair", "slave_keypair", options.keypair),
        ):
            if not value:
                raise UsageError(f"{flag} is required, or the variable {variable}")
        if not options.ami and options.label not in options.known_images:
            problem = unknown("OS label", options.label, options.known_images)
            raise UsageError(f"{problem} Or give --ami, or add it under [ec2.images]")
        options = replace(options, subnets=" ".join(options.subnets).split())
        for subnet in options.subnets:
            if not re.fullmatch(r"subnet-[0-9a-z]+", subnet):
                raise UsageError(f'"{subnet}" is not the id of a subnet')
        if not options.subnets and not options.zones:
            raise UsageError("ec2.zones is empty, and no subnet is given")
        if options.gdr and options.arch != "x86_64" and "aarch64-gdr" not in options.known_types:
            raise UsageError(f"there is no instance type for GPUDirect on {options.arch}")
        tags.check(options.tags)
        kind = f"{options.arch}-{'gdr' if options.gdr else core}"
        if not (instance_type := options.instance_type or options.known_types.get(kind)):
            raise UsageError(
                f"there is no instance type for {core} on {options.arch}. "
                f"Give --instance-type, or set {kind} under [ec2.instance_types]"
            )
        for arch, pattern in _INSTANCE_TYPES_OF.items():
            if arch != options.arch and re.match(pattern, instance_type):
                raise UsageError(f"{instance_type} is for {arch}, and --arch is {options.arch}")
        spec = cls(options, instance_type, options.gdr or core == "efa")
        spec.user_data(0)
        return spec

    def user_data(self, expires: float) -> bytes:
        user_file = self.options.user_data
        return user_data(Path(user_file) if user_file else None, expires)

    def __str__(self) -> str:
        options, efa = self.options, " with EFA" * self.has_efa
        image = options.ami or image_source(options)
        return f"{options.nodes} x {self.instance_type}{efa} from {image}"


@dataclass(frozen=True)
class LaunchRequest:
    """An InstanceSpec, together with everything that had to be looked up in EC2 and SSM."""

    spec: InstanceSpec
    image: str
    volumes: list[dict[str, Any]]
    cards: int
    subnets: list[str]
    reservation: Reservation | None
    warnings: list[str]

    @classmethod
    def of(cls, spec: InstanceSpec, aws: Aws) -> "LaunchRequest":
        options = spec.options
        image = options.ami or image_source(options).find(aws)
        volumes, cards = _volumes(options, image, aws), _network_cards(spec, aws)
        group, warnings = {}, []
        if spec.has_efa or not options.subnets:
            reply = aws.call("describe_security_groups", GroupIds=[options.security_group])
            (group,) = reply["SecurityGroups"]
        if spec.has_efa and not _allows_efa_traffic(group):
            warnings.append(
                f"EFA needs rules that allow all traffic from and to {options.security_group} "
                "itself. That security group lacks them"
            )
        name = options.capacity_reservation
        reservation = Reservation.look_up(name, spec.instance_type, aws) if name else None
        zones = [reservation.zone] if reservation else options.zones
        subnets = options.subnets or _subnets(options, zones, group["VpcId"], aws)
        return cls(spec, image, volumes, cards, subnets, reservation, warnings)

    @property
    def can_use_placement_group(self) -> bool:
        """False for a Capacity Block, whose instances are close to each other already."""
        return not (self.reservation and self.reservation.is_capacity_block)

    def parameters(self, fleet: Fleet, subnet: str) -> dict[str, Any]:
        """Return the parameters of RunInstances, except for the client token."""
        options = self.spec.options
        kinds = ("instance", "volume", "network-interface")
        parameters = {
            "ImageId": self.image,
            "InstanceType": self.spec.instance_type,
            "MinCount": options.nodes,
            "MaxCount": options.nodes,
            "KeyName": options.keypair,
            "NetworkInterfaces": [self._interface(card, subnet) for card in range(self.cards)],
            "UserData": self.spec.user_data(fleet.expires),
            "InstanceInitiatedShutdownBehavior": "terminate",
            "DisableApiTermination": False,
            "BlockDeviceMappings": self.volumes,
            "TagSpecifications": tags.specifications(options, fleet.id, fleet.expires, *kinds),
        }
        if fleet.group and self.can_use_placement_group:
            parameters["Placement"] = {"GroupName": fleet.group}
        return parameters | (self.reservation.parameters if self.reservation else {})

    def _interface(self, card: int, subnet: str) -> dict[str, Any]:
        return {
            "DeviceIndex": min(card, 1),
            "SubnetId": subnet,
            "Groups": [self.spec.options.security_group],
            "DeleteOnTermination": True,
            **({"InterfaceType": "efa"} if self.spec.has_efa else {}),
            **({"NetworkCardIndex": card} if self.cards > 1 else {}),
        }


def _volumes(options: Ec2, ami: str, aws: Aws) -> list[dict[str, Any]]:
    """Return block device mappings that delete every volume with the instance.

    The image's own mappings may say to keep them.
    """
    images = aws.call("describe_images", ImageIds=[ami])["Images"]
    if not images:
        raise UsageError(f"there is no image {ami} in {aws.region}")
    image = images[0]
    if (arch := _ARCHS.get(image.get("Architecture"), options.arch)) != options.arch:
        raise UsageError(f"the image {ami} is for {arch}, and --arch is {options.arch}")
    root, mappings = image["RootDeviceName"], image.get("BlockDeviceMappings", [])
    sizes = {one["DeviceName"]: one["Ebs"].get("VolumeSize", 0) for one in mappings if "Ebs" in one}
    least = sizes.setdefault(root, 0)
    if options.volume_size and options.volume_size < least:
        raise UsageError(f"the image {ami} needs a root volume of at least {least} GiB")
    sizes[root] = options.volume_size or max(least, _X86_ROOT_GIB * (arch == "x86_64"))
    return [
        {"DeviceName": device, "Ebs": {"DeleteOnTermination": True, "VolumeSize": size}}
        for device, size in sizes.items()
        if size
    ]


def _network_cards(spec: InstanceSpec, aws: Aws) -> int:
    """Return how many network cards get an interface: with EFA, all that can have one."""
    if not spec.has_efa:
        return 1
    name = spec.instance_type
    for kind in aws.call("describe_instance_types", InstanceTypes=[name])["InstanceTypes"]:
        if (network := kind.get("NetworkInfo", {})).get("EfaSupported"):
            cards = network.get("MaximumNetworkCards", 1)
            return int(min(cards, network.get("EfaInfo", {}).get("MaximumEfaInterfaces", cards)))
    raise UsageError(f"the instance type {name} has no EFA")


def _allows_efa_traffic(group: dict[str, Any]) -> bool:
    """Return whether a security group allows all traffic from and to itself, as EFA needs."""
    return all(
        any(
            rule["IpProtocol"] == "-1" and pair.get("GroupId") == group["GroupId"]
            for rule in group.get(direction, [])
            for pair in rule.get("UserIdGroupPairs", [])
        )
        for direction in ("IpPermissions", "IpPermissionsEgress")
    )


def _subnets(options: Ec2, zones: list[str], vpc: str, aws: Aws) -> list[str]:
    """Return the VPC's subnets in the order of `zones`, which are names or letters."""
    zones = [aws.region + zone if len(zone) == 1 else zone for zone in zones]
    found = aws.find("describe_subnets", "Subnets", {"vpc-id": [vpc], "availability-zone": zones})
    if not found:
        raise UsageError(f"{vpc} of {options.security_group} has no subnet in {', '.join(zones)}")
    found.sort(key=lambda one: (zones.index(one["AvailabilityZone"]), one["SubnetId"]))
    return [one["SubnetId"] for one in found]
