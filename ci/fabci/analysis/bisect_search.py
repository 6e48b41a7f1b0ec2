"""A bisection that tolerates flaky tests and noisy measurements. It runs no build or test itself.

The search is Bayesian. Each commit is a hypothesis: it and its descendants fail at one rate, and
all other commits at a lower one. Neither rate is known, so the likelihood is averaged over a table
of rates. One more hypothesis says that no commit is to blame.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fabci.analysis.revisions import CommitRange

RISK = 0.001
"""The accepted chance of being wrong about whether a commit is good or bad."""
_SMALL_DOUBT = 0.05
"""A built commit whose verdict is more uncertain than this is rerun before another is built."""
_PRIOR_OF_NO_CULPRIT = 0.05
Rates = Sequence[tuple[float, float, float]]
"""Rows of the failure rate of bad commits, that of good commits, and the row's prior weight."""


@dataclass(frozen=True)
class NoiseModel:
    """The failure rates to expect if some commit is to blame, and if none is."""

    with_culprit: Rates
    without_culprit: Rates


def _rate_pairs(bad: Mapping[float, float], good: Mapping[float, float]) -> Rates:
    return [(p, q, one * other) for p, one in bad.items() for q, other in good.items()]


_BAD_FAILURE_RATES = {1: 50, 0.9: 8, 0.75: 8, 0.6: 7, 0.45: 7, 0.3: 7, 0.2: 6, 0.1: 4, 0.05: 3}
_GOOD_FAILURE_RATES = {0: 85, 0.02: 4, 0.05: 4, 0.1: 3, 0.2: 2, 0.35: 1, 0.5: 1}
TEST_NOISE = NoiseModel(
    [
        pair
        for pair in _rate_pairs(_BAD_FAILURE_RATES, _GOOD_FAILURE_RATES)
        if pair[0] >= 2 * pair[1]
    ],
    [(rate, rate, 1) for rate in {*_BAD_FAILURE_RATES, *_GOOD_FAILURE_RATES}],
)
# A commit counts as worse than a threshold when most of its runs are.
_BAD_EXCEEDING_RATES = {1: 30, 0.95: 25, 0.85: 20, 0.75: 15, 0.62: 10}
_GOOD_EXCEEDING_RATES = {1 - rate: weight for rate, weight in _BAD_EXCEEDING_RATES.items()}
MEASUREMENT_NOISE = NoiseModel(
    _rate_pairs(_BAD_EXCEEDING_RATES, _GOOD_EXCEEDING_RATES),
    _rate_pairs(_GOOD_EXCEEDING_RATES, _GOOD_EXCEEDING_RATES),
)


@dataclass
class RunCounts:
    """How many runs failed and passed, at one commit or at several."""

    failed: int = 0
    passed: int = 0

    @property
    def total(self) -> int:
        return self.failed + self.passed


