import json
import math
import re
import tracemalloc
from collections import Counter
from urllib.parse import unquote, urlsplit

import pytest

from fabci.model.results import BUILD, Case, Measurement, Outcome, Output, StoredCases, Suite, Tally
from fabci.reports.html import render_html
from fabci.reports.recent_runs import EarlierRun
from fabci.results.verdict import judge
from tests.lab.fabric import faulty_fabric
from tests.lab.workspace import eventually
from tests.reports.test_failures import pipeline

PASSED, FAILED, ERROR, SKIPPED = Outcome.PASSED, Outcome.FAILED, Outcome.ERROR, Outcome.SKIPPED
START = 1_798_192_800.0
NAMES = ".case .name"
REPRODUCE = "inv run-fabtests --provider=tcp --filter='^fi_rdm$'"


def suite(name, *cases, kind="tests", may_be_empty=False, **properties):
    return Suite(name, "node1", START, list(cases), properties, kind, may_be_empty)


def passing(name, *measurements, **fields):
    return Case(name, PASSED, measurements=list(measurements), **fields)


def matrix():
    outputs = [
        Output("server", "fi_rdm -p tcp", "SIGSEGV", "logs/s/a #1?.log", "listening", "#0 ofi_cq"),
        Output("client", "fi_rdm -p tcp node1", "exit 1", "logs/s/b.log", "Connection reset"),
    ]
    crash = Case("fi_rdm", FAILED, "the server crashed", outputs=outputs, reproduce=REPRODUCE)
    known = Case("fi_poll", SKIPPED, "known failure: racy", known_failure="racy")
    no_disk = Case("libfabric", ERROR, "the disk is full", infrastructure=True)
    gcc = {"compiler": "gcc", "mode": "reg"}
    return [
        suite("build-gcc", passing("configure"), kind=BUILD, **gcc),
        suite("build-clang", no_disk, kind=BUILD, compiler="clang", mode="dbg"),
        suite("shm-1", passing("fi_av"), known, provider="shm", shard="1/2", **gcc),
        suite("shm-2", Case("fi_mr", SKIPPED, "excluded"), provider="shm", shard="2/2", **gcc),
        suite("tcp", passing("fi_msg"), crash, provider="tcp", **gcc),
        suite("converted", passing("imb", outputs=[Output("log", excerpt="All processes done")])),
    ]


class Generated(StoredCases):
    """Cases that exist only while they are read. The last `bad` of them failed."""

    def __init__(self, total, bad=0, text="", reason="wrong"):
        self.total, self.bad, self.text, self.reason = total, bad, text, reason
        self.read = 0

    @property
    def tally(self):
        return Tally(passed=self.total - self.bad, failed=self.bad)

    def __iter__(self):
        for n in range(self.total):
            self.read += 1
            if n < self.total - self.bad:
                yield Case(f"case-{n}", PASSED, started=START + n, duration=3.5)
            else:
                output = Output("log", log=f"logs/{n}.log", excerpt=self.text)
                yield Case(f"case-{n}", FAILED, self.reason, outputs=[output])


def stored(name, cases):
    return Suite(name, "node1", START, cases)


def embedded(html):
    return json.loads(re.search(rb'type="application/json">(.*?)</script>', html)[1])["cases"]


@pytest.fixture
def show(browser, tmp_path):
    """Opens a report. Every page must leave the console empty and ask for nothing but itself."""
    path = tmp_path / "report.html"

    def opened(suites, ci_build="", recent=None, **options):
        path.write_bytes(b"".join(render_html(judge(suites), ci_build, recent=recent)))
        browser.open(path, **options)
        return browser

    yield opened
    assert browser.complaints() == []
    assert {url.partition("#")[0] for url in browser.requests() if url != "data:,"} == {
        path.as_uri()
    }


