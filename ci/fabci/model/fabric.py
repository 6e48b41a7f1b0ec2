"""How `check-fabric` stores a link as a case, so that reports can draw its heat map."""

FORWARD, REVERSE, LATENCY = "bandwidth forward", "bandwidth reverse", "latency"
"""The names of a link's measurements. Forward is from the first host in its name to the second."""
BANDWIDTH_UNIT = "MB/s"
MEDIAN = "median_bandwidth"
"""The suite's property that marks it as a check of the fabric. It is 0 if no link works."""
SLOW_BELOW = "slow_below"
"""The suite's property that holds the bandwidth below which a link is slow."""

_BETWEEN = " <-> "


def link_name(first: str, second: str) -> str:
    return f"{first}{_BETWEEN}{second}"


def hosts_of(case_name: str) -> list[str]:
    """Return the two hosts of a link's case, or the one host of a host's case."""
    return case_name.split(_BETWEEN)


def format_bandwidth(value: float) -> str:
    return f"{value:.0f}" if value >= 100 else f"{value:.3g}"
