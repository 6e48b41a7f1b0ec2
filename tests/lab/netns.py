"""A network of a test's own, with one interface that is up and has the default route."""

import os
import subprocess

from tests.lab.workspace import lacking

INTERFACE, ADDRESS = "lab0", "198.18.0.1"
# UCX finds its devices in /sys, which shows the namespace of whoever mounted it.
_SET_UP = f"""
    PATH=$PATH:/usr/sbin; set -e
    mount -t sysfs sysfs /sys
    ip link set lo up
    ip link add {INTERFACE} type veth peer name lab1
    ip addr add {ADDRESS}/24 dev {INTERFACE}
    ip link set lab1 up
    ip link set {INTERFACE} up
    ip route add default via 198.18.0.2 dev {INTERFACE}
    until ip addr show {INTERFACE} | grep -q 'state UP'; do sleep 0.05; done
    exec "$@"
"""


def own_network():
    """Goes before a command."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    enter = ["unshare", *as_root, "--net", "--mount", "sh", "-c", _SET_UP, "sh"]
    if subprocess.run([*enter, "true"], capture_output=True).returncode:
        lacking("network namespaces")
    return enter
