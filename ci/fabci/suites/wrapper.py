"""`--wrapper` and `--gdb`: a program that goes before each test program, as valgrind does.

It takes the place of the word WRAPPER in a command, and otherwise goes in front. A run under it
makes suites of its own, and measures nothing.
"""

import contextlib
import dataclasses
import os
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.execution import terminal
from fabci.execution.files import file_name, short_digest
from fabci.execution.host import Host, on_each
from fabci.execution.supervisor import CannotStart
from fabci.model import values
from fabci.model.commands import MESSAGE_SIZE, WRAPPER, Command, Ready, Side, Test
from fabci.model.errors import MissingPart, UsageError
from fabci.model.results import WRAPPED
from fabci.model.text import excerpt

LOG = "{log}"
"""In a wrapper's words: a path without a suffix, for files that are kept with the test's logs."""
_GDB = Command(["gdb", "-q", "-return-child-result", "--args"])
_SLOWDOWN = 10
"""How many times longer fabci waits where it can only guess how long a program needs."""
_TRIAL = Command(["sh", "-c", "printf %s- has run; kill -KILL $$"])
_TRIAL_OUTPUT = b"has-run-"
_TRIAL_TIMEOUT = 120.0
# `perf stat` exits 0 if its program crashes, or ends very quickly. So a shell inside it sends the
# program's status to a shell outside it.
_OUTSIDE_PERF = ("sh", "-c", 'exec 8>&1; status=$("$@" 9>&1 >&8 8>&-) && exit ${status:-1}', "sh")
_INSIDE_PERF = ("sh", "-c", '"$@" 9>&-; echo $? >&9', "sh")
_LIBTOOL_SCRIPT = b"temporary wrapper script for"


