"""Judges a middleware test by its output, after its exit status has been judged.

Besides the suite's own signs of success, the output has to prove that the test used the libfabric
under test and the provider that was asked for. Each rank runs under witness.sh, which prints the
library that it loaded.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.providers import Provider
from fabci.logs.content import known_formats
from fabci.logs.diagnostics import DiagnosticKind
from fabci.logs.scanner import scan_text
from fabci.logs.sections import measurements_of, tables_of
from fabci.model.commands import CaseVerdict
from fabci.model.errors import HostError
from fabci.model.results import Case, Measurement, Outcome
from fabci.model.text import printable

WITNESS = Path(__file__).with_name("witness.sh")
WITNESS_LINE = re.compile(r"fabci: a rank on (\S+) used (.*)\n?")
_EXPECTED_LIBRARY = "the libfabric under test"


def witnessed(prefix: Path, argv: Sequence[str]) -> list[str]:
    """Return `argv` wrapped in witness.sh. `prefix` holds the libfabric under test."""
    return ["sh", str(WITNESS), str(prefix), *argv]


@dataclass(frozen=True)
class LibfabricProof:
    """Checks a test's output for which libfabric and which provider its ranks used."""

    provider: Provider
    provider_line: str | None
    """A regular expression whose group is the provider that the program says it chose."""
    ranks: int
    is_named_once: bool = False
    """Only rank 0 names the provider, so a second such line comes from a second job."""

    def contradiction(self, output: str) -> str | None:
        """Return the evidence that another library or provider was used, if there is any.

        It is shown for a failed test too, since it may be the cause.
        """
        for host, finding in WITNESS_LINE.findall(output):
            if finding.startswith("another"):
                return f"wrong libfabric: a rank on {host} used {finding.strip()}"
        for name in self.providers(output):
            core, _, util = name.partition(";")
            asked = self.provider
            # libfabric itself adds a utility provider where the core one is not enough.
            if core != asked.core or (asked.util and util != f"ofi_{asked.util}"):
                return f"it used the provider {name}, not {asked}"
        return None

    def missing_evidence(self, output: str, *, may_be_silent: bool = False) -> str | None:
        """Return what the output fails to prove, or None if it proves everything.

        With `may_be_silent`, ranks that are aborted on purpose need not name their library, but
        they must have reached MPI_Init.
        """
        findings = WITNESS_LINE.findall(output)
        for host, finding in findings:
            if finding.strip() != _EXPECTED_LIBRARY:
                return f"a rank on {host} used no shared libfabric, so it tested nothing of it"
        if len(findings) < self.ranks and not may_be_silent:
            return f"only {len(findings)} of {self.ranks} ranks showed which libfabric they used"
        if self.provider_line and not self.providers(output):
            return "it did not say which provider it used"
        if self.is_named_once and (jobs := len(self.providers(output))) > 1:
            return f"it ran as {jobs} separate jobs: the launcher does not suit this MPI"
        return None

    def summary(self, output: str) -> str:
        hosts = len({host for host, _ in WITNESS_LINE.findall(output)})
        through = "".join(f" through {name}" for name in self.providers(output)[:1])
        who = f"{self.ranks} ranks on {hosts} host{'s' * (hosts > 1)}" if self.ranks > 1 else "it"
        return f"{who} used {_EXPECTED_LIBRARY}{through}"

    def providers(self, output: str) -> list[str]:
        """Return the provider of each line that names one."""
        found = re.finditer(self.provider_line, output, re.MULTILINE) if self.provider_line else ()
        return [match[1] for match in found if match[1]]


def _raise_if_cluster_failed(output: str) -> None:
    for report in scan_text(output, kinds={DiagnosticKind.LAUNCHER}):
        if report.rule.blames_the_cluster:
            raise HostError(report.text)


@dataclass(frozen=True)
class OutputCheck:
    """What one test's output must and must not hold."""

    proof: LibfabricProof | None
    reader: str = "none"
    """The log format of the test's results, or "none"."""
    passes: Sequence[str] = ()
    fails: Sequence[str] = ()
    check: Callable[[str], str | None] | None = None
    """Returns what else is wrong with the output, or None."""
    caveat: str = ""
    is_cut_short: bool = False
    """The test aborts on purpose, so witness.sh may print nothing for its ranks."""
    _tables: dict[Path, list[Case]] = field(default_factory=dict, init=False)
    """The results in each log, which are parsed once for both the verdict and the measurements."""

    def verdict(self, log: Path, verdict: CaseVerdict) -> CaseVerdict:
        output = printable(log.read_bytes().decode(errors="replace"))
        if verdict.outcome.bad or self.is_cut_short:
            _raise_if_cluster_failed(output)
        wrong = self.proof.contradiction(output) if self.proof else None
        if verdict.outcome is not Outcome.PASSED:
            return CaseVerdict(verdict.outcome, "; ".join(filter(None, [wrong, verdict.reason])))
        if problem := wrong or self._problem(log, output):
            return CaseVerdict(Outcome.FAILED, problem)
        if not self.proof or self.is_cut_short:
            return verdict
        return CaseVerdict(
            Outcome.PASSED, ", ".join(filter(None, [self.proof.summary(output), self.caveat]))
        )

    def measurements(self, log: Path) -> list[Measurement]:
        return measurements_of(self._results(log), "")

    def _problem(self, log: Path, output: str) -> str | None:
        own, results = WITNESS_LINE.sub("", output), self._results(log)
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
        return (
            self.proof.missing_evidence(output, may_be_silent=self.is_cut_short)
            if self.proof
            else None
        )

    def _results(self, log: Path) -> list[Case]:
        if self.reader == "none":
            return []
        if log not in self._tables:
            self._tables[log] = tables_of(log, known_formats()[self.reader], WITNESS_LINE)
        return self._tables[log]
