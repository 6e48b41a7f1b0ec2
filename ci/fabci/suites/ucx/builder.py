"""The helpers with which UCX's suites describe their tests, and what those must print."""

import dataclasses
import functools
import random
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.instrumentation import INSTRUMENTED
from fabci.config.references import compiler_for
from fabci.execution.machine.view import Env
from fabci.model.commands import PORT, SERVER, CaseVerdict, Command, Expect, Ready, Side, Test
from fabci.model.results import Outcome
from fabci.model.text import printable
from fabci.suites.plan import Item, NotRun
from fabci.suites.ucx.installation import UcxInstallation
from fabci.suites.ucx.job import UcxJob

Review = Callable[[Path, CaseVerdict], CaseVerdict]

LOCALHOST = "127.0.0.1"
IN_A_COPY = "has paths of the build compiled in, and the hosts do not share its tree"
LOOPBACK_ADDRESS = re.compile(r"127(\.\d+){3}|localhost|::1")
_EXAMPLES = ("share/ucx/examples", "share/doc/libucx-dev/examples")


def expecting(test: Test, /, **by_role: Expect) -> Test:
    """Set how the sides with these roles must end.

    They may crash on purpose, so they dump no core.
    """

    def expect(side: Side) -> Side:
        command = dataclasses.replace(side.command, may_dump_core=False)
        return dataclasses.replace(side, command=command, expect=by_role[side.role])

    sides = [expect(side) if side.role in by_role else side for side in test.sides]
    return dataclasses.replace(test, sides=sides)


def output_matches(*patterns: str) -> Review:
    """Return a review that fails a test unless each pattern matches a line of its output."""

    def review(log: Path, verdict: CaseVerdict) -> CaseVerdict:
        lacking = [pattern for pattern in patterns if line_matching(log, pattern) is None]
        if verdict.outcome is Outcome.PASSED and lacking:
            return CaseVerdict(Outcome.FAILED, f'no line of the output matches "{lacking[0]}"')
        return verdict

    return review


def output_lacks(pattern: str, meaning: str) -> Review:
    """Return a review that fails a test if a line matches. `meaning` starts the reason."""

    def review(log: Path, verdict: CaseVerdict) -> CaseVerdict:
        if verdict.outcome is Outcome.PASSED and (line := line_matching(log, pattern)):
            return CaseVerdict(Outcome.FAILED, f"{meaning}: {line}")
        return verdict

    return review


def line_matching(log: Path, pattern: str) -> str | None:
    with log.open(encoding="utf-8", errors="replace") as lines:
        return next(
            (line.strip() for line in map(printable, lines) if re.search(pattern, line)), None
        )


