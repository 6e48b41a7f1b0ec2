"""Which of a suite's tests a run takes: its filter, and its excludes."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fabci.config.middleware import Middleware
from fabci.suites.middleware.selection import Cell


@dataclass(frozen=True)
class Choice:
    filter: str
    patterns: Sequence[str]

    @classmethod
    def of(cls, cell: Cell, options: Middleware) -> "Choice":
        keys = cell.provider_keys if options.default_excludes else []
        usual = [pattern for key in keys for pattern in cell.suite.exclude.get(key, [])]
        return cls(options.filter or "", [*options.exclude, *usual])

    def takes(self, name: str) -> bool:
        """The others are left out of the report."""
        return bool(re.search(self.filter, name))

    def excludes(self, name: str) -> str | None:
        """The reason for a skip."""
        hit = next((pattern for pattern in self.patterns if re.search(pattern, name)), None)
        return None if hit is None else f'excluded by "{hit}"'
