"""A key pair for one run, with which its hosts reach each other."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from fabci.cloud.install.script import shell_file
from fabci.execution.short_commands import ask
from fabci.execution.ssh.host import SshHost
from fabci.execution.supervisor import Supervisor
from fabci.model.commands import Command
from fabci.model.errors import HostError, MissingPart

_COMMENT = "fabci-hosts-of-a-run"
"""By this, a later run knows the line of authorized_keys to replace."""
_TO_INSTALL = 60.0


@dataclass(frozen=True)
class KeyPair:
    public: str
    private: bytes = field(repr=False)

    @classmethod
    def make(cls, supervisor: Supervisor) -> "KeyPair":
        with supervisor.scratch() as scratch:
            path = scratch / "key"
            if (
                ask("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-C", _COMMENT, "-f", path)
                is None
            ):
                raise MissingPart("ssh-keygen is not installed, or cannot make an Ed25519 key")
            return cls(path.with_suffix(".pub").read_text().strip(), path.read_bytes())

    def install(self, host: SshHost, peers: Sequence[SshHost]) -> None:
        known_as = [(one.address, one.facts.hostname, one.name.rpartition("@")[2]) for one in peers]
        names = {name for some in known_as for name in some if re.fullmatch(r"[\w.:-]+", name)}
        command = Command(["sh", "-c", shell_file("keys"), "sh", self.public, *sorted(names)])
        reply = host.pipe(command, io.BytesIO(self.private), io.BytesIO(), _TO_INSTALL)
        if reply.status:
            raise HostError(f"cannot install the run's key on {host.name}: {reply.complaint}")