@pytest.mark.parametrize(
    ("suites", "code", "tone", "verdict"),
    [
        ([suite("s", passing("a"), Case("b", SKIPPED, "no"))], 0, "passed", "Passed"),
        (matrix(), 1, "failed", "Failed"),
        (matrix()[:2], 65, "error", "Infrastructure error"),
        ([matrix()[0], suite("s", Case("b", SKIPPED, "no"))], 1, "failed", "No test passed"),
        ([], 1, "failed", "No test passed"),
        ([suite("s", may_be_empty=True)], 0, "skipped", "Nothing to run"),
    ],
)
def test_the_verdict_agrees_with_the_exit_code(show, suites, code, tone, verdict):
    page = show(suites)
    assert judge(suites).exit_code == code
    assert page.texts(f"#verdict.{tone}") == [verdict]
    assert page.texts("#no-script") == []


def test_verdict_and_totals_need_no_javascript(show):
    page = show(matrix(), "CI_PIPELINE_ID=7", scripts=False)
    assert page.find("#verdict").text == "Failed"
    assert page.find("#totals dl").text.split() == [
        *("Failed", "1", "Errors", "0", "Passed", "3", "Skipped", "2")
    ]
    assert page.texts("#totals h3, #totals .signed") == ["Tests", "1 build in error, 1 passed"]
    assert "CI_PIPELINE_ID=7" in page.find("#facts").text
    assert page.visible("#no-script") and not page.visible("#search")


def test_failures_come_first_and_open_with_their_outputs_side_by_side(show):
    page = show(matrix())
    assert page.texts(NAMES)[:3] == ["fi_rdm", "libfabric", "fi_poll"]
    assert page.texts(".case[open] .reason") == ["the server crashed", "the disk is full"]
    assert page.texts(".badge") == ["infrastructure", "known failure"]
    assert page.texts(".output h3, .output .status, .output pre") == [
        *("server", "SIGSEGV", "fi_rdm -p tcp", "listening", "#0 ofi_cq"),
        *("client", "exit 1", "fi_rdm -p tcp node1", "Connection reset"),
    ]
    server, client = page.boxes(".output")
    assert server["top"] == client["top"] and server["right"] <= client["left"]
    assert not any(map(page.visible, ("#timeline", "#plots", "#omissions", "#pager")))


def test_a_long_excerpt_shows_its_end_or_what_was_searched_for(show):
    output = Output("server", excerpt="needle\n" + "line\n" * 200)
    page = show([suite("s", Case("a", FAILED, "why", outputs=[output]))])
    below = "e.scrollHeight - e.scrollTop - e.clientHeight"
    eventually(lambda: page.each(".excerpt", f"e.scrollTop > 0 && {below} < 2")[0], limit=10)
    page.fill("#search", "needle")
    (excerpt,), (found,) = page.boxes(".excerpt"), page.boxes("mark")
    assert excerpt["top"] <= found["top"] < excerpt["bottom"]


def test_the_copy_button_copies_the_reproducing_command(show):
    page = show(matrix())
    page.click(".reproduce button")
    eventually(lambda: page.texts(".reproduce button") == ["Copied"], limit=10)
    page.fill("#search", "^v")
    assert page.each("#search", "e.value") == [REPRODUCE]


def test_only_paths_below_logs_become_links(show, tmp_path):
    good = ["logs/s/a #1?%41.log", "logs/%2e%2e/..\\ü.log"]
    bad = ["javascript:alert(1)", "/etc/x", "//host.invalid/x", "file:///x", "logs/../../x"]
    outputs = [Output("server", log=path) for path in good + bad]
    page = show([suite("s", Case("a", FAILED, "why", outputs=outputs))])
    targets = [unquote(urlsplit(url).path) for url in page.each("main a:not(.permalink)", "e.href")]
    assert targets == [f"{tmp_path}/{path}" for path in good]
    assert page.texts("span.log") == bad


