import pytest

from fabci.model.errors import UsageError
from fabci.readers.hosts import read_hosts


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


def test_a_bad_file_is_named(tmp_path):
    (file := tmp_path / "hosts").write_text("a\n-oX\n")
    with pytest.raises(UsageError, match="hosts, line 2"):
        read_hosts([str(file)])
    file.write_text("# none\n")
    with pytest.raises(UsageError, match="names no host"):
        read_hosts([str(file)])
