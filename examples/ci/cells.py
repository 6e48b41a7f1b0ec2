#!/usr/bin/env python3
"""The steps that every CI recipe shares. Copy this to .ci/cells.py; fabci's docs/ci.md has more.

    plan SYSTEM   list the cells that $CELLS selects, as that CI system wants them
    run           run the cell $CELL, and note how Nox ended
    cleanup       end that run if it is still going, and remove what it left
    verdict       exit 0, 1 or 65 for the cell
    keep          take the cells' durations and history into the plan of the next build

It needs only the standard library, and `fabci` and `nox` on PATH.
"""

import fcntl
import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

FAILED, USAGE, UNSTABLE = 1, 2, 65
TOP = Path("fabci-ci").absolute()
PLAN, RESULTS, CACHE, STATE, ENDINGS = (
    TOP / name for name in ("plan", "results", "cache", "state", "endings")
)
SESSIONS, DURATIONS, RUNNING = PLAN / "sessions.json", PLAN / "durations.json", TOP / "running"
CACHE_SIZE = "400M"


def refuse(problem: str) -> NoReturn:
    print(f"cells.py: {problem}", file=sys.stderr)
    sys.exit(USAGE)


def digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:8]


def cell_of(session: str) -> str:
    """CI systems expand and restrict names in many ways, so they see only this plain one."""
    plain = re.sub(r"[^a-z0-9]+", "_", session.lower()).strip("_")
    if len(plain) <= 60 and re.fullmatch(r"[a-z][a-z0-9]*\([a-z0-9]+(-[a-z0-9]+)*\)", session):
        return plain
    return f"{plain[:60]}__{digest(session)}"


def planned() -> dict[str, str]:
    if not SESSIONS.exists():
        refuse(f"there is no {SESSIONS}: this job needs the files of the step `plan`")
    return dict(json.loads(SESSIONS.read_text())["sessions"])


def this_cell() -> str:
    if (cell := os.environ.get("CELL", "")) not in planned():
        refuse(f"CELL is {cell!r}, which is not in {SESSIONS}")
    return cell


def environment(cell: str) -> dict[str, str]:
    """A cache or state that the machine keeps by itself is left where it is."""
    # Like UCX's script, its tasks would test nothing on Jenkins, and check timings anywhere else.
    env = {"FABCI_STATE": str(STATE), "JENKINS_TEST_PERF": "0", **os.environ, "RUN_TESTS": "yes"}
    if "FABCI_CACHE" not in env:
        # A build holds its own path, so it is of no use to a checkout in another place.
        env["FABCI_CACHE"] = str(CACHE / f"fabci-{digest(str(TOP))}")
        env |= {"CCACHE_DIR": str(CACHE / "ccache"), "CCACHE_MAXSIZE": CACHE_SIZE}
    return {**env, "FABCI_OUT": str(RESULTS / cell), "FABCI_DURATIONS": str(DURATIONS)}


def copy_history(source: Path, destination: Path) -> None:
    """The rest of the state, such as its ledgers, means nothing on another machine."""
    history, durations = "history.sqlite", "durations"
    destination.mkdir(parents=True, exist_ok=True)
    (destination / history).unlink(missing_ok=True)
    shutil.rmtree(destination / durations, ignore_errors=True)
    if (source / history).exists():
        shutil.copy(source / history, destination)
    if (source / durations).exists():
        shutil.copytree(source / durations, destination / durations)


def plan(system: str) -> int:
    selection = os.environ.get("CELLS", "")
    try:
        nox = ["nox", "--list", "--json", *shlex.split(selection)]
    except ValueError as error:
        refuse(f"CELLS: {error}")
    if (listed := subprocess.run(nox, stdout=subprocess.PIPE)).returncode:
        refuse("Nox could not list the sessions")
    # As in Nox itself, `-k tcp` must not start instances.
    chosen = [
        one for one in json.loads(listed.stdout) if one["name"] != "ec2" or "ec2" in selection
    ]
    sessions = {cell_of(one["session"]): one["session"] for one in chosen}
    if not sessions:
        refuse(f"CELLS is {selection!r}, which selects no session")
    PLAN.mkdir(exist_ok=True)
    SESSIONS.write_text(json.dumps({"version": 1, "sessions": sessions}))
    if not DURATIONS.exists():
        DURATIONS.write_text("{}")
    if system == "jenkins":
        print(*sessions, sep="\n")
    elif system == "github":
        print(json.dumps(list(sessions)))
    elif system == "azure":
        print(json.dumps({cell: {"CELL": cell} for cell in sessions}))
    else:
        jobs = {cell: {"extends": ".cell", "variables": {"CELL": cell}} for cell in sessions}
        print(json.dumps({"include": [{"local": "/.ci/gitlab-cells.yml"}], **jobs}, indent=1))
    return 0


