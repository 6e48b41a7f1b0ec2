"""Keeps secrets out of logs and reports."""

import functools
import html
import itertools
import os
import re
import shlex
import string
from collections.abc import Callable, Iterable, Mapping
from typing import Any

_WORDS = r"\w*TOKEN|\w*PASSWORD|PASSWD|SECRETS?|CREDENTIALS?|PAT|APIKEY|KEY"
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_WORDS})(?:_|$)", re.IGNORECASE)
_ONLY_POINTS_AT_ONE = re.compile(r"_(?:DIR|FILE|PATH|NAME|SOCK|URL)$|CACHE_KEY$", re.IGNORECASE)
_URL_CREDENTIALS = re.compile(r"://(?!git@)([^/\s'\"<>]{1,2048})@")
# One pattern per word, because a search that starts with a literal is many times faster.
_ASSIGNMENTS = [
    re.compile(rf"{word}(?:S?_[A-Z\d_]{{0,64}}|S)?=")
    for word in ("TOKEN", "PASSWORD", "PASSWD", "SECRET", "CREDENTIAL", "PAT", "KEY")
]
_ANY_ASSIGNMENT = re.compile(r"=(?<=[A-Z\d_]=)")
_TAKES_CODE = re.compile(r"--(?:command|server|client|task|ci)|-[a-z]*c")
_AS_WRITTEN = re.compile(r"""\b(\w+)=((?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|()<>'"\\])+)""")
_NEXT_IN_LIST = re.compile(r",(?=\w+=)")
_NAME_CHARACTERS = string.ascii_letters + string.digits + "_"
# A value ends before these. Masking one would hide a result, or break the XML around it.
_STRUCTURE = (
    r"\]\]>|-->|<(?:[/!?]|[\w:.-]{1,80}(?:\s{0,8}/?>|\s{1,80}[\w:.-]{1,80}=))"
    r"|\[(?:[ A-Z=]{10}\]|\d+,\d+\]<)"
)
_ATTRIBUTE = re.compile(r"""\s+([\w:.-]+)\s*=\s*(?:"([^"<]*)"|'([^'<]*)')""")
_PROPERTY = re.compile(rf"<property(?:{_ATTRIBUTE.pattern}){{2,8}}")
_OPEN_ATTRIBUTE = re.compile(
    rf"""<[\w:.-]+(?:{_ATTRIBUTE.pattern})*\s+[\w:.-]+=(?P<open>"[^"]*|'[^']*)"""
)
_LONGEST_TAG = 4096
_QUERY = re.compile(rf"""\?[\w.-]{{1,80}}=(?:(?!{_STRUCTURE})[^\s'"<]){{1,8192}}""", re.ASCII)
_PARAMETER = re.compile(r"(?<=[?&;])([\w.-]{1,80})=([^&#]+)")
_LOOKS_RANDOM = re.compile(r"(?!0x)(?=.*\d)(?=.*[A-Za-z]).{8,512}")
_SHORTEST = 6
"""Masking a value such as `1` would garble every log and protect nothing."""
_SHORTEST_LINE = 16
_MOST_FROM_LOGS = 100
MASK = "***"
_Cover = Callable[[str], str]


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

    def learn_from_download(self, url: str) -> None:
        """Any query may be a signature, whatever its parameters are called."""
        if "://" in url:
            self.learn({"SECRET": url.partition("?")[2]})

    def learn_from_words(self, words: Iterable[str], *, in_code: bool = False) -> None:
        """From each `NAME=VALUE` in a command line, or in a command that is one of its words."""
        for before, word in itertools.pairwise(["", *words]):
            if "=" not in word:
                continue
            if word.startswith("--"):
                before, _, word = word.partition("=")
            try:
                inner, is_code = _shell_words(word), bool(_TAKES_CODE.fullmatch(before))
            except ValueError:
                inner, is_code = word.split(), False
            if is_code:  # a value ends with its word, and the rest of the command is no secret
                self.learn({k: v for k, v in _AS_WRITTEN.findall(word) if "\\" in v})
                self.learn_from_words(inner, in_code=True)
                continue
            for item in {word, *_NEXT_IN_LIST.split(word)}:
                name, _, value = item.partition("=")
                if name.isidentifier() and not (in_code and value.startswith(("$", "`"))):
                    self.learn({name: value})
            self.learn_from_words((one for one in inner if one != word), in_code=in_code)

    def mask(self, text: str) -> str:
        return self._replace(text, self._values, lambda _: MASK)

    def mask_name(self, name: str) -> str:
        """Mask what identifies a test: its name, its suite's name, or a property of its suite."""
        return str(self.mask_all(name))

    def mask_log(self, text: str) -> str:
        """Also masks what the log itself assigns to a secret's name, as `set -x` shows it."""
        return self.mask(self._mask_named(text, lambda _: MASK))

    def blot(self, data: bytes) -> bytes:
        """Mask a log and keep its length."""
        values = [os.fsencode(value).decode("latin-1") for value in self._values]
        text = self._mask_named(data.decode("latin-1"), _stars)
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

    def _mask_named(self, text: str, cover: _Cover) -> str:
        for pattern in _ASSIGNMENTS if _ANY_ASSIGNMENT.search(text) else ():
            text = self._mask_assignments(text, pattern, cover)
        if "<" not in text:
            return text
        return _PROPERTY.sub(lambda found: self._mask_property(found[0], cover), text)

    def _mask_assignments(self, text: str, pattern: re.Pattern[str], cover: _Cover) -> str:
        pieces, done, at = [], 0, 0
        while found := pattern.search(text, at):
            before, at = text[max(0, found.start() - 64) : found.start()], found.end()
            lead = before.rstrip(_NAME_CHARACTERS)
            name = before[len(lead) :] + found[0][:-1]
            if not _names_a_secret(name):
                continue
            value = _value_pattern(_attribute_quote(text, at), lead.endswith("'")).match(text, at)
            if value and value.lastindex and len(secret := value[value.lastindex]) >= _SHORTEST:
                self._remember(secret)
                pieces += [text[done : value.start(value.lastindex)], cover(secret)]
                done = at = value.end(value.lastindex)
        return "".join([*pieces, text[done:]])

    def _mask_property(self, tag: str, cover: _Cover) -> str:
        attributes = {found[1]: found for found in _ATTRIBUTE.finditer(tag)}
        name, value = attributes.get("name"), attributes.get("value")
        if not name or not value:
            return tag
        group = 2 if value[3] is None else 3
        if not _is_secret(name[2] or name[3] or "", value[group]):
            return tag
        self._remember(value[group])
        return tag[: value.start(group)] + cover(value[group]) + tag[value.end(group) :]

    def _remember(self, value: str) -> None:
        """Only a value that cannot be a word or a figure is safe to mask all over a log."""
        # In a command, what follows `&` or `;` may be no part of the value.
        for one in (value, re.split("[&;]", value, maxsplit=1)[0]):
            is_new = one not in self._from_logs and len(self._from_logs) < _MOST_FROM_LOGS
            if is_new and one.isascii() and _LOOKS_RANDOM.fullmatch(one):
                self._from_logs.add(one)
                self.learn({"SECRET": one})

    @staticmethod
    def _replace(text: str, values: list[str], cover: _Cover) -> str:
        for value in values:
            text = text.replace(value, cover(value))
        if "?" in text:
            text = _QUERY.sub(lambda found: _mask_query(found[0], cover), text)
        if "@" not in text:
            return text
        return _URL_CREDENTIALS.sub(lambda found: f"://{cover(found[1])}@", text)


