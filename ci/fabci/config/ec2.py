"""The settings for EC2 instances, and for what is installed on them."""

from typing import Annotated, Literal

from msgspec import Meta, Struct, field

from fabci.config.notations import Count, Duration, FilePath, Names, Pairs, Sha256, Text, Words
from fabci.config.pipeline import Plain

Arch = Literal["x86_64", "aarch64"]
_USUAL_TYPES = {
    "x86_64-efa": "c5n.18xlarge",
    "x86_64-tcp": "c5.18xlarge",
    "x86_64-udp": "c5.18xlarge",
    "x86_64-shm": "c5.18xlarge",
    "x86_64-gdr": "p4d.24xlarge",
    "aarch64-efa": "c6gn.16xlarge",
    "aarch64-tcp": "a1.4xlarge",
}


class Image(Struct, frozen=True):
    """What an OS label stands for."""

    os: Text
    """Its name in the SSM parameter."""
    user: Text = "ec2-user"


_USUAL_IMAGES = {
    "alinux": Image("alinux2"),
    "rhel": Image("rhel7"),
    "ubuntu": Image("ubuntu1804", "ubuntu"),
    "suse": Image("sles15"),
    "centos": Image("centos7", "centos"),
}


class Ec2(Struct, frozen=True):
    region: Annotated[str, Meta(pattern=r"^[a-z]+(-[a-z]+)+-\d+$")] | None = None
    zones: Names = field(default_factory=lambda: ["a", "b", "c"])
    """Names, or the letters that follow the region's."""
    ami: Annotated[str, Meta(pattern=r"^ami-[0-9a-z]+$")] | None = None
    label: Plain = "alinux"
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
    """In GiB."""
    capacity_reservation: Annotated[str, Meta(pattern=r"^cr-[0-9a-z]+$")] | None = None
    tags: Pairs = {}
    owner: Annotated[str, Meta(pattern=r"^[\w .:/=+@-]{1,255}$")] | None = None
    lifetime: Duration = 4 * 3600.0
    capacity_timeout: Duration = 600.0
    outage: Duration = 300.0
    """For how long a call that is throttled or not answered is repeated."""
    consistency: Duration = 200.0
    """How long EC2 may take to know of what it has just made."""
    shutdown_timeout: Duration = 3600.0
    fleet: FilePath | None = None
    """The output directory whose instances tasks use, if not their own."""

    @property
    def known_images(self) -> dict[str, Image]:
        return {**_USUAL_IMAGES, **self.images}

    @property
    def known_types(self) -> dict[str, str]:
        """By ARCH-PROVIDER, or ARCH-gdr."""
        return {**_USUAL_TYPES, **self.instance_types}


class Ec2Matrix(Struct, frozen=True):
    """The Nox sessions: every combination that has an instance type."""

    labels: Names = field(default_factory=lambda: ["alinux", "rhel", "ubuntu"])
    archs: list[Arch] = field(default_factory=lambda: ["x86_64", "aarch64"])
    providers: Names = field(default_factory=lambda: ["efa", "tcp"])


OnHosts = Annotated[str, Meta(pattern=r"^/")]
"""An absolute path, which the controller need not have."""


class Install(Struct, frozen=True):
    target_branch: Text = "main"
    installer_url: Text | None = None
    skip_kmod: bool = False
    libfabric_path: Text | None = None
    """A libfabric that the instances have already."""
    pull_request_id: Text | None = None
    pull_request_ref: Text | None = None
    repository: Text = "https://github.com/ofiwg/libfabric.git"
    configure_flags: Words = []
    fabtests_ref: Text | None = None
    """For a libfabric that the instances have already. By default, the branch of its version."""
    impi: bool = True
    impi_url: Text | None = None
    impi_sha256: Sha256 | None = None
    directory: Text = "fabci-install"
    """Where all is built. A relative path starts at the home directory."""
    efa_path: OnHosts = "/opt/amazon/efa"
    ompi_path: OnHosts = "/opt/amazon/openmpi"
    """Where the EFA installer puts its libfabric and its Open MPI."""
    cuda_path: OnHosts = "/usr/local/cuda"
    etc_path: OnHosts = "/etc"
    attempts: Count = 5
    pause: Duration = 5.0
    """Between two attempts at a download."""
    timeout: Duration = 3600.0
