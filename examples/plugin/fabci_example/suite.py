"""An example suite, `fabci run-echo`. It tests the program `echo` in the current directory."""

from collections.abc import Iterator
from dataclasses import dataclass

from fabci.api import PORT, SERVER, Command, Metric, Pair, Program, SuiteContext, suite


@dataclass
class Options:
    """The flag `--size`, and the table `[echo]` of the settings."""

    size: int = 8


@suite("echo", options=Options)
def echo(context: SuiteContext, options: Options) -> Iterator[Program | Pair]:
    """Time an echo."""
    yield Program("version", Command(["./echo", "--version"]))
    yield Pair(
        "latency",
        server=Command(["./echo", "--listen", PORT]),
        client=Command(["./echo", SERVER, PORT, str(options.size)]),
        metrics=[Metric("latency", r"latency (\S+)", unit="us", better="lower")],
    )
