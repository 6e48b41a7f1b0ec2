"""The public names for plug-ins. Everything else in `fabci` may change without notice."""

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

__all__ = [
    "Case",
    "JobHandle",
    "JobState",
    "JobStatus",
    "Measurement",
    "Outcome",
    "Scheduler",
    "SchedulerError",
    "SchedulerUnavailable",
    "Submission",
    "log_format",
    "scheduler",
]
