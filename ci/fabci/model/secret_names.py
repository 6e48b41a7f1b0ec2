"""Tells which variables and options hold a secret, and where in a text a test is named."""

import os
import re

SHORTEST = 6
"""The length of the shortest secret. Masking `1` would garble every log and protect nothing."""

_ANYWHERE = (
    r"\w*TOKEN|\w*PASSWORD|\w*PASSWD|\w*PASSPHRASE|PASSCODE|SSHPASS|SECRETS?|CREDENTIALS?|CREDS"
    r"|PAT|JWT|PSW|(?:API|ACCESS|SECRET|PRIVATE)?KEY|AUTHORIZATION|AUTH_(?:CONFIG|HEADER)"
)
_SECRET_NAME = re.compile(rf"(?:^|_)(?:{_ANYWHERE})(?:_|$)", re.IGNORECASE)
_AMBIGUOUS_NAME = re.compile(r"(?:(?:^|_)(?:DB)?(PASS)|_(PWD|PW)|(?:^|_)O?(AUTH))_?\d*$", re.I)
"""Such a name may also be that of a count, a directory or a method. Its value decides."""
_ONLY_POINTS_AT_ONE = re.compile(r"_(?:DIR|FILE|PATH|NAME|SOCK|URL)$|CACHE_KEY$", re.IGNORECASE)
_COUNTS_TESTS = re.compile(r"(?:^|_)(?:\w*TESTS?|CASES|NUM|N|TOTAL|COUNT)_", re.IGNORECASE)
_FIGURE = re.compile(r"[\d.,/%]+")
_LONGEST_COUNT = 7
_DIRECTORY = re.compile(r"(?:/[\w.@-]+){2,}/?")
_WORD = r"(?:[A-Z]?[a-z]{1,12}(?:[A-Z][a-z]{2,12})*|[A-Z]{1,12}|[a-z]{1,4}\d{1,2}|\d{1,4})"
_WORDS = re.compile(rf"\d{{1,8}}|(?=.{{1,24}}$)(?=.*[A-Za-z]){_WORD}(?:[-_./]{_WORD})*")
_CALLS_ITSELF_SECRET = re.compile(r".(?:secret|token|password)|(?:secret|token|password).", re.I)

VARIABLE_WORDS = ("TOKEN", "PASS", "SECRET", "CRED", "PAT", "KEY", "JWT", "PSW", "PW", "AUTH")
"""The name of each variable that `is_secret` accepts holds one of these."""

NAMING_FLAGS = (
    *("name", "filter", "gtest_filter", "job", "tag", "suite", "provider", "util", "project"),
    *("compiler", "mode", "label", "hosts", "prefix", "source", "binary", "log", "directory"),
)
"""fabci's flags whose values say which tests run, and where."""
COMMAND_FLAGS = ("command", "server", "client")
"""fabci's flags that hold a command, whose first word names the test."""
TEST_NAMES = "|".join(
    [
        rf"--(?:{'|'.join(NAMING_FLAGS)})[= ]\S+",
        rf"--(?:{'|'.join(COMMAND_FLAGS)})[= ]'?[\w./-]+",
        r"\[ +(?:RUN|OK|FAILED|SKIP|SKIPPED|DISABLED) +\] \S+| tests? from \S+",  # googletest
        r"^[\w/]+\.(?:  #.*)?\n(?:  [\w/]+(?:  #.*)?\n)+",  # its listing
        r"- name: .*|^.*: +(?:Pass|Fail|Notrun|Excluded)\r?$",  # fabtests
        r'\b(?:class)?name="[^"<]*"',  # JUnit
        r"^ *(?:not )?ok \d+[^#\n]*",  # TAP
        r"\b(?:X?PASS|X?FAIL|SKIP): \S+",  # automake
        r"(?<!\S)\S+\.py::\S+",  # pytest
        r"(?:Test +#|Start +)\d+: \S+",  # ctest
        r"^ *\d+/\d+ .* (?:OK|FAIL|SKIP|TIMEOUT) ",  # meson
    ]
)
"""A pattern for the parts of a log or of a command that name a test."""


def is_secret(name: str, value: str) -> bool:
    """Return whether a variable, query parameter or property holds a secret."""
    name = name.replace(".", "_").replace("-", "_")
    if len(value) < SHORTEST or _ONLY_POINTS_AT_ONE.search(name):
        return False
    if _SECRET_NAME.search(name):
        return True
    if not (found := _AMBIGUOUS_NAME.search(name)):
        return False
    if found[1]:
        is_count = len(value) <= _LONGEST_COUNT or _COUNTS_TESTS.search(name)
        return not (is_count and _FIGURE.fullmatch(value))
    if found[2]:
        return not (_DIRECTORY.fullmatch(value) or (value[0] == "/" and os.path.isdir(value)))  # noqa: PTH112
    return not is_ordinary_word(value)


def is_ordinary_word(value: str) -> bool:
    """Return whether a value could be in a test's name by chance, like `fi_rdm` or a size."""
    return bool(_WORDS.fullmatch(value)) and not _CALLS_ITSELF_SECRET.search(value)
