from xml.etree import ElementTree

from hypothesis import example, given
from hypothesis import strategies as st

from fabci.model.results import Case, Outcome, Output, Suite
from fabci.model.text import excerpt
from fabci.reports.junit import render_junit
from fabci.results.verdict import judge


def render(*cases):
    (pieces,) = render_junit(judge([Suite("s(1.2)", "host", 0, list(cases), {"mode": "dbg"})]))
    return b"".join(pieces)


def test_outcomes_are_child_elements_and_counts_add_up(schema):
    xml = render(*(Case(f'"{o.value}": <x>', o, "why", duration=1234.5678) for o in Outcome))
    schema(xml)
    root = ElementTree.fromstring(xml)
    children = {case.get("name"): [c.tag for c in case] for case in root.iter("testcase")}
    assert children == {
        '"passed": <x>': [],
        '"failed": <x>': ["failure"],
        '"error": <x>': ["error"],
        '"skipped": <x>': ["skipped"],
    }
    assert [root[0].get(key) for key in ("tests", "failures", "errors", "skipped")] == list("4111")
    assert (root[0].get("hostname"), root[0].get("time")) == ("host", "4938.271")
    assert root.find("testsuite/properties/property").attrib == {"name": "mode", "value": "dbg"}


@given(st.text(st.characters(), min_size=1))
@example("\x1b[0m")
@example("\ud800\ufffe\x00]]>")
def test_any_text_gives_valid_xml_that_still_fails(schema, text):
    xml = render(Case(text, Outcome.FAILED, text, outputs=[Output(text, text, text, text, text)]))
    schema(xml)
    assert len(ElementTree.fromstring(xml).findall("testsuite/testcase/failure")) == 1


def test_a_large_report_is_split_into_files_that_each_add_up(schema):
    outputs = [Output("test", excerpt="<" * 500)]
    cases = [Case(f"t{n}", list(Outcome)[n % 4], "why", outputs=outputs) for n in range(500)]
    suites = [Suite("a", "h", 0, cases), Suite("empty", "h", 0, []), Suite("b", "h", 0, cases)]
    files = [b"".join(pieces) for pieces in render_junit(judge(suites), largest=300_000)]
    assert len(files) > 5 and max(map(len, files)) <= 300_000
    found = []
    for file in files:
        schema(file)
        for suite in ElementTree.fromstring(file):
            found += [(suite.get("name"), case.get("name")) for case in suite.iter("testcase")]
            assert int(suite.get("tests")) == len(suite.findall("testcase"))
            assert int(suite.get("failures")) == len(suite.findall("testcase/failure"))
    assert found == [(name, case.name) for name in "ab" for case in cases]


def test_a_long_log_keeps_its_head_and_tail(tmp_path):
    log = tmp_path / "log"
    log.write_bytes(b"\x1b[31mfirst\x1b[0m\r\n" + b"\xff" * 1_000_000 + b"\nlast")
    text = excerpt(log)
    assert text.startswith("first\n") and text.endswith("\nlast") and len(text) < 11_000
