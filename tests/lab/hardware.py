"""Stand-ins for the tools and files of a machine with InfiniBand and GPUs, with invented names."""

import os
import subprocess

from tests.lab.workspace import lacking

_TOOLS = {
    "ibv_devinfo": r"""
        case "$*" in
        -l) printf '2 HCAs found:\n\tmlx5_0\n\tmlx4_0\n\n' ;;
        '-d mlx5_0') printf 'hca_id:\tmlx5_0\n\tphys_port_cnt:\t\t\t1\n' ;;
        '-d mlx4_0') printf 'hca_id:\tmlx4_0\n\tphys_port_cnt:\t\t\t2\n' ;;
        '-d mlx4_0 -i 2') printf '\t\tport:\t2\n\t\t\tstate:\tPORT_%s (1)\n' "${SECOND:-DOWN}" ;;
        *) printf '\t\tport:\t1\n\t\t\tstate:\t\t\tPORT_ACTIVE (4)\n' ;;
        esac""",
    "ibdev2netdev": r"""
        echo 'mlx4_0 port 2 ==> ib10 (Down)'; echo 'mlx5_0 port 1 ==> ib1 (Up)'""",
    "ip": r"""
        [ "$1" = route ] && exec printf 'default via 203.0.113.1 dev %s\n' ib1 'eno1 metric 9'
        printf '%s\n' '1: lo: <LOOPBACK,UP> mtu 65536 state UNKNOWN' '    inet 127.0.0.1/8' \
          '2: eno1@if9: <BROADCAST,UP> mtu 1500 state UP' '    inet 198.51.100.7/24 scope global' \
          '    inet 198.51.100.8/24 scope global secondary' \
          '3: eno2: <BROADCAST,UP> mtu 1500 state UP' '    inet6 fe80::1/64' \
          '4: ib1: <BROADCAST,UP> mtu 2044 state UP' '    inet 203.0.113.7/24' \
          '5: ib10: <BROADCAST> mtu 2044 state DOWN' '    inet 203.0.113.70/24'""",
    "nvidia-smi": r"printf 'GPU 0: A\n  MIG 1g Device 0: x\nGPU 1: A\nGPU 2: A\n'",
    "nvcc": "",
}
_FILES = {
    "dev/infiniband/rdma_cm": "",
    "sys/class/infiniband/mlx5_0/node_guid": "0002:c903:0000:0001\n",
    "proc/driver/nvidia/version": "NVRM version\n",
    "sys/kernel/mm/memory_peers/nv_mem/version": "1.1\n",
}


def write_all(root, files, mode=0o644):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
        (root / name).chmod(mode)


def cluster_node(root):
    """Makes `root` that machine's /, and returns the PATH that has its tools."""
    write_all(root, _FILES)
    write_all(root / "bin", {name: f"#!/bin/sh\n{body}\n" for name, body in _TOOLS.items()}, 0o755)
    return f"{root}/bin:{os.environ['PATH']}"


def net_interface(root, name, *, state="up", mtu=1500, dev_port=0):
    values = {"operstate": state, "mtu": mtu, "dev_port": dev_port, "dev_id": "0x0"}
    write_all(root / "sys/class/net" / name, {k: f"{v}\n" for k, v in values.items()})


def rdma_port(root, device, number=1, *, state="4: ACTIVE", link_layer="Ethernet", **files):
    """Writes a port into the sysfs below `root`. In the names of `files`, `__` stands for `/`."""
    files = {"state": state, "link_layer": link_layer, **files}
    port = root / "sys/class/infiniband" / device / "ports" / str(number)
    write_all(port, {name.replace("__", "/"): f"{text}\n" for name, text in files.items()})
    return port


def roce_port(root, device, interface, address, **files):
    """Writes a RoCE port with the GID table of a ConnectX: v1 and v2, link-local and then IPv4."""
    port = rdma_port(root, device, **files)
    net_interface(root, interface)
    for gid in ("fe80::1", f"::ffff:{address}"):
        for kind in ("IB/RoCE v1", "RoCE v2"):
            index = len(list(port.glob("gids/*")))
            entry = {"gids": gid, "gid_attrs/types": kind, "gid_attrs/ndevs": interface}
            write_all(port, {f"{name}/{index}": f"{text}\n" for name, text in entry.items()})


def with_sysfs(root):
    """Goes before a command, which then sees the /sys/class and /sys/bus that are below `root`."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    mount = 'for one in class bus; do mkdir -p "$0/sys/$one"; mount --bind "$0/sys/$one" /sys/$one'
    enter = ["unshare", *as_root, "--mount", "sh", "-ec", f'{mount}; done; exec "$@"', str(root)]
    if subprocess.run([*enter, "true"], capture_output=True).returncode:
        lacking("mount namespaces")
    return enter
