"""Judges a middleware test by its output, after its exit status has been judged.

Besides the suite's own signs of success, the output has to prove that the test used the libfabric
under test and the provider that was asked for, and must not show that the data went around them.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fabci.config.providers import Provider
from fabci.config.suites import TrafficRule
from fabci.logs.content import known_formats
from fabci.logs.diagnostics import DiagnosticKind
from fabci.logs.scanner import scan_text
from fabci.logs.sections import measurements_of, tables_of
from fabci.model.commands import CaseVerdict
from fabci.model.errors import HostError
from fabci.model.results import Case, Measurement, Outcome
from fabci.model.text import plural, printable
from fabci.suites.middleware.data_paths import Bypass, DataPaths, OpenPath
from fabci.suites.middleware.traffic import PortCounters, Traffic, measured_traffic
from fabci.suites.middleware.witness import WITNESS_LINE, RankReports

_EXPECTED_LIBRARY = "the libfabric under test"
_WAY_OUT = 'If this test need not use libfabric, give it traffic = "optional"'


@dataclass(frozen=True)
class LibfabricProof:
    """Checks which libfabric and provider a test's ranks used, and the path of the data."""

    provider: Provider
    provider_line: str | None
    """A regular expression whose group is the provider that the program says it chose."""
    ranks: int
    is_named_once: bool = False
    """Only rank 0 names the provider, so a second such line comes from a second job."""
    paths: Sequence[DataPaths] = ()
    """The paths of each library that moves the test's data. Empty if fabci knows none of them."""
    rule: TrafficRule = "auto"
    counters: PortCounters | None = None

    def contradiction(self, output: str) -> str | None:
        """Return the evidence that another library or provider was used, if there is any.

        It is shown for a failed test too, since it may be the cause.
        """
        for host, finding in RankReports.parse(output).libraries:
            if finding.startswith("another"):
                return f"wrong libfabric: a rank on {host} used {finding}"
        for name in self.providers(output):
            core, _, util = name.partition(";")
            asked = self.provider
            # libfabric itself adds a utility provider where the core one is not enough.
            if core != asked.core or (asked.util and util != f"ofi_{asked.util}"):
                return f"it used the provider {name}, not {asked}"
        return None

    def missing_evidence(self, output: str, *, may_be_silent: bool = False) -> str | None:
        """Return why the output does not show the right library and provider, or None.

        With `may_be_silent`, ranks that are aborted on purpose need not name their library, but
        they must have reached MPI_Init.
        """
        findings = RankReports.parse(output).libraries
        for host, finding in findings:
            if finding != _EXPECTED_LIBRARY:
                return f"a rank on {host} used no shared libfabric, so it tested nothing of it"
        if len(findings) < self.ranks and not may_be_silent:
            return f"only {len(findings)} of {self.ranks} ranks showed which libfabric they used"
        if self.provider_line and not self.providers(output):
            return "it did not say which provider it used"
        if self.is_named_once and (jobs := len(self.providers(output))) > 1:
            return f"it ran as {jobs} separate jobs: the launcher does not suit this MPI"
        return None

    def verdict(self, output: str) -> CaseVerdict:
        """Judge the path of the data, in a test that has passed every other check."""
        reports = RankReports.parse(output)
        open_paths = [path for one in self.paths for path in one.open_paths(reports, output)]
        is_measurable = all(one.can_use_libfabric for one in self.paths)
        traffic = measured_traffic(reports, output, self.counters) if is_measurable else []
        has_a_peer = self.ranks > 1 or self.counters is not None  # a pair counts as one rank
        if has_a_peer and self.rule != "optional" and (bad := self._bypass(open_paths, traffic)):
            return bad
        who = f"{self.ranks} ranks on {plural(reports.host_count, 'host')}"
        through = "".join(f" through {name}" for name in self.providers(output)[:1])
        used = f"{who if self.ranks > 1 else 'it'} used {_EXPECTED_LIBRARY}{through}"
        return CaseVerdict(Outcome.PASSED, f"{used}; {self._proved(open_paths, traffic)}")

    def providers(self, output: str) -> list[str]:
        """Return the provider of each line that names one."""
        found = re.finditer(self.provider_line, output, re.MULTILINE) if self.provider_line else ()
        return [match[1] for match in found if match[1]]

    def _bypass(self, paths: Sequence[OpenPath], traffic: Sequence[Traffic]) -> CaseVerdict | None:
        """Return the verdict of a test whose data is known to have gone another way."""
        for bypass, outcome in [
            (Bypass.CERTAIN, Outcome.FAILED),
            (Bypass.UNAVOIDABLE, Outcome.SKIPPED),
        ]:
            if taken := [path.description for path in paths if path.bypass is bypass]:
                return CaseVerdict(outcome, f"the data bypassed libfabric: {taken[0]}. {_WAY_OUT}")
        if self.rule != "required":
            return None
        if idle := [one.description for one in traffic if not one.amount]:
            signs = "; ".join([*idle, *(path.description for path in paths)])
            return CaseVerdict(Outcome.FAILED, f"the data bypassed libfabric: {signs}")
        likely = [path.description for path in paths if path.bypass is Bypass.LIKELY]
        if likely and not any(one.counts_only_libfabric for one in traffic):
            doubt = f"nothing shows that the data went through libfabric: {likely[0]}"
            return CaseVerdict(Outcome.FAILED, f"{doubt}. {_WAY_OUT}")
        return None

    def _proved(self, paths: Sequence[OpenPath], traffic: Sequence[Traffic]) -> str:
        """Say how much was proved: traffic seen, other paths closed, or only loaded."""
        still_open = "; ".join(path.description for path in paths)
        seen = [one.description for one in traffic if one.counts_only_libfabric or not paths]
        is_closed = bool(self.paths) and not paths
        if seen and all(one.amount for one in traffic):
            closed = "; other paths closed" if is_closed else ""
            rest = f", but {still_open}" if paths else closed
            return f"traffic seen: {' and '.join(seen)}{rest}"
        idle = [f"no traffic seen: {one.description}" for one in traffic if not one.amount]
        if is_closed:
            return f"other paths closed; {idle[0] if idle else 'traffic not measured'}"
        return "; ".join([f"only loaded: {still_open or 'its other paths are unknown'}", *idle[:1]])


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
    passes_on_hosts: tuple[int, Sequence[str]] = (1, ())
    """More expressions that must match, if the ranks were on at least this many hosts."""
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
        proved = self._what_was_proved(output)
        skipped = [case for case in self._results(log) if case.outcome is Outcome.SKIPPED]
        if skipped and proved.outcome is Outcome.PASSED:
            count, first = plural(len(skipped), "result"), skipped[0]
            left_out = f"it skipped {count}, starting with {first.name} ({first.reason})"
            return CaseVerdict(Outcome.PASSED, f"{proved.reason}; {left_out}")
        return proved

    def measurements(self, log: Path) -> list[Measurement]:
        return measurements_of(self._results(log), "")

    def _what_was_proved(self, output: str) -> CaseVerdict:
        if not self.proof:
            return CaseVerdict(Outcome.PASSED, "which libfabric it used was not checked")
        if self.is_cut_short:
            return CaseVerdict(Outcome.PASSED, "it aborts on purpose, so its data was not followed")
        return self.proof.verdict(output)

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
        least, more = self.passes_on_hosts
        has_fewer_hosts = 0 < RankReports.parse(output).host_count < least
        for pattern in [*self.passes, *(() if has_fewer_hosts else more)]:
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
