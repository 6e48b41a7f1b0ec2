"""The logs of libfabric's AWS jobs: how they are named, and how `split-files` cuts them up.

A job writes raw logs named temp_execute_NAME.txt. Splitting cuts the fabtests log into the
installation and the tests, and names every part SEQUENCE_HOST_NAME.txt.
"""

import contextlib
import itertools
import os
import re
import socket
import sys
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from fabci.context.context import Context
from fabci.context.recorder import Recorder, open_suite
from fabci.execution.files import mask_file, replace_atomically
from fabci.logs.decoding import BLOCK, DamagedLog, unpacked
from fabci.logs.formats.fabtests import host_and_start_of_tests
from fabci.model.errors import FabciError, MissingInput, UsageError
from fabci.model.results import BUILD, Case, Outcome
from fabci.reports.directory import SPLIT

RAW_PREFIX = "temp_execute_"
RAW_FABTESTS = "runfabtests"
INSTALLATION, FABTESTS = "install_libfabric_or_fabtests_parameters", "fabtests"
_NUMBERED = re.compile(r"(\d{1,9})_([^_]+)_(.+)\.txt")


def raw_name(name: str) -> str:
    return f"{RAW_PREFIX}{name}.txt"


def numbered_name(sequence: int, host: str, name: str) -> str:
    return f"{sequence}_{host}_{name}.txt"


def host_of(file_name: str) -> str | None:
    return found[2] if (found := _NUMBERED.fullmatch(file_name)) else None


def name_of(file_name: str) -> str | None:
    return found[3] if (found := _NUMBERED.fullmatch(file_name)) else None


def is_mpi_log(file_name: str) -> bool:
    """Return whether the name has `ompi` or `impi` as a whole word, which `compile` does not."""
    return bool({"ompi", "impi"} & set(re.split(r"[^a-z0-9]", file_name.lower())))


def has_been_split(file_name: str, others: Collection[str]) -> bool:
    """Return whether this is a raw log whose numbered part is among `others`."""
    if not file_name.startswith(RAW_PREFIX):
        return False
    name = file_name.removeprefix(RAW_PREFIX).partition(".")[0]
    return (INSTALLATION if name == RAW_FABTESTS else name) in map(name_of, others)


def missing_fabtests_log(path: Path) -> str:
    """Return an error message if this is an installation log with no fabtests log beside it."""
    if name_of(path.name) != INSTALLATION:
        return ""
    fabtests_logs = (one.name for one in path.parent.glob(f"*_{FABTESTS}.txt*"))
    if any(f"_{host_of(path.name)}_" in name for name in fabtests_logs):
        return ""
    return "fabtests never ran: the installation's log has no fabtests log beside it"


@dataclass(frozen=True)
class SplitOptions:
    """The flags of `split-files`."""

    log: str | None
    directory: Path | None
    target: Path
    host: str | None
    first: int
    """The sequence number of the first part."""
    strict: bool
    """A missing log is an error, and not a skip."""


def split_files(context: Context, options: SplitOptions) -> None:
    """Write the numbered parts of a job's raw logs, and record a case for each."""
    sources = _sources(options, os.environ)
    options.target.mkdir(parents=True, exist_ok=True)
    with (
        open_suite(context, "split-files", {}, kind=BUILD) as recorder,
        context.supervisor.scratch() as scratch,
    ):
        if not any(path is None or path.exists() for path in sources.values()):
            missing = sources[RAW_FABTESTS]
            raise FabciError(f"there is nothing to split: {missing} does not exist")
        host, sequence, written = options.host, options.first, set()
        for name, path in sources.items():
            if path and not path.exists():
                _report_missing(context, recorder, path, strict=options.strict)
                sequence += 1  # the others keep their numbers
                continue
            whole, began = scratch / "log", time.time()
            damage = _unpack(context, path, whole)
            found_host, cut = host_and_start_of_tests(whole)
            host = host or found_host or socket.gethostname().replace("_", "-")
            for part, start, end in _parts(name, cut, whole.stat().st_size):
                target = options.target / numbered_name(sequence, host, part)
                replace_atomically(target, _read_range(whole, start, end))
                written.add(target.name)
                sequence += 1
                outcome = Outcome.ERROR if damage else Outcome.PASSED
                recorder.add(Case(target.name, outcome, damage, began))
            if name == RAW_FABTESTS and cut is None:
                problem = "holds no fabtests results: the installation may have failed"
                _report_missing(
                    context, recorder, path or Path("stdin"), problem, strict=options.strict
                )
        # Parts that an earlier run left here would be read as this run's.
        if options.target == context.report.out.path / SPLIT:
            for stale in options.target.iterdir():
                if name_of(stale.name) and stale.name not in written:
                    stale.unlink()


