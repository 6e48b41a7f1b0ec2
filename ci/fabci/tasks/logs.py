"""Tasks that turn other tools' logs into a report."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag, Trait
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import OUT, TAP

if TYPE_CHECKING:
    from fabci.logs.reading import Expectations
    from fabci.runtime.call import Call

_LOG = Flag("log", "The log, or - for standard input. Can be repeated.", kind=list)
_NAME = Flag("name", "Name of the suite. Default: log(NAME OF THE FILE).")
_FORMAT = Flag(
    "format",
    "Read only this format, such as fabtests, gtest, tap, junit, trace, osu or a plug-in's. "
    "Default: whatever the log holds.",
)
_MARKER = Flag("marker", "Fail unless the log has this text. Default for MPI logs: Test Passed.")
_NO_MARKER = Flag("no_marker", "Ask no success marker of an MPI log.", kind=bool)
_STATUS = Flag("status", "Exit code of the program that wrote the log. Any but 0 fails.")
_ALLOW_EMPTY = Flag("allow_empty", "Succeed even if every test was skipped.", kind=bool)


@fabci_task(
    _LOG,
    _FORMAT,
    _NAME,
    _MARKER,
    _NO_MARKER,
    _STATUS,
    _ALLOW_EMPTY,
    TAP,
    OUT,
    traits=Trait.ADDS_RESULTS,
)
def junit_xml(call: Call) -> None:
    """Add any log to the report: fabtests, gtest, TAP, JUnit, a trace or benchmark tables."""
    _convert(call, _expectations(call))


@fabci_task(_LOG, _NAME, _STATUS, _ALLOW_EMPTY, TAP, OUT, traits=Trait.ADDS_RESULTS)
def parse_fabtests(call: Call) -> None:
    """Add the output of runfabtests.sh to the report."""
    _convert(call, _expectations(call, "fabtests"))


@fabci_task(
    Flag("dir", "Directory of the logs. Default: where split-files puts its parts."),
    *(_FORMAT, _MARKER, _NO_MARKER, _ALLOW_EMPTY, TAP, OUT),
    traits=Trait.ADDS_RESULTS,
)
def parse_txt_junit_xml(call: Call) -> None:
    """Add every .txt, .log and .tap file of a directory to the report."""
    from pathlib import Path

    from fabci.reports.directory import SPLIT
    from fabci.suites.logs import convert_directory

    parts = call.context.report.out.path / SPLIT
    directory = call.value("dir", Path, str(parts) if parts.is_dir() else None)
    convert_directory(call.context, directory, _expectations(call))


@fabci_task(
    Flag("log", "The log of the installation and fabtests, or - for standard input."),
    Flag("dir", "Directory of the temp_execute_*.txt logs. Default: the log's, else this one."),
    Flag("to", "Directory for the parts. Default: split/ in the report's directory."),
    Flag("host", "Host in the parts' names. Default: the one that the log's lines start with."),
    Flag("first", "Number of the first part. Default: 2."),
    Flag("strict", "Make a missing log an error instead of a warning.", kind=bool),
    OUT,
    traits=Trait.ADDS_RESULTS,
)
def split_files(call: Call) -> None:
    """Split an AWS job's log into its installation and its tests, and number the other logs."""
    from pathlib import Path

    from fabci.model import values
    from fabci.reports.directory import SPLIT
    from fabci.suites import aws_logs

    how = aws_logs.SplitOptions(
        log=next(iter(call.values("log", str)), None),
        directory=next(iter(call.values("dir", Path)), None),
        target=call.value("to", Path, str(call.context.report.out.path / SPLIT)),
        host=next(iter(call.values("host", values.host_name)), None),
        first=call.value("first", values.whole_number, "2"),
        strict=bool(call.flags.get("strict")),
    )
    aws_logs.split_files(call.context, how)


def _convert(call: Call, expect: Expectations) -> None:
    from fabci.model.errors import UsageError
    from fabci.suites.logs import convert_logs

    if not (logs := call.values("log", str)):
        raise UsageError("--log is required")
    convert_logs(call.context, logs, expect, call.flags.get("name"))


def _expectations(call: Call, form: str | None = None) -> Expectations:
    from fabci.logs.content import known_formats
    from fabci.logs.reading import Expectations
    from fabci.model import values

    return Expectations(
        format=next(iter(call.values("format", values.one_of(*known_formats()))), form),
        marker="" if call.flags.get("no_marker") else call.flags.get("marker"),
        status=next(iter(call.values("status", values.whole_number)), None),
        allow_empty=bool(call.flags.get("allow_empty")),
    )
