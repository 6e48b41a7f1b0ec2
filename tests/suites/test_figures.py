"""Users' own figures: --metric, --reader, `metrics` in a suite, and --each-host."""

import pytest

from fabci.logs.figures import read_metrics
from fabci.model.metrics import parse_metric
from tests.lab import samples
from tests.lab.hosts import lab
from tests.lab.projects import stand_in_fabtests

LATENCY = r"latency:us:lower:took: (\S+)"
BY_SIZE = r"latency:us:lower:(?P<size>\S+) (?P<value>\S+)"
slow = pytest.mark.slow


def figures(case):
    return {
        (one["name"], one["size"]): (one["value"], one["unit"], one["better"])
        for one in case["measurements"]
    }


@pytest.mark.parametrize(
    ("metric", "output", "expected"),
    [
        (LATENCY, "took: 9\n\x1b[1mtook: 1.5e1\x1b[0m\r\n", {None: 15}),
        (LATENCY, "took: 9\ntook: nan\n", {}),
        (LATENCY, "took: 9\ntook: FAILED\n", {}),
        (r"rate::higher:^(\d+)$", "12\n", {None: 12}),
        (r"bw:MB/s:higher:(?P<size>\d+) (?P<value>\S+)", "8 1\n16 2\n8 3\n", {8: 3, 16: 2}),
        (BY_SIZE, "bytes usec\n64 2\n1.5k 3\n1m 4\n", {64: 2, 1536: 3, 1 << 20: 4}),
        (BY_SIZE, "bytes usec\n64 2\n128 -nan\n", {}),
        (BY_SIZE, "bytes usec\n64 2\n2^10 3\n", {}),
    ],
)
def test_the_last_match_counts(tmp_path, metric, output, expected):
    (log := tmp_path / "log").write_text(output)
    (found,) = read_metrics([parse_metric(metric)], log).values()
    assert {one.size: one.value for one in found} == expected


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("latency:us:(.*)", "is not NAME:UNIT"),
        ("latency:us:less:(.*)", "is not NAME:UNIT"),
        (" :us:lower:(.*)", "is not NAME:UNIT"),
        ("latency:us:lower:took", "needs a group"),
        ("latency:us:lower:(", "unterminated"),
    ],
)
def test_a_bad_metric_is_refused_with_the_cause(text, said):
    with pytest.raises(ValueError, match=said):
        parse_metric(text)


def test_a_metric_feeds_limits_and_one_that_matches_nothing_is_an_error(ws):
    ws.write("fabci.toml", '[[limits]]\ntest = "app"\nmeasurement = "latency"\nmax = 5\n')
    ws.write("result", "took: 4\n")
    run = ["run-loopback-app", "--name", "app", "--command", "cat result", "--metric", LATENCY]
    ws.run(*run)
    assert figures(ws.only_case()) == {("latency", None): (4, "us", "lower")}
    ws.write("result", "took: 6\n")
    assert "over the limit of 5" in ws.run(*run, code=1).text
    ws.write("result", "all is well\n")
    done = ws.run(*run, code=1)
    assert 'no number for "latency"' in done.text and "all is well" in done.text
    assert ws.outcomes() == {"app": "error"}


def test_each_metric_of_a_pair_comes_from_the_last_side_that_prints_it(ws):
    sides = ["--server", "sh -c 'echo took: 1; echo got 7; echo up; sleep 100'", "--stop-server"]
    sides += ["--ready", "log:up", "--client", "echo took: 2"]
    ws.run("run-client-server-app", *sides, "--metric", LATENCY, "--metric", "n::higher:got (.*)")
    assert figures(ws.only_case()) == {
        ("latency", None): (2, "us", "lower"),
        ("n", None): (7, "", "higher"),
    }


def test_the_servers_figure_does_not_replace_a_clients_that_is_no_number(ws):
    sides = ["--server", "sh -c 'echo took: 1; echo up; sleep 100'", "--stop-server"]
    sides += ["--ready", "log:up", "--client", "echo took: inf"]
    ws.run("run-client-server-app", *sides, "--metric", LATENCY, code=1)
    assert 'no number for "latency"' in ws.only_case()["reason"]


@pytest.mark.parametrize(("mode", "code"), [("reg", 1), ("dbg", 0)])
def test_a_limit_for_one_mode_applies_in_the_programs_cell(ws, mode, code):
    limit = '[[limits]]\ntest = "app"\nmeasurement = "latency"\nmode = "reg"\nmax = 5\n'
    ws.write("fabci.toml", limit)
    flags = ["--name", "app", "--command", "echo took: 9", "--metric", LATENCY]
    done = ws.run("run-loopback-app", *flags, env={"FABCI_MODE": mode}, code=code)
    assert ("over the limit of 5" in done.text) == bool(code)


@slow
def test_a_reader_takes_a_known_table(ws):
    ws.write("result", samples.OSU)
    run = ["run-loopback-app", "--command", "cat result", "--reader"]
    ws.run(*run, "osu")
    assert len({size for _, size in figures(ws.only_case())}) > 1
    assert "holds no imb result" in ws.run(*run, "imb", code=1).text
    assert 'mean "osu"' in ws.run(*run, "osuu", code=2).text
    twice = ["--metric", LATENCY] * 2
    assert "two metrics" in ws.run(*run, "osu", *twice, code=2).text


@slow
def test_a_metric_is_compared_with_the_history(ws):
    run = ["run-loopback-app", "--command", "cat result", "--metric", LATENCY]
    for number in range(6):
        ws.write("result", f"took: 10.{number}\n")
        ws.run(*run, "--out", f"run-{number}")
    ws.write("result", "took: 20\n")
    ws.run(*run)
    baselines = [word for number in range(6) for word in ("--baseline", f"run-{number}")]
    assert "latency" in ws.run("compare", *baselines, code=1).text


@slow
def test_a_suite_in_toml_has_metrics(ws):
    prefix = stand_in_fabtests(ws, unit={"fi_first": "true"})
    ws.write(
        "fabci.toml",
        f"""[suites.own]
runner = "command"
witness = false
metrics = ['{LATENCY}']
tests.both.command = "echo took: 3 got 4"
tests.both.metrics = [{{ name = "n", pattern = "got (.*)", better = "higher" }}]
tests.none.command = "echo nothing"
""",
    )
    ws.run("run-middleware", "--test", "own", "--prefix", prefix, code=1)
    assert ws.outcomes() == {"both": "passed", "none": "error"}
    assert figures(ws.cases()["both"]) == {
        ("latency", None): (3, "us", "lower"),
        ("n", None): (4, "", "higher"),
    }


@slow
def test_each_host_gets_a_case(ws, tmp_path_factory):
    command = "sh -c 'echo took: ${SSH_CONNECTION##* }; test $(hostname) != h2'"
    with lab(tmp_path_factory.mktemp("hosts"), 3) as hosts:
        flags = ["--name", "check", "--command", command, "--metric", LATENCY, "--each-host"]
        ws.run("run-loopback-app", *flags, "--hosts", "h1,h2,h3,h1", env=hosts.env, code=1)
    assert ws.outcomes() == {
        "check on h1": "passed",
        "check on h2": "failed",
        "check on h3": "passed",
    }
    for name, case in ws.cases().items():
        assert case["hosts"] == [name[-2:]] and figures(case)
