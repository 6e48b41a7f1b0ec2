"""fabtests on the verbs providers, beside upstream's runfabtests.sh in the same guests."""

import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.lab import runfabtests
from tests.lab.hosts import FABRIC

pytestmark = pytest.mark.slow
PROVIDERS = {"verbs": "verbs", "verbs-rxm": "verbs;ofi_rxm", "verbs-rxd": "verbs;ofi_rxd"}
LATE_SERVER = """#!/bin/sh
case "$*" in *" -P "*) ;; *) sleep 5 ;; esac
exec "$0.real" "$@"
"""


@pytest.fixture
def prefix(on_guests):
    built = on_guests.run("build", "--out", "built", env={"FABCI_PROVIDER": "verbs"})
    return Path(built.stdout.strip())


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_verdicts_are_upstreams(on_guests, guests, prefix, provider):
    ws = on_guests
    ws.run("run-fabtests", "--provider", provider)
    verdicts = runfabtests.verdicts_of_report(ws, FABRIC[0])
    assert Counter(verdicts.values())["passed"] > 30

    runfabtests.copy_to_guests(guests, prefix)
    # The script gives a server one second, which an emulated guest does not always manage.
    ws.write("shim/sleep", f"#!/bin/sh\nexec {shutil.which('sleep')} 3\n", 0o755)
    shared = runfabtests.shared_connections(ws)
    argv = runfabtests.between_hosts(
        ws, guests, prefix, PROVIDERS[provider], FABRIC, ssh_options=shared
    )
    theirs = subprocess.run(argv, cwd=ws.path, capture_output=True, text=True).stdout
    assert runfabtests.differences(runfabtests.verdicts_of(theirs), verdicts) == {}


def test_multinode(on_guests):
    flags = ["-n", 2, "-z", "full_mesh", "-I", 2]
    on_guests.run("run-multinode", "--provider", "verbs-rxm", *flags)
    case = on_guests.cases()["fi_multinode"]
    assert case["outcome"] == "passed" and len(case["outputs"]) == 4
    assert f"-s {FABRIC[0]}" in case["outputs"][0]["command"]


@pytest.mark.parametrize(
    ("provider", "program"), [("verbs", "fi_msg"), ("verbs-rxd", "fi_rdm")], ids=["listener", "qp"]
)
def test_clients_wait_for_a_server_that_starts_late(on_guests, prefix, provider, program):
    """If fabci missed the server's sign, it would wait for half of the time-out."""
    late = on_guests.path / "late"
    shutil.copytree(prefix, late, symlinks=True, ignore=shutil.ignore_patterns("*.a", "fi_*"))
    shutil.copy(prefix / "bin" / program, late / f"bin/{program}.real")
    on_guests.write(f"late/bin/{program}", LATE_SERVER, 0o755)
    flags = ["--prefix", late, "--filter", f"^{program}$", "--timeout", "2h"]
    on_guests.run("run-fabtests", "--provider", provider, *flags)
    assert on_guests.outcomes("fabtests") == {program: "passed"}


def test_any_server_that_listens_through_rdma_cm_is_seen(on_guests):
    server = f"sh -c 'sleep 3; exec rping -s -a {FABRIC[0]} -p {{port}} -C 2'"
    client = f"rping -c -v -a {FABRIC[0]} -p {{port}} -C 2"
    on_guests.run("run-client-server-app", "--server", server, "--client", client)
    assert on_guests.log(on_guests.only_case()["outputs"][1]).count("ping data") == 2
