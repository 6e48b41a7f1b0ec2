import pytest

from fabci.config.pipeline import ChangeRules
from fabci.pipelines.steps.change import PathRules, declared_package

LIBFABRIC = PathRules.of(ChangeRules(), "libfabric")


@pytest.mark.parametrize(
    ("path", "skipped"),
    [
        *((p, True) for p in ("man/a\n.md", "NEWS.md", "fabtests/man/a")),
        *(
            (p, False)
            for p in ("src/rman.c", "manual", "x/man/a", "prov/efa/a", "fabtests/pytest/a")
        ),
    ],
)
def test_libfabrics_paths_start_at_the_root(path, skipped):
    assert bool(LIBFABRIC.reason_to_skip(["man/b.md", path])) == skipped


@pytest.mark.parametrize(
    ("path", "skipped"),
    [
        *((p, True) for p in ("prov/efa/src/a.c", "fabtests/pytest/efa/test_rdm.py")),
        *((p, False) for p in ("prov/efa/configure.m4", "prov/efa/Makefile.include")),
        *((p, False) for p in ("prov/efa2/a", "prov/verbs/a", "fabtests/pytest/efa/efa_common.py")),
    ],
)
def test_an_unused_providers_files_need_no_tests_unless_every_build_reads_them(path, skipped):
    rules = PathRules.of(ChangeRules(), "libfabric", ["efa"])
    assert bool(rules.reason_to_skip(["man/b.md", path])) == skipped


@pytest.mark.parametrize(
    ("glob", "path", "matches"),
    [
        ("*.md", "a.md", True),
        ("*.md", "docs/a.md", False),
        ("**/*.md", "a.md", True),
        ("**/*.md", "docs/x/a.md", True),
        ("/docs/", "docs/x/a", True),
        ("docs/**", "docs/x/a", True),
        ("a?c", "a/c", False),
        ("a+(b).c", "a+(b).c", True),
    ],
)
def test_globs(glob, path, matches):
    assert PathRules([], [glob]).is_release([path]) == matches


def test_another_project_has_no_default_paths_and_an_empty_list_turns_them_off():
    for rules in (
        PathRules.of(ChangeRules(), "ucx"),
        PathRules.of(ChangeRules(skip=[]), "libfabric"),
    ):
        assert not rules.reason_to_skip(["man/a.md"]) and rules.reason_to_skip([])
    assert LIBFABRIC.is_release(["fabtests/Makefile.am"])
    assert not LIBFABRIC.is_release(["old-configure.ac", "Makefile.am.txt"])


@pytest.mark.parametrize(
    ("text", "package"),
    [
        (
            "dnl AC_INIT([x], [0])\nAC_INIT([libfabric], [2.2.0rc1], [a@b])",
            ("libfabric", "2.2.0rc1"),
        ),
        ("AC_INIT(libfabric,\n  1.0)", ("libfabric", "1.0")),
        ("define([a], 1) # one\ndefine([b], 13)\nAC_INIT([ucx], [a.b])", ("ucx", "1.13")),
        ("AC_INIT([x], m4_esyscmd([./version]))", ("x", "")),
        ("AC_INIT([x], [1/../../a])", ("x", "")),
        ("", ("", "")),
    ],
)
def test_what_configure_ac_declares(text, package):
    assert declared_package(text) == package
