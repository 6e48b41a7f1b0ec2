"""Keeps secrets out of logs and reports."""

import functools
import hashlib
import html
import itertools
import os
import re
import shlex
import string
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from fabci.model import secret_names
from fabci.model.secret_names import is_ordinary_word, is_secret

_URL_CREDENTIALS = re.compile(r"://(?!git@)([^/\s'\"<>]{1,2048})@")
# One pattern per word, because a search that starts with a literal is many times faster.
_ASSIGNMENTS = [re.compile(rf"{word}[A-Z\d_]{{0,64}}=") for word in secret_names.VARIABLE_WORDS]
_ANY_ASSIGNMENT = re.compile(r"=(?<=[A-Z\d_]=)")
# The end of an option such as --db-password, or of a header such as X-Auth-Token.
_OPTION_END = re.compile(
    r"-(?i:passw(?:or)?d|pass(?:phrase)?|pwd|token|secret|jwt|auth|credentials?"
    r"|(?:api|access|secret)[-_]?key)(?:=| +|(?P<header>: *))"
)
_CREDENTIAL_HINTS = ("-pass", "-pwd", "token", "secret", "-jwt", "auth", "-cred", "key", "bearer")
_NO_SECRET_OPTION = re.compile(
    r"-+(?:no|ask|use|with|without|enable|disable|jobserver|max|num|must|expect)(?:-|$)"
)
_AUTHORIZATION = re.compile(
    r"""(?:uthorization|UTHORIZATION)["']?: *["']?(?i:(?:bearer|basic|token|negotiate) +)?"""
    r"([\w.~+/-]{6,}=*)"
)
_BEARER = re.compile(r"Bearer +((?=[A-Za-z.~+/_-]*\d)[\w.~+/-]{8,}=*)")
# What follows an option and is not its secret: a mask, a reference to a variable, or prose.
_NO_VALUE = re.compile(
    r"""['"\\]*(?:\*{3}|\*+(?![^\s'"]))|\\?"?(?:\$(?!')|`)|[{<|&;]"""
    r"|(?<= )(?:-|(?:is|or|and|to|must|needs|requires|option|flag)\s)"
)
_REQUOTED = "'\"'\""
"""`shlex.quote` writes this before each single quote of the text that it quotes."""
_TAGGED = re.compile(r"\*{3}[0-9a-f]{8}")
_FLAGS_THAT_NAME = {*secret_names.NAMING_FLAGS, *secret_names.COMMAND_FLAGS}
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
_SHORTEST_LINE = 16
_MOST_FROM_LOGS = 100
MASK = "***"
_Cover = Callable[[str], str]
"""Returns the text that replaces a secret."""


