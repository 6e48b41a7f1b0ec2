"""An example scheduler, `--scheduler spool`, that runs jobs in the background on this machine.

Each job is a directory in the spool and a session of its own, so it outlives the fabci that
submitted it. There is no daemon, and no limit on how many jobs run at once but fabci's `--jobs`.
The directories of finished jobs stay as the scheduler's history, and can be deleted between runs.
"""

import contextlib
import fcntl
import os
import signal
import subprocess
import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.api import (
    JobHandle,
    JobState,
    JobStatus,
    Scheduler,
    SchedulerError,
    Submission,
    scheduler,
)

# This runs in the job's directory. Every process of the job inherits the lock on the file `lock`,
# so the job is over exactly when that lock is free.
RUNNER = """
echo $$ >session
until [ -e released ] || [ -e cancelled ]; do sleep 0.1 && [ -e lock ] || exit; done
[ ! -e cancelled ] || exit
for parent in $(cat after); do
    flock --shared "../$parent/lock" grep -qsx 0 "../$parent/exit" || exit
done
: >started
"$@"
echo $? >exit
"""


@dataclass
class Options:
    """The table `[spool]` of the settings."""

    directory: str = ""
    """The absolute path of the spool. The default is $XDG_STATE_HOME/fabci-spool."""


@scheduler("spool", options=Options)
class SpoolScheduler(Scheduler):
    # The watchdog and `cleanup` need these to find the default spool.
    variables = ("XDG_STATE_HOME", "HOME")

    def __init__(self, options: Options) -> None:
        state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state"
        self.spool = Path(options.directory or Path(state, "fabci-spool"))

    def submit(self, submission: Submission) -> JobHandle:
        if submission.job.nodes > 1:
            raise SchedulerError(f"spool has one node, and cannot give {submission.job.nodes}")
        job = self.spool / uuid.uuid4().hex[:12]
        job.mkdir(parents=True)
        (job / "script").write_text(submission.command.argv[0])
        (job / "after").write_text(" ".join(submission.after))
        log = submission.directory / f"spool-{job.name}.out"
        env = {**os.environ, **submission.command.env}
        with (job / "lock").open("w") as lock, log.open("w") as output:
            fcntl.flock(lock, fcntl.LOCK_EX)
            subprocess.run(
                ["setsid", "--fork", "sh", "-c", RUNNER, "spool", *submission.command.argv],
                cwd=job,
                env={name: value for name, value in env.items() if value is not None},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock.fileno()],
                check=True,
            )
        return JobHandle(job.name, log)

    def release(self, ids: Sequence[str]) -> None:
        for job in filter(is_alive, map(self.spool.joinpath, ids)):
            (job / "released").touch()

    def poll(self, ids: Sequence[str]) -> dict[str, JobStatus]:
        return {one: status_of(self.spool / one) for one in ids}

    def cancel(self, ids: Sequence[str]) -> None:
        for job in filter(is_alive, map(self.spool.joinpath, ids)):
            (job / "cancelled").touch()  # A runner that has not written `session` yet sees this.
            if session := read(job / "session"):
                terminate_session(int(session))

    def unfinished_jobs(self, directory: Path, ids: Sequence[str]) -> list[str]:
        jobs = filter(is_alive, self.spool.glob("*"))
        return [job.name for job in jobs if Path(read(job / "script")).parent == directory]


def status_of(job: Path) -> JobStatus:
    if not job.exists():
        return JobStatus(JobState.VANISHED)
    if is_alive(job):
        return JobStatus(JobState.RUNNING if (job / "started").exists() else JobState.PENDING)
    if (job / "cancelled").exists():
        return JobStatus(JobState.CANCELLED)
    if code := read(job / "exit"):
        return JobStatus(JobState.ENDED, int(code))
    if (job / "started").exists():
        return JobStatus(JobState.NODE_FAIL, detail="its runner was killed")
    return JobStatus(JobState.NEVER, detail="a job that it needs did not succeed")


def is_alive(job: Path) -> bool:
    """Return whether any process of the job still holds its lock."""
    try:
        with (job / "lock").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except BlockingIOError:
        return True
    return False


def terminate_session(session: int) -> None:
    """Send SIGTERM to every process of a session, which may have several process groups."""
    for pid in (int(entry.name) for entry in Path("/proc").glob("[0-9]*")):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == session:
                os.kill(pid, signal.SIGTERM)


def read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
