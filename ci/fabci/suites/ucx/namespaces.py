"""The suite of contrib/test_namespace.sh: shared memory between processes in Linux namespaces."""

import dataclasses
from collections.abc import Iterator, Sequence

from fabci.execution.machine.view import Env
from fabci.model.commands import PORT, SERVER, Test
from fabci.model.errors import MissingPart
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx import shell
from fabci.suites.ucx.builder import UcxTestBuilder, output_matches
from fabci.suites.ucx.job import UcxJob

_NEW_USER = ("unshare", "--user")
_AS_ROOT = (*_NEW_USER, "--map-root-user")
"""In one such namespace, both sides may make PID namespaces without the script's sudo."""
_NEW_PID = ("unshare", "--mount-proc", "--pid", "--fork", "--kill-child")
_RESULT = r"^(Final:)? +\d+ +\d+\.\d+ "


def user_namespaces(job: UcxJob) -> Env:
    """Raise MissingPart unless this user may make a user namespace."""
    if job.machine.check_output(*_NEW_USER, "true") is None:
        raise MissingPart("`unshare --user true` fails, so there are no user namespaces")
    return {}


def namespaces(builder: UcxTestBuilder) -> Iterator[Item]:
    """Where CMA or a link in /proc cannot reach the other side, UCX has to fall back to SysV."""
    perftest = [builder.installed("bin/ucx_perftest"), "-s", "9999999", "-n", "5"]
    get = [*perftest, "-t", "ucp_get"]
    has_pid_namespaces = builder.job.machine.check_output(*_AS_ROOT, *_NEW_PID, "true") is not None

    def together(
        name: str, outer: Sequence[str], argv: Sequence[str], env: Env, *more: str
    ) -> Test:
        command = [*outer, "sh", "-c", shell.SERVER_AND_CLIENT, "sh", PORT, *argv]
        review = output_matches(_RESULT, *more)
        test = builder.single(f"namespace[{name}]", *command, env=env, review=review)
        return dataclasses.replace(test, cores_per_side=2)

    def other_pid(transport: str, argv: Sequence[str], env: Env, *more: str) -> Item:
        if not has_pid_namespaces:
            reason = "unshare cannot make a PID namespace with a /proc of its own"
            return NotRun(f"namespace[other pid {transport}]", reason)
        return together(f"other pid {transport}", _AS_ROOT, [*_NEW_PID, *argv], env, *more)

    def other_user(label: str, **env: str) -> Test:
        test = builder.pair(f"namespace[other user {label}]", [*_NEW_USER, *get], [SERVER], env)
        return dataclasses.replace(test, review=output_matches(_RESULT))

    for transports in ("posix", "cma,sysv"):
        yield together(f"same user {transports}", _NEW_USER, get, {"UCX_TLS": transports})
    for transport in ("posix", "cma"):
        yield other_pid(transport, get, {"UCX_TLS": f"{transport},sysv"})
        yield other_user(transport, UCX_TLS=f"{transport},sysv")
    yield other_user("posix without proc link", UCX_TLS="posix", UCX_POSIX_USE_PROC_LINK="n")
    if missing := builder.job.cuda.missing:
        yield NotRun("namespace[other pid cuda_ipc]", missing)
    else:
        env = {"UCX_TLS": "cuda_ipc,cuda_copy,sysv", "UCX_PROTO_INFO": "y", **builder.job.gpus(1)}
        argv = [*perftest, "-t", "ucp_put_bw", "-m", "cuda"]
        yield other_pid("cuda_ipc", argv, env, r"\|.*cuda_ipc")