def pid_namespace() -> str:
    return str(Path("/proc/self/ns/pid").readlink())


def run() -> int:
    """Exits 0 however Nox ends: that is for `verdict` to judge, after the reports are published."""
    cell = this_cell()
    session, env = planned()[cell], environment(cell)
    for earlier in (ENDINGS, RESULTS, *CACHE.glob("fabci-*")):
        if str(earlier) != env["FABCI_CACHE"]:
            shutil.rmtree(earlier, ignore_errors=True)
    ENDINGS.mkdir()
    (RESULTS / cell).mkdir(parents=True)
    copy_history(PLAN / "state" / cell, STATE)
    # Alone in its report, a skipped cell would fail because nothing passed. It is unstable instead.
    may_skip = session.startswith(("fabtests(", "ucx(", "tests(", "build("))
    flags = ["--", "--missing", "error"] if may_skip else []
    with RUNNING.open("w") as running:
        fcntl.flock(running, fcntl.LOCK_EX)
        nox = subprocess.Popen(["nox", "--session", session, *flags], env=env)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: nox.terminate())
        print(os.getpid(), pid_namespace(), file=running, flush=True)
        (ENDINGS / "nox").write_text(str(nox.wait()))
    return 0


def end_run() -> None:
    """The signal for a cancelled step may never have reached it."""
    with RUNNING.open("a+") as running:
        try:
            fcntl.flock(running, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            running.seek(0)
            pid, _, namespace = running.read().strip().partition(" ")
            if namespace == pid_namespace():
                os.kill(int(pid), signal.SIGTERM)
                fcntl.flock(running, fcntl.LOCK_EX)


def cleanup() -> int:
    cell = this_cell()
    env = environment(cell)
    end_run()
    ENDINGS.mkdir(exist_ok=True)
    (ENDINGS / "cleanup").write_text(str(subprocess.call(["fabci", "cleanup"], env=env)))
    if "FABCI_STATE" not in os.environ:
        copy_history(STATE, RESULTS / cell / "state")
    size = [] if "FABCI_CACHE" in os.environ else ["--max-size", CACHE_SIZE]
    subprocess.call(["fabci", "cache.prune", *size], env=env)
    return 0


def verdict() -> int:
    report = subprocess.call(["fabci", "exit-status"], env=environment(this_cell()))
    nox, cleaned = (
        int(path.read_text()) if path.exists() else None
        for path in (ENDINGS / "nox", ENDINGS / "cleanup")
    )
    if (nox, report, cleaned) == (0, 0, 0):
        return 0
    print(f"Exit codes: nox {nox}, fabci exit-status {report}, fabci cleanup {cleaned}")
    # Nox exits 1 for any failure. That is the infrastructure's only if the report says so.
    explained = (nox, report) in ((0, 0), (0, UNSTABLE), (1, UNSTABLE))
    return UNSTABLE if explained and cleaned in (0, UNSTABLE) else FAILED


def keep() -> int:
    reports = []
    for cell in planned():
        # Azure has a directory for each attempt of a job.
        attempts = sorted(RESULTS.glob(f"*/{cell}"), key=lambda path: (len(str(path)), path))
        found = [path for path in (RESULTS / cell, *attempts) if (path / "results.json").exists()]
        if found:
            reports += ["--report", str(found[-1])]
            if (found[-1] / "state").is_dir():
                copy_history(found[-1] / "state", PLAN / "state" / cell)
    if not reports:
        print("No cell has left a report.")
        return 0
    return subprocess.call(["fabci", "shard.write-durations", str(DURATIONS), *reports])


def main(arguments: list[str]) -> int:
    for program in ("fabci", "nox"):
        if not shutil.which(program):
            refuse(f"{program} is not on PATH")
    TOP.mkdir(exist_ok=True)
    (TOP / ".gitignore").write_text("*\n")  # or it would count as part of the source
    if arguments in (["plan", system] for system in ("azure", "github", "gitlab", "jenkins")):
        return plan(arguments[1])
    for step in (run, cleanup, verdict, keep):
        if arguments == [step.__name__]:
            return step()
    refuse("give plan azure|github|gitlab|jenkins, run, cleanup, verdict or keep")


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
