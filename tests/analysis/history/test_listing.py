import pytest

from tests.lab.history import case, suite

BUILD = {"source": "Debian's x.tar", "prefix": "/cache/one"}
FAILED = [case("x", "failed")]


def rows(text):
    return [line.split() for line in text.splitlines()[1:]]


def test_flaky_counts_retries_and_flips_on_one_build_and_nothing_else(desk):
    steady = [case("steady"), case("broken", "failed")]
    desk.main(
        suite(
            "s(a-worker0of2)",
            case("retried", flaky=True, earlier=FAILED),
            *(case(name, "failed") for name in ("flips", "rebuilt", "mended")),
            case("machine", "error", infrastructure=True),
            *steady,
            **BUILD,
        ),
        suite(
            "s(a)",
            case("retried", "failed", flaky=True, earlier=FAILED),
            case("rebuilt", earlier=FAILED),
            *("flips", "machine", *steady),
            **BUILD,
        ),
        suite("s(a)", "retried", "flips", "mended", **BUILD | {"prefix": "/cache/two"}),
        suite("unknown build", case("t", "failed")),
        suite("unknown build", "t"),
    )
    assert [[*row[:4], row[-1]] for row in rows(desk.run("history.flaky"))] == [
        ["67%", "2", "0", "3", "retried"],
        ["33%", "0", "1", "3", "flips"],
    ]
    assert "no flaky test among 2 results" in desk.run("history.flaky", "--suite", "^unk")


def test_slowest_goes_by_the_median_of_passes(desk):
    for spiky in (1, 90, 2):
        hung = case("hung", "failed", duration=120)
        desk.main(suite("s", case("spiky", duration=spiky), case("slow", duration=5), hung))
    desk.main(suite("build(x)", case("build", duration=99), kind="build"))
    assert rows(desk.run("history.slowest")) == [
        ["5.0s", "5.0s", "3", "s:", "slow"],
        ["2.0s", "90.0s", "3", "s:", "spiky"],
    ]


@pytest.mark.parametrize("task", ["history.flaky", "history.slowest"])
def test_what_is_listed_can_be_narrowed(desk, task):
    def one(name, **more):
        return suite(name, case(name, flaky=True, duration=1), **more)

    def names(*words):
        return sorted(row[-1] for row in rows(desk.run(task, *words)))

    desk.main(one("old", days_ago=40), one("new"))
    desk.report(one("side"), branch="side")
    assert names() == ["new", "side"]
    assert names("--since", "60d", "--branch", "main") == ["new", "old"]
    assert names("--suite", "^si") == ["side"]
    assert len(names("--limit", "1")) == 1
    for flag, value in (("--limit", "0"), ("--since", "x"), ("--suite", "(")):
        assert f"{flag}:" in desk.run(task, flag, value, code=2)
