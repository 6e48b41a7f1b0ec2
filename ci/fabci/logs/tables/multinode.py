"""fi_multinode's patterns, and the timings that it prints for each with -T."""

import re
from collections.abc import Iterator

from fabci.logs.tables.table import Table, TableReader, figure, is_number, table_format
from fabci.model.results import Case

_PATTERN = r"starting (full_mesh|ring|gather|broadcast)\.\.\. ?"
_HEADER = r"Iteration +Min Send"
_HEADING = re.compile(r"([A-Z][\w ]{0,40}?) ?\((\w+)\)")


class Reader(TableReader):
    _missing = ""
    """The line without which the current table is cut short."""

    def feed(self, line: str) -> Iterator[Case]:
        if pattern := re.match(_PATTERN, line):
            yield from self.finish()
            yield from self.begin(Table(f"fi_multinode {pattern[1]}"))
            self._missing, line = "passed", line[pattern.end() :]
        table, words = self.table, line.split()
        if re.match(_HEADER, line):
            if not table or table.columns:
                yield from self.finish()
                yield from self.begin(table := Table("fi_multinode"))
            headings = _HEADING.findall(line.partition("Iteration")[2])
            table.columns = [figure(name.lower(), unit) for name, unit in headings]
            self._missing = "Average"
        elif not table or not words:
            return
        elif words[0] == "Average" and len(words) == len(table.columns) + 1:
            if all(map(is_number, words[1:])):
                table.rows, self._missing = table.rows + 1, ""
                for column, word in zip(table.columns, words[1:], strict=True):
                    table.measure(column, None, word)
        elif words == ["failed"]:
            self._missing = ""
            table.fail("fi_multinode says that the pattern failed")
        elif words == [self._missing] == ["passed"]:
            table.rows, self._missing = table.rows + 1, ""

    def finish(self) -> list[Case]:
        if self.table and self._missing:
            self.table.fail(f'the table is cut short: "{self._missing}" never follows')
        self._missing = ""
        return self.begin(None)


MULTINODE = table_format("multinode", ("starting ", "Min Send"), f"{_PATTERN}|{_HEADER}", Reader)
