"""The order in which a bisection tries commits. It knows nothing of builds or tests."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from fabci.analysis.revisions import CommitRange

RISK = 0.001
"""The chance of being wrong about a commit that is accepted."""
_SETTLED = 0.05
"""Down to this doubt, more runs of a commit that is built come before another build."""
_NOBODY = 0.05
Rates = Sequence[tuple[float, float, float]]
"""How often bad commits fail, how often good ones do, and the weight of that pair."""


@dataclass(frozen=True)
class NoiseModel:
    with_culprit: Rates
    without: Rates


def _pairs(bad: Mapping[float, float], good: Mapping[float, float]) -> Rates:
    return [(p, q, one * other) for p, one in bad.items() for q, other in good.items()]


_FAILING = {1: 50, 0.9: 8, 0.75: 8, 0.6: 7, 0.45: 7, 0.3: 7, 0.2: 6, 0.1: 4, 0.05: 3}
_FLAKING = {0: 85, 0.02: 4, 0.05: 4, 0.1: 3, 0.2: 2, 0.35: 1, 0.5: 1}
TEST_NOISE = NoiseModel(
    [pair for pair in _pairs(_FAILING, _FLAKING) if pair[0] >= 2 * pair[1]],
    [(rate, rate, 1) for rate in {*_FAILING, *_FLAKING}],
)
# A commit is past a threshold when most of its runs are.
_MOSTLY = {1: 30, 0.95: 25, 0.85: 20, 0.75: 15, 0.62: 10}
_SELDOM = {1 - rate: weight for rate, weight in _MOSTLY.items()}
MEASUREMENT_NOISE = NoiseModel(_pairs(_MOSTLY, _SELDOM), _pairs(_SELDOM, _SELDOM))


@dataclass
class RunCounts:
    failed: int = 0
    passed: int = 0

    @property
    def total(self) -> int:
        return self.failed + self.passed


class Candidates:
    """Sets of commits are bit masks, which keeps a range of thousands quick."""

    def __init__(self, span: CommitRange, noise: NoiseModel) -> None:
        self._span, self._noise = span, noise
        self._bit = {sha: 1 << index for index, sha in enumerate(span.parents)}
        self._ancestry: dict[str, int] = {}
        for sha, parents in span.parents.items():
            self._ancestry[sha] = self._bit[sha]
            for parent in parents:
                self._ancestry[sha] |= self._ancestry.get(parent, 0)
        self._open = self._ancestry[span.bad]
        self.runs: dict[str, RunCounts] = {}
        self.skipped: set[str] = set()
        self._groups: list[tuple[int, float]] = []
        """Suspects that no run tells apart, and the chance of each."""
        self.nobody = _NOBODY
        """The chance that bad is no worse than good."""
        self._weigh()

    def record(self, sha: str, *, failed: bool) -> None:
        runs = self.runs.setdefault(sha, RunCounts())
        runs.failed += failed
        runs.passed += not failed
        self._weigh()

    def count(self, sha: str) -> int:
        return self.runs[sha].total if sha in self.runs else 0

    def is_counted(self, sha: str) -> bool:
        return sha == self._span.good or bool(self._bit.get(sha, 0) & self._open)

    def badness(self, sha: str) -> float:
        """The chance that a commit is the culprit or comes after it."""
        return self._chance(self._ancestry.get(sha, 0))

    def choose(self, most_runs: int) -> str | None:
        """None when no commit that can still be tried is in doubt."""

        def doubt(sha: str) -> float:
            return min(chances[sha], 1 - chances[sha])

        def promise(sha: str) -> tuple[float, float]:
            """The neighbours of a commit that does not build often do not either."""
            distance = min((abs(chances[sha] - chances[one]) for one in avoided), default=1)
            return min(doubt(sha), distance), doubt(sha)

        chances = {sha: self.badness(sha) for sha in self._members(self._open)}
        avoided = self.skipped & chances.keys()
        left = [sha for sha in chances if doubt(sha) > RISK and sha not in avoided]
        built = max((s for s in left if 0 < self.count(s) < most_runs), key=doubt, default=None)
        new = max((sha for sha in left if not self.count(sha)), key=promise, default=None)
        if built and new and doubt(built) < _SETTLED and doubt(new) > 4 * doubt(built):
            return new
        return built or new

    def remaining(self) -> dict[str, float]:
        """The fewest suspects that leave only a small chance to the rest, the oldest first."""
        likely, left = 0, 1.0
        for group, each in sorted(self._groups, key=lambda one: -one[1]):
            if left > 10 * RISK:
                likely, left = likely | group, left - each * group.bit_count()
        return {sha: self._chance(self._bit[sha]) for sha in self._members(likely)}

    def seems_bad(self, sha: str) -> float:
        """For a commit from before the range: the chance that its runs are like a bad one's."""
        culprit = self._bit[max((found := self.remaining()), key=found.__getitem__)]
        bad = {one for one in self._counted() if self._ancestry.get(one, 0) & culprit}
        rates, counted = self._noise.with_culprit, {*self._counted(), sha}
        fits = [self._fit(rates, chosen, counted) for chosen in (bad | {sha}, bad)]
        return math.exp(fits[0] - _log_sum(fits))

    def drop_branch(self, root: str) -> None:
        """Leave out what grew from `root` without having the good commit."""
        first = sum(
            self._bit[sha] for sha, parents in self._span.parents.items() if root in parents
        )
        for sha in self._members(self._open):
            if self._ancestry[sha] & first and sha not in self._span.after_good:
                self._open &= ~self._bit[sha]
        self._weigh()

    def _members(self, group: int) -> list[str]:
        return [sha for sha, bit in self._bit.items() if bit & group]

    def _chance(self, among: int) -> float:
        return sum(each * (group & among).bit_count() for group, each in self._groups)

    def _counted(self) -> list[str]:
        return list(filter(self.is_counted, self.runs))

    def _weigh(self) -> None:
        counted, groups = self._counted(), [self._open]
        for ancestry in (self._ancestry.get(sha, 0) for sha in counted):
            groups = [part for g in groups for part in (g & ancestry, g & ~ancestry) if part]
        fits = []
        for group in groups:
            bad = {sha for sha in counted if self._ancestry.get(sha, 0) & group}
            fits.append(self._fit(self._noise.with_culprit, bad, counted))
        total = _log_sum([f + math.log(g.bit_count()) for f, g in zip(fits, groups, strict=True)])
        self._groups = [(g, math.exp(f - total)) for f, g in zip(fits, groups, strict=True)]
        somebody = math.log((1 - _NOBODY) / self._open.bit_count()) + total
        nobody = math.log(_NOBODY) + self._fit(self._noise.without, {self._span.bad}, counted)
        self.nobody = math.exp(nobody - _log_sum([nobody, somebody]))

    def _fit(self, rates: Rates, bad: set[str], counted: Iterable[str]) -> float:
        """The logarithm of the chance of these commits' runs, if just those in `bad` are bad."""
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
    top = max(terms)
    return top + math.log(sum(math.exp(term - top) for term in terms))


