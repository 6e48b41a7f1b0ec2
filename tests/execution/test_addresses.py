"""SERVER and CLIENT are the addresses of the hosts that a test's sides run on."""

import socket
import tempfile

import pytest

from fabci.execution.host import LocalHost
from fabci.execution.hosts import Hosts
from fabci.execution.runner import Runner
from fabci.execution.signals import Signals
from fabci.execution.supervisor import Supervisor
from fabci.model import commands
from fabci.model.commands import CLIENT, SERVER, Command, Ready, Side
from fabci.model.secrets import Secrets


class NumberedHosts(Hosts):
    """Three hosts that are all this machine, at the addresses 127.0.1.0 to 127.0.1.2."""

    def __getitem__(self, index):
        host = LocalHost(self._supervisor, "", [0])
        host.address = f"127.0.1.{index % 3}"
        return host


@pytest.mark.parametrize(
    ("placement", "expected"),
    [
        ([0, 1], "127.0.1.0 127.0.1.1"),
        ([1, 0], "127.0.1.1 127.0.1.0"),
        ([2, 2], "127.0.1.2 127.0.1.2"),
        ([None, 2], f"{socket.gethostname()} 127.0.1.2"),
        ([None, None], "127.0.0.1 127.0.0.1"),
        ([0], "127.0.1.0 127.0.1.1"),
        ([2], "127.0.1.2 127.0.1.0"),
        ([None], "127.0.1.0 127.0.1.1"),
    ],
)
def test_every_side_is_told_where_the_sides_run(tmp_path, monkeypatch, placement, expected):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    echo = Command(["echo", SERVER, CLIENT])
    sides = [Side(f"side{number}", echo, host=host) for number, host in enumerate(placement)]
    with Supervisor(tmp_path / "state", Signals(), Secrets()) as supervisor:
        hosts = NumberedHosts(supervisor, LocalHost(supervisor, "", [0]))
        runner = Runner(supervisor, hosts, tmp_path, tmp_path / "logs", range(20000, 20100))
        case = runner.run(commands.Test("echo", sides, 60, Ready(log=".")))
    printed = [(tmp_path / output.log).read_text().strip() for output in case.outputs]
    assert printed == [expected] * len(sides)