@dataclass
class UcxTestBuilder:
    """Makes one suite's tests, and finds the files of UCX that they need.

    `installed`, `built` and `source` return a path even if the file is missing, and remember that.
    `runnable` then turns each test that names such a path into a skip or an error.
    """

    ucx: UcxInstallation
    job: UcxJob
    work: Path
    """A directory on this machine for the suite's files. It is kept, beside the logs."""
    scratch: Path
    """A directory on the hosts, which is removed when the suite ends."""
    env: Env = field(default_factory=dict)
    """The variables that the suite's environment modules set."""
    against: UcxInstallation | None = None
    """The other version, in a test of wire compatibility."""
    preparations: list[Test] = field(default_factory=list)
    """Steps that run first and in order, on each worker that has any of the suite's tests."""
    files: dict[Path, str] = field(default_factory=dict)
    """The text of files to write before the preparations."""
    copied: set[str] = field(default_factory=set)
    """The files of the tree and the source of which some host has only a copy."""
    _provided: set[str] = field(default_factory=set)
    _absent: dict[str, tuple[str, Outcome]] = field(default_factory=dict)

    def installed(self, name: str) -> str:
        """Return the path of a file in the install prefix."""
        return self._locate(self.ucx.prefix, name)

    def built(self, name: str) -> str:
        """Return the path of a file in the build tree."""
        return self._locate(self.ucx.tree, name)

    def in_place(self, name: str) -> str:
        """Return the path of a file in the build tree that works only where it was built."""
        if (path := self.built(name)) in self.copied:
            self._absent[path] = f"{name} {IN_A_COPY}", Outcome.SKIPPED
        return path

    def output(self, name: str) -> str:
        """Return the path for a file that one test writes and another reads."""
        return str((self.scratch if self.job.hosts else self.work) / name)

    def source(self, name: str) -> str:
        """Return the path of a file in UCX's source."""
        return self._locate(self.ucx.source, name)

    def has(self, path: str) -> bool:
        return path not in self._absent

    def example(self, name: str) -> str:
        """Return an example's program: the build tree's, or else one compiled from the installed
        source.
        """
        source = self.example_source(name)
        if self.has(built := self.built(f"examples/{name}")) or not source:
            return built
        return self.compiled(name, str(source), "-lucp", "-luct", "-lucs", for_pairs=True)

    def example_source(self, name: str) -> Path | None:
        places = [self.ucx.prefix / place / f"{name}.c" for place in _EXAMPLES]
        return next(filter(Path.exists, places), None)

    def compiled(
        self,
        name: str,
        source: str,
        *libraries: str,
        for_pairs: bool = False,
        run_path: bool = True,
    ) -> str:
        """Add a preparation that compiles a C file against UCX, and return the program's path.

        Without `run_path`, only LD_LIBRARY_PATH decides which UCX the program loads.
        """
        prefix, program = self.ucx.prefix, str(self.scratch / name)
        settings = self.job.settings
        compiler = compiler_for(settings.compiler, settings.compilers)
        places = [
            f"-I{prefix}/include",
            f"-L{prefix}/lib",
            *[f"-Wl,-rpath={prefix}/lib"] * run_path,
        ]
        # A sanitizer's runtime has to be the first library that the program loads.
        tool = INSTRUMENTED.get(settings.mode)
        sanitizer = tool.flags if tool and not tool.counts else ()
        argv = [compiler.cc, *sanitizer, "-o", program, source, *libraries, *places]
        command = dataclasses.replace(self.command(*argv, env=compiler.env), cwd=self.scratch)
        steps = [f"compile {name}"]
        if for_pairs and self.job.hosts and len(self.job.hosts) > 1:
            steps.append(f"compile {name} for the client")
        for host, step in enumerate(steps):
            side = Side("test", command, host=host)
            self.prepare(Test(step, [side], settings.ucx.timeout), program)
        return program

    def prepare(self, test: Test, product: str) -> None:
        """Add a step that makes `product`.

        If it cannot run, neither can the tests that use that.
        """
        if missing := self._missing_file(test):
            self._absent[product] = missing
        elif all(test.name != other.name for other in self.preparations):
            self.preparations.append(test)

    def lines_of(self, file: str) -> list[str]:
        path = Path(file)
        lines = path.read_text(errors="replace").splitlines() if path.is_file() else []
        return [line for line in lines if line.strip() and not line.lstrip().startswith("#")]

    def shuffled_file(self, name: str, lines: Iterable[str], *made_from: str) -> str:
        """Plan a file of lines in the order that the job's seed decides, and return its path.

        It counts as missing if any file in `made_from` is.
        """
        path, ordered = self.work / name, list(lines)
        random.Random(f"{self.job.seed} {name}").shuffle(ordered)
        self.files[path] = "".join(f"{line}\n" for line in ordered)
        for source in made_from:
            if missing := self._absent.get(source):
                self._absent[str(path)] = missing
        return str(path)

    def command(self, *argv: str, env: Env | None = None) -> Command:
        common = {**self.job.env, **self.env}
        libraries = self.ucx.library_path(common, on_hosts=bool(self.job.hosts))
        own = {**common, **libraries, **(env or {})}
        return Command(argv, {**own, **self.job.settings.ucx.env}, cpus=self.job.affinity)

    def output_of(self, *argv: str) -> str:
        """Return what a quick command prints on both streams, whatever its exit code."""
        return self.check_output("sh", "-c", '"$@" 2>&1 || true', "sh", *argv) or ""

    def check_output(self, *argv: str) -> str | None:
        return self.job.machine.check_output(*argv, env=self.command().env)

    def single(
        self, name: str, *argv: str, env: Env | None = None, review: Review | None = None
    ) -> Test:
        """Return a test of one process."""
        side = Side("test", self.command(*argv, env=env))
        return Test(name, [side], self.job.settings.ucx.timeout, review=review)

    def pair(
        self,
        name: str,
        argv: Sequence[str],
        to_server: Sequence[str],
        env: Env | None = None,
        device: str | None = None,
    ) -> Test:
        """Return a test of a server and a client, whose extra arguments are `to_server`.

        The client runs on the second host if its address, transports and device allow that.
        """
        server = self.command(*argv, "-p", PORT, env=env)
        is_loopback = any(map(LOOPBACK_ADDRESS.fullmatch, to_server))
        crosses = not is_loopback and self.job.can_use_second_host(
            server.env.get("UCX_TLS"), device
        )
        if not crosses:
            to_server = [word.replace(SERVER, LOCALHOST) for word in to_server]
        client = self.command(*argv, *to_server, "-p", PORT, env=env)
        sides = [Side("server", server), Side("client", client, host=int(crosses))]
        return Test(name, sides, self.job.settings.ucx.timeout, Ready([PORT]), pin=True)

    def over(self, transport: str, test: Test) -> Item:
        """Return a test of an RDMA transport, or an error if this UCX does not offer that."""
        if not transport or not self._transports or transport in self._transports:
            return test
        return NotRun(
            test.name,
            f"UCX does not offer {transport}: ucx_info -d lists {', '.join(self._transports)}. "
            "If it was built before the headers of libibverbs and librdmacm were installed, "
            "ucx.make-clean removes that build",
            Outcome.ERROR,
        )

    @functools.cached_property
    def _transports(self) -> list[str]:
        """What UCX offers on the first host. It is empty in a dry run that has no build."""
        listed = self.check_output(self.installed("bin/ucx_info"), "-d") or ""
        return sorted(set(re.findall(r"Transport: (\S+)", listed)))

    def runnable(self, item: Item) -> Item:
        """Return the item, or a `NotRun` in its place if it needs a file that is missing."""
        if isinstance(item, Test) and (missing := self._missing_file(item)):
            return NotRun(item.name, *missing)
        return item

    def _missing_file(self, test: Test) -> tuple[str, Outcome] | None:
        return next((self._absent[text] for text in test.texts() if text in self._absent), None)

    def _locate(self, directory: Path | None, name: str) -> str:
        path = str(directory / name) if directory else name
        if not directory:
            self._absent[path] = f"needs {name} of a build tree: give --tree", Outcome.SKIPPED
        elif not self.ucx.is_built or name.startswith(self.ucx.still_to_make):
            return path
        elif not Path(path).exists():
            ucx = f"UCX {self.ucx.version or ''}".strip()
            if self.ucx.tree:
                reason = f"{ucx} has no {name}: it may have been renamed or dropped"
                self._absent[path] = reason, Outcome.ERROR
            else:
                self._absent[path] = f"this installation of {ucx} has no {name}", Outcome.SKIPPED
        elif self.job.hosts and directory != self.ucx.prefix and path not in self._provided:
            self._provided.add(path)
            if self.ucx.provide(self.job.hosts, Path(path)):
                self.copied.add(path)
        return path
