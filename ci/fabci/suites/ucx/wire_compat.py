"""The suite that connects clients and servers of two versions of UCX, in both directions.

Both sides run one program, compiled from the older version's examples against that version.
LD_LIBRARY_PATH gives each side its UCX.
"""

import dataclasses
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

from packaging.version import Version

from fabci.model.commands import SERVER, CaseVerdict, Side, Test
from fabci.model.results import Outcome
from fabci.model.text import printable
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx.builder import LOCALHOST, UcxTestBuilder
from fabci.suites.ucx.examples import with_listener, with_short_limit

_ENV = {"UCX_CM_REUSEADDR": "y", "UCX_LOG_LEVEL": "info", "UCX_WARN_UNUSED_ENV_VARS": "n"}
_ADDRESSES = {"all": LOCALHOST, "^sm": SERVER}
"""For each UCX_TLS, where the server is. Only sides on one host test the shared memory's format."""
_EXAMPLES = {"ucp_hello_world": ("-n", []), "ucp_client_server": ("-a", ["-c", "tag"])}
"""For each program, the option that names its server, and the arguments of both sides."""
_FULLY_COMPATIBLE = Version("1.15")
"""With an older version, UCX's CI runs only ucp_hello_world."""
_CHECK_LIBRARY = """
library=$(ldd "$1" | sed -n 's/.*libucp[.]so[^ ]* => \\(.*\\) (0x.*/\\1/p')
echo "$1 loads ${library:-no libucp}"
for own in "$2"/lib*/libucp.so.0 "$2"/lib/*/libucp.so.0; do
    [ "$library" -ef "$own" ] && exit 0
done
echo "That is not the one in $2"; exit 1
"""
_ESTIMATES = "transport estimates"
_SECOND_LISTING = "== the second UCX"
_LIST_BOTH = f'LD_LIBRARY_PATH=$2 "$1" -d && echo "{_SECOND_LISTING}" && LD_LIBRARY_PATH=$4 "$3" -d'
_FIELD = re.compile(r"^# +(Transport|Device|bandwidth|overhead): *(.*)", re.MULTILINE)


def wire_compat(builder: UcxTestBuilder) -> Iterator[Item]:
    other = dataclasses.replace(builder, ucx=builder.against or builder.ucx)
    older, newer = sorted((other, builder), key=lambda one: one.ucx.version or Version("999"))
    too_old = ""
    if (version := older.ucx.version) and version < _FULLY_COMPATIBLE:
        too_old = f"UCX's CI checks this from {_FULLY_COMPATIBLE} on, and one side is {version}"
    for example in _EXAMPLES:
        source = older.example_source(example) if older.ucx.is_built else Path(f"{example}.c")
        if too_old and example != "ucp_hello_world":
            yield NotRun(example, too_old)
        elif source:
            yield from _pairs(builder, other, example, _compile(older, newer, example, source))
        else:
            reason = f"{older.ucx.prefix} has no share/ucx/examples/{example}.c"
            yield NotRun(example, reason, Outcome.ERROR)
    yield NotRun(_ESTIMATES, too_old) if too_old else _estimates(older, newer)


def _compile(older: UcxTestBuilder, newer: UcxTestBuilder, name: str, source: Path) -> str:
    """Compile an example, and prove on each host that it loads the UCX that each side asks for."""
    libraries = ("-lucp", "-lucs", "-lm")
    program = older.compiled(name, str(source), *libraries, for_pairs=True, run_path=False)
    hosts = range(min(2, len(older.job.hosts or [None])))
    for (age, builder), host in itertools.product((("older", older), ("newer", newer)), hosts):
        prefix = str(builder.ucx.prefix)
        command = builder.command("sh", "-c", _CHECK_LIBRARY, "sh", program, prefix)
        step = f"{name} loads the {age} UCX{' on the client' * host}"
        limit = builder.job.settings.ucx.timeout
        builder.prepare(Test(step, [Side("test", command, host=host)], limit), program)
    return program


def _pairs(
    own: UcxTestBuilder, other: UcxTestBuilder, example: str, program: str
) -> Iterator[Test]:
    option, arguments = _EXAMPLES[example]
    argv = ["stdbuf", "-oL", program, *arguments]  # a server that is stopped flushes nothing
    directions = {"server": (other, own), "client": (own, other)}
    for (transports, address), role in itertools.product(_ADDRESSES.items(), directions):
        name, env = f"{example}[{transports} other {role}]", {**_ENV, "UCX_TLS": transports}
        of_server, of_client = (
            builder.pair(name, argv, [option, address], env) for builder in directions[role]
        )
        test = dataclasses.replace(of_server, sides=[of_server.sides[0], of_client.sides[1]])
        yield with_short_limit(with_listener(test) if example == "ucp_client_server" else test)


def _estimates(older: UcxTestBuilder, newer: UcxTestBuilder) -> Test:
    """Compare each transport's bandwidth and overhead, from which both sides choose their lanes."""
    argv = ["sh", "-c", _LIST_BOTH, "sh"]
    for builder in (older, newer):
        libraries = builder.command().env.get("LD_LIBRARY_PATH") or ""
        argv += [builder.installed("bin/ucx_info"), libraries]
    env = {"UCX_TCP_BRIDGE_ENABLE": "y"}  # from 1.16 on, bridges are hidden by default
    return newer.single(_ESTIMATES, *argv, env=env, review=review_estimates)


def review_estimates(log: Path, verdict: CaseVerdict) -> CaseVerdict:
    """Fail unless the second listing of `ucx_info -d` has every estimate of the first."""
    if verdict.outcome is not Outcome.PASSED:
        return verdict
    first, _, second = printable(log.read_text(errors="replace")).partition(_SECOND_LISTING)
    old, new = _read_estimates(first), _read_estimates(second)
    if not old:
        return CaseVerdict(Outcome.FAILED, "the older ucx_info lists no transport")
    changes = [
        f'{name} was "{value}" and is "{new.get(name, "missing")}"'
        for name, value in old.items()
        if new.get(name) != value
    ]
    return CaseVerdict(Outcome.FAILED, "; ".join(changes)) if changes else verdict


def _read_estimates(listing: str) -> dict[str, str]:
    estimates, place = {}, {"Transport": "", "Device": ""}
    for key, value in _FIELD.findall(listing):
        if key in place:
            place[key] = value
        elif not re.fullmatch(r"smi\d*:.", place["Device"]):  # these carry no data
            estimates[f"the {key} of {place['Transport']}/{place['Device']}"] = value
    return estimates
