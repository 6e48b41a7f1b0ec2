"""Reads who dumped a core file from its ELF notes."""

import os
from dataclasses import dataclass
from pathlib import Path

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile
from elftools.elf.segments import NoteSegment


@dataclass(frozen=True)
class CoreFile:
    path: Path
    session: int
    program: str


def read_core_file(path: Path) -> CoreFile | None:
    """None for a file that is not a core, or is cut short before its notes."""
    session, program = None, ""
    try:
        with path.open("rb") as file:
            for segment in ELFFile(file).iter_segments():
                for note in segment.iter_notes() if isinstance(segment, NoteSegment) else ():
                    if note["n_type"] == "NT_PRPSINFO":
                        session = note["n_desc"]["pr_sid"]
                    elif note["n_type"] == "NT_FILE":
                        program = os.fsdecode(note["n_desc"]["filename"][0])
    except (OSError, ELFError):
        return None
    return None if session is None else CoreFile(path, session, program)
