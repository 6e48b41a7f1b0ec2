"""Decides which cases need to run again, and merges the attempts at a case into one result."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from fabci.model.results import NEVER_STARTED, WHOLE_SUITE, Case, NotRunReason, Outcome, Suite

EARLIER_BUILD = "earlier_build"
"""The property that names the first build, on a suite that was run again with another."""
SOURCE_DIGEST = "source_digest"
"""The property that identifies the source, on a suite that tests no installation."""
_BUILD_PROPERTIES = ("prefix", "modified", SOURCE_DIGEST)
"""The properties that tell which build a suite tested."""
_WAS_SKIPPED = "(and was skipped when run again: "
_NO_EXCUSE = " (it passed when run again, which does not excuse {})"


def not_run(name: str, outcome: Outcome, why: NotRunReason, detail: str, when: float = 0) -> Case:
    """Return the case for a test that never started."""
    return Case(name, outcome, f"not run: {detail}", when, not_run=why)


def never_ran(case: Case) -> bool:
    return case.not_run in NEVER_STARTED


def skipped_by_fail_fast(case: Case) -> bool:
    """Return True if --fail-fast stopped the run before this case, which tells nothing about it."""
    return case.not_run is NotRunReason.FAIL_FAST


def is_suite_level(case: Case) -> bool:
    """Return True if the case is about its whole suite, such as a leak at exit, not one test."""
    return case.name.startswith(WHOLE_SUITE)


def really_failed(case: Case) -> bool:
    """Return True if the case ran to its end on a working machine, and did not pass."""
    return case.outcome.bad and not case.infrastructure and not case.not_run


def has_no_verdict(case: Case) -> bool:
    """Return True if the case never started, was cut short, or failed because of the machine."""
    return never_ran(case) or (case.outcome.bad and not really_failed(case))


def needs_rerun(case: Case) -> bool:
    """Return True if `rerun-failed` has to run the case."""
    return case.outcome.bad or never_ran(case)


def last_verdict_is_failure(case: Case) -> bool:
    """Return True if the latest attempt that has a verdict is a failure."""
    judged = (one for one in reversed([*case.earlier, case]) if not has_no_verdict(one))
    return really_failed(next(judged, case))


def tested_another_build(earlier: Suite, new: Suite) -> bool:
    keys = [key for key in _BUILD_PROPERTIES if key in new.properties] or ["commit"]
    known = {key: new.properties[key] for key in keys if key in new.properties}
    return any(earlier.properties.get(key, now) != now for key, now in known.items())


def build_id(suite: Suite) -> str:
    """Return the most specific property that identifies the build which the suite tested."""
    names = (suite.properties.get(key) for key in ("modified", "prefix", SOURCE_DIGEST, "commit"))
    return next(filter(None, names), "")


def kept_after_skip(old: Case, skip: Case) -> Case:
    """Return the earlier result of a test, with a note that its latest attempt was skipped."""
    before = old.reason.partition(_WAS_SKIPPED)[0].rstrip() or "passed earlier"
    return replace(old, reason=f"{before} {_WAS_SKIPPED}{skip.reason})")


def from_earlier_build(case: Case) -> Case:
    """Return a case that is kept after the build has changed. A plain pass then says so."""
    is_plain_pass = case.outcome is Outcome.PASSED and not case.reason
    return replace(case, reason="passed with an earlier build") if is_plain_pass else case


def merge_attempt(old: Case, new: Case, *, is_rebuilt: bool = False) -> Case:
    """Return the case that results from the attempt `new` after the attempt `old`.

    A pass after a failure is flaky, unless the build has changed. A skip leaves the failure in
    place, unless it is the skip of a known failure. Only another build clears a leak or a failed
    repetition.
    """
    if never_ran(new) and not never_ran(old):
        return old
    is_worth_keeping = not never_ran(old) and (old.outcome.bad or new.outcome.bad or old.flaky)
    earlier = [*old.earlier, *[replace(old, earlier=[], invocation=None)] * is_worth_keeping]
    case = replace(new, earlier=earlier)
    if (
        new.outcome.bad
        or (new.known_failure and new.outcome is Outcome.SKIPPED)
        or not (last_verdict_is_failure(old) or old.flaky)
    ):
        return case
    failure = next(filter(really_failed, reversed(earlier)))
    others = [one for one in earlier if one is not failure]
    if new.outcome is Outcome.SKIPPED:
        return replace(kept_after_skip(failure, new), earlier=others)
    if is_rebuilt:
        return replace(case, reason="passed with another build")
    if failure.leaked or failure.failed_repetitions:
        note = _NO_EXCUSE.format("a leak" if failure.leaked else "a failed repetition")
        reason = failure.reason.removesuffix(note) + note
        return replace(failure, reason=reason, earlier=others)
    before = failure.reason.partition("\n")[0]
    return replace(
        case, flaky=True, reason=f"flaky: passed on attempt {len(earlier) + 1}, after: {before}"
    )


class SuiteFailureCheck:
    """Decides whether a new run clears a suite-level failure, such as a leak at exit.

    Nobody knows which test caused such a failure. So it is cleared only if every suspect has a new
    result that is not a skip, some test has passed, and every case has a verdict.
    """

    def __init__(self, suspects: Iterable[str]) -> None:
        """`suspects` are the tests that passed in the run which had the failure."""
        self._suspects = set(suspects)
        self._has_passed = self._is_cut_short = False

    def add(self, case: Case) -> None:
        self._has_passed |= case.outcome is Outcome.PASSED
        self._is_cut_short |= has_no_verdict(case)
        if case.outcome is not Outcome.SKIPPED:
            self._suspects.discard(case.name)

    @property
    def is_cleared(self) -> bool:
        return self._has_passed and not (self._is_cut_short or self._suspects)


@dataclass(frozen=True)
class RetryPlan:
    """The suites of an earlier attempt, to which a task adds instead of starting them afresh."""

    suites: Mapping[str, Suite]
    wants: Callable[[str, Case], bool]
    """Takes a suite's name and a case, and tells whether to run it again. New tests always run."""


