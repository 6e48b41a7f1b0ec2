import pytest

from fabci.config.loading import load_settings
from fabci.model.errors import UsageError
from fabci.pipelines.jobs import expand, selected
from tests.lab.pipelines import job, toml

MODES = {"mode": ["reg", "dbg"]}


@pytest.fixture
def plan(tmp_path):
    def expanded(*jobs, before=""):
        (tmp_path / "fabci.toml").write_text(toml(*jobs, before=before))
        settings = load_settings(str(tmp_path / "fabci.toml"))
        return {one.name: one for one in expand(settings, "fabci.toml")}

    return expanded


def test_a_cell_needs_the_cells_that_agree_with_it(plan):
    axes = {**MODES, "provider": ["tcp", "tcp;ofi_rxm"]}
    jobs = plan(
        job("report", needs=["test"]),
        job("test", 't {provider} "{provider}" ${mode} {other} %s', matrix=axes, needs=["build"],
            exclude=[{"mode": "dbg", "provider": "tcp"}],
            env={"MODE": "{mode}"}, cell_env={"dbg": {"LOG": "debug"}}),
        job("build", task="build --mode {mode}", matrix=MODES),
    )  # fmt: skip
    cells = ["test(reg-tcp)", "test(reg-tcp;ofi_rxm)", "test(dbg-tcp;ofi_rxm)"]
    assert list(jobs) == ["build(reg)", *cells[:2], "build(dbg)", cells[2], "report"]
    last = jobs[cells[2]]
    assert (last.needs, last.env) == (["build(dbg)"], {"MODE": "dbg", "LOG": "debug"})
    assert last.argv[-1] == "t 'tcp;ofi_rxm' \"tcp;ofi_rxm\" ${mode} {other} %s"
    assert jobs["report"].needs == cells and jobs["build(dbg)"].argv == ["build", "--mode", "dbg"]


def test_resources_come_from_the_job_then_its_class_then_the_pipeline(plan):
    before = """
        pipeline = { timeout = 60, weekly_timeout = 600, partitions.fast = "ours" }
        classes.ib = { partition = "fast,other", nodes = 2, cores = 8, env.A = "1" }
    """
    jobs = [job("a", hardware="ib", nodes=4), job("b", cadence="weekly", timeout=5)]
    (one,) = plan(*jobs, before=before).values()
    assert (one.partition, one.nodes, one.cores, one.timeout) == ("ours,other", 4, 8, 60)
    assert one.env == {"FABCI_HARDWARE": "ib", "A": "1"}
    weekly = plan(*jobs, before=f"{before}\nmiddleware.weekly = true")
    assert [one.timeout for one in weekly.values()] == [600, 5]


def test_chosen_jobs_bring_what_they_need(plan):
    jobs = plan(
        job("build", matrix=MODES), job("test", matrix=MODES, needs=["build"]), job("x", tags=["t"])
    )

    def names(*arguments):
        return [one.name for one in selected(list(jobs.values()), *arguments)]

    assert names(["test(dbg)"], ["t"]) == ["build(dbg)", "test(dbg)", "x"]
    assert names([], ["reg"]) == ["build(reg)", "test(reg)"]
    assert len(names(["te*"], [])) == len(names(["test"], [])) == 4
    with pytest.raises(UsageError, match='unknown job "tset'):
        names(["tset"], [])


@pytest.mark.parametrize(
    ("jobs", "message"),
    [
        (
            [job("compile"), job("check", needs=["complie"])],
            'job "check" needs "complie", which does not exist. Did you mean "compile"?',
        ),
        ([job("a", needs=["b"]), job("b", needs=["a"])], "jobs need each other: a -> b -> a"),
        ([job("a", needs=["a"])], "jobs need each other: a -> a"),
        ([job("a"), job("a")], 'two jobs are named "a"'),
        ([{"name": "a"}], "needs either `run`"),
        ([job("a", "x {mdoe}", matrix=MODES)], 'Did you mean "mode"?'),
        ([job("a", matrix={"m": []})], "has no value for its axis"),
        ([job("a", matrix=MODES, exclude=[{"mode": "debug"}])], 'Did you mean "dbg"?'),
        ([job("a", matrix={"m": ["1"]}, exclude=[{"m": "1"}])], "excludes all of its cells"),
        ([job("a", matrix={"a b": ["1"]})], "whose name is not letters"),
        ([job("a", hardware="ib")], 'unknown hardware class "ib"'),
        ([job("a", cadence="weekly"), job("b", needs=["a"])], "no part of a change run"),
        (
            [job("a", matrix={"mode": ["dl"]}), job("b", matrix=MODES, needs=["a"])],
            "no cell with mode = reg",
        ),
    ],
)
def test_a_broken_plan_is_refused(plan, jobs, message):
    with pytest.raises(UsageError) as refusal:
        plan(*jobs)
    assert str(refusal.value).startswith("fabci.toml: ") and message in str(refusal.value)
