import os
import subprocess

import pytest

from fabci.config.hosts import read_hosts
from fabci.model.errors import UsageError
from tests.lab.workspace import require


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("b,a", ["b", "a"]),
        ("a, b c", ["a", "b", "c"]),
        ("a,a", ["a", "a"]),
        ("n[008-010,15]", ["n008", "n009", "n010", "n15"]),
        ("r[0-1]_b[0-1]", ["r0_b0", "r0_b1", "r1_b0", "r1_b1"]),
        (
            "ci@n[1-2].site,10.0.0.1,fe80::1%ib0",
            ["ci@n1.site", "ci@n2.site", "10.0.0.1", "fe80::1%ib0"],
        ),
        ("", []),
        ("a:4,b:4", ["a", "b"]),
        ("n[1-2]:4,10.0.0.1:2,fe80::1", ["n1", "n2", "10.0.0.1", "fe80::1"]),
        ("a,,b,", ["a", "b"]),
        ("n[1, 3 5]-ib", ["n1-ib", "n3-ib", "n5-ib"]),
        ("[1-2][3,4]", ["13", "14", "23", "24"]),
        ("a[1]b[1-2]c[1-2]", ["a1b1c1", "a1b1c2", "a1b2c1", "a1b2c2"]),
    ],
)
def test_lists_keep_their_order_and_padding(text, names):
    assert read_hosts([text]) == names


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_host_file_is_read_as_launchers_and_editors_write_it(tmp_path, encoding):
    text = "# rack 1\r\nb slots=4 max_slots=8\r\n\r\n  a:2  # hydra\r\nb\r\nc[1-2]\r\n::1"
    (tmp_path / "hosts").write_bytes(text.encode(encoding))
    assert read_hosts([str(tmp_path / "hosts")]) == ["b", "a", "c1", "c2", "::1"]


@pytest.mark.parametrize(
    "text", ["-oProxyCommand=x", "a,-v", "-l@a", "a@-b", "a;b", "$(x)", "n[1-", "n[3-1]", ","]
)
def test_what_is_no_host_is_refused(text):
    with pytest.raises(UsageError, match="--hosts"):
        read_hosts([text])


@pytest.mark.parametrize(
    "line",
    [
        "node01 slots = 4",
        "node01\tslots =4 max-slots= 8",
        "node01 4",
        "node01 4 all.q@node01.site UNDEFINED",
        "node01 4 all.q@node01.site 0,0:0,1",
        "node01 4 all.q@node01.site <NULL>",
        "node01:4 ifhn=node01-ib",
        "node01:2:binding=map=0,3",
        "node01 node01",
    ],
)
def test_only_the_host_is_taken_from_a_line(tmp_path, line):
    (tmp_path / "hosts").write_text(f"{line}\nnode02\n")
    assert read_hosts([str(tmp_path / "hosts")]) == ["node01", "node02"]


@pytest.mark.parametrize(
    "line", ["a 4 b 4", "a slots 4", "a slots=", "slots=4", "4", "rank 0=a slot=1", "a b slots=2"]
)
def test_a_line_that_could_be_misread_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"node01\n{line}\n")
    with pytest.raises(UsageError, match="hosts, line 2"):
        read_hosts([str(tmp_path / "hosts")])


def test_slots_in_a_list_are_not_taken_for_a_host():
    with pytest.raises(UsageError, match='"4" is a number'):
        read_hosts(["node01 4"])


def test_a_bad_file_is_named(tmp_path):
    (file := tmp_path / "hosts").write_text("a\n-oX\n")
    with pytest.raises(UsageError, match="hosts, line 2"):
        read_hosts([str(file)])
    file.write_text("# none\n")
    with pytest.raises(UsageError, match="names no host"):
        read_hosts([str(file)])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *((text, "unbalanced or nested") for text in ("n[1", "n1]", "n]1[", "n[1,[2-3]]")),
        *((text, "neither a number nor") for text in ("n[]", "n[1,]", "n[a-c]", "n[1-2-3]")),
        ("n[10-9]", "ends before it starts"),
        *((text, "more than 100,000") for text in ("n[0-100000]", "r[1-400]n[1-400]")),
        (f"n[1-{'9' * 30}]", "more than 100,000"),
    ],
)
def test_a_bad_expression_is_refused_with_its_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        read_hosts([text])


def test_the_limit_applies_to_each_pattern():
    names = read_hosts(["a[1-100000],b[1-2]"])
    assert len(names) == 100_002 and names[-3:] == ["a100000", "b1", "b2"]


def test_names_are_those_that_slurm_gives(tmp_path):
    require("scontrol")
    text = "login,n[8-010],n[008-10,7],n[098-101],n[0-00],n[1-3,2],r[9-10]n[01-02],10.0.0.[1-2]"
    (config := tmp_path / "slurm.conf").write_text("ClusterName=x\nSlurmctldHost=localhost\n")
    env = {**os.environ, "SLURM_CONF": str(config)}
    slurms = subprocess.check_output(["scontrol", "show", "hostnames", text], env=env, text=True)
    assert read_hosts([text]) == slurms.split()