class Secrets:
    """Masks the values of secret variables, and credentials in options, headers and URLs.

    A value that is an ordinary word is left where it is part of a test's name. Otherwise
    `DB_PASSWORD=sockets` would rename every test of that provider.
    """

    def __init__(self) -> None:
        self._values: list[str] = []
        self._words: list[str] = []
        """The values that are ordinary words, which `_values` does not hold."""
        self._from_logs: set[str] = set()
        self._learning = threading.Lock()

    def learn(self, env: Mapping[str, str | None]) -> None:
        """Remember the values of the secret variables in `env`, and their quoted forms."""
        found = {value for name, value in env.items() if value and is_secret(name, value)}
        if not found:
            return
        # A log gives each line of a key file its own prefix and line end.
        lines = (line.strip() for value in found for line in value.splitlines())
        found |= {line for line in lines if len(line) >= _SHORTEST_LINE}
        in_xml = {html.escape(value, quote=False) for value in found}
        in_xml |= {value.replace('"', "&quot;") for value in in_xml}
        traced = {value.replace("'", "'\\''") for value in found}
        for _ in range(2):  # as they look in a quoted command, and in one that quotes that
            found |= {value.replace("'", "'\"'\"'") for value in found}
        # Longest first, so that a secret that contains another is masked whole.
        with self._learning:
            every = {*self._values, *self._words, *found, *in_xml, *traced}
            ordered = sorted(every, key=lambda value: (-len(value), value))
            self._words = [value for value in ordered if is_ordinary_word(value)]
            self._values = [value for value in ordered if value not in self._words]

    def learn_from_download(self, url: str) -> None:
        """Remember a URL's whole query, which may be a signature whatever its names are."""
        if "://" in url:
            self.learn({"SECRET": url.partition("?")[2]})

    def learn_from_words(self, words: Iterable[str], *, in_code: bool = False) -> None:
        """Remember the secrets in a command line's `NAME=VALUE` words, options and headers.

        A word that is itself a command is searched too. `in_code` says that the words are shell
        code, where a value that starts with `$` is a reference and no secret.
        """
        words = list(words)
        self._learn_from_options(words)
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

    def _learn_from_options(self, words: list[str]) -> None:
        def learn(secret: str) -> str:
            self.learn({"SECRET": secret})
            return secret

        # In `--arg=--password --arg=x`, the option and its value are values of fabci's flags.
        passed_on = [re.sub(r"^--[\w-]*args?(?:=|$)", "", word) for word in words]
        pairs = itertools.pairwise(filter(None, passed_on))
        for text in (*words, *(shlex.join(pair) for pair in pairs if pair[0].startswith("-"))):
            if " " in text or "=" in text:
                _mask_credentials(text, learn)

    def mask(self, text: str) -> str:
        """Replace the known secrets, and the credentials in options and URLs, with `***`."""
        return _mask_credentials(self._replace(text, self._values, _masked), _masked)

    def mask_name(self, name: str) -> str:
        """Mask what identifies a test: its name, its suite's name, or a property of its suite.

        Each mask ends in a digest of its secret, so names that differ only there stay different.
        """
        name = self._replace(name, self._values, _tagged, is_name=True)
        return _encodable(_mask_credentials(name, _tagged))

    def mask_log(self, text: str) -> str:
        """Like `mask`, but also mask what the log assigns to a secret's name, as in `set -x`."""
        return self._mask_log(text, _masked, lambda value: value)

    def mask_bytes(self, data: bytes) -> bytes:
        """Mask a log without changing its length, so that it can be overwritten in place."""
        text = self._mask_log(
            data.decode("latin-1"), _stars, lambda value: os.fsencode(value).decode("latin-1")
        )
        return text.encode("latin-1")

    def mask_all(self, data: Any) -> Any:
        """Mask every string in JSON-like data, and make it encodable as UTF-8."""
        if isinstance(data, str):
            return _encodable(self.mask(data))
        if isinstance(data, list):
            return [self.mask_all(item) for item in data]
        if isinstance(data, dict):
            return {key: self._mask_entry(str(key), item) for key, item in data.items()}
        return data

    def _mask_entry(self, key: str, item: Any) -> Any:
        """A stored flag or variable is masked as it would be on a command line."""
        flag = key.lower().removeprefix("fabci_")
        if not self._words or flag not in _FLAGS_THAT_NAME or not isinstance(item, str | list):
            return self.mask_all(item)
        if isinstance(item, list):
            return [self._mask_entry(key, one) for one in item]
        return self.mask_all(f"--{flag}={item}").partition("=")[2]

    def _mask_log(self, text: str, cover: _Cover, as_in_log: Callable[[str], str]) -> str:
        if has_credentials := _may_hold_credentials(text):
            _mask_credentials(text, self._remember)
        text = self._mask_named(text, cover)
        # Known values go first: an option's pattern would end at a space within one.
        text = self._replace(text, list(map(as_in_log, self._values)), cover)
        return _mask_credentials(text, cover) if has_credentials else text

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
            if not is_secret(name, "any value"):
                continue
            value = _value_pattern(_attribute_quote(text, at), lead.endswith("'")).match(text, at)
            if value and value.lastindex and is_secret(name, secret := value[value.lastindex]):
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
        if not is_secret(name[2] or name[3] or "", value[group]):
            return tag
        self._remember(value[group])
        return tag[: value.start(group)] + cover(value[group]) + tag[value.end(group) :]

    def _remember(self, value: str) -> str:
        """Mask a value from now on, unless it could also be an ordinary word or a number."""
        # In a command, what follows `&` or `;` may be no part of the value.
        for one in (value, re.split("[&;]", value, maxsplit=1)[0]):
            is_new = one not in self._from_logs and len(self._from_logs) < _MOST_FROM_LOGS
            if is_new and one.isascii() and _LOOKS_RANDOM.fullmatch(one):
                self._from_logs.add(one)
                self.learn({"SECRET": one})
        return value

    def _replace(
        self, text: str, values: list[str], cover: _Cover, *, is_name: bool = False
    ) -> str:
        for value in values:
            if value in text:
                text = text.replace(value, cover(value))
        for word in self._words:
            if word in text:
                text = (_mask_assigned_word if is_name else _mask_word)(text, word, cover)
        if "?" in text:
            text = _QUERY.sub(lambda found: _mask_query(found[0], cover), text)
        if "@" not in text:
            return text
        return _URL_CREDENTIALS.sub(lambda found: f"://{cover(found[1])}@", text)


