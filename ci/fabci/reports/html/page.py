"""Assemble report.html from its template, styles, scripts and data.

The headline, with the verdict and the totals, is plain markup that shows without JavaScript.
"""

import base64
import hashlib
import re
import time
from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from fabci.model.results import Suite, Tally
from fabci.model.text import plural
from fabci.reports.counts import Counts, Role, count_by_role, describe
from fabci.reports.coverage import coverage_html
from fabci.reports.failures import Failure, cases_in, causes, group_failures
from fabci.reports.html.data import render_data
from fabci.reports.recent_runs import RecentRuns
from fabci.results.verdict import Status, Verdict

_ASSETS = Path(__file__).parent / "assets"
_STYLES = ("theme", "page", "cases", "charts")
_SCRIPTS = (
    "dom",
    "format",
    "report",
    "theme",
    "omissions",
    "matrix",
    "hosts",
    "search",
    "links",
    "case",
    "list",
    "scales",
    "timeline",
    "curves",
    "bars",
    "plots",
    "heat_map",
    "metric_changes",
    "history",
    "main",
)


def render_html(
    verdict: Verdict, ci_build: str = "", release: str = "", recent: RecentRuns | None = None
) -> Iterator[bytes]:
    """Yield report.html in chunks."""
    suites = verdict.suites
    failures = group_failures(suites)
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; style-src {_csp_hash(style)}; script-src {_csp_hash(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    fields = {"style": style, "script": script, "policy": policy}
    fields["coverage"] = coverage_html(suites)
    fields |= headline(verdict, failures, ci_build, release)
    before, after = _asset("page.html").split("{{data}}")
    yield _fill(before, fields)
    yield from render_data(suites, failures, recent or {})
    yield _fill(after, fields)


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _csp_hash(inline: str) -> str:
    """Return the Content-Security-Policy source that allows exactly this inline style or script."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


def _fill(template: str, fields: dict[str, str]) -> bytes:
    return re.sub(r"\{\{(\w+)\}\}", lambda name: fields[name[1]], template).encode(errors="replace")


_MOST_NAMED = 3
"""With more hosts, commits or builds than this, the headline counts them. Suites name their own."""


def headline(
    verdict: Verdict, failures: Sequence[Failure], ci_build: str, release: str = ""
) -> dict[str, str]:
    """Return the template's fields for the verdict, the totals and the facts about the run."""
    by_role = count_by_role(verdict.suites)
    tone, words, explanation = _verdict_text(verdict.status, by_role)
    if 0 < causes(failures) < cases_in(failures) == verdict.counts.bad:
        explanation += f" Grouped by cause, that is {plural(causes(failures), 'failure')}."
    facts = [escape(fact) for fact in (release, *_facts(verdict.suites, ci_build))]
    facts += map(_link, _values(verdict.suites, "ci_url")[:_MOST_NAMED])
    return {
        "tone": tone,
        "verdict": words,
        "explanation": explanation,
        "totals": "\n".join(_totals(by_role)),
        "facts": "\n".join(f"<li>{fact}</li>" for fact in facts if fact),
    }


def _verdict_text(status: Status, by_role: Counts) -> tuple[str, str, str]:
    """Return the verdict's CSS class, its heading, and a sentence that explains it."""
    bad = ", ".join(
        f"{one.bad:,} of {plural(one.total, role.value)}"
        for role, one in by_role.items()
        if one.bad
    )
    bad = " and ".join(bad.rsplit(", ", 1))
    if status is Status.INFRASTRUCTURE_ERROR:
        blame = "The machine is to blame, not the code under test."
        return "error", "Infrastructure error", f"{bad} went wrong. {blame}"
    if status is Status.FAILED:
        how = (
            "failed or could not be judged" if any(c.errors for c in by_role.values()) else "failed"
        )
        return "failed", "Failed", f"{bad} {how}."
    if status is Status.NO_TEST_PASSED:
        return "failed", "No test passed", "Nothing failed, but a run must pass at least one test."
    if status is Status.NOTHING_TO_RUN:
        return "skipped", "Nothing to run", "No test ran, which is allowed, as in an empty shard."
    role, counts = next(iter(by_role.items()))
    cases = plural(counts.total, role.value)
    rest = f"{counts.flaky:,} of them only after failing" if counts.flaky else "and none failed"
    return "passed", "Passed", f"{counts.passed:,} of {cases} passed, {rest}."


def _totals(by_role: Counts) -> list[str]:
    """Return the figures of the tests, or of what stands in for them, and a line on the rest."""
    (role, counts), *others = by_role.items() or [(Role.TEST, Tally())]
    known = plural(counts.known_failures, "known failure") if counts.known_failures else ""
    machine = f"{counts.infrastructure:,} from infrastructure" if counts.infrastructure else ""
    flaky = f"{counts.flaky:,} flaky" if counts.flaky else ""
    figures = (
        ("failed", "Failed", counts.failed),
        ("error", "Errors", counts.errors),
        ("passed", "Passed", counts.passed),
        ("skipped", "Skipped", counts.skipped),
    )
    remark = ", ".join(filter(None, (machine, flaky, known)))
    return [
        f"<h3>{role.value.capitalize()}s</h3>",
        "<dl>",
        *(
            f'<div class="{tone if count else "none"}"><dt>{label}</dt><dd>{count:,}</dd></div>'
            for tone, label, count in figures
        ),
        "</dl>",
        f'<p class="quiet">{remark}</p>' if remark else "",
        *(
            f'<p class="{"failed signed" if c.bad else "quiet"}">{describe(r, c)}</p>'
            for r, c in others
        ),
    ]


def _facts(suites: Sequence[Suite], ci_build: str) -> list[str]:
    used = (suite.properties.get("hosts") or suite.host for suite in suites)
    hosts = sorted({host for names in used for host in names.split(",") if host})
    started = min((suite.started for suite in suites if suite.started > 0), default=0)
    commits = _named([commit[:12] for commit in _values(suites, "commit")], "commit", "commit ")
    if "yes" in _values(suites, "uncommitted_changes"):
        commits = f"{commits} with uncommitted changes".lstrip()
    return [
        plural(len(suites), "suite"),
        _named(hosts, "host", ""),
        time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(started)) if started else "",
        commits,
        _named(_values(suites, "build_key"), "build", "build "),
        ci_build,
    ]


def _values(suites: Sequence[Suite], name: str) -> list[str]:
    return list(dict.fromkeys(filter(None, (suite.properties.get(name) for suite in suites))))


def _named(names: Sequence[str], noun: str, label: str) -> str:
    if len(names) > _MOST_NAMED:
        return plural(len(names), noun)
    return label + ", ".join(names) if names else ""


def _link(url: str) -> str:
    """Link only to a web page, because the address may come from a converted JUnit file."""
    is_a_page = url.startswith(("https://", "http://"))
    return f'<a href="{escape(url)}">CI build</a>' if is_a_page else escape(url)
