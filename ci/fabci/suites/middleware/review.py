"""Judges a middleware test by its output, once its exit status has been."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.providers import Provider
from fabci.logs.content import known_formats
from fabci.logs.diagnostics import Kind, scan_text
from fabci.logs.sections import figures_of, tables_of
from fabci.model.commands import Verdict
from fabci.model.errors import HostError
from fabci.model.results import Case, Measurement, Outcome
from fabci.model.text import printable

WITNESS = Path(__file__).with_name("witness.sh")
TESTIMONY = re.compile(r"fabci: a rank on (\S+) used (.*)\n?")
_RIGHT = "the libfabric under test"


def witnessed(prefix: Path, argv: Sequence[str]) -> list[str]:
    return ["sh", str(WITNESS), str(prefix), *argv]


@dataclass(frozen=True)
class LibfabricProof:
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


def _blame_the_cluster(output: str) -> None:
    for report in scan_text(output, kinds={Kind.LAUNCHER}):
        if report.family.blames_the_cluster:
            raise HostError(report.text)


@dataclass(frozen=True)
class OutputCheck:
    proof: LibfabricProof | None
    reader: str = "none"
    passes: Sequence[str] = ()
    fails: Sequence[str] = ()
    check: Callable[[str], str | None] | None = None
    """Says what else is wrong with the output."""
    caveat: str = ""
    is_cut_short: bool = False
    """The test aborts on purpose, so its ranks do not get to testify."""
    _tables: dict[Path, list[Case]] = field(default_factory=dict, init=False)
    """By log, for both the verdict and the measurements."""

    def verdict(self, log: Path, verdict: Verdict) -> Verdict:
        output = printable(log.read_bytes().decode(errors="replace"))
        if verdict.outcome.bad or self.is_cut_short:
            _blame_the_cluster(output)
        wrong = self.proof.against(output) if self.proof else None
        if verdict.outcome is not Outcome.PASSED:
            return Verdict(verdict.outcome, "; ".join(filter(None, [wrong, verdict.reason])))
        if problem := wrong or self._problem(log, output):
            return Verdict(Outcome.FAILED, problem)
        if not self.proof or self.is_cut_short:
            return verdict
        return Verdict(
            Outcome.PASSED, ", ".join(filter(None, [self.proof.summary(output), self.caveat]))
        )

    def measurements(self, log: Path) -> list[Measurement]:
        return figures_of(self._results(log), "")

    def _problem(self, log: Path, output: str) -> str | None:
        own, results = TESTIMONY.sub("", output), self._results(log)
        for case in (case for case in results if case.outcome.bad):
            return f"{case.name}: {case.reason}"
        if self.reader != "none" and not any(case.outcome is Outcome.PASSED for case in results):
            return f"its output holds no {self.reader} result"
        for pattern in self.fails:
            if found := re.search(pattern, own, re.MULTILINE):
                line = own[own.rfind("\n", 0, found.start()) + 1 :].partition("\n")[0]
                return f"it printed: {line.strip()[:300]}"
        for pattern in self.passes:
            if not re.search(pattern, own, re.MULTILINE):
                return f'no line of its output matches "{pattern}"'
        if problem := self.check and self.check(own):
            return problem
        return self.proof.lacking(output, may_be_silent=self.is_cut_short) if self.proof else None

    def _results(self, log: Path) -> list[Case]:
        if self.reader == "none":
            return []
        if log not in self._tables:
            self._tables[log] = tables_of(log, known_formats()[self.reader], TESTIMONY)
        return self._tables[log]