@pytest.mark.parametrize(
    "text",
    [
        "</script><script>document.title = 'broken'</script>",
        "<!--<script ",
        "\"'><img src=x onerror=\"document.title = 'broken'\"> &amp; {{data}} {{script}} \\1",
        "__proto__",
    ],
)
def test_text_stays_text(show, text):
    figures = [Measurement(text, size, 1.0, text, "lower") for size in (1, 2, None)]
    output = Output(text, text, text, f"logs/{text}", text, text)
    case = Case(text, FAILED, text, START, 1, [output], text, False, text, figures, hosts=[text])
    properties = dict.fromkeys(("compiler", "mode", "provider", "variant", text), text)
    page = show([Suite(text, text, START, [case], properties)], text)
    page.click(".cell")
    page.fill("#search", "script")
    page.click("#clear")
    places = ".name, .reason, .output h3, .status, .case-details pre, .legend button, figcaption, "
    places += "#grid thead th, #tracks button, #facts li:last-child"
    assert page.texts(places) == [text] * 14
    assert page.each("img, script", "e.tagName") == ["SCRIPT"]
    assert page.driver.title == "Failed · fabci report"


def test_text_that_is_not_unicode_and_numbers_that_are_not_finite(show):
    figures = [Measurement("t", 2**n, v, "us", "lower") for n, v in enumerate((0, math.nan, 0))]
    output = Output("server", log="logs/\udcff", excerpt="a\udcff\x00\u2028b")
    case = Case("x\udcff", FAILED, "why", START, math.inf, [output], measurements=figures)
    page = show([suite("s\udcff", case)], "\udcff")
    assert page.texts(".name, .excerpt") == ["x?", "a?\x00\u2028b"]
    assert len(page.texts(".chart .point")) == 2


def test_the_policy_refuses_what_the_page_did_not_bring(show, tmp_path):
    (tmp_path / "other.js").write_text("document.title = 'broken'")
    page = show(matrix())
    page.run("document.body.append(el('script', {src: 'other.js'}))")
    assert "Content Security Policy" in eventually(page.complaints, limit=10)[0]
    assert "default-src 'none'" in page.each("meta[http-equiv]", "e.content")[0]
    show(matrix())


def test_search_and_filters(show):
    page = show(matrix())
    page.press("/")
    page.press("FI_M")
    assert page.texts(NAMES) == ["fi_msg", "fi_mr"]
    for query, names in {
        "disk": ["libfabric"],
        "ofi_cq reset": ["fi_rdm"],
        '"reset connection"': [],
        "(.*": [],
        "processes": ["imb"],
    }.items():
        page.fill("#search", query)
        assert page.texts(NAMES) == names
    assert page.texts(".excerpt") == ["All processes done"] and page.texts("mark") == ["processes"]

    page.click("#clear")
    for label, names in {
        "Failed or error": ["fi_rdm", "libfabric"],
        "Infrastructure": ["libfabric"],
        "Known failure": ["fi_poll"],
        "Skipped": ["fi_poll", "fi_mr"],
    }.items():
        page.choose("#outcome", label)
        assert page.texts(NAMES) == names
    page.choose("#suite", "shm-2")
    assert page.texts(NAMES) == ["fi_mr"]


def test_the_grid_places_suites_and_filters_the_list(show):
    page = show(matrix())
    rows = page.each("#grid tr", "[...e.cells].map(cell => cell.innerText.split(/\\s+/).join(' '))")
    assert [[cell.strip() for cell in row] for row in rows] == [
        ["", "build", "shm", "tcp"],
        ["clang dbg", "1 build in error", "not run", "not run"],
        ["gcc reg", "1 build passed", "1 test passed 2 skipped", "1 test failed 1 passed"],
    ]
    assert page.each(".cell.passed", "e.title") == ["gcc reg", "gcc reg shm", "converted"]
    assert page.each("#tiles .cell", "e.title") == ["converted"]
    page.fill("#search", "disk")
    page.click(".cell[title='gcc reg tcp']")
    assert page.texts(NAMES) == ["fi_rdm", "fi_msg"]
    assert page.each(".cell[aria-pressed=true]", "e.title") == ["gcc reg tcp"]
    page.press(" ")
    assert len(page.texts(NAMES)) == 8


