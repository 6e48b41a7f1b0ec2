"""The part of the settings that says what is installed on EC2 instances."""

from typing import Annotated

from msgspec import Meta, Struct

from fabci.config.notations import Count, Duration, Sha256, Text, Words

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
