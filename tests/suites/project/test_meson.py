"""`run-meson-tests` gives a case for each test, with the result that Meson gives it."""

from pathlib import Path

import pytest

from tests.lab.workspace import require

pytestmark = pytest.mark.slow
BUILD = """project('My demo')
sh = find_program('sh')
add_test_setup('usual', is_default: true, exclude_suites: 'long', env: {'SETUP': 'yes'})
test('good [1]', sh, args: ['-c', 'echo hello; test $SETUP$A = yes1'], env: {'A': '1'})
test('bad', sh, args: ['-c', 'echo Ok: 1; exit 3'], suite: 'net')
test('skips', sh, args: ['-c', 'exit 77'])
test('known', sh, args: ['-c', 'exit 1'], should_fail: true)
test('mended', sh, args: ['-c', 'true'], should_fail: true, is_parallel: false)
test('hangs', sh, args: ['-c', 'sleep 600'], timeout: 1)
test('tap', sh, args: ['-c', 'echo 1..2; echo ok; echo not ok'], protocol: 'tap')
test('left out', sh, args: ['-c', 'false'], suite: 'long')
test('twin', sh, args: ['-c', 'true'], suite: 'a')
test('twin', sh, args: ['-c', 'false'], suite: 'b')
test('paths', sh, args: ['-c', 'test -f $0 && echo $0', files('meson.build')])
test('wrapped', sh, args: ['-c', 'test $WRAPPED'])
"""


@pytest.fixture
def run(ws):
    require("meson", "ninja")
    ws.write("demo/meson.build", BUILD)
    return lambda *flags, **options: ws.run("run-meson-tests", "--source=demo", *flags, **options)


def test_every_kind_of_result(ws, run):
    run("--jobs", 2, code=1)
    assert ws.outcomes("meson") == {
        **dict.fromkeys(["good [1]", "My_demo:a / twin", "paths"], "passed"),
        **dict.fromkeys(["bad", "mended", "hangs", "tap", "My_demo:b / twin", "wrapped"], "failed"),
        **dict.fromkeys(["skips", "known", "left out"], "skipped"),
    }
    cases = ws.cases("meson")
    assert "exit status 3" in cases["bad"]["reason"] and cases["hangs"]["reason"] == "timed out"
    (suite,) = (one for name, one in ws.suites().items() if name.startswith("meson"))
    entry = Path(suite["properties"]["prefix"]).parent
    said = ws.log(cases["paths"]["outputs"][0])
    assert str(entry) in said and "warmed/" not in said
    assert not list(entry.rglob("testlog*"))


def test_a_label_a_filter_and_a_wrapper(ws, run):
    run("--label", "net", code=1)
    assert ws.outcomes("meson") == {"bad": "failed"}
    run("--filter", "wrapped", "--wrapper", "env WRAPPED=1", "--out", "other")
    assert ws.outcomes("meson", "other") == {"wrapped": "passed"}


@pytest.mark.parametrize("should_fail", ["true", "false"])
def test_a_test_whose_program_is_missing_does_not_pass(ws, run, should_fail):
    ws.write("demo/gone.c", "int main(void) { return 0; }")
    gone = f"test('gone', executable('gone', 'gone.c'), should_fail: {should_fail})"
    ws.write("demo/meson.build", f"project('demo', 'c')\n{gone}\n")
    run(code=None)
    (program,) = ws.cache.glob("builds/*/build/gone")
    program.unlink()
    run(code=1)
    assert ws.outcomes("meson")["gone"] in ("failed", "error")