class AttemptMerger:
    """Holds a suite's cases, and merges a new attempt at a case with the earlier ones."""

    def __init__(
        self,
        earlier: Iterable[Case] = (),
        wants: Callable[[Case], bool] = needs_rerun,
        *,
        is_rebuilt: bool = False,
    ) -> None:
        self.is_rebuilt, cases = is_rebuilt, list(earlier)
        due = {case.name for case in cases if wants(case)}
        # A suite-level error, such as an interruption, is discarded. A suite-level failure, such
        # as a leak at exit, is cleared only if all the tests run again and it does not come back.
        whole = [case for case in cases if case.name in due and is_suite_level(case)]
        self._suite_failures = dict.fromkeys(
            case.name for case in whole if last_verdict_is_failure(case)
        )
        discarded = {case.name for case in whole} - self._suite_failures.keys()
        self.cases = [case for case in cases if case.name not in discarded]
        if is_rebuilt:
            self.cases = list(map(from_earlier_build, self.cases))
        self._suspects = [case.name for case in self.cases if case.outcome is Outcome.PASSED]
        self._indexes = {case.name: number for number, case in enumerate(self.cases)}
        self._final = set() if self._suite_failures else self._indexes.keys() - due
        self._final |= {case.name for case in self.cases if is_suite_level(case)} - due

    def wants(self, name: str) -> bool:
        """Return False for a test whose earlier result stands, so that it need not run."""
        return name not in self._final

    def expect_again(self, name: str) -> None:
        """Treat the next case of this name as another attempt at the last one."""
        self._final.discard(name)
        self._indexes[name] = max(n for n, case in enumerate(self.cases) if case.name == name)

    def forget(self, name: str) -> int | None:
        """Discard the result of a test whose command has changed, and return its case's index."""
        self._final.discard(name)
        if (index := self._indexes.get(name)) is not None:
            self.cases[index] = not_run(name, Outcome.ERROR, NotRunReason.CHANGED, "it has changed")
        return index

    def put(self, case: Case, judge: Callable[[Case], Case], *, is_rebuilt: bool) -> int | None:
        """Store a case and return its index, or None if the earlier result stands.

        `judge` may change the case before it is stored, as when the settings fail flaky tests.
        """
        self._suite_failures.pop(case.name, None)
        if (index := self._indexes.pop(case.name, None)) is None:
            self.cases.append(judge(case))
            return len(self.cases) - 1
        old = self.cases[index]
        if not self.wants(case.name) and (old.outcome.bad or not case.outcome.bad):
            return None
        self.cases[index] = judge(
            merge_attempt(old, case, is_rebuilt=is_rebuilt or self.is_rebuilt)
        )
        return index

    def cleared_suite_failures(self) -> list[Case]:
        """Return a pass for each suite-level failure that did not come back in this attempt.

        A test that no longer exists keeps its earlier pass here, so it does not block that.
        """
        if not self._suite_failures:
            return []
        check = SuiteFailureCheck(self._suspects)
        for case in self.cases:
            if case.name not in self._suite_failures:
                check.add(case)
        return [Case(name, Outcome.PASSED) for name in self._suite_failures if check.is_cleared]

    def not_found(self) -> list[str]:
        """Return the names of the failed tests that were to run again, and have not."""
        left = (self.cases[index] for name, index in self._indexes.items() if self.wants(name))
        return [case.name for case in left if case.outcome.bad and not is_suite_level(case)]
