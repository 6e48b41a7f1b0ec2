"""A node of the Slurm allocation that fabci runs in. Each session is a job step."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

from fabci.execution.ssh.link import Link
from fabci.execution.ssh.session import Session
from fabci.execution.supervisor import Supervisor
from fabci.model.errors import HostError

_ONE_TASK = ("--nodes=1", "--ntasks=1", "--ntasks-per-node=1", "--overlap", "--whole")
_PLAIN = ("--mpi=none", "--cpu-bind=none", "--export=ALL", "--quiet", "--job-name=fabci")


class StepLink(Link):
    outlives_us = False

    def __init__(self, supervisor: Supervisor, name: str) -> None:
        super().__init__(supervisor, name, name, [])

    def open(self, sockets: Path, script: bytes, limit: float) -> Session:
        self._limit = limit
        # What fabci inherited of its user's login says nothing about this node.
        argv = self._srun("unset SSH_CONNECTION; exec sh")
        keeper = Session(self._supervisor, argv, script, None, self._watch)
        try:
            if self._await(keeper, lambda: False):
                self._masters[sockets] = keeper
                return keeper
            cause = keeper.complaint if keeper.is_over else f"no answer in {limit:g} s"
            raise HostError(f"cannot reach the node {self.name} through srun: {cause}")
        finally:
            if not self._masters:
                keeper.close()

    @contextlib.contextmanager
    def session(
        self,
        command: str,
        script: bytes,
        output: IO[bytes],
        on_change: Callable[[Session], None] = lambda _: None,
    ) -> Iterator[Session]:
        self.check()
        session = Session(self._supervisor, self._srun(command), script, output, on_change)
        try:
            self.wait(lambda: session.heard or session.is_over)
            yield session
        finally:
            session.close()

    def _srun(self, command: str) -> list[str]:
        return ["srun", f"--nodelist={self.name}", *_ONE_TASK, *_PLAIN, "sh", "-c", command]
