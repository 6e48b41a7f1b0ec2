"""The tables in the log of a benchmark that fabci itself ran."""

import re
from collections.abc import Iterable
from pathlib import Path

from fabci.logs.cursor import Cursor
from fabci.logs.decoding import clean_text, unpacked
from fabci.logs.section import Format
from fabci.logs.sections import Sections
from fabci.model.results import Case, Measurement
from fabci.model.secrets import Secrets


def tables_of(log: Path, format_: Format, noise: re.Pattern[str] | None = None) -> list[Case]:
    """`noise` is taken out first, as a launcher may put it in the middle of a row."""
    with log.open("rb") as file:
        text = clean_text(unpacked(file), Secrets())
        cursor = Cursor(iter([noise.sub("", "".join(text))]) if noise else text)
        return [table for _, tables in Sections(cursor, [format_]) for table in tables]


def figures_of(tables: Iterable[Case], program: str) -> list[Measurement]:
    """Each named after its table, less the name of the program."""
    return [
        Measurement(
            f"{table.name.removeprefix(program)} {m.name}".strip(),
            m.size,
            m.value,
            m.unit,
            m.better,
        )
        for table in tables
        for m in table.measurements
    ]