_TO_FAIL = 20
"""Runs in which the bad commit has to fail at least once."""
_MOST_RUNS = 100
_TO_BEGIN = 0.02
"""The chance that no commit is to blame, below which the builds of a search are worth it."""


class Untestable(Exception):
    """A commit does not get as far as a verdict."""


class NoDifference(Exception):
    """The bad commit is no worse than the good one."""


@dataclass
class BisectSearch:
    span: CommitRange
    noise: NoiseModel
    fails: Callable[[str], bool]
    """Makes one run at a commit. Raises Untestable, but not for the ends of the range."""
    repeat: int = 1
    """The fewest runs at each commit."""
    runs_good: bool = True
    """False where every run is measured against one of the good commit."""
    dropped: list[str] = field(default_factory=list)
    """Commits from before the range where the test does not pass, or cannot run."""

    def __post_init__(self) -> None:
        self.candidates = Candidates(self.span, self.noise)
        self._most = max(_MOST_RUNS, self.repeat)
        self._last_failed = False

    def run(self) -> dict[str, float]:
        """The first bad commit, or the candidates for it, each with its chance."""
        if self.runs_good and self.candidates.count(self.span.good) < self.repeat:
            self._try(self.span.good)
        while True:
            if self.candidates.nobody > _TO_BEGIN or not self.candidates.count(self.span.bad):
                self._compare_ends()
            elif sha := self.candidates.choose(self._most):
                self._try(sha)
            elif self._drop_a_branch():
                continue
            elif (
                self.candidates.nobody > RISK and self.candidates.count(self.span.bad) < self._most
            ):
                self._compare_ends()
            elif self.runs_good and self._last_failed:
                self._check_machine()
            else:
                return self.candidates.remaining()

    def _compare_ends(self) -> None:
        candidates, good, bad = self.candidates, self.span.good, self.span.bad
        count = candidates.count(bad)
        never_failed = count >= max(_TO_FAIL, self.repeat) and not candidates.runs[bad].failed
        if never_failed or count >= self._most or candidates.nobody > 1 - 10 * RISK:
            raise NoDifference
        # Until bad has failed, there is nothing to compare.
        compares = self.runs_good and count and candidates.runs[bad].failed
        self._try(good if compares and candidates.count(good) < count else bad)

    def _check_machine(self) -> None:
        """A run can leave the machine so that all later ones fail, at any commit."""
        if self.candidates.count(self.span.good) > self._most:
            raise NoDifference
        self._try(self.span.good)

    def _try(self, sha: str) -> None:
        try:
            for _ in range(max(1, self.repeat - self.candidates.count(sha))):
                self._last_failed = self.fails(sha)
                self.candidates.record(sha, failed=self._last_failed)
        except Untestable:
            self.candidates.skipped.add(sha)

    def _drop_a_branch(self) -> bool:
        """Commits before the good one count as good, but may lack the test or a fix for it."""
        span, candidates = self.span, self.candidates
        for sha in (sha for sha in candidates.remaining() if sha not in span.after_good):
            roots = (one for one in span.parents[sha] if one not in span.parents)
            for root in (root for root in roots if not self._passes(root)):
                candidates.drop_branch(root)
                self.dropped.append(root)
                return True
        return False

    def _passes(self, root: str) -> bool:
        candidates = self.candidates
        while root not in candidates.skipped and candidates.count(root) < self._most:
            if candidates.count(root) and not RISK < (bad := candidates.seems_bad(root)) < 1 - RISK:
                return bad < RISK
            self._try(root)
        return False
