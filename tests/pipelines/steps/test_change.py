import pytest

from fabci.config.pipeline import ChangeRules
from fabci.pipelines.steps.change import PathRules
from tests.lab.changes import CONFIGURE_AC, change_to, content_of, put
from tests.lab.projects import git

MANUAL = {"man/a.md": "better"}
RELEASE = {"configure.ac": CONFIGURE_AC.format("2.2.0rc1")}


@pytest.fixture
def change(upstream, tmp_path):
    return lambda files, *options: change_to(upstream, tmp_path / "change", files, *options)


def test_the_program_ends_with_its_answer(ws, change):
    done = ws.run("pipeline.skip", "--repo", change(MANUAL), "--base", "origin/main")
    assert done.stdout == "skip\n" and "within man, " in done.stderr


def test_upstreams_own_commits_are_no_part_of_the_change(step, change, upstream):
    repo = change(MANUAL)
    put(upstream, {"src/a.c": "newer", **RELEASE})
    (repo / "src/a.c").touch()
    before = content_of(repo)
    assert step("generate-diff", cwd=repo / "src", env={"UPSTREAM": upstream}).lines == ["man/a.md"]
    assert content_of(repo) == before


def test_upstream_wins_over_a_stale_origin(step, change, upstream):
    repo = change({})
    put(upstream, {"src/a.c": "newer"})
    git(repo, "pull", "--quiet", "--rebase", upstream, "main")
    assert step("skip", "--repo", repo).lines == ["run"]
    assert step("skip", "--repo", repo, "--upstream", upstream).lines == ["skip"]


def test_a_rename_counts_on_both_sides_and_so_does_an_uncommitted_edit(step, change, ws):
    repo = change({"src/a.c": None, "man/ä.c": "int a;\n", "man/new\nline": ""})
    (repo / "man/a.md").write_text("edited")
    (repo / "untracked").touch()
    listed = step("generate-diff", "--repo", repo, "--to", "facts").lines
    assert listed == ["man/a.md", '"man/new\\nline"', "man/ä.c", "src/a.c"]
    assert (ws.path / "facts/commit_id").read_text().splitlines() == listed


def test_an_empty_diff_skips_but_not_weekly(step, change):
    repo = change({})
    assert step("skip", cwd=repo).lines == ["skip"]
    assert step("skip", "--weekly", cwd=repo).lines == ["run"]
    assert step("skip", cwd=repo, env={"WEEKLY": "true"}).lines == ["run"]


def test_a_provider_is_skipped_only_for_those_who_neither_test_nor_build_it(step, change, ws):
    repo = change({"prov/efa/src/a.c": "", **MANUAL})

    def answer(*flags, **env):
        return step("skip", *flags, cwd=repo, env=env).lines[-1]

    assert answer("--provider", "tcp,verbs-rxm") == answer(FABCI_PIPELINE_USE="intel") == "skip"
    assert answer() == answer("--provider", "tcp,efa") == "run"
    assert answer("--provider", "tcp", FABCI_BUILD_ENABLE="efa") == "run"
    assert 'Did you mean "efa"' in step("skip", "--provider", "eaf", cwd=repo, code=2).stderr


def test_a_removed_manual_page_can_break_the_build_unless_the_user_says_otherwise(step, change):
    repo = change({"man/a.md": None})
    assert step("skip", cwd=repo).lines == ["run"]
    assert step("skip", "--paths", "man", cwd=repo).lines == ["skip"]


def test_a_removed_file_of_another_provider_can_break_the_build():
    rules, paths = (
        PathRules.of(ChangeRules(), "libfabric", ["efa"]),
        ["fabtests/pytest/efa/test_a.py"],
    )
    assert rules.reason_to_skip(paths) and not rules.reason_to_skip(paths, removed=paths)


def test_paths_can_be_chosen(step, change):
    repo = change({"notes.txt": "", **MANUAL})
    assert step("skip", cwd=repo).lines == ["run"]
    assert step("skip", "--paths", "*.txt,man", cwd=repo).lines == ["skip"]


@pytest.mark.parametrize(
    ("options", "flags", "cause"),
    [
        (["--depth=1"], [], "is a shallow clone"),
        ([], ["--base", "gone"], 'has no ref "gone"'),
        ([], ["--upstream", "gone"], "cannot fetch main"),
        ([], ["--repo", ".."], "is not a git checkout"),
    ],
)
def test_in_doubt_it_runs_and_is_no_release(step, change, options, flags, cause):
    repo = change(RELEASE, *options)
    done = step("skip", "--paths", "**", *flags, cwd=repo)
    assert done.lines == ["run"] and "warning:" in done.stderr and cause in done.stderr
    assert step("release", *flags, cwd=repo).lines == ["false"]
    (repo / "commit_id").write_text("man/stale\n")
    assert cause in step("generate-diff", "--to", ".", *flags, cwd=repo, code=65).stderr
    assert not (repo / "commit_id").exists()


def test_a_release_reaches_the_summaries(step, change, ws, report):
    repo = change(RELEASE)
    assert step("release", "--repo", repo, "--dry-run").lines == ["true"]
    assert ws.report()["state"] == {}
    assert step("summarize", "--release", "--dry-run", env={"FABCI_CHANGE_REPO": repo}).lines[
        0
    ] == ("Release 2.2.0rc1")
    assert "Release" not in step("summarize").text
    step("release", "--repo", repo)
    assert ws.report()["state"] == {"release": {"is_release": True, "version": "2.2.0rc1"}}
    assert step("summarize").lines[0] == "Release 2.2.0rc1"
    for page in ("summary.md", "report.html"):
        assert "Release 2.2.0rc1" in (report.path / page).read_text()


def test_the_release_number(step, change, ws):
    repo = change(RELEASE)
    step("generate-release-num", "--repo", repo, "--to", "facts", "--dry-run")
    assert not (ws.path / "facts").exists()
    assert step("generate-release-num", "--repo", repo, "--to", "facts").lines == ["2.2.0rc1"]
    written = {path.name: text.decode() for path, text in content_of(ws.path / "facts").items()}
    assert written["release_num.txt"] == "2.2.0rc1\n" and written["Makefile.am.diff"] == ""
    assert "+AC_INIT([libfabric], [2.2.0rc1]" in written["configure.ac.diff"]
    assert "no AC_INIT" in step("generate-release-num", code=2).stderr


def test_the_target(step, ws):
    assert step("check-target", env={"CHANGE_TARGET": ""}).lines == ["main"]
    ws.write("fabci.toml", '[change]\ntarget = "next"\n')
    assert step("check-target").lines == ["next"]
    both = {"CHANGE_TARGET": "v2.1.x", "GITHUB_BASE_REF": "other"}
    assert step("check-target", env=both).lines == ["v2.1.x"]
    assert step("check-target", "--target", "refs/heads/a/b", env=both).lines == ["a/b"]
    assert "not a git ref" in step("skip", "--base=--output=x", code=2).stderr
