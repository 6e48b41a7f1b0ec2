import subprocess

from markdown_it import MarkdownIt

from fabci.model.results import Case, Outcome, Output, Suite
from fabci.reports.markdown import render_markdown
from fabci.reports.tap import render_tap
from fabci.results.verdict import judge
from tests.lab import samples
from tests.lab.logs import verdicts
from tests.lab.workspace import require

HOSTILE = "a|b `c` <img src=x> [d](e) # SKIP\n```\n</details><script>\nok 9\n::error::x ##[error]y"


def suites(*outcomes):
    outputs = [Output("client", HOSTILE, excerpt=HOSTILE)]
    cases = [Case(HOSTILE, outcome, HOSTILE, outputs=outputs) for outcome in outcomes]
    return [Suite(HOSTILE, "host", 0, cases)]


def test_log_text_stays_text_in_markdown():
    html = MarkdownIt("commonmark").enable("table").render(render_markdown(judge(suites(*Outcome))))
    assert "<h2>FAILED: 1 passed, 1 failed, 1 error, 1 skipped</h2>" in html
    assert not any(tag in html for tag in ("<img", "<script", "<a "))
    assert html.count("</details>") == 2 and html.count("<td") == 6


def test_markdown_stays_below_what_github_takes():
    big = Case("x" * 5000, Outcome.FAILED, "\u20ac" * 50_000, known_failure="k")
    text = render_markdown(judge([Suite(f"{n}" * 999, "h", 0, [big] * 5) for n in range(300)]))
    assert len(text.encode()) < 1 << 20 and "1375 more cases failed" in text


def test_prove_and_fabci_agree_with_the_tap_that_is_written(tmp_path):
    require("prove")

    def prove(*outcomes):
        (tmp_path / "t.tap").write_text("".join(render_tap(judge(suites(*outcomes)))))
        argv = ["prove", "--exec", "cat", tmp_path / "t.tap"]
        return subprocess.run(argv, capture_output=True, text=True).stdout

    assert "Result: PASS" in prove(Outcome.PASSED, Outcome.SKIPPED)
    assert "Result: FAIL" in prove(Outcome.SKIPPED)
    assert "Tests: 4 Failed: 2" in (output := prove(*Outcome)) and "Parse error" not in output
    read_back = [outcome for _, outcome in verdicts((tmp_path / "t.tap").read_text())]
    assert read_back == ["passed", "failed", "failed", "skipped"]


COMMANDS = "1..1\nnot ok 1 - a,b: 100%\n# ##vso[task.complete]x ##[error]y\n  ::error::z\n"


def test_github_gets_annotations_and_one_summary_and_obeys_no_log(ws):
    step = ws.write("step.md", "earlier text\n")
    ws.write("a.log", COMMANDS)
    ws.write("b.log", samples.OSU)
    env = {"GITHUB_ACTIONS": "true", "GITHUB_STEP_SUMMARY": str(step)}
    lines = ws.run("junit-xml", "--log", "a.log", env=env, code=1).text.splitlines()
    commands = [line for line in lines if line.lstrip().startswith("::") or "##[" in line]
    assert commands == ["::error title=log(a)%3A a%2Cb%3A 100%25::not ok"]
    ws.run("junit-xml", "--log", "b.log", env=env)
    summary = step.read_text()
    assert summary.startswith("earlier text\n") and summary.count("## FAILED") == 1
    assert "## FAILED: 1 passed, 1 failed" in summary


def test_azure_gets_errors_and_warnings(ws):
    ws.write("a.log", COMMANDS)
    ws.write("temp_execute_runfabtests.txt", samples.FABTESTS_SHORT)
    env = {"TF_BUILD": "True"}
    lines = ws.run("junit-xml", "--log", "a.log", env=env, code=1).text.splitlines()
    commands = [line for line in lines if "##vso[" in line or "##[" in line]
    assert commands == ["##vso[task.logissue type=error]log(a): a,b: 100%AZP25: not ok"]
    assert "##vso[task.logissue type=warning]" in ws.run("split-files", env=env).stdout
    assert "##vso" not in ws.run("split-files").text


def test_summarize_in_each_form(ws):
    ws.write("a.log", samples.GTEST)
    ws.run("junit-xml", "--log", "a.log", code=1)
    assert "shm/queue.push/0" not in ws.run("summarize").stdout
    assert "shm/queue.push/0" in ws.run("summarize", "--verbose").stdout
    assert ws.run("summarize", "--format", "markdown").stdout.startswith("## FAILED")
    assert not (ws.path / "fabci-out/results.tap").exists()
    printed = ws.run("summarize", "--format", "tap", "--tap").stdout
    assert "1..3" in printed and printed == (ws.path / "fabci-out/results.tap").read_text()
