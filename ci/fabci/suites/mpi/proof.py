"""Proof that a run used the libfabric under test and the provider that was asked for."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.providers import Provider

WITNESS = Path(__file__).with_name("witness.sh")
TESTIMONY = re.compile(r"fabci: a rank on (\S+) used (.*)\n?")
_RIGHT = "the libfabric under test"


def witnessed(prefix: Path, argv: Sequence[str]) -> list[str]:
    return ["sh", str(WITNESS), str(prefix), *argv]


@dataclass(frozen=True)
class Proof:
    provider: Provider
    provider_line: str | None
    """A regular expression whose group is the provider that the program says it chose."""
    ranks: int
    said_once: bool = False
    """Only rank 0 names the provider, so a second such line comes from a second job."""

    def against(self, output: str) -> str | None:
        """What shows that something else was tested. It may be why the run failed, too."""
        for host, finding in TESTIMONY.findall(output):
            if finding.startswith("another"):
                return f"wrong libfabric: a rank on {host} used {finding.strip()}"
        for name in self.providers(output):
            core, _, util = name.partition(";")
            asked = self.provider
            # libfabric itself adds a utility provider where the core one is not enough.
            if core != asked.core or (asked.util and util != f"ofi_{asked.util}"):
                return f"it used the provider {name}, not {asked}"
        return None

    def lacking(self, output: str, *, may_be_silent: bool = False) -> str | None:
        """Ranks that are aborted on purpose `may_be_silent`. They must have got to MPI_Init."""
        findings = TESTIMONY.findall(output)
        for host, finding in findings:
            if finding.strip() != _RIGHT:
                return f"a rank on {host} used no shared libfabric, so it tested nothing of it"
        if len(findings) < self.ranks and not may_be_silent:
            return f"only {len(findings)} of {self.ranks} ranks showed which libfabric they used"
        if self.provider_line and not self.providers(output):
            return "it did not say which provider it used"
        if self.said_once and (jobs := len(self.providers(output))) > 1:
            return f"it ran as {jobs} separate jobs: the launcher does not suit this MPI"
        return None

    def summary(self, output: str) -> str:
        hosts = len({host for host, _ in TESTIMONY.findall(output)})
        through = "".join(f" through {name}" for name in self.providers(output)[:1])
        who = f"{self.ranks} ranks on {hosts} host{'s' * (hosts > 1)}" if self.ranks > 1 else "it"
        return f"{who} used {_RIGHT}{through}"

    def providers(self, output: str) -> list[str]:
        """One for each line that names any."""
        found = re.finditer(self.provider_line, output, re.MULTILINE) if self.provider_line else ()
        return [match[1] for match in found if match[1]]
