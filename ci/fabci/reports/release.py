"""Whether a report is that of a release, as an earlier step noted in it."""

from fabci.model.results import Report

RELEASE = "release"
"""The key in a report's state."""


def noted_version(report: Report) -> str:
    return str(report.state.get(RELEASE, {}).get("version", ""))


def release_title(report: Report) -> str:
    """Such as `Release 2.1.0`. Empty unless the report is that of a release."""
    return (
        title_for(noted_version(report)) if report.state.get(RELEASE, {}).get("is_release") else ""
    )


def title_for(version: str) -> str:
    return f"Release {version}".strip()
