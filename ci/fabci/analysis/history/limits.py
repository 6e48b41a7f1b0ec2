"""Marks the runs in the history whose cases a limit has cut, so that `compare` can tell."""

import enum
from collections.abc import Mapping

import msgspec

CUT_BY = "history.cut_by"
"""The stored property that names the limit. It is empty if the run has all of its cases."""


class Limit(enum.Enum):
    """A setting that can leave a run in the history without some of its cases."""

    MOST_CASES = "history.most_cases"
    MEGABYTES = "history.megabytes"


def encode_properties(properties: Mapping[str, str], cut_by: Limit | None) -> str:
    """Return a suite's properties as the history stores them."""
    return msgspec.json.encode({**properties, CUT_BY: cut_by.value if cut_by else ""}).decode()


decode_properties = msgspec.json.Decoder(dict[str, str]).decode
