"""A lab's keys, its sshds and the ssh config that reaches them."""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path

from fabci.execution.short_commands import check_output, run_command
from fabci.lab.layout import InitStep, Lab, LabHost, program, script, user
from fabci.model.errors import InfrastructureError, UsageError

CONFIG = "ssh_config"
DIRECT_CONFIG = "ssh_config.direct"
"""The config that is mounted over `CONFIG` on hosts in namespaces, which need no proxy."""
_FOR_GUESTS = ("    KexAlgorithms curve25519-sha256", "    Ciphers chacha20-poly1305@openssh.com")
"""The algorithms that take an emulated CPU the least time."""
_RESERVED = ("port", "listenaddress", "pidfile", "hostkey")


def sshd_option(text: str) -> str:
    """Check a value of `--sshd-option`."""
    if not (found := re.fullmatch(r"\s*([A-Za-z0-9]+)[ \t=]+\S.*", text)):
        raise ValueError(f"{text!r} is not a keyword and a value, such as 'MaxSessions 2'")
    if found[1].lower() in _RESERVED:
        raise ValueError(f"the lab sets {found[1]} itself")
    return text.strip()


def check(options: Sequence[str]) -> None:
    """Raise unless OpenSSH is installed, knows the user and accepts each of the options."""
    program("ssh")
    user()
    for option in options:
        # sshd always fails here, as it has no keys, so only its message shows a bad option.
        trial = [program("sshd"), "-t", "-f", os.devnull, "-h", os.devnull, "-o", option]
        errors = run_command(trial).stderr
        if found := re.search(r"^command-line:? line 0: (.*)|^(.* command-line option)", errors):
            raise UsageError(f'--sshd-option: sshd refuses "{option}": {found[1] or found[2]}')


def make_keys(lab: Lab) -> None:
    for name in ("host_key", "user_key"):
        keygen = [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-C", "fabci-lab"]
        if check_output(*keygen, "-f", lab.path(name)) is None:
            raise InfrastructureError(f"ssh-keygen could not write {lab.path(name)}")
    names = ",".join(host.name for host in lab.hosts)
    lab.path("known_hosts").write_text(f"{names} {lab.path('host_key.pub').read_text()}")


def pid_file(lab: Lab, host: LabHost) -> Path:
    """Return the path of the file that a host's sshd writes once it listens."""
    return lab.path(host.name, "sshd.pid")


def server(lab: Lab, host: LabHost, session_env: Mapping[str, str]) -> InitStep:
    """Write a host's sshd_config, and return the step that starts its sshd."""
    config, env = lab.path(host.name, "sshd_config"), {lab.variable: host.name, **session_env}
    listen = f"{host.address}:{host.port}"
    config.write_text(server_config(lab, listen, lab.path(), pid_file(lab, host), env))
    argv = [program("sshd"), "-D", "-e", "-f", str(config)]
    return InitStep(argv, log=str(lab.path(host.name, "sshd.log")))


def server_config(
    lab: Lab, listen: str, keys: Path, pid: Path, session_env: Mapping[str, str]
) -> str:
    """Return an sshd_config. The paths are those of the host that the sshd runs on."""
    variables = [f'"{name}={value}"' for name, value in session_env.items()]
    options = []  # these come first, because the first value of a keyword counts
    for option in lab.shape.sshd_options:
        if found := re.fullmatch(r"SetEnv[ \t=]+(.*)", option, re.IGNORECASE):
            variables.insert(0, found[1])
        else:
            options.append(option)
    lines = [
        *options,
        f"ListenAddress {listen}",
        f'HostKey "{keys / "host_key"}"',
        f'PidFile "{pid}"',
        f'AuthorizedKeysFile "{keys / "user_key.pub"}"',
        "AuthenticationMethods publickey",
        "PermitRootLogin prohibit-password",
        "StrictModes no",
        "UsePAM no",
        "PrintMotd no",
        "Subsystem sftp internal-sftp",
        *([f"SetEnv {' '.join(variables)}"] if variables else []),
    ]
    return "\n".join([*lines, ""])


def client_config(lab: Lab, enter: Sequence[str] = ()) -> str:
    """Return the ssh config for the lab. `enter` is the prefix that leads into its network."""
    lines = []
    for host in lab.hosts:
        lines += [
            f"Host {host.name} {host.address}",
            f"    HostName {host.address}",
            f"    Port {host.port}",
            f"    HostKeyAlias {host.name}",
        ]
        if enter:
            proxy = shlex.join([*enter, *script("relay.py"), host.address, str(host.port)])
            lines.append(f"    ProxyCommand {proxy.replace('%', '%%')}")
    lines += [
        "Host *",
        f'    User "{"root" if lab.shape.guests else user()}"',
        f'    IdentityFile "{lab.path("user_key")}"',
        "    IdentitiesOnly yes",
        "    IdentityAgent none",
        f'    UserKnownHostsFile "{lab.path("known_hosts")}"',
        f"    GlobalKnownHostsFile {os.devnull}",
        "    StrictHostKeyChecking yes",
        "    UpdateHostKeys no",
        "    BatchMode yes",
        *(_FOR_GUESTS if lab.shape.guests else ()),
    ]
    return "\n".join([*lines, ""])
