"""Keeps secrets out of logs and reports."""

import html
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

_WORDS = r"\w*TOKEN|\w*PASSWORD|PASSWD|SECRETS?|CREDENTIALS?|PAT|APIKEY|KEY"
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_WORDS})(?:_|$)", re.IGNORECASE)
_ONLY_POINTS_AT_ONE = re.compile(r"_(?:DIR|FILE|PATH|NAME|SOCK|URL)$|CACHE_KEY$", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"://(?!git@)([^/\s'\"<>]{1,2048})@")
# One pattern per word, because a search that starts with a literal is many times faster.
_ASSIGNMENTS = [
    re.compile(
        rf"""{word}(?:S?_[A-Z\d_]{{0,64}}|S)?(?:=|" value=)("[^"\n<]*|'[^'\n<]*|[^\s'"<&;]+)"""
    )
    for word in ("TOKEN", "PASSWORD", "PASSWD", "SECRET", "CREDENTIAL", "PAT", "KEY")
]
_ANY_ASSIGNMENT = re.compile(r'=(?:(?<=[A-Z\d_]=)|(?<=" value=))')
_NAME_START = re.compile(r"\w{0,64}\Z")
_LOOKS_RANDOM = re.compile(r"(?!0x)(?=.*\d)(?=.*[A-Za-z]).{8,512}")
_SHORTEST = 6
"""Masking a value such as `1` would garble every log and protect nothing."""
_SHORTEST_LINE = 16
_MOST_FROM_LOGS = 100
MASK = "***"


class Secrets:
    """The values of variables whose names say token, password or key, and URL credentials."""

    def __init__(self) -> None:
        self._values: list[str] = []
        self._from_logs: set[str] = set()

    def learn(self, env: Mapping[str, str | None]) -> None:
        found = {value for name, value in env.items() if value and _is_secret(name, value)}
        # A log gives each line of a key file its own prefix and line end.
        lines = (line.strip() for value in found for line in value.splitlines())
        found |= {line for line in lines if len(line) >= _SHORTEST_LINE}
        in_xml = {html.escape(value, quote=False) for value in found}
        in_xml |= {value.replace('"', "&quot;") for value in in_xml}
        traced = {value.replace("'", "'\\''") for value in found}
        for _ in range(2):  # as they look in a quoted command, and in one that quotes that
            found |= {value.replace("'", "'\"'\"'") for value in found}
        # Longest first, so that a secret that contains another is masked whole.
        self._values = sorted({*self._values, *found, *in_xml, *traced}, key=len, reverse=True)

    def mask(self, text: str) -> str:
        return self._replace(text, self._values, lambda _: MASK)

    def mask_log(self, text: str) -> str:
        """Also masks what the log itself assigns to a secret's name, as `set -x` shows it."""
        for pattern in _ASSIGNMENTS if _ANY_ASSIGNMENT.search(text) else ():
            text = pattern.sub(self._mask_assignment, text)
        return self.mask(text)

    def blot(self, data: bytes) -> bytes:
        """Mask a log and keep its length."""
        values = [os.fsencode(value).decode("latin-1") for value in self._values]
        text = data.decode("latin-1")
        for pattern in _ASSIGNMENTS:
            text = pattern.sub(lambda found: self._mask_assignment(found, _stars), text)
        return self._replace(text, [*values, *self._from_logs], _stars).encode("latin-1")

    def mask_all(self, data: Any) -> Any:
        """Mask every string in JSON-like data, and make it encodable as UTF-8."""
        if isinstance(data, str):
            return self.mask(data).encode("utf-8", "backslashreplace").decode()
        if isinstance(data, list):
            return [self.mask_all(item) for item in data]
        if isinstance(data, dict):
            return {key: self.mask_all(item) for key, item in data.items()}
        return data

    def _mask_assignment(
        self, found: re.Match[str], cover: Callable[[str], str] = lambda _: MASK
    ) -> str:
        before = found.string[max(0, found.start() - 64) : found.start()]
        name = re.split(r'[="]', "".join(_NAME_START.findall(before)) + found[0])[0]
        value = found[1].lstrip("'\"")
        if not _is_secret(name, value):
            return found[0]
        # Only a value that cannot be a word or a figure is safe to mask all over a log.
        is_new = value not in self._from_logs and len(self._from_logs) < _MOST_FROM_LOGS
        if is_new and value.isascii() and _LOOKS_RANDOM.fullmatch(value):
            self._from_logs.add(value)
            self.learn({name: value})
        return found[0].removesuffix(value) + cover(value)

    @staticmethod
    def _replace(text: str, values: list[str], cover: Callable[[str], str]) -> str:
        for value in values:
            text = text.replace(value, cover(value))
        if "@" not in text:
            return text
        return _URL_CREDENTIALS.sub(lambda found: f"://{cover(found[1])}@", text)


def _is_secret(name: str, value: str) -> bool:
    return (
        len(value) >= _SHORTEST
        and bool(_SECRET_NAME.search(name))
        and not _ONLY_POINTS_AT_ONE.search(name)
    )


def _stars(secret: str) -> str:
    return "*" * len(secret)
