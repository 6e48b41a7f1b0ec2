"""Writes the script of a batch job, which enforces time limits and records exit codes itself."""

import secrets
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.execution.ssh import shell
from fabci.model.commands import TOO_MUCH_OUTPUT, Command
from fabci.results.report_file import RESULTS

TIMED_OUT = "timeout"
"""What the result file holds, in place of an exit code, if the job ran out of time."""
_JOB_FUNCTIONS = """_since=0 _leader= _own= _copier=
end_job() {
    (_end 300)
    (_marker=$_copier; _end 300) # cat ignores TERM, and exits when it has written everything
}
# The guard has a session of its own, so it outlives a script that is killed. PBS signals only the
# script's process group if the job is root's. $1 is the script's pid, and the rest are as in begin.
guard() {
    _marker=$2=$3 _copier=$2=log.
    trap '' HUP TERM
    echo $$; exec >/dev/null
    while sleep 0.5; [ -e "/proc/$1/exe" ]; do
        [ "$(stat -Lc %s "$5")" -gt "$max_log" ] && : >"$4.flood" && (_end 300)
    done
    end_job
}
end_guard() { [ -z "$guard" ] || kill -KILL "$guard" "-$guard" 2>/dev/null; guard=; }
begin() {
    _marker=$1=$2 _copier=$1=log.; uname -n >"$3.began"; _clock; began=$_now
    guard=$($(command -v setsid) /bin/sh "$0" guard $$ "$@" </dev/null 2>/dev/null &)
}
# Runs the function $1 and sets $status. Its output goes through a pipe, as `> /dev/stderr` would
# truncate a file. cat is in the background, since what a job leaves running holds that pipe too.
# The job is in the background, since a shell defers a trap until a foreground command has ended.
# Each shell on the way to the job outlasts TERM, so none of the job starts after $! has ended.
run() {
    (
        trap : TERM
        status=$(trap : TERM; {
            { trap : TERM; ("$1") </dev/null 2>&1 3>&- 4>&-; echo $? >&3; } |
                env "$_copier" sh -c 'trap "" HUP INT TERM; exec 3<&0; cat <&3 >&4 &'
        } 3>&1)
        exit "${status:-137}"
    ) 4>&1 &
    wait $!
    status=$?
}
# The script stays until the job's processes are gone, including those that had not yet started
# when the scheduler sent TERM.
cancel() {
    trap '' TERM
    while [ -n "$!" ] && kill -0 $! 2>/dev/null; do (_end 300); sleep 0.01; done
    [ -z "$_copier" ] || end_job
    end_guard
    give_up 143
}
finish() {
    _clock
    [ "$2" = 0 ] || [ "$status" = 0 ] || [ $((_now - began)) -lt "$2" ] || status=timeout
    [ ! -e "$1.flood" ] || status=$flooded
    end_job
    end_guard
    # A failure in the job's report fails it despite exit 0, so that its dependents do not start.
    [ "$status" != 0 ] || ! grep -Eqs '"outcome":"(failed|error)"' "$3" || status=1
    echo "$status" >"$1.new" && mv "$1.new" "$1"
}
[ "$1" != guard ] || { shift; guard "$@"; exit; }
guard=
# A background command inherits INT and QUIT as ignored. Where env cannot undo that, timeout does.
unignore="env --default-signal=INT,QUIT"
$unignore true 2>/dev/null || unignore=
trap cancel TERM"""


@dataclass(frozen=True)
class ScriptJob:
    """One of the jobs that a script runs in sequence."""

    command: Command
    result: Path
    """The file that gets the job's exit code."""
    log: Path | None = None
    """The file for the job's output. None leaves it in the scheduler's log."""
    timeout: float | None = None
    report: Path | None = None
    """The job's output directory. A failed case in there fails the job, even if it exits with 0."""


def start_marker(result: Path) -> Path:
    """Return the file in which a job names its host when it starts, given its result file."""
    return result.with_name(f"{result.name}.began")


def no_result_marker(result: Path) -> Path:
    """Return the file by which a script that ends early says that no more results will come."""
    return result.with_name(f"{result.name}.none")


def write_script(
    path: Path,
    jobs: Sequence[ScriptJob],
    needed: Sequence[Path],
    is_secret: Callable[[str], bool],
    max_log: int,
) -> Command:
    """Write a script that runs `jobs`, and return the command to submit.

    The script exits at once unless every result file in `needed` holds 0, because Slurm runs a job
    whose parent it has forgotten. Secrets are not written to the script: they are in the
    environment of the returned command. A job is ended if its log exceeds `max_log` bytes.
    """
    secret_env: dict[str, str | None] = {}

    def word(text: str) -> str:
        if not is_secret(text):
            return shlex.quote(text)
        secret_env[name := f"JOB_SECRET_{len(secret_env)}"] = text
        return f'"${name}"'

    markers = " ".join(_quoted(no_result_marker(job.result)) for job in jobs)
    lines = [
        "#!/bin/sh",
        shell.functions(),
        f"max_log={max_log} flooded={TOO_MUCH_OUTPUT}",
        f'give_up() {{ touch {markers}; exit "$1"; }}',
        _JOB_FUNCTIONS,
    ]
    lines += [f'[ "$(cat {_quoted(result)})" = 0 ] || give_up 1' for result in needed]
    variable = f"FABCI_RUN_{secrets.token_hex(8)}"
    for number, job in enumerate(jobs):
        command, mark, limit = job.command, f"{number}.", job.timeout or 0
        env = {name: value for name, value in command.env.items() if value is not None}
        steps = [f"cd {_quoted(command.cwd or Path.cwd())} || exit"]
        steps += [f"export {name}={word(value)}" for name, value in {**env, variable: mark}.items()]
        words = " ".join(map(word, command.argv))
        steps.append(f"exec $unignore timeout -k 3 {limit:.2f} {words}")
        redirect = f" >{_quoted(job.log)} 2>&1" if job.log else ""
        report = _quoted(job.report / RESULTS) if job.report else "/dev/null"
        log = _quoted(job.log) if job.log else "/proc/$$/fd/1"
        lines += [
            f"begin {variable} {mark} {_quoted(job.result)} {log}",
            f"job() {{ {'; '.join(steps)}; }}",
            f"run job{redirect}",
            f"finish {_quoted(job.result)} {int(limit * 100)} {report}",
        ]
    if len(jobs) == 1:
        lines.append(f"case $status in {TIMED_OUT}) exit 124 ;; -*) exit 1 ;; esac; exit $status")
    path.write_text("\n".join([*lines, ""]), errors="surrogateescape")
    path.chmod(0o700)
    return Command([str(path.absolute())], secret_env)


def _quoted(path: Path) -> str:
    return shlex.quote(str(path.absolute()))
