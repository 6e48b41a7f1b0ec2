"""Turns a line of runfabtests.sh's lists into a test, with the arguments upstream gives it."""

import dataclasses
import errno
import glob
import os
import shlex
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.model.commands import LOOPBACK, PORT, SPARE_PORT, Command, Expect, Ready, Side, Test
from fabci.model.providers import Provider
from fabci.model.settings import Fabtests
from fabci.readers.runfabtests import NEGATIVE
from fabci.readers.ubertest import review_ubertest
from fabci.suites.fabtests.installation import Installation

_NOT_SUPPORTED = {errno.ENODATA: "ENODATA", errno.ENOSYS: "ENOSYS"}
_LOCALHOST = "127.0.0.1"
_BUILT_IN_OOB_PORT = "3000"
_MULTINODE_RANKS = 3
_SHARED_MEMORY = ("shm", "sm2")
_OVER_SOCKETS = ("tcp", "udp", "sockets", "net")
# The sides' extra arguments, server first. -H registers host memory as device memory is.
_MEMORY_ARGS = {
    "host": ("", ""),
    "h2d": ("-D {device}", "-H"),
    "d2d": ("-D {device}", "-D {device}"),
    "xd2d": ("-D {device} -i 1", "-D {device}"),
}


@dataclass(frozen=True)
class TestMaker:
    installation: Installation
    provider: Provider
    options: Fabtests
    complex_config: Path | None

    def make(self, test_set: str, line: str) -> Test:
        if test_set in ("unit", "regression", NEGATIVE):
            return self._single(test_set, line)
        if test_set == "complex":
            return self._ubertest(line)
        return self._multinode(line) if test_set == "multinode" else self._pair(line)

    @property
    def _server(self) -> str:
        """Some tests use a port that no flag moves, so each gets a loopback address of its own."""
        return self.options.server_interface or LOOPBACK

    def _single(self, test_set: str, line: str) -> Test:
        server = self.options.server_interface or _LOCALHOST
        good = self.options.good_address or server
        addresses = {"GOOD_ADDR": good, "SERVER_ADDR": good if self.options.oob else server}
        words = [addresses.get(word, word) for word in shlex.split(line)]
        command = self._command(words, "-p", str(self.provider))
        if test_set == NEGATIVE:
            side = Side("test", command, Expect(frozenset({errno.ENODATA})))
            return dataclasses.replace(self._test(line, [side]), skip_codes={})
        test = self._test(line, [Side("test", command)])
        if test_set == "regression":  # these open fabtests' default port
            return dataclasses.replace(test, exclusive=["fabtests default port"])
        return test

    def _pair(self, line: str) -> Test:
        words = [*shlex.split(line), "-p", str(self.provider)]
        server_args, client_args = self._side_args()
        client_address = self.options.client_interface or self._server
        if self.options.oob:
            server = self._command(words, *server_args, f"-E={PORT}")
            client = self._command(words, *client_args, f"-E={PORT}", self._server)
        else:
            server = self._command(words, *server_args, "-s", self._server, "-B", PORT)
            client = self._command(
                words, *client_args, "-s", client_address, "-P", PORT, self._server
            )
        test = self._test(line, [Side("server", server), Side("client", client)])
        # On an address that tests share, the ports that no flag moves make them take turns.
        shared = [
            a for a in {self._server, client_address} if a != LOOPBACK and not self.options.oob
        ]
        test = dataclasses.replace(test, exclusive=[f"address {address}" for address in shared])
        ports = [PORT, _BUILT_IN_OOB_PORT]
        if self.provider.core in _SHARED_MEMORY and not self.options.oob:
            regions = f"/dev/shm/{glob.escape(self._server)}:"
            return dataclasses.replace(
                test,
                ready=Ready(ports, file=f"/dev/shm/{self._server}:{PORT}", delay=self._patience),
                leftovers=[f"{regions}{PORT}", f"{regions}{os.getuid()}:*"],
            )
        return dataclasses.replace(test, ready=Ready(ports, delay=self._patience))

    @property
    def _patience(self) -> float:
        """How long to wait for a sign. A server on RDMA hardware gives none that Linux shows."""
        gives_a_sign = self.options.oob or self.provider.core in (*_OVER_SOCKETS, "shm")
        return 10.0 if gives_a_sign else 1.0

    def _ubertest(self, line: str) -> Test:
        words = [*shlex.split(line), "-q", PORT, *(["-f"] if self.options.fork else [])]
        words += [f"-E={SPARE_PORT}"] if self.options.oob else []
        server_args, client_args = self._side_args()
        target = ["-P", SPARE_PORT] if not self.options.oob else []
        target += ["-u", str(self.complex_config), self.options.server_interface or _LOCALHOST]
        quiet = {"FI_LOG_LEVEL": "error"}
        server = self._command(words, *server_args, "-x", env=quiet)
        client = self._command(words, *client_args, *target, env=quiet)
        return dataclasses.replace(
            self._test(line, [Side("server", server), Side("client", client)]),
            ready=Ready([PORT]),
            review=review_ubertest,
            exclusive=["ubertest"],  # its configuration may name a port
        )

    def _multinode(self, line: str) -> Test:
        words = [*shlex.split(line), "-n", str(_MULTINODE_RANKS), "-p", str(self.provider)]
        command = self._command(words, *self._side_args()[0], "-s", self._server)
        test = self._test(line, [Side(f"rank{n}", command) for n in range(_MULTINODE_RANKS)])
        shared = [] if self._server == LOOPBACK else [f"address {self._server}"]
        return dataclasses.replace(test, exclusive=shared)

    def _side_args(self) -> tuple[list[str], list[str]]:
        server, client = (
            args.format(device=self.options.device).split()
            for args in _MEMORY_ARGS[self.options.memory]
        )
        return [*server, *self.options.server_args], [*client, *self.options.client_args]

    def _command(
        self, words: Sequence[str], *arguments: str, env: dict[str, str] | None = None
    ) -> Command:
        argv = [self.installation.program(words[0]), *words[1:], *arguments]
        return Command(argv, {**self.installation.env(), **(env or {}), **self.options.env})

    def _test(self, line: str, sides: Sequence[Side]) -> Test:
        # The sockets provider makes progress in threads of its own, which spin too.
        cores = self.options.cores_per_side or (2 if self.provider.core == "sockets" else 1)
        return Test(
            line,
            sides,
            self.options.timeout,
            skip_codes={} if self.options.strict else _NOT_SUPPORTED,
            cores_per_side=cores,
            pin=self.options.pin and len(sides) > 1,
        )
