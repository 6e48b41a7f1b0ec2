"""`ab` and `bisect`."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fabci.runtime.definition import Flag, Trait
from fabci.tasks.builds import BUILD_FLAGS
from fabci.tasks.definition import fabci_task
from fabci.tasks.flags import DRY_RUN, HOST_FLAGS, OUT, TAP, table_flag

if TYPE_CHECKING:
    from fabci.analysis.metrics import MetricFilter
    from fabci.runtime.call import Call

_SHARED_FLAGS = (
    Flag(
        "task",
        "The task to run at each commit, with its flags. Default: run-fabtests. "
        "{prefix} and {tree} become the commit's installation and build tree.",
    ),
    Flag("measurement", "Take only this measurement, such as latency. Every test has a duration."),
    Flag("size", "Take only this message size, such as 64 or 4k."),
    Flag("source", "Git repository or its URL. Default: this checkout.", "source"),
    *(flag for flag in BUILD_FLAGS if flag.name not in ("source", "ref", "sha256")),
    *(*HOST_FLAGS, TAP, OUT, DRY_RUN),
)


@fabci_task(
    Flag("good", "A ref at which the test passes."),
    Flag("bad", "A later ref at which it does not."),
    Flag("test", "The test's name, as the report has it."),
    Flag("repeat", "Run the test at least this often at each commit. Default: as often as needed."),
    Flag("first_parent", "Take each merge as one commit.", kind=bool),
    Flag("threshold", "Bad means worse than good by more than this, such as 10%."),
    *_SHARED_FLAGS,
    traits=Trait.ON_HOSTS,
)
def bisect(call: Call) -> None:
    """Find the commit that broke a test or slowed it down. The last line printed is its hash."""
    from fabci.analysis import bisection
    from fabci.model import values
    from fabci.model.errors import UsageError
    from fabci.tasks.trial_tasks import prepare

    request = bisection.BisectRequest(
        good=call.value("good", str),
        bad=call.value("bad", str),
        test=call.flags.get("test"),
        repeat=call.value("repeat", values.positive_number, "1"),
        first_parent=bool(call.flags.get("first_parent")),
        threshold=min(call.values("threshold", _threshold), default=None),
        metric_filter=_metric_filter(call),
    )
    if request.threshold is None and call.flags.keys() & {"measurement", "size"}:
        raise UsageError("--measurement and --size need --threshold")
    repository, task = prepare(call)
    if task.has_many_tests and not request.test:
        raise UsageError("--test is required")
    call.answer = bisection.bisect(call.context, repository, task, request)


@fabci_task(
    Flag("base", "The ref to compare with."),
    Flag("head", "The ref to judge. Default: the working tree as it is."),
    Flag("test", "Take only the test of this name. Default: all that measure something."),
    Flag("filter", "Take only the tests whose name matches this regular expression."),
    Flag("rounds", "Runs of each test on each side. Default: 10."),
    table_flag("performance", "tolerance", "The smallest change that counts. Default: 5%."),
    table_flag("performance", "confidence", "For all measurements together. Default: 95%."),
    *_SHARED_FLAGS,
    traits=Trait.ON_HOSTS,
)
def ab(call: Call) -> None:
    """Build two refs, run their benchmarks in turn, and fail if the head is slower."""
    from fabci.analysis.ab import AbRequest, compare
    from fabci.model import values
    from fabci.model.errors import UsageError
    from fabci.tasks.trial_tasks import prepare

    request = AbRequest(
        base=call.value("base", str),
        head=call.flags.get("head"),
        test=call.flags.get("test"),
        filter=next(iter(call.values("filter", values.regex)), None),
        rounds=call.value("rounds", values.positive_number, "10"),
        metric_filter=_metric_filter(call),
    )
    if request.test and request.filter:
        raise UsageError("--test and --filter do not go together")
    if not request.head and call.context.settings.source and (ref := call.context.settings.ref):
        raise UsageError(f"--head is required: the settings build {ref}, not the working tree")
    compare(call.context, *prepare(call, one_at_a_time=True), request)


def _metric_filter(call: Call) -> MetricFilter:
    from fabci.analysis.metrics import MetricFilter
    from fabci.model import values

    return MetricFilter(
        call.flags.get("measurement"), min(call.values("size", values.size), default=None)
    )


def _threshold(text: str) -> float:
    from fabci.model import values

    share = values.decimal(text)
    if not 0 < share < (1e6 if "%" in text else 1):
        raise ValueError(f'"{text}" is not a positive share such as 10% or 0.1')
    return share


TASKS = (ab, bisect)
