"""What a task prints: results on standard output, and progress on standard error."""

import contextlib
import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from fabci.model.errors import InfrastructureError, explain
from fabci.model.results import Case, SourceLocation, tally
from fabci.model.secrets import Secrets
from fabci.model.text import printable
from fabci.reports.ci_systems import Level, annotations, without_commands
from fabci.reports.summary import case_line, format_duration, remarks, totals

if TYPE_CHECKING:
    from rich.console import Group
    from rich.live import Live

_LONGEST_WAIT = 0.5


class Console:
    """Shows progress as a live display on a terminal, and as one line per event anywhere else.

    Secrets are masked in everything but `answer`.
    """

    def __init__(self, secrets: Secrets, transcript: Path | None = None) -> None:
        """With a `transcript`, append all output to that file and print nothing."""
        self._secrets, self.transcript = secrets, transcript
        self._interactive = not transcript and (
            os.isatty(2) and not os.environ.get("CI") and os.environ.get("TERM") != "dumb"
        )
        self._lock = threading.RLock()
        self._live: Live | None = None
        self._title = ""
        self._total = 0
        self._done: list[Case] = []
        self._running: dict[str, float] = {}
        self._stdout_error: OSError | None = None
        self._has_answered = False
        self._waiting: list[str] = []
        """Progress lines that arrived in a burst, and will be printed together shortly."""

    @property
    def has_live_display(self) -> bool:
        return self._live is not None

    def turn_off_live_display(self) -> None:
        """Print plain lines from the next suite on, because a program needs the terminal."""
        self._interactive = False

    def say(self, text: str) -> None:
        """Print a result for people on standard output."""
        self._write(sys.stdout, self._clean(text))

    def answer(self, text: str) -> None:
        """Print a line for scripts, such as a path. It is not masked, since that would break it."""
        self._has_answered = True
        self._write(sys.stdout, text)

    def lost_output(self, *, has_report: bool) -> InfrastructureError | None:
        """Return the error to end the task with, if output that matters could not be written.

        An answer for a script always matters. Text for people does not if its reader has
        left, as `head` does, or if the task has stored a report that says the same.
        """
        if not (error := self._stdout_error):
            return None
        if not self._has_answered and (has_report or isinstance(error, BrokenPipeError)):
            return None
        return InfrastructureError(f"cannot write to standard output: {explain(error)}")

    def note(self, text: str, style: str | None = None) -> None:
        """Print progress on standard error. `style` applies only to the live display."""
        self._print_waiting_lines()
        if live := self._live:
            with contextlib.suppress(OSError):
                clean = self._clean(text)
                live.console.print(clean, style=style, markup=False, soft_wrap=True)
        else:
            self._write(sys.stderr, self._clean(text))

    def warn(self, text: str) -> None:
        self.note(f"warning: {text}")
        self.annotate("warning", "fabci", text)

    def annotate(
        self, level: Level, title: str, message: str, at: SourceLocation | None = None
    ) -> None:
        """Have GitHub or Azure show a message. Prints nothing anywhere else."""
        title, message = (printable(self._secrets.mask(text)) for text in (title, message))
        for line in annotations(os.environ, level, title, message, at):
            self._write(sys.stdout, line)

    @contextlib.contextmanager
    def suite(self, title: str, total: int) -> Iterator[None]:
        """Show the progress of a suite of `total` cases while the block runs."""
        self._title, self._total, self._done = title, total, []
        if not self._interactive:
            self.note(f"== {title}" + (f": {total} cases" if total > 1 else ""))
            try:
                yield
            finally:
                self._print_waiting_lines()
            return
        import rich.console  # slow to import, and CI has no use for it
        import rich.live

        live = self._live = rich.live.Live(
            console=rich.console.Console(stderr=True, highlight=False, emoji=False),
            get_renderable=self._live_display,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        live.start(refresh=True)
        try:
            yield
        finally:
            self._live = None
            with contextlib.suppress(OSError):
                live.stop()

    def expect(self, total: int) -> None:
        """Set the number of cases, for a suite that learns it only after it has begun."""
        self._total = total

    @contextlib.contextmanager
    def running(self, name: str, *, announce: bool = False) -> Iterator[None]:
        """Show `name` on the live display. Without one, print it only if `announce` is set."""
        if announce and not self._live:
            self.note(f"   {name}")
        self._running[name] = time.monotonic()
        try:
            yield
        finally:
            self._running.pop(name, None)

    def finished(self, case: Case, *, may_wait: bool = False) -> None:
        """Count a case and print its line. The live display prints only those that need attention.

        With `may_wait`, the line is printed a moment later, together with the next ones.
        """
        self._done.append(case)
        if self._live and not (case.outcome.bad or remarks(case)):
            return
        line = case_line(case)
        if self._total > 1:
            count = min(len(self._done), self._total)
            line = f"[{count:>{len(str(self._total))}}/{self._total}] {line}"
        if not may_wait or self._live:
            self.note(line, style="red" if case.outcome.bad else "yellow")
            return
        with self._lock:
            self._waiting.append(line)
            if len(self._waiting) == 1:
                timer = threading.Timer(_LONGEST_WAIT, self._print_waiting_lines)
                timer.daemon = True
                timer.start()

    def _print_waiting_lines(self) -> None:
        with self._lock:
            lines, self._waiting = self._waiting, []
            if lines:
                self._write(sys.stderr, self._clean("\n".join(lines)))

    def _live_display(self) -> "Group":
        import rich.console
        from rich.progress_bar import ProgressBar
        from rich.text import Text

        def row(text: str, style: str) -> Text:
            return Text(self._clean(text), style, no_wrap=True, overflow="ellipsis")

        done, now = list(self._done), time.monotonic()
        active = self._running.copy().items()
        rows = [
            row(f"  {format_duration(now - since):>6}  {name}", "cyan") for name, since in active
        ]
        if self._total <= 1:
            return rich.console.Group(row(self._title, "bold"), *rows)
        return rich.console.Group(
            row(f"{self._title}  {len(done)}/{self._total}  {totals(tally(done))}", "bold"),
            ProgressBar(self._total, len(done), width=50),
            "",
            *rows,
        )

    def _clean(self, text: str) -> str:
        return without_commands(os.environ, printable(self._secrets.mask(text)))

    def _write(self, stream: TextIO | None, text: str) -> None:
        if self.transcript:
            with self._lock, self.transcript.open("a", encoding="utf-8", errors="replace") as file:
                file.write(f"{text}\n")
            return
        if stream is None:  # closed before fabci started
            if stream is sys.stdout:
                self._stdout_error = OSError(errno.EBADF, os.strerror(errno.EBADF))
            return
        encoding = stream.encoding or "utf-8"
        line = text.encode(encoding, "replace").decode(encoding) + "\n"
        with self._lock:
            try:
                stream.write(line)
                stream.flush()
            except OSError as error:
                # A closed terminal or pipe must not keep the reports from being written, or change
                # the exit code when Python flushes at exit.
                if stream is sys.stdout:
                    self._stdout_error = error
                with open(os.devnull, "w") as nowhere:  # noqa: PTH123
                    os.dup2(nowhere.fileno(), stream.fileno())