class CulpritProbabilities:
    """The chance of each commit that it is the first bad one, given the runs so far.

    Sets of commits are bit masks, which keeps a range of thousands of commits fast.
    """

    def __init__(self, span: CommitRange, noise: NoiseModel) -> None:
        self._span, self._noise = span, noise
        self._bit = {sha: 1 << index for index, sha in enumerate(span.parents)}
        self._ancestry: dict[str, int] = {}
        for sha, parents in span.parents.items():
            self._ancestry[sha] = self._bit[sha]
            for parent in parents:
                self._ancestry[sha] |= self._ancestry.get(parent, 0)
        self._in_search = self._ancestry[span.bad]
        self.runs: dict[str, RunCounts] = {}
        self.skipped: set[str] = set()
        self._groups: list[tuple[int, float]] = []
        """Sets of commits that the runs cannot tell apart, with the chance of each member."""
        self.chance_of_no_culprit = _PRIOR_OF_NO_CULPRIT
        """The chance that the bad commit is no worse than the good one."""
        self._update_chances()

    def record(self, sha: str, *, failed: bool) -> None:
        runs = self.runs.setdefault(sha, RunCounts())
        runs.failed += failed
        runs.passed += not failed
        self._update_chances()

    def count(self, sha: str) -> int:
        return self.runs[sha].total if sha in self.runs else 0

    def is_counted(self, sha: str) -> bool:
        """Return whether a commit's runs count as evidence: it is in the search, or is `good`."""
        return sha == self._span.good or bool(self._bit.get(sha, 0) & self._in_search)

    def chance_of_bad(self, sha: str) -> float:
        """Return the chance that a commit is the culprit or descends from it."""
        return self._chance(self._ancestry.get(sha, 0))

    def choose(self, most_runs: int) -> str | None:
        """Return the commit to run next, or None if no commit that can still be run is in doubt."""

        def uncertainty(sha: str) -> float:
            return min(chances[sha], 1 - chances[sha])

        def preference(sha: str) -> tuple[float, float]:
            """Prefer commits far from skipped ones, whose neighbours often do not build either."""
            distance = min((abs(chances[sha] - chances[one]) for one in avoided), default=1)
            return min(uncertainty(sha), distance), uncertainty(sha)

        chances = {sha: self.chance_of_bad(sha) for sha in self._members(self._in_search)}
        avoided = self.skipped & chances.keys()
        left = [sha for sha in chances if uncertainty(sha) > RISK and sha not in avoided]
        built = max(
            (s for s in left if 0 < self.count(s) < most_runs), key=uncertainty, default=None
        )
        new = max((sha for sha in left if not self.count(sha)), key=preference, default=None)
        if (
            built
            and new
            and uncertainty(built) < _SMALL_DOUBT
            and uncertainty(new) > 4 * uncertainty(built)
        ):
            return new
        return built or new

    def remaining(self) -> dict[str, float]:
        """Return the fewest commits that almost surely include the culprit, oldest first."""
        likely, left = 0, 1.0
        for group, each in sorted(self._groups, key=lambda one: -one[1]):
            if left > 10 * RISK:
                likely, left = likely | group, left - each * group.bit_count()
        return {sha: self._chance(self._bit[sha]) for sha in self._members(likely)}

    def chance_root_is_bad(self, sha: str) -> float:
        """Return the chance that a commit from before the range behaves like a bad one."""
        culprit = self._bit[max((found := self.remaining()), key=found.__getitem__)]
        bad = {one for one in self._counted() if self._ancestry.get(one, 0) & culprit}
        rates, counted = self._noise.with_culprit, {*self._counted(), sha}
        likelihoods = [
            self._log_likelihood(rates, chosen, counted) for chosen in (bad | {sha}, bad)
        ]
        return math.exp(likelihoods[0] - _log_sum(likelihoods))

    def drop_branch(self, root: str) -> None:
        """Stop searching the commits that descend from `root` but not from the good commit."""
        first = sum(
            self._bit[sha] for sha, parents in self._span.parents.items() if root in parents
        )
        for sha in self._members(self._in_search):
            if self._ancestry[sha] & first and sha not in self._span.after_good:
                self._in_search &= ~self._bit[sha]
        self._update_chances()

    def _members(self, group: int) -> list[str]:
        return [sha for sha, bit in self._bit.items() if bit & group]

    def _chance(self, among: int) -> float:
        return sum(each * (group & among).bit_count() for group, each in self._groups)

    def _counted(self) -> list[str]:
        return list(filter(self.is_counted, self.runs))

    def _update_chances(self) -> None:
        counted, groups = self._counted(), [self._in_search]
        for ancestry in (self._ancestry.get(sha, 0) for sha in counted):
            groups = [part for g in groups for part in (g & ancestry, g & ~ancestry) if part]
        likelihoods = []
        for group in groups:
            bad = {sha for sha in counted if self._ancestry.get(sha, 0) & group}
            likelihoods.append(self._log_likelihood(self._noise.with_culprit, bad, counted))
        total = _log_sum(
            [f + math.log(g.bit_count()) for f, g in zip(likelihoods, groups, strict=True)]
        )
        self._groups = [(g, math.exp(f - total)) for f, g in zip(likelihoods, groups, strict=True)]
        log_culprit = math.log((1 - _PRIOR_OF_NO_CULPRIT) / self._in_search.bit_count()) + total
        log_no_culprit = math.log(_PRIOR_OF_NO_CULPRIT) + self._log_likelihood(
            self._noise.without_culprit, {self._span.bad}, counted
        )
        self.chance_of_no_culprit = math.exp(
            log_no_culprit - _log_sum([log_no_culprit, log_culprit])
        )

    def _log_likelihood(self, rates: Rates, bad: set[str], counted: Iterable[str]) -> float:
        """Return the log of the chance of the `counted` commits' runs, if just `bad` are bad."""
        of_bad, of_good = RunCounts(), RunCounts()
        for sha in counted:
            side = of_bad if sha in bad else of_good
            side.failed += self.runs[sha].failed
            side.passed += self.runs[sha].passed
        terms = [
            math.log(w) + _log_chance(of_bad, p) + _log_chance(of_good, q) for p, q, w in rates
        ]
        return _log_sum(terms) - math.log(sum(weight for _, _, weight in rates))


