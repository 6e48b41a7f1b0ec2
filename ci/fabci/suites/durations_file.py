"""Files of how long each test takes."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import msgspec

from fabci.model.errors import UsageError, explain
from fabci.model.text import encoding_of

FORMAT, VERSION = "fabci-durations", 1


@functools.lru_cache(maxsize=4)
def _decoded(path: Path, data: bytes) -> dict[str, float]:
    try:
        content = msgspec.json.decode(data.decode(encoding_of(data)), type=dict[str, object])
        if content.get("format") == FORMAT:
            if msgspec.convert(content.get("version"), int) > VERSION:
                raise UsageError(f"{path} has format version {content['version']}: upgrade fabci")
            seconds = msgspec.convert(content.get("seconds"), dict[str, float])
        elif content.get("format") == "fabci-results":
            raise UsageError(f"{path} is a report. shard.write-durations makes durations of it")
        else:
            seconds = msgspec.convert(content, dict[str, float])
    except (msgspec.MsgspecError, UnicodeDecodeError) as error:
        raise UsageError(f"{path} is not JSON of names and seconds: {error}") from None
    for name in (name for name, value in seconds.items() if not 0 <= value < math.inf):
        raise UsageError(f'{path}: "{name}" cannot take {seconds[name]:g} seconds')
    return seconds


def read_durations(path: Path) -> Mapping[str, float]:
    """Seconds by name, from fabci's own file or from a plain JSON object."""
    try:
        return _decoded(path, path.read_bytes())
    except OSError as error:
        raise UsageError(f"cannot read the durations in {explain(error)}") from None


def encode_durations(seconds: Mapping[str, float]) -> bytes:
    rounded = {name: round(seconds[name], 3) for name in sorted(seconds)}
    content = {"format": FORMAT, "version": VERSION, "seconds": rounded}
    return msgspec.json.format(msgspec.json.encode(content), indent=1) + b"\n"
