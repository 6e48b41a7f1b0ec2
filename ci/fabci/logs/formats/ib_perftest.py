"""Reads the tables of the perftest package: ib_write_bw, ib_send_lat and their siblings."""

import re
from collections.abc import Iterator

from fabci.logs.cursor import Cursor
from fabci.logs.tables import SIZE, Table, TableColumn, TableReader, measured_column, table_format
from fabci.model.results import Case, Outcome

_BANNER = (
    r"(?:^ {0,20}| {20})"
    r"((?:Send|RDMA_Write|RDMA_Read|Atomic)\w* [\w ]{0,40}?(?:BW|Latency) [\w ]{0,30}?)Test *$"
)
_HEADER = r" {0,40}#bytes\s+(?:#sl\s+)?#iterations\s+\S"
_HEADING = r"([^\s\[#](?:[^\s\[]| (?! )){0,40})\[([^\]]*)\]|tps average|\S+"
_RULE = r" *-{40,} *$"
_CONNECTION = r" *Connection type *: (\w+)"
_ONE_SIDE = r" *(Local|Remote) results: *$"
# perftest prints these before its banner, so they are all that a run that never began leaves.
_CANNOT_START = (
    r" {0,40}(?:Unable to find the Infiniband/RoCE device|Unable to init the socket connection"
    r"|Unable to open file descriptor for socket connection"
    r"|Parser function exited with Error|Couldn't get context for the device)"
)
_FAILURE = (
    rf"{_CANNOT_START}| *(?:Completion with (?:error|wc_flags mismatch)|Failed status"
    r"|Failed to (?:complete run_iter|exchange data|sync|close connection|destroy resources|modify)"
    r"|Unable to (?:Connect the HCA|set up|create RDMA_CM)|Couldn't (?:post|create IB|allocate MR)"
    r"|[Pp]oll .{0,20}CQ .{0,20}(?:failed|error)|Error occurred (?:in run_iter|while running)"
    r"|Test exited with Error|Did not get Message for|Error: (?:BW result|Msg rate) +is below"
    r"|VALIDATION: FAILED|Unable to (?:read (?:to|from)|write to) socket/rdma_cm)"
)
_LINES_AFTER = 8
"""How many lines after the table may still be perftest's. Its limits are checked last."""


class _PerftestReader(TableReader):
    def __init__(self, cursor: Cursor) -> None:
        super().__init__(cursor)
        self._title = "perftest"
        self._side = ""
        self._is_closed = False
        """A rule has followed the last row."""
        self._has_just_closed = False
        self._is_passive = False
        """This is the server of a read or atomic latency test, which prints no table."""
        self._has_peer = False

    def feed(self, line: str) -> Iterator[Case]:
        table, has_just_closed, self._has_just_closed = self.table, self._has_just_closed, False
        if banner := re.match(_BANNER, line):
            # A banner has a rule of its own above it, which does not end the table before.
            self._is_closed &= not has_just_closed
            yield from self.finish()
            self._title, self._side = f"perftest {banner[1].strip()}", ""
            self._is_passive = bool(re.match(r"(?:RDMA_Read|Atomic) .*Latency", banner[1]))
            yield from self.begin(Table(self._title))
        elif re.match(_HEADER, line):
            if not table or table.rows:  # with a histogram, the header is printed twice
                yield from self.finish()
                yield from self.begin(table := Table(self._title + self._side))
            table.columns = [_column(heading) for heading in re.finditer(_HEADING, line)]
            self._is_closed = self._is_passive = False
        elif re.match(_FAILURE, line):
            if not table or (self._is_closed and re.match(_CANNOT_START, line)):
                yield from self.finish()
                yield from self.begin(table := Table("perftest"))
            table.fail(line)
        elif table:
            self._take(table, line)

    def _take(self, table: Table, line: str) -> None:
        if re.match(_RULE, line):
            if not self._is_closed and (table.rows or (self._is_passive and self._has_peer)):
                self._is_closed = self._has_just_closed = True
        elif side := re.match(_ONE_SIDE, line):  # --report-both
            self._side = f", {side[1].lower()}"
        elif self._is_closed:
            self.is_over = table.gap > _LINES_AFTER or not table.rows
        elif table.columns:
            _try_row(table, line.split())
        elif (connection := re.match(_CONNECTION, line)) and connection[1] != "RC":
            table.name = self._title = f"{self._title} ({connection[1]})"
        else:
            self._is_passive &= "TX depth" not in line
            self._has_peer |= "remote address" in line

    def finish(self) -> Iterator[Case]:
        table, is_closed = self.table, self._is_closed
        self._is_closed = self._has_peer = False
        if table and is_closed and not table.rows and not table.has_problems:
            self.table = None
            yield Case(f"{table.name}, server", Outcome.SKIPPED, "only the client measures")
        elif table and table.rows and not is_closed and not table.has_problems:
            table.fail("the table is cut short: the line of dashes that ends it never follows")
        yield from self.begin(None)


def _try_row(table: Table, words: list[str]) -> None:
    row = {column.name: word for column, word in zip(table.columns, words, strict=False)}
    is_zero = {name for name, word in row.items() if re.fullmatch(r"0(?:\.0+)?", word)}
    # The peak is printed as 0 when it is not measured, as with -D or many iterations.
    words = [
        "N/A" if column.name == "BW peak" and column.name in is_zero else word
        for column, word in zip(table.columns, words, strict=False)
    ] + words[len(table.columns) :]
    if not table.try_row(words):
        return
    # On a slow link, the rate of large messages and the bandwidth of small ones round to zero.
    if "#iterations" in is_zero or ("MsgRate" in is_zero and "BW average" in is_zero):
        table.fail(f"no message was counted at size {words[0]}")
    elif zero := [name for name in ("t_typical", "t_avg") if name in is_zero]:
        table.fail(f"{zero[0]} is zero at size {words[0]}")
    elif {"MsgRate", "BW average"} <= row.keys() and not _agree(row):
        table.fail(f"only one of BW average and MsgRate is zero at size {words[0]}")


def _agree(row: dict[str, str]) -> bool:
    """Return False if the bandwidth or the rate is zero, and rounding cannot explain that."""
    try:
        size, bandwidth, rate = (float(row[name]) for name in ("size", "BW average", "MsgRate"))
    except (KeyError, ValueError):
        return True
    # The bounds hold for both MiB/s and Gb/s, which differ by a factor of 119.
    if not bandwidth:
        return rate * size < 1
    return bool(rate) or bandwidth < size * 1e-6


def _column(heading: re.Match[str]) -> TableColumn:
    name, unit = (heading[1] or heading[0]).strip(), heading[2]
    if name == "#bytes":
        return SIZE
    if name == "tps average":
        return measured_column(name, "transactions/s")
    if unit is None:
        return TableColumn(name, is_word=not name.startswith("#"))
    if unit == "Mpps":
        return TableColumn(name, unit, "higher")
    if name == "CPU_Util":
        return TableColumn(name, unit, "lower")
    return measured_column(name, unit.replace("usec", "us").replace("/sec", "/s"))


IB_PERFTEST = table_format(
    "perftest",
    ("BW ", "Latency ", "#iterations", "Unable to ", "Parser function", "get context for"),
    f"{_BANNER}|{_HEADER}|{_CANNOT_START}",
    _PerftestReader,
)
