"""`run-client-server-app` and `run-loopback-app`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag
from fabci.tasks.definition import suite_task
from fabci.tasks.flags import KEEP_CORES

if TYPE_CHECKING:
    from fabci.model.commands import Side, Test
    from fabci.runtime.call import Call

_ENDINGS = "exit codes and signals such as 0,3,SIGKILL, or any. Default: 0."
_SHARED_FLAGS = (
    Flag("timeout", "Time limit, such as 90 or 5m. Default: 120."),
    Flag("env", "NAME=VALUE for every process. Can be repeated.", kind=list),
    Flag("pin", "Pin each process to a CPU of its own, starting with the first.", kind=bool),
    Flag("name", "Name of the case. Default: the program and a digest of the commands."),
    Flag(
        "metric",
        "NAME:UNIT:lower|higher:REGEX, a figure that the program prints, as the expression's "
        "group. Can be repeated.",
        kind=list,
    ),
    Flag("reader", "Take figures from a table of this log format, such as osu or ucx-perftest."),
    KEEP_CORES,
)


@suite_task(
    Flag("server", "The server's command. {port} becomes a free port, {server} its address."),
    Flag("client", "The client's command, with the same placeholders."),
    Flag(
        "ready",
        "When the client starts: port, port:N, socket, log:REGEX, file:PATH or delay:DURATION. "
        "Default: port if the server is given {port}, else socket.",
    ),
    Flag("address", "What {server} becomes. Default: 127.0.0.1, or the first host's address."),
    Flag("stop_server", "The server is not meant to exit: stop it after the client.", kind=bool),
    Flag("linger", "How long the server may outlive the client. Default: 10s."),
    Flag("expect_server", f"How the server may end: {_ENDINGS}"),
    Flag("expect_client", f"How the client may end: {_ENDINGS}"),
    Flag("server_cpus", "CPUs to pin the server to, such as 0 or 0-3."),
    Flag("client_cpus", "CPUs to pin the client to."),
    *_SHARED_FLAGS,
)
def run_client_server_app(call: Call) -> None:
    """Start a server, start its client the moment it is ready, and judge both as one case."""
    from fabci.model import values
    from fabci.model.commands import Test
    from fabci.suites import apps

    server = _side(call, "server", 0, "server", "expect_server", "server_cpus")
    client = _side(call, "client", 1, "client", "expect_client", "client_cpus")
    ready = call.values("ready", values.readiness) or [apps.default_readiness(server.command)]
    test = Test(
        name=call.flags.get("name") or apps.default_name([server, client]),
        sides=[server, client],
        timeout=call.value("timeout", values.duration, "120"),
        ready=ready[-1],
        server_address=call.value("address", str, ""),
        stop_server=bool(call.flags.get("stop_server")),
        check_stop_status=bool(call.flags.get("stop_server")) and "expect_server" in call.flags,
        linger=call.value("linger", values.duration, "10"),
    )
    test = _with_figures(call, test)
    apps.run_app(call.context, "client-server", test, pin=bool(call.flags.get("pin")))


@suite_task(
    Flag("command", "The program's command. {port} becomes a free port."),
    Flag("expect", f"How it may end: {_ENDINGS}"),
    Flag("cpus", "CPUs to pin it to, such as 0 or 0-3."),
    Flag("each_host", "Run it on every host at once, with a case for each.", kind=bool),
    *_SHARED_FLAGS,
)
def run_loopback_app(call: Call) -> None:
    """Run one program, such as `ucx_perftest -l`, as one case."""
    from fabci.model import values
    from fabci.model.commands import Test
    from fabci.suites import apps

    side = _side(call, "app", 0, "command", "expect", "cpus")
    name = call.flags.get("name") or apps.default_name([side])
    test = Test(name, [side], call.value("timeout", values.duration, "120"))
    pin, each_host = (bool(call.flags.get(flag)) for flag in ("pin", "each_host"))
    apps.run_app(call.context, "loopback", _with_figures(call, test), pin=pin, each_host=each_host)


def _with_figures(call: Call, test: Test) -> Test:
    from fabci.model.errors import UsageError
    from fabci.model.metrics import parse_metric

    metrics, reader = call.values("metric", parse_metric), call.flags.get("reader")
    if not (metrics or reader):
        return test
    from fabci.suites.figures import with_figures  # The log formats are slow to import.

    try:
        return with_figures(test, metrics, reader)
    except ValueError as problem:
        raise UsageError(str(problem)) from None


def _side(call: Call, role: str, position: int, command: str, expect: str, cpus: str) -> Side:
    """Build one side of a test. The last three arguments name the flags that describe it."""
    from fabci.model import values
    from fabci.suites import apps

    chosen = [cpu for listed in call.values(cpus, values.cpu_list) for cpu in listed]
    return apps.app_side(
        role,
        call.value(command, values.command),
        call.value(expect, values.expectation, "0"),
        dict(call.values("env", values.assignment)),
        chosen,
        position,
    )
