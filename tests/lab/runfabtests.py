"""Upstream's runfabtests.sh, run by itself, as the peer of fabci's own runner."""

import os
import re
import shlex
import shutil
import subprocess

_ROW = re.compile(r'^(fi_.*) -p "[\w;]+": *(Pass|Fail|Notrun|Excluded)$', re.MULTILINE)
_OUTCOMES = {"Pass": "passed", "Fail": "failed", "Notrun": "skipped", "Excluded": "skipped"}


def isolated(*argv):
    """runfabtests.sh kills every fi_* process it can see, so it sees only its own."""
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    enter = ["unshare", *as_root, "--pid", "--net", "--fork", "--mount-proc", "--kill-child"]
    return [*enter, "sh", "-c", 'PATH=$PATH:/usr/sbin ip link set lo up && "$@"', "sh", *argv]


def verdicts_of(text):
    return {name: _OUTCOMES[result] for name, result in _ROW.findall(text)}


def verdicts_of_report(ws, address):
    """Return fabci's verdicts under the names that the script gives the tests."""
    outcomes = ws.outcomes("fabtests").items()
    return {re.sub(r"(GOOD|SERVER)_ADDR", address, name): outcome for name, outcome in outcomes}


def differences(expected, verdicts):
    """Return the script's verdict and fabci's for each test on which they differ."""
    both = {name: (expected.get(name), verdicts.get(name)) for name in expected | verdicts}
    return {name: pair for name, pair in both.items() if pair[0] != pair[1]}


def copy_to_guests(hosts, prefix):
    """The script needs the programs at one path on all hosts, and guests share no files."""
    archive = subprocess.check_output(["tar", "-cP", "--exclude=*.a", prefix])
    for name in hosts.names:
        subprocess.run(["ssh", "-F", hosts.config, name, "tar -xmP"], input=archive, check=True)


def between_hosts(ws, hosts, prefix, provider, addresses, *flags, ssh_options=(), env=None):
    """Return the command that runs the script on h1 and h2, with the provider's exclude file."""
    ssh = [shutil.which("ssh"), "-F", str(hosts.config), *(f"-o{one}" for one in ssh_options)]
    shim = ws.write("shim/ssh", f'#!/bin/sh\nexec {shlex.join(ssh)} "$@"\n', 0o755)
    server, client = addresses
    name = provider.rpartition(";")[2]
    argv = ["env", f"PATH={shim.parent}:{os.environ['PATH']}", prefix / "bin/runfabtests.sh"]
    argv += ["-p", prefix / "bin", "-s", server, "-c", client, "-g", server, *flags]
    argv += ["-f", prefix / f"share/fabtests/test_configs/{name}/{name}.exclude"]
    # This is a known failure on verbs. The script would leave its server running on the host,
    # which makes the next test fail too.
    argv += ["-e", "msg_sockets"] if provider == "verbs" else []
    variables = {"LD_LIBRARY_PATH": prefix / "lib", **(env or {})}
    argv += [word for key, value in variables.items() for word in ("-E", f"{key}={value}")]
    return [*argv, provider, "h1", "h2"]


def shared_connections(ws):
    """Return the ssh options with which the script logs in to each host only once."""
    return ["ControlMaster=auto", f"ControlPath={ws.tmp}/%n", "ControlPersist=5"]
