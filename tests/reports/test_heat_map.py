"""The heat map of `check-fabric`, as text. test_html.py looks at it in a browser."""

from fabci.model.results import Outcome
from fabci.reports.heat_map import LinkState, heat_map, heat_map_lines
from tests.lab.fabric import checked_fabric, faulty_fabric, link


def test_each_direction_has_its_figure_and_each_fault_its_sign():
    lines = [" ".join(line.split()) for line in heat_map_lines(faulty_fabric())]
    assert lines[0].endswith("The median is 1000.")
    assert lines[2:6] == [
        "1 h1 . ██ 1000 XX ??",
        "2 h2 ▒▒ 600 . !! 2.5 ??",
        "3 h3 XX ██ 990 . ??",
        "4 h4 ?? ?? ?? . <- bad host",
    ]


def test_a_large_cluster_fits_a_terminal_and_keeps_its_worst_link():
    hosts = [f"node{number:04}" for number in range(1000)]
    good = [link(a, b, 1000, 1000) for a, b in zip(hosts[:500], hosts[500:], strict=True)]
    suite = checked_fabric(hosts, *good, link(hosts[1], hosts[502], outcome=Outcome.FAILED))
    lines = list(heat_map_lines(suite))
    assert len(lines) < 40 and max(map(len, lines)) <= 100
    assert sum(line.count("XX") for line in lines) == 2
    worst = heat_map(suite, 50).cells[0][25]
    assert (worst.state, worst.case) == (LinkState.DEAD, "node0001 <-> node0502")


def test_other_suites_have_none():
    suite = faulty_fabric()
    suite.properties["median_bandwidth"] = "fast"
    assert heat_map(suite, 50) is None and not list(heat_map_lines(suite))
