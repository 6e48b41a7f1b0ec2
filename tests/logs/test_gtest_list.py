"""A googletest listing is read whole or refused."""

import pytest

from fabci.logs import gtest_list
from fabci.logs.gtest_list import UnreadableListing, listed_tests

LISTING = "A.\n  a\n  b/0  # GetParam() = 1.\nB/0.  # TypeParam = int\n  a\n  c\nC.\n  a\n"
NAMES = ["A.a", "A.b/0", "B/0.a", "B/0.c", "C.a"]
UCX = "[1700000000.000001] [node1:77   :0]         parser.c:1909 UCX  WARN  "
LINE_STARTS = [0, *(at + 1 for at, character in enumerate(LISTING) if character == "\n")]


def read(text):
    return listed_tests(text.splitlines(keepends=True))


@pytest.mark.parametrize(
    "line",
    [
        f"{UCX}unused environment variable: UCX_X",
        f"{UCX}no device was found.",
        f"{UCX}retrying",
        "[     INFO ] Using random seed of 7",
        'WARNING: unrecognized output format "json" ignored.',
        "opening the device",
        "",
    ],
)
def test_a_whole_line_of_other_output_may_stand_anywhere(line):
    for at in LINE_STARTS:
        assert read(f"{LISTING[:at]}{line}\n{LISTING[at:]}") == NAMES


@pytest.mark.parametrize("text", ["init devices... ", "step 1 of 2: ", "[     INFO ] starting "])
def test_output_without_a_newline_loses_no_test(text):
    """A name may come out wrong, which is an error when it is run, but none disappears."""
    for at in LINE_STARTS[:-1]:
        try:
            assert len(read(LISTING[:at] + text + LISTING[at:])) == len(NAMES)
        except UnreadableListing as problem:
            assert text.strip() in str(problem)


def test_a_message_that_lands_within_a_line_loses_no_test():
    for at in range(len(LISTING)):
        try:
            assert len(read(f"{LISTING[:at]}{UCX}no device\n{LISTING[at:]}")) == len(NAMES), at
        except UnreadableListing as problem:
            assert "mixed" in str(problem) or "no suite" in str(problem)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (f"init devices... {LISTING}", 'the line "init devices... A."'),
        ("  a\nB.\n  b\n", "under no suite"),
        ("A.\n  a\n  lon", "cut short"),
        ("A.\n  a\n[     INFO ] starting B.\n  a\n", "mixed"),
    ],
)
def test_a_listing_that_may_lack_tests_is_refused(text, problem):
    with pytest.raises(UnreadableListing, match=problem):
        read(text)


def test_the_json_listing_has_the_bytes_of_names_as_characters():
    data = rb"""{"tests": 9, "testsuites": [{"name": "None", "tests": 0, "testsuite": []},
        {"name": "P\/A", "testsuite": [{"name": "gr\u00C3\u00B6n", "line": 3}]}]}"""
    assert gtest_list.tests_in_json(data) == ["P/A.grön"]
    with pytest.raises(UnreadableListing, match="damaged"):
        gtest_list.tests_in_json(data[:-9])
