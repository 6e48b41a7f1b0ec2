"""The public names for plug-ins. Everything else in `fabci` may change without notice."""

import fabci.config.plugins  # noqa: F401 (it checks each table of options as it is declared)
from fabci.logs.api import Case, Measurement, Outcome, log_format
from fabci.pipelines.schedulers.api import (
    JobHandle,
    JobState,
    JobStatus,
    Scheduler,
    SchedulerError,
    SchedulerUnavailable,
    Submission,
    scheduler,
)
from fabci.runtime.task_result import TaskResult
from fabci.suites.api import (
    CLIENT,
    MESSAGE_SIZE,
    PORT,
    SERVER,
    Command,
    Metric,
    Pair,
    Program,
    Skip,
    SuiteContext,
    suite,
)

__all__ = [
    "CLIENT",
    "MESSAGE_SIZE",
    "PORT",
    "SERVER",
    "Case",
    "Command",
    "JobHandle",
    "JobState",
    "JobStatus",
    "Measurement",
    "Metric",
    "Outcome",
    "Pair",
    "Program",
    "Scheduler",
    "SchedulerError",
    "SchedulerUnavailable",
    "Skip",
    "Submission",
    "SuiteContext",
    "TaskResult",
    "log_format",
    "scheduler",
    "suite",
]
