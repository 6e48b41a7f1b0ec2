"""Keeps secrets out of logs and reports."""

import re
from collections.abc import Mapping
from typing import Any

_SECRET_NAME = re.compile(
    r"(?:^|_)(?:\w*TOKEN|\w*PASSWORD|PASSWD|SECRETS?|CREDENTIALS?|PAT|APIKEY|KEY)(?:_|$)",
    re.IGNORECASE,
)
_ONLY_POINTS_AT_ONE = re.compile(r"_(?:DIR|FILE|PATH|NAME|SOCK|URL)$|CACHE_KEY$", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"(?<=://)(?!git@)[^/\s@'\"]+(?=@)")
_SHORTEST = 6
"""Masking a value such as `1` would garble every log and protect nothing."""
MASK = "***"


class Secrets:
    """The values of variables whose names say token, password or key, and URL credentials."""

    def __init__(self) -> None:
        self.values: list[str] = []

    def learn(self, env: Mapping[str, str | None]) -> None:
        found = {
            value
            for name, value in env.items()
            if value
            and len(value) >= _SHORTEST
            and _SECRET_NAME.search(name)
            and not _ONLY_POINTS_AT_ONE.search(name)
        }
        for _ in range(2):  # as they look in a quoted command, and in one that quotes that
            found |= {value.replace("'", "'\"'\"'") for value in found}
        # Longest first, so that a secret that contains another is masked whole.
        self.values = sorted({*self.values, *found}, key=len, reverse=True)

    def mask(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, MASK)
        return _URL_CREDENTIALS.sub(MASK, text)

    def mask_all(self, data: Any) -> Any:
        """Mask every string in JSON-like data, and make it encodable as UTF-8."""
        if isinstance(data, str):
            return self.mask(data).encode("utf-8", "backslashreplace").decode()
        if isinstance(data, list):
            return [self.mask_all(item) for item in data]
        if isinstance(data, dict):
            return {key: self.mask_all(item) for key, item in data.items()}
        return data
