"""Adds logs that other tools wrote to the report, each as a suite."""

import contextlib
import dataclasses
import itertools
import re
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from fabci.context.context import Context
from fabci.context.recorder import Recorder, open_suite
from fabci.execution.files import file_name
from fabci.logs.decoding import DamagedLog, clean_text, unpacked
from fabci.logs.reading import MPI_MARKER, Expectations, LogReading
from fabci.model.errors import MissingInput, UsageError, explain
from fabci.model.results import tally
from fabci.suites import aws_logs

STDIN = "-"
_PROVENANCE = ("commit", "uncommitted_changes", "ci_url")
_SUFFIXES = re.compile(r"(?:\.(?:txt|log|out|xml|tap|ya?ml|csv))?(?:\.(?:gz|xz|bz2))?$")


def convert_logs(
    context: Context, logs: Sequence[str], expect: Expectations, name: str | None
) -> None:
    """Add a suite for each log. `name` replaces the suite's default name, for a single log."""
    if name and len(logs) > 1:
        raise UsageError("--name needs a single log")
    paths = [_checked_path(context, log) for log in dict.fromkeys(logs)]
    taken = {suite.name: suite.properties.get("log") for suite in context.report.out.read().suites}
    for path in paths:
        source = context.supervisor.secrets.mask_name(str(path.resolve()) if path else STDIN)
        suite_name = name or _suite_name(path, source, taken)
        taken[suite_name] = source
        _convert(context, path, suite_name, source, expect)


def convert_directory(context: Context, directory: Path, expect: Expectations) -> None:
    """Add a suite for each log in a directory, except raw AWS logs that have been split."""
    if not directory.is_dir():
        raise MissingInput(f"{directory} is not a directory")
    names = [path.name for path in directory.iterdir() if path.is_file()]
    logs = [
        name
        for name in sorted(names, key=_natural_order)
        if re.search(r"^[^.].*\.(?:txt|log|tap)(?:\.(?:gz|xz|bz2))?$", name)
        and not aws_logs.has_been_split(name, names)
        and directory / name != context.report.out.path / "results.tap"
    ]
    if not logs:
        with open_suite(context, f"log({directory.resolve().name})", {}):
            raise DamagedLog(f"{directory} holds no .txt, .log or .tap file")
    convert_logs(context, [str(directory / name) for name in logs], expect, None)


def keep_copy(context: Context, file: IO[bytes], copy: Path) -> str:
    """Copy a log as clean text, with secrets masked.

    Return the reason if it could not be read to its end, and otherwise an empty string.
    """
    copy.parent.mkdir(parents=True, exist_ok=True)
    bytes_left = context.supervisor.log_limit.limit
    with copy.open("w", encoding="utf-8", errors="replace") as clean:
        try:
            for text in clean_text(unpacked(file), context.supervisor.secrets):
                if (bytes_left := bytes_left - clean.write(text)) < 0:
                    return _too_large(context, "the log")
        except DamagedLog as damage:
            return str(damage)
    return ""


def _too_large(context: Context, log: object) -> str:
    return f"{log} is larger than {context.settings.max_log}, which is the setting max_log"


def _describe_suite(recorder: Recorder, reading: LogReading) -> None:
    suite, origin = recorder.suite, reading.origin
    own = {key: value for key, value in suite.properties.items() if key not in _PROVENANCE}
    # The commit that a JUnit file names takes precedence over that of the checkout here.
    properties = {**suite.properties, **(origin.properties or {}), **own}
    suite.properties = properties | (
        {"format": ", ".join(reading.formats)} if reading.formats else {}
    )
    suite.host = origin.host or suite.host
    suite.may_be_empty = reading.expect.allow_empty
    if "shard" in suite.properties and not (suite.allow_empty or tally(suite.cases).passed):
        recorder.nothing_passed("every test was skipped", "", is_a_shard=True)


def _convert(
    context: Context, path: Path | None, name: str, source: str, expect: Expectations
) -> None:
    if path and expect.marker is None and aws_logs.is_mpi_log(path.name):
        expect = dataclasses.replace(expect, marker=MPI_MARKER)
    # Opened first, since the log may be this suite's own copy, which is about to be replaced.
    with _open_log(context, path) as file, open_suite(context, name, {"log": source}) as recorder:
        copy = recorder.logs / f"{file_name(context.supervisor.secrets.mask_all(_stem(path)))}.log"
        reading = LogReading(copy, str(copy.relative_to(context.report.out.path)), expect)
        reading.accepted = recorder.accepted_diagnostics
        if path:
            reading.problem = aws_logs.missing_fabtests_log(path)
            recorder.suite.host = aws_logs.host_of(path.name) or recorder.suite.host
        with context.signals.interruptible():
            reading.problem = keep_copy(context, file, copy) or reading.problem
            recorder.add_converted(reading.cases())
        _describe_suite(recorder, reading)
        if reading.formats == ["trace"] and expect.status is None and not reading.marker:
            context.console.note(
                "note: a trace shows no exit codes. --status gives the script's own"
            )


@contextlib.contextmanager
def _open_log(context: Context, path: Path | None) -> Iterator[IO[bytes]]:
    if not path:
        yield sys.stdin.buffer
        return
    try:
        with context.signals.interruptible():  # opening a named pipe waits for its writer
            file = path.open("rb")
    except OSError as error:
        raise MissingInput(f"cannot read {explain(error)}") from None
    with file:
        yield file


def _checked_path(context: Context, log: str) -> Path | None:
    """Return the path of a log that can be converted, or None for standard input."""
    if log == STDIN:
        if sys.stdin is None or sys.stdin.isatty():
            raise UsageError("--log - reads standard input, but nothing is piped in")
        return None
    path = Path(log)
    if path.is_dir():
        raise UsageError(f"{path} is a directory: use parse-txt-junit-xml --dir")
    if not path.exists():
        raise MissingInput(f"cannot read {path}: No such file or directory")
    if path.stat().st_size > context.supervisor.log_limit.limit:
        raise UsageError(_too_large(context, path))
    if path.resolve() == (context.report.out.path / "junit.xml").resolve():
        raise UsageError(f"{path} is where this report is written: choose another --out")
    return path


def _suite_name(path: Path | None, source: str, taken: dict[str, str | None]) -> str:
    """Choose a name under which a log replaces its own earlier results, but no other log's."""
    stem = _stem(path)
    longer = [f"{path.resolve().parent.name}/{stem}"] if path else []
    numbered = (f"{stem} {number}" for number in itertools.count(2))
    names = (f"log({one})" for one in itertools.chain([stem], longer, numbered))
    is_file = bool(path and path.is_file())
    return next(name for name in names if name not in taken or (is_file and taken[name] == source))


def _stem(path: Path | None) -> str:
    return (_SUFFIXES.sub("", path.name, count=1) or path.name) if path else "stdin"


def _natural_order(name: str) -> list[tuple[int, str]]:
    return [(len(part) if part.isdigit() else 0, part) for part in re.split(r"(\d+)", name)]
