"""Reads the verdict from each of a report's forms, as the program that consumes that form would."""

import re
from xml.etree import ElementTree


def greens(ws, out="fabci-out", **options):
    """By form, whether it says that the report passed. An absent file says nothing."""
    directory, said = ws.path / out, {}
    if (path := directory / "junit.xml").exists():
        root = ElementTree.parse(path).getroot()
        said["junit"] = root.get("failures") == root.get("errors") == "0"
    if (path := directory / "report.html").exists():
        said["html"] = bool(
            re.search(r'id="verdict" class="signed (passed|skip)', path.read_text())
        )
    if (path := directory / "summary.md").exists():
        said["markdown"] = path.read_text().startswith(("## PASSED", "## NOTHING TO RUN"))
    if (directory / "results.json").exists():
        said["json"] = ws.report(out)["verdict"] in ("passed", "nothing-to-run")
    done = ws.run("exit-status", "--out", out, code=None, **options)
    said["exit-status"] = done.returncode == 0
    said["last line"] = done.stdout.splitlines()[-1].startswith(("PASSED", "NOTHING TO RUN"))
    return said


def is_green(ws, out="fabci-out", **options):
    """The verdict, on which all forms have to agree."""
    said = greens(ws, out, **options)
    assert len(set(said.values())) == 1, said
    return said["exit-status"]