def test_a_failure_in_four_cells_is_one_row_and_turns_all_four_red(show):
    page = show(pipeline())
    assert page.texts("#grid .cell.failed .signed") == ["1 test failed"] * 4
    assert "Grouped by cause, that is 1 failure." in page.find("header").text
    assert page.texts(".case.failed .name") == ["ring", "test(gcc-reg)"]
    assert page.texts(".case[open] .name") == ["ring"]
    assert page.texts(".siblings a") == ["gcc reg", "gcc dbg", "clang reg", "clang dbg"]
    page.click(".siblings a:last-child")
    eventually(lambda: "clang-3/bin/ring" in page.texts(".excerpt")[0], limit=10)
    page.choose("#order", "Failures first, each case")
    assert len(page.texts(".case.failed")) == 8
    page.choose("#place", "gcc dbg")
    assert page.texts(NAMES) == ["ring", "test(gcc-dbg)", "mine", "ping"]


def test_a_link_opens_its_case_on_any_page_of_the_list(show):
    name = 'a&case=b #1 100% "ü"'
    page = show([suite("s/t(1)", *map(passing, "x" * 30), passing(name))])
    page.fill("#search", "100%")
    (link,) = page.each(".permalink", "e.href")
    page.driver.get("about:blank")
    page.driver.get(link)
    assert page.texts(f"{NAMES}:is(.case[open] *):is(:focus *)") == [name]
    page.run("location.hash = 'suite=s&case=gone'")
    assert 'no case "gone"' in eventually(lambda: page.find("#no-case").text, limit=10)


def test_the_worst_host_comes_first_and_leads_to_its_cases(show):
    bad = [Case(f"t{n}", FAILED, "why", hosts=[f"n{n}", "n9"]) for n in (1, 2)]
    page = show([suite("s", *bad, passing("ok", hosts=["n1", "n2"]), passing("n3", hosts=["n3"]))])
    assert page.each("#hosts .cell", "e.ariaLabel") == [
        *("n9, 2 tests failed", "n1, 1 test failed, 1 passed"),
        *("n2, 1 test failed, 1 passed", "n3, 1 test passed"),
    ]
    page.click("#hosts .cell[title=n2]")
    assert page.texts(NAMES) == ["t2", "ok"] and page.texts(".hosts") == ["Ran on n2, n9"]


def test_a_case_shows_its_earlier_results_and_measurements(show):
    def latency(value):
        return [Measurement("latency", size, value * size, "us", "lower") for size in (1, 8)]

    before = [passing("a", *latency(1)), Case("a", FAILED, "<b>hung"), passing("a", *latency(2))]
    runs = [EarlierRun(START - 9 + n, f"c{n}", "main", False, [c]) for n, c in enumerate(before)]
    now = Case("a", FAILED, "slow", measurements=latency(5))
    page = show([suite("s", now, passing("new"))], recent={"s": runs})
    assert page.each(".strip > *", "e.classList[1]") == ["passed", "failed", "passed"]
    assert page.texts(".history > summary") == ["History: Failed in 1 of the last 3 runs"]
    assert page.texts(".runs .failed td")[1:] == ["main c1", "Failed", "", "<b>hung"]
    page.choose(".history select", "at 8 bytes")
    values = [text.rpartition(": ")[2] for text in page.texts(".history .point title")]
    assert values == ["8 us", "16 us", "40 us"]


def test_the_timeline_has_lanes_and_leads_to_cases(show):
    cases = [
        passing("first", started=START, duration=20),
        passing("beside", started=START + 5, duration=50),
        Case("after", FAILED, "why", START + 20, 20),
        passing("untimed", duration=1000),
    ]
    page = show([suite("a", *cases), suite("b", passing("late", started=START + 50, duration=10))])
    assert page.each(".track", "e.ariaLabel") == ["3 cases in 2 lanes", "1 case in 1 lane"]
    assert page.texts("#tracks > svg:not(.track) text")[-2:] == [
        "1 min",
        "Time since 2026-12-25 10:00:00 UTC",
    ]
    (track, _), (bar,) = page.boxes(".track"), page.boxes(".track path.failed")
    assert (bar["left"] - track["left"]) / track["width"] == pytest.approx(1 / 3, abs=0.01)
    assert bar["width"] / track["width"] == pytest.approx(1 / 3, abs=0.01)
    assert page.texts(".track text") == ["✕"]
    page.click_at(".track", 0, 9)
    assert page.texts(f"{NAMES}:is(:focus *)") == ["beside"]
    page.click("#tracks .plain")
    assert page.texts("#tracks button") == ["a", "Whole run"]
    page.choose("#order", "Slowest first")
    assert page.texts(NAMES)[:2] == ["untimed", "beside"]