def _sources(options: SplitOptions, environ: Mapping[str, str]) -> dict[str, Path | None]:
    """Return the raw logs by name, in the order of their numbers. None means standard input."""
    log = Path(options.log) if options.log and options.log != "-" else None
    if log and log.is_dir():
        raise UsageError(f"--log: {log} is a directory: use --dir")
    if options.directory and not options.directory.is_dir():
        raise MissingInput(f"--dir: {options.directory} is not a directory")
    if options.log and not options.directory and not (log and log.name.startswith(RAW_PREFIX)):
        return {RAW_FABTESTS: log}
    directory = options.directory or (log.parent if log else Path())
    found = {
        re.sub(r"\.txt(\.\w+)?$", "", path.name.removeprefix(RAW_PREFIX)): path
        for path in sorted(directory.glob(f"{RAW_PREFIX}*.txt*"), reverse=True)
        if re.search(r"\.txt(\.(gz|xz|bz2))?$", path.name)
    }
    expected = [RAW_FABTESTS, "ring_c_ompi", "osu_ompi"]
    expected += ["ring_c_impi", "osu_impi"] if environ.get("RUN_IMPI_TESTS", "1") != "0" else []
    expected += ["nccl_tests"] if environ.get("BUILD_GDR") == "1" else []
    sources: dict[str, Path | None] = {
        name: found.get(name, directory / raw_name(name)) for name in (*expected, *sorted(found))
    }
    if options.log and log not in found.values():
        sources[RAW_FABTESTS] = log
    return sources


def _parts(name: str, cut: int | None, size: int) -> list[tuple[str, int, int]]:
    """Return the name and the range of bytes of each part. The tests begin at `cut`."""
    if name != RAW_FABTESTS:
        return [(name, 0, size)]
    if cut is None:
        return [(INSTALLATION, 0, size)]
    return [(INSTALLATION, 0, cut), (FABTESTS, cut, size)]


def _report_missing(
    context: Context,
    recorder: Recorder,
    path: Path,
    problem: str = "does not exist",
    *,
    strict: bool,
) -> None:
    context.console.warn(f"{path} {problem}")
    recorder.add(
        Case(path.name, Outcome.ERROR if strict else Outcome.SKIPPED, problem, time.time())
    )


def _unpack(context: Context, path: Path | None, copy: Path) -> str:
    """Copy a log, decompressed and with secrets masked.

    Return the reason if it could not be read to its end.
    """
    damage = ""
    with context.signals.interruptible(), contextlib.ExitStack() as files:
        source: IO[bytes] = files.enter_context(path.open("rb")) if path else sys.stdin.buffer
        try:
            files.enter_context(copy.open("wb")).writelines(unpacked(source))
        except DamagedLog as error:
            damage = str(error)
    mask_file(copy, context.supervisor.secrets)
    return damage


def _read_range(path: Path, start: int, end: int) -> Iterator[bytes]:
    with path.open("rb") as file:
        file.seek(start)
        for at in itertools.takewhile(lambda at: at < end, itertools.count(start, BLOCK)):
            yield file.read(min(BLOCK, end - at))
