"""Judges fi_ubertest by its totals: it exits 0 even when some of its tests had errors."""

import re
from pathlib import Path

from fabci.model.commands import Verdict
from fabci.model.results import Outcome
from fabci.model.text import excerpt

_TOTAL = re.compile(r"^(Success|ENODATA|ENOSYS|EIO|ERROR) *: (\d+)$", re.MULTILINE)


def review_ubertest(client_log: Path, verdict: Verdict) -> Verdict:
    totals = {name: int(count) for name, count in _TOTAL.findall(excerpt(client_log))}
    if "Success" not in totals:
        if verdict.outcome is Outcome.PASSED:
            return Verdict(Outcome.ERROR, "the client printed no totals")
        return verdict
    counts = ", ".join(f"{name} {count}" for name, count in totals.items() if count)
    broken = totals.get("ERROR", 0) + totals.get("EIO", 0)
    unsupported = totals.get("ENOSYS", 0) + totals.get("ENODATA", 0)
    # A configuration lists what the provider supports, so losing a part of it is a failure.
    if broken or (unsupported and totals["Success"]):
        return Verdict(Outcome.FAILED, f"not all of its tests succeeded: {counts}")
    if verdict.outcome is not Outcome.PASSED:
        return verdict
    if not totals["Success"]:
        return Verdict(Outcome.SKIPPED, "none of its tests ran")
    return Verdict(Outcome.PASSED, counts)
