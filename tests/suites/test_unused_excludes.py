"""The notice for an exclude pattern that matches no test."""

import re

import pytest

from tests.lab.projects import stand_in_fabtests


def unused(result):
    return re.findall(r"warning: the exclude pattern (.*) matches no test", result.stderr)


@pytest.fixture
def prefix(ws):
    ws.write("ofi/bin/fi_info", "#!/bin/sh\n", 0o755)
    return stand_in_fabtests(ws, unit={"fi_a": "true", "fi_b": "true"}, functional={"fi_c": "true"})


def test_fabtests_counts_the_tests_of_every_set_whatever_the_filter(ws, prefix):
    ws.write("mine", "fi_b\nfi_gone\n")
    flags = (
        "--suite",
        "unit",
        "--filter",
        "fi_a",
        "--exclude",
        "fi_c,typo",
        "--exclude-file",
        "mine",
    )
    result = ws.run("run-fabtests", "--prefix", prefix, *flags)
    assert unused(result) == ['"typo" (--exclude)', '"fi_gone" (mine:2)']


def test_a_pattern_need_match_in_only_one_of_the_suites(ws, prefix):
    suite = 'runner = "command"\nwitness = false\ntests.kept.command = "true"'
    ws.write("fabci.toml", f'[suites.a]\n{suite}\n[suites.b]\n{suite}\ntests.own.command = "false"')
    flags = ("--test", "a,b", "--exclude", "own", "--exclude", "typo")
    assert unused(ws.run("run-middleware", "--prefix", prefix, *flags)) == ['"typo"']


@pytest.mark.slow
def test_the_negative_patterns_of_a_gtest_filter_count(ws, binary):
    flags = ("--binary", binary, "--filter", "A.*-B.*:Typo.*")
    result = ws.run("run-gtest", *flags, env={"TESTS": "A.pass B.pass"})
    assert unused(result) == ['"Typo.*"']