def test_plots_compare_suites_on_labelled_axes(show):
    def benchmark(factor):
        sizes = (0, 1, 32, 1024)
        return passing(
            "pingpong",
            *(Measurement("latency", n, factor * (n + 2.0), "us", "lower") for n in sizes),
            *(Measurement("bandwidth", n, n / factor, "MB/s", "higher") for n in sizes),
        )

    barrier = passing("barrier", Measurement("t_avg", None, 4.25, "us", "lower"))
    page = show([suite("tcp", benchmark(4), barrier), suite("shm", benchmark(1))])
    size = "Message size (bytes, log₂ scale)"
    assert page.texts(".chart .axis-label, .chart .direction") == [
        *(size, "latency (us)", "lower is better"),
        *(size, "bandwidth (MB/s)", "higher is better"),
    ]
    first = "figure:first-child"
    assert page.texts(f"{first} .legend button") == ["tcp", "shm"]
    assert page.texts(f"{first} .x-tick") == ["0", "1", "4", "16", "64", "256", "1K"]
    assert page.texts(f"{first} .y-tick") == ["1", "10", "100", "1,000", "10,000"]
    tcp, shm = page.each(f"{first} .chart .line", "[...e.points].map(p => [p.x, p.y])")
    zero, one, middle, last = (x for x, _ in tcp)
    assert zero < one and middle == pytest.approx((one + last) / 2, abs=0.2)
    assert all(slow[1] < fast[1] for slow, fast in zip(tcp, shm, strict=True))
    assert page.texts(".bars th, .bars td:not([class])") == ["tcp", "4.25 us"]

    page.click(f"{first} .values summary")
    assert eventually(lambda: page.texts(".values tbody tr:last-child td")) == ["4,104", "1,026"]
    page.click(f"{first} .legend button")
    page.click(f"{first} .logarithmic input")
    assert len(page.texts(f"{first} .chart .line")) == 1
    assert page.texts(f"{first} .y-tick")[:2] == ["0", "200"]
    page.click("figure:nth-child(2) .logarithmic input")  # no bandwidth at size 0: no logarithm
    assert page.each("figure:nth-child(2) .chart .line", "e.points.length") == [3, 3]


def test_the_providers_of_a_converted_log_share_a_plot(show):
    figures = [Measurement("latency", size, 1.5, "us", "lower") for size in (1, 2)]
    names = ('fi_rdm_pingpong -p "tcp"', 'fi_rdm_pingpong -p "udp;ofi_rxd"', 'fi_bw -p "tcp"')
    page = show([suite("log", *(passing(name, *figures) for name in names))])
    assert page.texts("figcaption") == ["fi_rdm_pingpong", 'fi_bw -p "tcp"']
    assert page.texts("figure:first-child .legend button") == ["tcp", "udp;ofi_rxd"]
    assert len(set(page.each("figure:first-child .chart .line", "getComputedStyle(e).stroke"))) == 2


def test_many_plots_are_drawn_on_demand(show):
    figures = [Measurement("latency", size, 1.5, "us", "lower") for size in (1, 2)]
    page = show([suite("s", *(passing(f"bench-{n}", *figures) for n in range(500)))])
    assert len(page.texts("figure")) == 12
    page.click("#more-plots")
    assert page.texts("#plot-count") == ["24 of 500 plots"]
    page.fill("#plot-search", "-499")
    assert page.texts("figcaption") == ["bench-499"] and not page.visible("#more-plots")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_the_theme_follows_the_system_until_it_is_switched(show, scheme):
    def is_dark():
        (style,) = page.each("body", "(s => [s.backgroundColor, s.color])(getComputedStyle(e))")
        background, text = (sum(map(int, re.findall(r"\d+", colour))) for colour in style)
        assert abs(background - text) > 450
        return background < text

    page = show(matrix(), scheme=scheme)
    assert is_dark() == (scheme == "dark")
    page.click("#theme")
    assert is_dark() == (scheme == "light")