def _mask_word(text: str, word: str, cover: _Cover) -> str:
    """Mask a word everywhere but in the names of tests."""
    pattern = re.compile(rf"({secret_names.TEST_NAMES})|{re.escape(word)}", re.MULTILINE)
    return pattern.sub(
        lambda found: _mask_assigned_word(found[0], word, cover) if found[1] else cover(word), text
    )


def _mask_assigned_word(name: str, word: str, cover: _Cover) -> str:
    """Mask a word in a test's name only where it follows a secret's `NAME=`."""
    return re.sub(
        rf"""(?<!\w)(\w+)(=['"]*){re.escape(word)}""",
        lambda found: found[1] + found[2] + cover(word) if is_secret(found[1], word) else found[0],
        name,
    )


def _may_hold_credentials(text: str) -> bool:
    """Looking for fixed words is many times faster than the patterns, and most text has none."""
    if "-" not in text and " " not in text and ":" not in text:
        return False
    lowered = text.lower()
    return any(hint in lowered for hint in _CREDENTIAL_HINTS)


def _mask_credentials(text: str, cover: _Cover) -> str:
    """Mask the values of options such as `--password`, and of headers such as `Authorization`."""
    if not _may_hold_credentials(text):
        return text
    for pattern in (_AUTHORIZATION, _BEARER):
        text = pattern.sub(lambda found: _mask_header(found, cover), text)
    pieces, done, at = [], 0, 0
    while found := _OPTION_END.search(text, at):
        before, at = text[max(0, found.start() - 64) : found.start() + 1], found.end()
        lead = before.rstrip(_NAME_CHARACTERS + "-")
        start = before[len(lead) :]
        if found["header"] is None:
            takes_secret = start.startswith("-") and not _NO_SECRET_OPTION.match(start)
        else:
            takes_secret = start.lower().startswith(("x-", "private-", "job-", "deploy-"))
        at += len(_REQUOTED) * text.startswith(_REQUOTED + "'", at)
        if not takes_secret or _NO_VALUE.match(text, at):
            continue
        is_quoted = lead.endswith("'") and found[0].endswith("=") and not lead.endswith("='")
        value = _value_pattern(_attribute_quote(text, at), is_quoted).match(text, at)
        if value and value.lastindex and (secret := value[value.lastindex]):
            pieces += [text[done : value.start(value.lastindex)], cover(secret)]
            done = at = value.end(value.lastindex)
    return "".join([*pieces, text[done:]]) if pieces else text


def _mask_header(found: re.Match[str], cover: _Cover) -> str:
    """Mask a header's value. A lone word stays: it is a scheme, or prose such as `failed`."""
    has_scheme = not found[0][: -len(found[1])].rstrip(" '\"").endswith(":")
    if not has_scheme and is_ordinary_word(found[1]):
        return found[0]
    return found[0].removesuffix(found[1]) + cover(found[1])


def _shell_words(text: str) -> list[str]:
    lexer = shlex.shlex(text, posix=True, punctuation_chars=";&|()<>")
    lexer.whitespace_split, lexer.commenters = True, ""
    return list(lexer)


def _mask_query(query: str, cover: _Cover) -> str:
    return _PARAMETER.sub(
        lambda found: f"{found[1]}={cover(found[2])}" if is_secret(*found.groups()) else found[0],
        query,
    )


def _attribute_quote(text: str, at: int) -> str:
    """Return the quote that ends the XML attribute around this position, or an empty string."""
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
    # A quote just before the next attribute ends a value, and does not start one.
    opens = r"""(?!\s+[\w:.-]+=["'])"""
    forms = [rf"&{name};((?:(?!&{name};){one})*)" for name in ("quot", "apos", "#34", "#39")]
    if attribute_quote != "'":
        forms += [rf"({single})(?=')"] if name_is_quoted else []  # bash's export 'NAME=a b'
        forms += [rf"\$'((?:\\'|(?!'){one})*)", rf"'{opens}({single})"]
    if attribute_quote != '"':
        forms += [rf'\\"((?:(?!\\?"){one})*)', rf'"{opens}({double})']
    return re.compile("|".join([*forms, f"({bare})"]), re.ASCII)


def _masked(secret: str) -> str:
    return secret if _TAGGED.fullmatch(secret) else MASK


@functools.lru_cache(maxsize=4096)
def _tagged(secret: str) -> str:
    """Return the mask with a digest, which is slow to compute so that guessing is slow too."""
    if secret.startswith(MASK):
        return secret
    data = secret.encode("utf-8", "backslashreplace")
    return MASK + hashlib.pbkdf2_hmac("sha256", data, b"fabci test name", 10_000, 4).hex()


def _stars(secret: str) -> str:
    return "*" * len(secret)


def _encodable(text: str) -> str:
    return text if text.isascii() else text.encode("utf-8", "backslashreplace").decode()