def _shell_words(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|()<>")
    lexer.whitespace_split, lexer.commenters = True, ""
    return list(lexer)


def _mask_query(query: str, cover: _Cover) -> str:
    return _PARAMETER.sub(
        lambda found: f"{found[1]}={cover(found[2])}" if _is_secret(*found.groups()) else found[0],
        query,
    )


def _attribute_quote(text: str, at: int) -> str:
    """The quote that ends the XML attribute in which this position lies, if it lies in one."""
    tag = text.rfind("<", max(0, at - _LONGEST_TAG), at)
    found = _OPEN_ATTRIBUTE.fullmatch(text, tag, at) if tag >= 0 else None
    return found["open"][0] if found else ""


@functools.cache
def _value_pattern(attribute_quote: str, name_is_quoted: bool) -> re.Pattern[str]:
    """Matches what follows `NAME=`. The group that takes part is the value without its quotes."""
    one = rf"(?:(?!{_STRUCTURE})[^\n{attribute_quote}])"
    apostrophe = "(?!)" if attribute_quote else r"""'\\''|'"'"'"""
    single, double = rf"(?:{apostrophe}|(?!'){one})*", rf'(?:\\"|(?!["\\]){one}|\\(?!"))*'
    bare = rf"""(?:{apostrophe}|\\ |(?![\s'"]|[:;](?!\S)){one})+"""
    # A quote that the next attribute follows ends a value, and opens none.
    opens = r"""(?!\s+[\w:.-]+=["'])"""
    forms = [rf"&{name};((?:(?!&{name};){one})*)" for name in ("quot", "apos", "#34", "#39")]
    if attribute_quote != "'":
        forms += [rf"({single})(?=')"] if name_is_quoted else []  # bash's export 'NAME=a b'
        forms += [rf"\$'((?:\\'|(?!'){one})*)", rf"'{opens}({single})"]
    if attribute_quote != '"':
        forms += [rf'\\"((?:(?!\\?"){one})*)', rf'"{opens}({double})']
    return re.compile("|".join([*forms, f"({bare})"]), re.ASCII)


def _names_a_secret(name: str) -> bool:
    name = name.replace(".", "_").replace("-", "_")
    return bool(_SECRET_NAME.search(name)) and not _ONLY_POINTS_AT_ONE.search(name)


def _is_secret(name: str, value: str) -> bool:
    return len(value) >= _SHORTEST and _names_a_secret(name)


def _stars(secret: str) -> str:
    return "*" * len(secret)
