import subprocess

import pytest

from fabci.model.commands import CaseVerdict
from fabci.model.errors import UsageError
from fabci.model.results import Outcome
from fabci.suites.fabtests.commands import review_ubertest
from fabci.suites.fabtests.lists import read_test_lists
from fabci.suites.fabtests.selection import parse_excludes, read_exclude_file

SCRIPT = """
neg_unit_tests=(
	"fi_no (way)"
)
simple_tests=( \\
	"fi_a -x"  # kept (unlike the next)
#	"fi_dropped"
	'fi_b' fi_c
)
unit_tests=("fi_u")
prov_efa_tests=("fi_e")
if [[ $1 == "quick" ]]; then
	local -r tests="unit simple"
"""


def test_lists_and_groups_come_from_the_script():
    lists = read_test_lists(SCRIPT)
    assert list(lists.sets["simple"]) == ["fi_a -x", "fi_b", "fi_c"]
    assert list(lists.sets["negative"]) == ["fi_no (way)"]
    assert lists.expand(["quick", "unit"], "tcp") == ["unit", "negative", "simple"]
    assert lists.expand(["provider"], "efa") == ["prov_efa"]


@pytest.mark.parametrize(
    ("script", "sets", "message"),
    [
        ("echo hello", [], "no test lists"),
        ('unit_tests=(\n"fi_a"\n', [], "never ends"),
        (SCRIPT, ["quik"], 'Did you mean "quick"'),
        (SCRIPT, ["provider"], "no tests specific to tcp"),
    ],
)
def test_what_cannot_be_read_is_an_error(script, sets, message):
    with pytest.raises(ValueError, match=message):
        read_test_lists(script).expand(sets, "tcp")


def test_exclude_files_have_upstream_semantics(tmp_path):
    file = tmp_path / "tcp.exclude"
    file.write_bytes(b"\xef\xbb\xbf  ^fi_msg  \r\n\r\natomic # whole line is dropped\r\ndgram,-k")
    found = [(one.text, one.origin) for one in read_exclude_file(file)]
    assert found == [
        ("^fi_msg", "tcp.exclude:1"),
        ("dgram", "tcp.exclude:4"),
        ("-k", "tcp.exclude:4"),
    ]


@pytest.mark.parametrize(
    "pattern",
    ["^fi_msg", "rma.*write$", "-I[[:space:]][[:digit:]]+", r"\<msg\>", "(rdm|dgram)_", " -e"],
)
def test_patterns_match_as_in_bash(pattern):
    (exclude,) = parse_excludes(pattern, "test")
    for line in ("fi_msg_bw -I 5", "fi_rma_bw -e msg -o write", "fi_rdm_atomic", "fi_rdm -U"):
        bash = subprocess.run(["bash", "-c", "[[ $0 =~ $1 ]]", line, pattern], check=False)
        assert bool(exclude.pattern.search(line)) == (bash.returncode == 0), line


def test_a_broken_pattern_names_its_place():
    with pytest.raises(UsageError, match=r'x:3: "a\(" is not a valid pattern'):
        list(parse_excludes("a(", "x:3"))


@pytest.mark.parametrize(
    ("text", "outcome"),
    [
        ("Success: 9\nSkipped: 2\nENODATA: 0\nERROR  : 0\n", Outcome.PASSED),
        ("Success: 9\nERROR  : 1\n", Outcome.FAILED),
        ("Success: 9\nENOSYS : 1\n", Outcome.FAILED),
        ("Success: 0\nSkipped: 4\n", Outcome.SKIPPED),
        ("Starting test 1\n", Outcome.ERROR),
    ],
)
def test_ubertest_is_judged_by_its_totals(tmp_path, text, outcome):
    (tmp_path / "log").write_text(text)
    assert review_ubertest(tmp_path / "log", CaseVerdict(Outcome.PASSED)).outcome is outcome