def _log_chance(runs: RunCounts, rate: float) -> float:
    rate = min(max(rate, 1e-9), 1 - 1e-9)
    return runs.failed * math.log(rate) + runs.passed * math.log1p(-rate)


def _log_sum(terms: Sequence[float]) -> float:
    """Return the log of the sum of numbers that are given as logs, without underflow."""
    top = max(terms)
    return top + math.log(sum(math.exp(term - top) for term in terms))


_RUNS_TO_SEE_FAILURE = 20
"""The search gives up if the bad commit does not fail once in this many runs."""
_MOST_RUNS = 100
_NO_CULPRIT_LIMIT = 0.02
"""Commits inside the range are built only once the chance of no culprit is below this."""


class Untestable(Exception):
    """A commit cannot be judged, for example because it does not build."""


class NoDifference(Exception):
    """The bad commit is no worse than the good one."""


@dataclass
class BisectSearch:
    """Runs commits, in the most informative order, until the first bad one is known."""

    span: CommitRange
    noise: NoiseModel
    fails: Callable[[str], bool]
    """Runs one commit once. It may raise Untestable, except for the ends of the range."""
    repeat: int = 1
    """The fewest runs at each commit."""
    reruns_good: bool = True
    """False if `fails` already compares each run with a run of the good commit."""
    dropped: list[str] = field(default_factory=list)
    """Fork points before the range at which the test does not pass, or cannot run."""

    def __post_init__(self) -> None:
        self.probabilities = CulpritProbabilities(self.span, self.noise)
        self._most_runs = max(_MOST_RUNS, self.repeat)
        self._last_failed = False

    def run(self) -> dict[str, float]:
        """Return the first bad commit, or the candidates for it, each with its chance."""
        if self.reruns_good and self.probabilities.count(self.span.good) < self.repeat:
            self._try(self.span.good)
        while True:
            if (
                self.probabilities.chance_of_no_culprit > _NO_CULPRIT_LIMIT
                or not self.probabilities.count(self.span.bad)
            ):
                self._compare_ends()
            elif sha := self.probabilities.choose(self._most_runs):
                self._try(sha)
            elif self._drop_a_branch():
                continue
            elif (
                self.probabilities.chance_of_no_culprit > RISK
                and self.probabilities.count(self.span.bad) < self._most_runs
            ):
                self._compare_ends()
            elif self.reruns_good and self._last_failed:
                self._check_machine()
            else:
                return self.probabilities.remaining()

    def _compare_ends(self) -> None:
        """Run one end of the range, to establish that the bad end really is worse."""
        probabilities, good, bad = self.probabilities, self.span.good, self.span.bad
        count = probabilities.count(bad)
        never_failed = (
            count >= max(_RUNS_TO_SEE_FAILURE, self.repeat) and not probabilities.runs[bad].failed
        )
        if (
            never_failed
            or count >= self._most_runs
            or probabilities.chance_of_no_culprit > 1 - 10 * RISK
        ):
            raise NoDifference
        # Until bad has failed, there is nothing to compare.
        compares = self.reruns_good and count and probabilities.runs[bad].failed
        self._try(good if compares and probabilities.count(good) < count else bad)

    def _check_machine(self) -> None:
        """Rerun the good commit, since a run can break the machine so that all later runs fail."""
        if self.probabilities.count(self.span.good) > self._most_runs:
            raise NoDifference
        self._try(self.span.good)

    def _try(self, sha: str) -> None:
        try:
            for _ in range(max(1, self.repeat - self.probabilities.count(sha))):
                self._last_failed = self.fails(sha)
                self.probabilities.record(sha, failed=self._last_failed)
        except Untestable:
            self.probabilities.skipped.add(sha)

    def _drop_a_branch(self) -> bool:
        """Drop a candidate's branch if the test does not pass at its fork point. Return if one was.

        Commits before the good one are assumed to be good, but they may lack the test, or a fix
        that it needs.
        """
        span, probabilities = self.span, self.probabilities
        for sha in (sha for sha in probabilities.remaining() if sha not in span.after_good):
            roots = (one for one in span.parents[sha] if one not in span.parents)
            for root in (root for root in roots if not self._passes(root)):
                probabilities.drop_branch(root)
                self.dropped.append(root)
                return True
        return False

    def _passes(self, root: str) -> bool:
        probabilities = self.probabilities
        while root not in probabilities.skipped and probabilities.count(root) < self._most_runs:
            if (
                probabilities.count(root)
                and not RISK < (bad := probabilities.chance_root_is_bad(root)) < 1 - RISK
            ):
                return bad < RISK
            self._try(root)
        return False
