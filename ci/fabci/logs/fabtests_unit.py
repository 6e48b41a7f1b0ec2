"""What one of fabtests' unit programs, such as fi_av_test, prints when it is run on its own."""

import re
from collections.abc import Iterator

from fabci.logs.capture import Capture
from fabci.logs.cursor import Cursor
from fabci.logs.section import Elsewhere, Format, broken, plural
from fabci.model.results import Case, Outcome, Output

_BANNER = r"Testing (?:AVs|CNTRS|CQs|EQs|MR|MR cache) on fabric "
_TEST = r"Running (\w+) \[.*?\]\.\.\.(.*)"
_AV_TYPE = r"Testing with type = (\w+)"
_SUMMARY = r"Summary: (?:all tests passed|(\d{1,9}) tests failed) *$"
# What the test prints comes between its name and its result, and may lack its last newline.
_RESULT = (
    r"(PASS!) *$|(FAIL|FATAL(?=: unexpected code)"
    r"|skipped because|requires unsupported feature):(.*)"
)


def _read(cursor: Cursor, elsewhere: Elsewhere) -> Iterator[Case]:
    name, av_type, output = "", "", Capture()
    done = failed = 0
    summary = None
    for number, line in enumerate(iter(cursor.next_line, None)):
        if summary := re.match(_SUMMARY, line):
            break
        test = re.match(_TEST, line)
        is_next_run = (test and name) or (number and re.match(_BANNER, line))
        if is_next_run or (not test and not (name and re.search(_RESULT, line)) and elsewhere()):
            cursor.back()
            break
        if test:
            name, output, line = test[1] + av_type, Capture(), test[2]
        elif found := re.match(_AV_TYPE, line):  # fi_av_test runs its tests once for each
            av_type = f" ({found[1]})"
        if name and (result := re.search(_RESULT, line)):
            output.add_line(line[: result.start()])
            case = _with_output(_case(name, result), output, cursor)
            name, done, failed = "", done + 1, failed + case.outcome.bad
            yield case
        elif name:
            output.add_line(line)
    if name:
        reason = "no result: it crashed or hung, or the log is cut short"
        yield _with_output(Case(name, Outcome.ERROR, reason), output, cursor)
    elif not summary:
        after = plural(done, "test")
        yield broken(f"the log is cut short: the unit program's summary is missing after {after}")
    elif (declared := int(summary[1] or 0)) != failed:
        yield broken(
            f"part of the log is missing: the unit program says that {plural(declared, 'test')} "
            f"failed, but it shows {failed}"
        )


def _case(name: str, result: re.Match[str]) -> Case:
    if result[1]:
        return Case(name, Outcome.PASSED)
    word, why = result[2], result[3].strip()
    if word in ("FAIL", "FATAL"):
        return Case(name, Outcome.FAILED, why or f"the unit program says {word}")
    return Case(name, Outcome.SKIPPED, f"{word}: {why}".rstrip(": "))


def _with_output(case: Case, output: Capture, cursor: Cursor) -> Case:
    if excerpt := output.excerpt():
        case.outputs = [Output("test", log=cursor.log, excerpt=excerpt)]
    return case


FABTESTS_UNIT = Format("fabtests-unit", ("]...", " on fabric "), f"{_BANNER}|{_TEST}", _read)