def test_a_narrow_window_stacks_outputs_and_does_not_scroll_sideways(show):
    figures = [Measurement("m" * 90, size, 1.5, "us", "lower") for size in (1, 2, None)]
    long = Case("n" * 200, FAILED, "r" * 200, START, 1, reproduce="x" * 200, measurements=figures)
    page = show([*matrix(), suite("s" * 200, long)], width=360)
    server, client = page.boxes(".output")
    assert server["bottom"] <= client["top"]
    assert page.each("html", "e.scrollWidth - e.clientWidth") == [0]


def test_twenty_thousand_cases_are_all_there_but_not_all_drawn(show):
    page = show([stored("s", Generated(20_000, bad=30))])
    assert page.texts("#count") == ["1\N{EN DASH}25 of 20,000 cases"]
    assert len(page.each("*", "0")) < 1_000 and not page.visible("#omissions")
    page.click("#next")
    assert page.texts(NAMES)[4:6] == ["case-19999", "case-0"]
    page.fill("#page", "9999\n")
    assert page.texts(NAMES)[-1] == "case-19969"
    page.fill("#search", "case-12345")
    assert page.texts(NAMES) == ["case-12345"]


def test_the_page_says_what_it_left_out_and_keeps_true_totals(show):
    page = show([stored("s", Generated(60_000, bad=400, text="x" * 39_000))])
    assert page.texts("#totals dd") == ["400", "0", "59,600", "0"]
    assert page.texts(".cell > *") == ["s", "400 tests failed", "59,600 passed"]
    notice = page.find("#omissions").text
    assert "10,000 cases (none of them failed" in notice and "the log text of 118 cases" in notice
    assert "results.json" in notice
    page.fill("#search", "case-59999")
    assert page.texts("a.log") == ["Full log"] and "log text is left out" in page.texts("#list")[0]


def test_a_huge_suite_crowds_out_neither_failures_nor_small_suites():
    huge = Generated(300_000, bad=5)
    rows = embedded(
        b"".join(render_html(judge([stored("huge", huge), stored("small", Generated(9))])))
    )
    counts = Counter((index, outcome) for (index, outcome, *_), _, _ in rows)
    assert counts == {(0, "failed"): 5, (0, "passed"): 49_986, (1, "passed"): 9}
    assert huge.read <= 2 * huge.total + 50_000  # its failures are grouped, and then shown


def test_size_and_memory_are_bounded_even_when_escaping_inflates_the_text():
    figures = [Measurement("latency", n, n / 7, "us", "lower") for n in range(1000)]
    suites = [
        stored("noisy", Generated(5_000, bad=5_000, text="<" * 2_000, reason="<" * 5_000)),
        suite("measured", *(Case(str(n), FAILED, "why", measurements=figures) for n in range(200))),
    ]
    tracemalloc.start()
    try:
        size = sum(map(len, render_html(judge(suites))))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 15_000_000 < size < 30_000_000 and peak < 40_000_000


def test_one_enormous_log_keeps_its_head_and_tail():
    cases = Generated(1, bad=1, text="head" + "x" * 20_000_000 + "tail")
    ((_, (_, (output,), _), _),) = embedded(b"".join(render_html(judge([stored("s", cases)]))))
    assert re.fullmatch(r"headx+ \[.* characters left out.*\] x+tail", output["excerpt"])


def test_the_heat_map_shows_each_link_and_leads_to_its_case(show):
    page = show([faulty_fabric()])
    assert page.texts(".heat-map tbody tr:nth-child(2) td") == ["600", "", "! 2.5", "?"]
    assert page.texts(".heat-map tbody th.failed") == ["h4"]
    faster, slower = page.each("button.heat.passed", "getComputedStyle(e).backgroundColor")[:2]
    assert faster != slower and not page.visible("#plots")
    page.click("button.heat.failed")
    assert "h1 <-> h3" in page.run("return document.activeElement.textContent")
