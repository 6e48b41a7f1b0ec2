"""The public names for plug-ins. Everything else in `fabci` may change without notice."""

from fabci.logs.api import Case, Measurement, Outcome, log_format

__all__ = ["Case", "Measurement", "Outcome", "log_format"]
