from xml.etree import ElementTree

from hypothesis import example, given
from hypothesis import strategies as st

from fabci.model.results import Case, Outcome, Output, Suite
from fabci.readers.text import excerpt
from fabci.reports.junit import render_junit


def render(*cases):
    return ElementTree.fromstring(render_junit([Suite("s(1.2)", "host", 0, list(cases))]))


def test_outcomes_are_child_elements_and_counts_add_up():
    root = render(*(Case(f'"{o.value}": <x>', o, "why") for o in Outcome))
    children = {case.get("name"): [c.tag for c in case] for case in root.iter("testcase")}
    assert children == {
        '"passed": <x>': [],
        '"failed": <x>': ["failure"],
        '"error": <x>': ["error"],
        '"skipped": <x>': ["skipped"],
    }
    assert [root[0].get(key) for key in ("tests", "failures", "errors", "skipped")] == list("4111")


@given(st.text(st.characters(), min_size=1))
@example("\x1b[0m")
@example("\ud800\ufffe\x00]]>")
def test_any_text_gives_valid_xml_that_still_fails(text):
    root = render(Case(text, Outcome.FAILED, text, outputs=[Output(text, text, text, text, text)]))
    assert len(root.findall("testsuite/testcase/failure")) == 1


def test_a_long_log_keeps_its_head_and_tail(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"\x1b[31mfirst\x1b[0m\r\n" + b"\xff" * 1_000_000 + b"\nlast")
    text = excerpt(log)
    assert text.startswith("first\n") and text.endswith("\nlast") and len(text) < 11_000
