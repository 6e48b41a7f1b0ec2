"""The names that libfabric's AWS jobs give their logs: SEQUENCE_HOST_NAME.txt."""

import re
from collections.abc import Collection
from pathlib import Path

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
    """As a word, so that a log named `compile` is none."""
    return bool({"ompi", "impi"} & set(re.split(r"[^a-z0-9]", file_name.lower())))


def has_been_split(file_name: str, others: Collection[str]) -> bool:
    if not file_name.startswith(RAW_PREFIX):
        return False
    name = file_name.removeprefix(RAW_PREFIX).partition(".")[0]
    return (INSTALLATION if name == RAW_FABTESTS else name) in map(name_of, others)


def missing_sequel(path: Path) -> str:
    """Why an installation's log shows a failure, if no fabtests log came of it."""
    if name_of(path.name) != INSTALLATION:
        return ""
    sequels = (one.name for one in path.parent.glob(f"*_{FABTESTS}.txt*"))
    if any(f"_{host_of(path.name)}_" in name for name in sequels):
        return ""
    return "fabtests never ran: the installation's log has no fabtests log beside it"
