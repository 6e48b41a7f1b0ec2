"""The settings for EC2 instances, and for what is installed on them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from fabci.config.notations import Count, Duration, FilePath, Names, Pairs, Sha256, Text, Words
from fabci.config.pipeline import PlainName

Arch = Literal["x86_64", "aarch64"]
_DEFAULT_TYPES = {
    "x86_64-efa": "c5n.18xlarge",
    "x86_64-tcp": "c5.18xlarge",
    "x86_64-udp": "c5.18xlarge",
    "x86_64-shm": "c5.18xlarge",
    "x86_64-gdr": "p4d.24xlarge",
    "aarch64-efa": "c6gn.16xlarge",
    "aarch64-tcp": "c6g.4xlarge",  # Amazon Linux 2023 does not run on a1
}


class Image(Struct, frozen=True):
    """The operating system and the login user that a label such as `ubuntu` stands for."""

    os: Text
    """The operating system's name, which picks its AMI and its EFA installer."""
    user: Text = "ec2-user"


_DEFAULT_IMAGES = {
    "al2023": Image("al2023"),
    "ubuntu2204": Image("ubuntu2204", "ubuntu"),
    "ubuntu2404": Image("ubuntu2404", "ubuntu"),
    "rhel9": Image("rhel9"),
    "rocky9": Image("rocky9", "rocky"),
    "alinux": Image("alinux2"),
    "rhel": Image("rhel7"),
    "ubuntu": Image("ubuntu1804", "ubuntu"),
    "suse": Image("sles15"),
    "centos": Image("centos7", "centos"),
}


class Ec2(Struct, frozen=True):
    """Which instances are launched, and where."""

    region: Annotated[str, Meta(pattern=r"^[a-z]+(-[a-z]+)+-\d+$")] | None = None
    zones: Names = field(default_factory=lambda: ["a", "b", "c"])
    """The availability zones, as full names or as the letters after the region's name."""
    ami: Annotated[str, Meta(pattern=r"^ami-[0-9a-z]+$")] | None = None
    label: PlainName = "al2023"
    arch: Arch = "x86_64"
    parameter: Text = "/ec2-imagebuilder/{os}-{arch}/latest"
    images: dict[str, Image] = {}
    nodes: Count = 1
    security_group: Annotated[str, Meta(pattern=r"^sg-[0-9a-z]+$")] | None = None
    subnets: Names = []
    keypair: Text | None = None
    instance_type: Annotated[str, Meta(pattern=r"^[\w-]+\.[\w-]+$")] | None = None
    instance_types: dict[str, Text] = {}
    gdr: bool = False
    placement_group: bool = False
    user_data: FilePath | None = None
    volume_size: Count | None = None
    """The size of the root volume in GiB."""
    capacity_reservation: Annotated[str, Meta(pattern=r"^cr-[0-9a-z]+$")] | None = None
    tags: Pairs = {}
    owner: Annotated[str, Meta(pattern=r"^[\w .:/=+@-]{1,255}$")] | None = None
    lifetime: Duration = 4 * 3600.0
    capacity_timeout: Duration = 600.0
    outage: Duration = 300.0
    """How long an API call is retried while it is throttled or not answered."""
    consistency: Duration = 200.0
    """How long a new resource may take to appear in the answers of EC2's API."""
    shutdown_timeout: Duration = 3600.0
    fleet: FilePath | None = None
    """Another output directory, whose instances tasks use in place of their own."""

    @property
    def known_images(self) -> dict[str, Image]:
        return {**_DEFAULT_IMAGES, **self.images}

    @property
    def known_types(self) -> dict[str, str]:
        """The instance type for each ARCH-PROVIDER and ARCH-gdr."""
        return {**_DEFAULT_TYPES, **self.instance_types}


class Ec2Matrix(Struct, frozen=True):
    """The Nox sessions for EC2. There is one for each combination that has an instance type."""

    labels: Names = field(
        default_factory=lambda: ["al2023", "rhel9", "ubuntu2404", "alinux", "rhel", "ubuntu"]
    )
    archs: list[Arch] = field(default_factory=lambda: ["x86_64", "aarch64"])
    providers: Names = field(default_factory=lambda: ["efa", "tcp"])


RemotePath = Annotated[str, Meta(pattern=r"^/")]
"""An absolute path on the instances, which need not exist where fabci runs."""


class Install(Struct, frozen=True):
    """What is installed on the instances, and where it comes from."""

    target_branch: Text = "main"
    installer_url: Text | None = None
    installer_sha256: Sha256 | None = None
    """The checksum of the EFA installer, which is then checked in place of AWS's signature."""
    skip_kmod: bool = False
    libfabric_path: Text | None = None
    """The path of a libfabric that is already installed on the instances."""
    pull_request_id: Text | None = None
    pull_request_ref: Text | None = None
    repository: Text = "https://github.com/ofiwg/libfabric.git"
    configure_flags: Words = []
    fabtests_ref: Text | None = None
    """The fabtests for an installed libfabric. By default it is the branch of that version."""
    impi: bool = True
    impi_url: Text | None = None
    impi_sha256: Sha256 | None = None
    directory: Text = "fabci-install"
    """The directory in which everything is built. A relative path starts at the home directory."""
    efa_path: RemotePath = "/opt/amazon/efa"
    ompi_path: RemotePath = "/opt/amazon/openmpi"
    """Where the EFA installer puts its libfabric and its Open MPI."""
    cuda_path: RemotePath = "/usr/local/cuda"
    etc_path: RemotePath = "/etc"
    attempts: Count = 5
    pause: Duration = 5.0
    """The time between two attempts at a download."""
    timeout: Duration = 3600.0
