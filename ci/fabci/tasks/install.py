"""Tasks that install software on EC2 instances."""

from __future__ import annotations

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag, Trait
from fabci.tasks.definition import FabciTask, fabci_task
from fabci.tasks.flags import DRY_RUN, HOSTS, OUT, table_flag

if TYPE_CHECKING:
    from fabci.cloud.install.script import InstallScript
    from fabci.runtime.call import Call

_option = functools.partial(table_flag, "install")

TARGET_FLAGS = (
    table_flag(
        "ec2",
        "label",
        "The OS: al2023 (default), ubuntu2204, ubuntu2404, rhel9 or rocky9. "
        "With images of your own: alinux, rhel, ubuntu, suse or centos.",
    ),
    table_flag("ec2", "arch", "x86_64 (default) or aarch64."),
    table_flag("ec2", "gdr", "Use GPUDirect RDMA, with NCCL.", bool),
    Flag("provider", "tcp (default), efa, udp or shm.", "provider"),
)
_INSTALLER_FLAGS = (
    _option("target_branch", "libfabric's branch. Default: main."),
    _option("installer_url", "URL of the EFA installer. Default: the last for --label."),
    _option("installer_sha256", "Its checksum. Default: check AWS's signature."),
    _option("skip_kmod", "Leave out EFA's kernel module.", bool),
)
INSTALL_FLAGS = (
    *_INSTALLER_FLAGS,
    _option("libfabric_path", "Prefix of a libfabric that the hosts have. Default: build one."),
    _option("repository", "libfabric's git repository, as the hosts reach it."),
    _option("pull_request_id", "Build this pull request in place of the branch."),
    _option("pull_request_ref", "origin/pr/ID/merge (default), origin/pr/ID/head or a commit."),
    _option("no_impi", "Leave out Intel MPI.", bool),
    _option("install_timeout", "Time limit for each host's script. Default: 1h.", key="timeout"),
)
_OUTPUT = Flag("output", "Write the script to this file. Default: print it.")


@fabci_task(*TARGET_FLAGS, *INSTALL_FLAGS, _OUTPUT, traits=Trait.ON_EC2)
def script_builder(call: Call) -> None:
    """Print the script that installs the EFA software, libfabric, fabtests, NCCL and Intel MPI."""
    from fabci.cloud.install.script import whole_script

    _deliver(call, whole_script(call.context.settings))


@fabci_task(*TARGET_FLAGS, *_INSTALLER_FLAGS, _OUTPUT, traits=Trait.ON_EC2)
def efa_software_components(call: Call) -> None:
    """Print a script that only downloads and runs the EFA installer."""
    from fabci.cloud.install.script import efa_script

    _deliver(call, efa_script(call.context.settings))


@fabci_task(
    HOSTS._replace(help="Install on these SSH hosts: a,b or node[01-04] or a host file."),
    *(*TARGET_FLAGS, *INSTALL_FLAGS, OUT, DRY_RUN),
    traits=Trait.ON_EC2 | Trait.ON_HOSTS,
)
def install(call: Call) -> None:
    """Install the software on all hosts at once, and give them a key for reaching each other."""
    from fabci.cloud.fleet import add_host_settings
    from fabci.cloud.install.provisioning import provision

    if layer := provision(call.context):
        add_host_settings(call.context, layer)


def _deliver(call: Call, script: InstallScript) -> None:
    from fabci.cloud.install.script import print_script, save_script

    if "output" in call.flags:
        save_script(script, call.value("output", Path))
    else:
        print_script(call.context, script)


TASKS: tuple[FabciTask, ...] = (script_builder, efa_software_components, install)
