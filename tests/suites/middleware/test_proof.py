"""A run that tested something else never passes."""

import pytest

from tests.lab.middleware import library

RING = "ring: 2 ranks passed every message on\n"
TCP = "[0] MPI startup(): libfabric provider: tcp\n"


@pytest.fixture
def ring(middleware):
    middleware.install("bin/ring")

    def run(*flags, says=TCP + RING, code=1, **env):
        middleware("ring", "--mpi", "impi", *flags, says=says, env=env, code=code)
        return middleware.ws.only_case()["reason"]

    return run


def test_a_pass_says_what_was_used(ring):
    used = "2 ranks on 1 host used the libfabric under test through tcp"
    assert ring(code=0) == f"{used}; other paths closed; traffic not measured"


def test_a_bypass_fails(ring):
    reason = ring("--env", "I_MPI_FABRICS=shm:ofi")
    assert reason.startswith("the data bypassed libfabric: I_MPI_FABRICS=shm:ofi leaves shared")


def test_another_libfabric_is_caught(ring, ws):
    other = library(ws.path / "bundled one/libfabric.so.1")
    assert ring(LOADS=str(other)).endswith(f"used another library: {other}")


def test_another_builds_provider_is_caught(ring, ws):
    other = library(ws.path / "libtcp-fi.so")
    assert ring(ALSO=str(other)).endswith(f"used another provider: {other}")


def test_the_wrong_library_is_named_when_the_run_fails_too(ring, ws):
    reason = ring(LOADS=str(library(ws.path / "libfabric.so.1")), EXITS="3")
    assert reason.startswith("wrong libfabric") and reason.endswith("ended with exit 3")


@pytest.mark.parametrize(
    ("flags", "says", "env", "reason"),
    [
        ([], TCP + RING, {"SHADOWS": "1"}, "used no shared libfabric"),
        ([], TCP + RING, {"STARTED": "1"}, "only 1 of 2 ranks"),
        ([], TCP + TCP + RING, {}, "ran as 2 separate jobs"),
        (["--ranks", "3"], TCP + RING, {}, 'matches "ring: 3 ranks'),
        ([], RING, {}, "did not say which provider"),
        ([], TCP, {}, "no line of its output matches"),
        (["--provider", "udp"], TCP + RING, {}, "used the provider tcp, not udp"),
        (["--util", "rxm"], TCP + RING, {}, "used the provider tcp, not tcp;ofi_rxm"),
    ],
)
def test_exit_0_is_not_enough(ring, flags, says, env, reason):
    assert reason in ring(*flags, says=says, **env)


def test_a_sites_provider_line_is_anchored_to_any_line(middleware, ws):
    middleware.install("bin/mine")
    toml = """[suites.mine]
provider_line = '^over (\\w+)$'
tests.one.command = "{home}/bin/mine"
"""
    middleware("mine", says="hello\nover tcp\nbye\n", toml=toml)
    assert "through tcp;" in ws.only_case()["reason"]
