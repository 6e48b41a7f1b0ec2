"""File operations that stay correct when fabci is killed or runs twice."""

import contextlib
import hashlib
import os
import re
import shutil
import stat
import threading
from collections.abc import Iterable
from datetime import datetime, timezone
from pathlib import Path
from typing import TypeVar

import msgspec

from fabci.model.errors import UsageError
from fabci.model.secrets import Secrets

_BLOCK = 1 << 20
LONGEST_SECRET = 64 << 10
_Stored = TypeVar("_Stored")


class _Versioned(msgspec.Struct):
    version: int


def replace_atomically(path: Path, data: bytes | Iterable[bytes], *, durable: bool = False) -> None:
    """Write a file so that readers see the old content or the new, never a part.

    With `durable`, the content also survives a power cut.
    """
    draft = path.with_name(f".{path.name}.{os.getpid()}-{threading.get_ident()}.tmp")
    try:
        with draft.open("wb") as file:
            file.writelines([data] if isinstance(data, bytes) else data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def discard_drafts(path: Path) -> None:
    """Remove the temporary files of a killed `replace_atomically`. Nobody may be writing `path`."""
    for draft in path.parent.glob(f".{path.name}.*.tmp"):
        draft.unlink(missing_ok=True)


def remove_tree(path: Path) -> None:
    """Remove a directory if it exists, including read-only parts, without following links."""
    if path.is_symlink():
        path.unlink()
        return
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        path.chmod(stat.S_IRWXU)
        for directory, children, _ in os.walk(path):
            for child in (Path(directory, name) for name in children):
                if not child.is_symlink():
                    child.chmod(stat.S_IRWXU)
        with contextlib.suppress(FileNotFoundError):
            shutil.rmtree(path)


def list_tree(root: Path) -> dict[str, os.stat_result]:
    """Return all that is below `root`, by relative name, with directories before their content.

    Links are not followed, and what vanishes meanwhile is left out.
    """
    found, pending = {}, [""]
    while pending:
        above = pending.pop()
        try:
            listing = list(os.scandir(f"{root}/{above}"))
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            continue
        for one in listing:
            try:
                found[above + one.name] = one.stat(follow_symlinks=False)
            except FileNotFoundError:
                continue
            if one.is_dir(follow_symlinks=False):
                pending.append(f"{above}{one.name}/")
    return found


def is_elf(path: Path) -> bool:
    """Tell whether a path is a compiled program, library or object that can be read."""
    with contextlib.suppress(OSError):  # the tests of another shard may be removing their files
        if path.is_file():
            with path.open("rb") as file:
                return file.read(4) == b"\x7fELF"
    return False


def file_name(text: str) -> str:
    """Turn text into a readable file name that no other text maps to."""
    readable = re.sub(r"[^A-Za-z0-9_.+-]+", "_", text).strip("_.-")[:80]
    if readable and readable == text:
        return text
    return f"{readable}-{short_digest(text)}".lstrip("-")


def short_digest(text: str, length: int = 6) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:length]


def last_change(paths: Iterable[Path]) -> str:
    """Return the latest modification time of these paths, in ISO 8601."""
    latest = max(path.lstat().st_mtime for path in paths)
    return datetime.fromtimestamp(latest, timezone.utc).isoformat()


def sha256_of(path: Path | str) -> str:
    digest = hashlib.sha256()
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        while block := file.read(_BLOCK):
            digest.update(block)
    return digest.hexdigest()


def mask_file(log: Path, secrets: Secrets) -> None:
    """Overwrite each secret in a log with asterisks, in place."""
    if not log.is_file():
        return
    with log.open("r+b") as file:
        for start in range(0, log.stat().st_size, _BLOCK):
            file.seek(start)
            data = file.read(_BLOCK + LONGEST_SECRET)
            if (masked := secrets.mask_bytes(data)) != data:
                file.seek(start)
                file.write(masked)


def read_versioned(path: Path, kind: type[_Stored], newest: int) -> _Stored:
    """Decode a JSON file that has a `version`. Raise UsageError if that is above `newest`."""
    data = path.read_bytes()
    if (version := msgspec.json.decode(data, type=_Versioned).version) > newest:
        raise UsageError(f"{path} has format version {version}: upgrade fabci")
    return msgspec.json.decode(data, type=kind)


def disk_is_full(directory: Path) -> bool:
    """Return True if no block is free. A file system that reports no size is never full."""
    try:
        disk = os.statvfs(directory)
    except OSError:
        return False
    return bool(disk.f_blocks) and not (disk.f_bavail if os.geteuid() else disk.f_bfree)
