"""Puts the skeleton, the styles, the scripts and the data together."""

import base64
import hashlib
import re
from collections.abc import Iterator
from pathlib import Path

from fabci.model.results import tally
from fabci.reports.html.data import render_data
from fabci.reports.html.headline import headline
from fabci.results.verdict import Verdict

_ASSETS = Path(__file__).parent / "assets"
_STYLES = ("theme", "page", "cases", "charts")
_SCRIPTS = (
    "dom",
    "format",
    "report",
    "theme",
    "omissions",
    "matrix",
    "search",
    "case",
    "list",
    "scales",
    "timeline",
    "curves",
    "bars",
    "plots",
    "shifts",
    "main",
)


def render_html(verdict: Verdict, ci_build: str = "", release: str = "") -> Iterator[bytes]:
    """The chunks of report.html."""
    suites = verdict.suites
    tallies = [tally(suite.cases) for suite in suites]
    style = "\n".join(_asset(f"{name}.css") for name in _STYLES)
    script = "\n".join(['"use strict";', *(_asset(f"{name}.js") for name in _SCRIPTS)])
    policy = (
        f"default-src 'none'; style-src {_source(style)}; script-src {_source(script)}; "
        "img-src data:; base-uri 'none'; form-action 'none'"
    )
    fields = {"style": style, "script": script, "policy": policy}
    fields |= headline(verdict, tallies, ci_build, release)
    before, after = _asset("page.html").split("{{data}}")
    yield _fill(before, fields)
    yield from render_data(suites, tallies)
    yield _fill(after, fields)


def _asset(name: str) -> str:
    return (_ASSETS / name).read_text(encoding="utf-8")


def _source(inline: str) -> str:
    """What lets exactly this style or script through the Content-Security-Policy."""
    return f"'sha256-{base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()}'"


def _fill(template: str, fields: dict[str, str]) -> bytes:
    return re.sub(r"\{\{(\w+)\}\}", lambda name: fields[name[1]], template).encode(errors="replace")
