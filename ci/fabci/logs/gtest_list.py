"""Reads the listings of `--gtest_list_tests`, and builds and applies googletest filters."""

import functools
import re
from collections.abc import Iterable

import msgspec

MAX_FILTER_TESTS = 500
"""The most names in one filter, since googletest tries each of them on every test."""
MAX_FILTER_BYTES = 100_000
"""Linux allows 128 KiB in one argument."""
_PARAMETER = r"(?:  # .*)?"
_SUITE = re.compile(rf"([^\s#]+\.){_PARAMETER}")
_TEST = re.compile(rf"  ([^\s#]+){_PARAMETER}")
_LOG_LINE = re.compile(r"\[[^\]]*\] |libfabric:|WARNING: ")
"""How UCX, libfabric and googletest start the messages that they print as whole lines."""
_ENDS_IN_A_SUITE = re.compile(r"(?:^|\w)\.$|\.  # TypeParam")
_STARTS_WITH_A_SUITE = re.compile(r"[\w/]+\.")
_HOLDS_A_TEST = re.compile(r"^ |  [A-Za-z_][\w/]*$|  # GetParam")
_DISABLED = re.compile(r"(?:^|[./])DISABLED_")


class UnreadableListing(ValueError):
    """A listing from which tests may be missing."""


class _JsonTest(msgspec.Struct, gc=False):
    name: str


class _JsonSuite(msgspec.Struct):
    name: str
    testsuite: list[_JsonTest] = []


class _JsonListing(msgspec.Struct):
    testsuites: list[_JsonSuite]


def tests_in_json(data: bytes) -> list[str]:
    """Return the full names in the listing that googletest writes for `--gtest_output=json`."""
    # googletest writes each byte of a name as one character, escaped or not.
    try:
        suites = msgspec.json.decode(data.decode("latin-1"), type=_JsonListing).testsuites
        names = [
            f"{suite.name}.{test.name}".encode("latin-1").decode("utf-8", "replace")
            for suite in suites
            for test in suite.testsuite
        ]
    except (msgspec.MsgspecError, UnicodeEncodeError) as error:
        raise UnreadableListing(f"its JSON listing is damaged: {error}") from None
    return list(dict.fromkeys(names))


def listed_tests(lines: Iterable[str]) -> list[str]:
    """Return the full names in a printed listing, whose lines still have their line ends.

    Other output is passed over where it has lines of its own. UnreadableListing is raised where it
    may share a line with the name of a suite or a test, because that name would be lost.
    """
    names: dict[str, None] = {}
    suite = ""
    hides_a_suite = ""  # the last line that may hold the name of the next tests' suite
    is_logged = False  # that line is a log message, and many of those end with a full stop
    for whole in lines:
        line = whole.rstrip()
        if test := _TEST.fullmatch(line):
            if not suite and not hides_a_suite:
                raise UnreadableListing(f'the test "{test[1]}" is listed under no suite')
            # A test filed under the wrong suite never runs, which is reported as an error. So the
            # guess is safe, unless that suite has a test of the same name.
            if hides_a_suite and not (suite and is_logged and suite + test[1] not in names):
                raise _mixed(hides_a_suite)
            if not whole.endswith("\n"):
                raise UnreadableListing(f'it is cut short at "{test[1]}"')
            names[suite + test[1]] = None
        elif header := _SUITE.fullmatch(line):
            suite, hides_a_suite = header[1], ""
        elif suite and _HOLDS_A_TEST.search(line) and not _is_only_a_message(line):
            raise _mixed(line)
        elif _ENDS_IN_A_SUITE.search(line) or _STARTS_WITH_A_SUITE.match(line):
            is_logged = bool(_LOG_LINE.match(line)) and (is_logged or not hides_a_suite)
            hides_a_suite = line
    return list(names)


def _is_only_a_message(line: str) -> bool:
    """UCX pads the level of a log line, so a message of one word follows two spaces as well."""
    return bool(re.search(r"^\[.* UCX +[A-Z]+ +\S+$", line))


def _mixed(line: str) -> UnreadableListing:
    return UnreadableListing(f'other output is mixed with it in the line "{line[:200]}"')


def is_disabled(name: str) -> bool:
    return "DISABLED_" in name and bool(_DISABLED.search(name))


def filter_for(names: Iterable[str]) -> str:
    """Return a filter that selects these tests.

    A filter cannot escape its own signs, so the wildcard `?` stands in for those.
    """
    return ":".join(name.replace("-", "?").replace(":", "?").replace("*", "?") for name in names)


def matches(name: str, gtest_filter: str) -> bool:
    """Say whether a filter selects a test, as googletest would."""
    wanted, unwanted = _compiled(gtest_filter)
    return bool(wanted.fullmatch(name)) and not unwanted.fullmatch(name)


@functools.cache
def _compiled(gtest_filter: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Return the expressions for the names that a filter takes, and for those it then drops."""

    def any_of(patterns: str) -> re.Pattern[str]:
        regex = re.escape(patterns).replace(r"\*", ".*").replace(r"\?", ".").replace(":", "|")
        return re.compile(regex)

    wanted, _, unwanted = gtest_filter.partition("-")
    return any_of(wanted or "*"), any_of(unwanted)