@dataclass(frozen=True)
class Wrapper:
    """The user's wrapper, or gdb."""

    command: Command
    debugged: str | None = None
    """With --gdb, the role of the one side that is wrapped."""

    @classmethod
    def of(cls, settings: Settings) -> "Wrapper | None":
        if settings.gdb:
            return cls(_GDB, settings.gdb)
        if not settings.wrapper:
            return None
        try:
            command = values.command(settings.wrapper)
        except ValueError as problem:
            raise UsageError(f"--wrapper: {problem}") from None
        program, *arguments = command.argv
        if "/" in program:  # most tests run in a directory of their own
            program = os.path.abspath(program)  # noqa: PTH100
        return cls(Command([program, *arguments], command.env))

    @property
    def flag(self) -> str:
        return "--gdb" if self.debugged else "--wrapper"

    @property
    def label(self) -> str:
        """A part of a suite's name, so that a pass under another wrapper replaces no failure."""
        name, has_more = Path(self.command.argv[0]).name, self.command.argv[1:] or self.command.env
        is_plain = self.debugged or not has_more
        return name if is_plain else f"{name}.{short_digest(str(self.command))}"

    @property
    def _words(self) -> Sequence[str]:
        argv = self.command.argv
        return [*_OUTSIDE_PERF, *argv, *_INSIDE_PERF] if Path(argv[0]).name == "perf" else argv

    def mark(self, context: Context, properties: dict[str, str]) -> Context:
        """Note the wrapper in a suite's properties, and return the context for that suite."""
        properties[WRAPPED] = str(self.command)
        return context.with_settings(limits=[])

    def check_selection(self, roles_by_test: Sequence[Sequence[str]]) -> None:
        """Refuse --gdb unless there is at most one test, which has the side that it names."""
        if self.debugged and len(roles_by_test) > 1:
            raise UsageError(
                f"--gdb opens one test, but {len(roles_by_test)} are selected. "
                "Add it to a failure's reproduce line, or give a filter"
            )
        for roles in roles_by_test if self.debugged else ():
            if self.debugged not in roles:
                raise UsageError(
                    f'--gdb: the test has no side "{self.debugged}". Give {" or ".join(roles)}'
                )

    def check_hosts(self, context: Context) -> None:
        """Make sure that the wrapper works on every host, and lets a failing program fail."""
        if Path(program := self.command.argv[0]).is_absolute() and Path(program).is_file():
            context.hosts.provide(Path(program))
        on_each(set(context.hosts), lambda host: self._try_on(context, host))

    def _try_on(self, context: Context, host: Host) -> None:
        where = f" on {host.name}" if host.name else ""
        if self.debugged:
            for program in (_GDB.argv[0], terminal.PROGRAM):
                if host.check_output(program, "--version") is None:
                    raise MissingPart(f"--gdb needs {program}, which is not installed{where}")
            return
        with context.supervisor.scratch() as logs, host.scratch() as directory:
            trial = self.around(dataclasses.replace(_TRIAL, cwd=directory), directory / "log")
            try:
                ended = host.run(trial, logs / "log", _TRIAL_TIMEOUT)
            except CannotStart as problem:
                raise MissingPart(f"--wrapper: {problem}") from None
            said, has_run = excerpt(logs / "log"), _TRIAL_OUTPUT in (logs / "log").read_bytes()
        if ended.stopped or not has_run:
            raise UsageError(
                f"--wrapper did not run a trial program{where} ({ended})\n{said}".strip()
            )
        if not ended.status:
            raise UsageError(
                f"--wrapper exits 0{where} although its program was killed, "
                "so failed tests would pass"
            )

    @contextlib.contextmanager
    def directory(self, context: Context, logs: Path) -> Iterator[Path]:
        """Give the directory for the files that LOG names. Those on hosts are fetched later."""
        if not any(LOG in word for word in self.command.argv) or context.dry_run:
            yield logs.absolute()
        elif not context.hosts.names:
            logs.mkdir(parents=True, exist_ok=True)
            yield logs.absolute()
        else:
            hosts = context.hosts.remote
            with hosts[0].scratch() as directory:  # the path is the same on every host
                on_each(hosts, lambda host: host.check_output("true", cwd=directory))
                yield directory
                for host in hosts:
                    host.fetch_files(directory, logs / file_name(host.name))

    def around(self, command: Command, stem: Path) -> Command:
        """Return a command with the wrapper before its program. `stem` is the value of LOG."""
        argv = list(command.argv)
        at = argv.index(WRAPPER) if WRAPPER in argv else 0
        program = [word for word in argv[at:] if word != WRAPPER]
        words = [word.replace(LOG, str(stem)) for word in self._words]
        env = {**command.env, **self.command.env}
        if at and self.command.env:  # a launcher may not pass variables on to other hosts
            words = [
                "env",
                *(f"{name}={value}" for name, value in self.command.env.items()),
                *words,
            ]
            env = dict(command.env)
        libtool = _libtool_for((command.cwd or Path()) / program[0]) if "/" in program[0] else []
        return dataclasses.replace(command, argv=[*argv[:at], *libtool, *words, *program], env=env)

    def shell_code(self, directory: Path, before: Sequence[str] = ()) -> str:
        """Return code that wraps its arguments, for a runner that starts the programs itself."""
        env = [f"{name}={value}" for name, value in self.command.env.items()]
        stem = f'{shlex.quote(str(directory))}/"${{1##*/}}.$$"'
        words = [stem.join(map(shlex.quote, word.split(LOG))) for word in self._words]
        return f'exec {shlex.join(["env", *env, *before])} {" ".join(words)} "$@"'

    def reason_to_skip(self, test: Test) -> str | None:
        """Say why a test cannot be wrapped, in a suite that names its programs by their paths."""
        for argv in (side.command.argv for side in test.sides):
            if "/" not in argv[0] and WRAPPER not in argv:
                return f"{self.flag} would go around {argv[0]}, which is not a program under test"
        return None

    def apply(self, test: Test, directory: Path) -> Test:
        """Return a test as it runs under the wrapper."""

        def wrapped(side: Side) -> Side:
            if self.debugged not in (None, side.role):
                return _unwrapped(side)
            if self.debugged and WRAPPER in side.command.argv[1:]:
                raise UsageError(
                    f"--gdb cannot open the programs that {side.command.argv[0]} starts. "
                    "A time-out records their stacks, and --wrapper goes around each"
                )
            size = f".{MESSAGE_SIZE}" if test.sizes else ""
            stem = directory / f"{file_name(test.name)}{size}.{file_name(side.role)}"
            command = self.around(side.command, stem)
            return dataclasses.replace(side, command=command, on_terminal=bool(self.debugged))

        return dataclasses.replace(
            test,
            sides=list(map(wrapped, test.sides)),
            ready=self._later(test.ready, test),
            linger=test.linger and test.linger * _SLOWDOWN,
            failure_grace=test.failure_grace * (1 if self.debugged else _SLOWDOWN),
            measure=None,
            metrics=(),
        )

    def _later(self, ready: Ready, test: Test) -> Ready:
        """Lengthen the delays after which a server that has given no sign counts as ready."""

        def later(delay: float | None) -> float | None:
            if delay is None or self.debugged == test.sides[0].role:
                return None
            return max(delay, min(delay * _SLOWDOWN, test.timeout / 2))

        if ready == Ready(delay=ready.delay):  # the user's own delay
            return ready
        return dataclasses.replace(
            ready,
            delay=later(ready.delay),
            delay_if_rdma_is_hidden=later(ready.delay_if_rdma_is_hidden),
        )


def without_wrapper(test: Test) -> Test:
    """Return a test as it runs if there is no wrapper."""
    if not any(WRAPPER in side.command.argv for side in test.sides):
        return test
    return dataclasses.replace(test, sides=list(map(_unwrapped, test.sides)))


def _unwrapped(side: Side) -> Side:
    argv = [word for word in side.command.argv if word != WRAPPER]
    return dataclasses.replace(side, command=dataclasses.replace(side.command, argv=argv))


def libtool_in(directories: Sequence[Path]) -> list[str]:
    """Return the words that make libtool replace its scripts in a command by the real programs."""
    found = next(filter(Path.is_file, (one / "libtool" for one in directories)), None)
    return [str(found), "--mode=execute"] if found else []


def _libtool_for(program: Path) -> list[str]:
    """A program in a build tree may be a script of libtool's, of which valgrind sees only bash."""
    with contextlib.suppress(OSError), program.open("rb") as file:
        if _LIBTOOL_SCRIPT in file.read(512):
            return libtool_in(program.absolute().parents)
    return []
