"""The `fabci` console script: `inv` with fabci's tasks built in."""

import signal
import sys

from invoke.exceptions import Exit, ParseError
from invoke.program import Program

from fabci.model.errors import EXIT_USAGE
from fabci.tasks import namespace
from fabci.tasks._flags import explain_parse_error


class _Program(Program):
    def print_version(self) -> None:
        from importlib.metadata import version  # slow to import

        print(f"fabci {version('fabci')}")

    def parse_tasks(self) -> None:
        try:
            super().parse_tasks()
        except ParseError as error:
            message = explain_parse_error(error, list(namespace.task_names))
            raise Exit(f"fabci: {message}", EXIT_USAGE) from None


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # between tasks, Invoke would turn it into 1
    _Program(namespace=namespace, name="fabci", binary="fabci", binary_names=["fabci"]).run(
        sys.argv
    )
