"""Reports what fabci does not understand in a source tree that is newer than fabci."""

from collections.abc import Iterable, Mapping

from fabci.context.context import Context

NOT_UNDERSTOOD = "not_understood"
"""The property of a suite that lists these findings, one to a line."""


def say_not_understood(
    context: Context, findings: Iterable[str], properties: Mapping[str, str]
) -> dict[str, str]:
    """Warn of each finding that a suite's properties lack, and return them with the findings."""
    lines = properties.get(NOT_UNDERSTOOD, "").splitlines()
    for finding in findings:
        if finding not in lines:
            context.console.warn(finding)
            lines.append(finding)
    return {**properties, **({NOT_UNDERSTOOD: "\n".join(lines)} if lines else {})}
