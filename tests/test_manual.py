"""The manual agrees with the code, and with itself."""

import os
import re
import subprocess
import sys
from urllib.parse import unquote, urlsplit

import msgspec
import pytest

from fabci import api
from fabci.config.loading import load_settings
from fabci.config.plugins import setting_types
from fabci.model import results
from tests.manual import settings
from tests.manual.commands import commands, words
from tests.manual.pages import (
    DOCS,
    PAGES,
    README,
    ROOT,
    anchor,
    anchors,
    blocks,
    code_spans,
    links,
    tables,
)
from tests.manual.references import GENERATED
from tests.manual.tasks import TASKS, help_of

EACH_PAGE = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
MOVING = tables((DOCS / "migration.md").read_text())
_CALL = re.compile(r"""(?:^|\$\(|[|;&] )(?:\w+=\S+ )*(?:fabci|inv) (?!-)""")


def column(name):
    return [row for table in MOVING for row in table if name in row]


def mistakes(call):
    """In a chain of tasks and their flags."""
    task, values, positional = None, 0, 0
    for word in call:
        flags = task.flags.values() if task else ()
        named = {name: flag for flag in flags for name in (flag.option, f"-{flag.short}")}
        if values:
            values -= 1
        elif flag := named.get(word.partition("=")[0]):
            values = flag.kind is not bool and "=" not in word
        elif word == "--help":
            continue
        elif positional and not word.startswith("--"):
            positional -= 1
        elif task := TASKS.get(word):
            positional = sum(flag.positional for flag in task.flags.values())
        else:
            return [word]
    return []


def calls(line):
    """The words after `fabci` or `inv`, up to where the shell takes over again."""
    for found in _CALL.finditer(line):
        rest = line[found.end() :]
        own = words(rest.partition(")")[0] if found[0].startswith("$(") else rest)
        ends = (i for i, word in enumerate(own) if word in ("|", "||", "&&", ">", ">>", "<"))
        own = own[: next(ends, None)]
        last = next((i for i, word in enumerate(own) if word.endswith(";")), None)
        yield own if last is None else [*own[:last], own[last][:-1]]


@pytest.mark.parametrize("name", GENERATED)
def test_a_reference_is_up_to_date(name):
    is_current = (DOCS / name).read_text() == GENERATED[name]()
    assert is_current, f"docs/{name} differs from the code: run `python -m tests.manual`"


def test_the_references_do_not_depend_on_the_machine(tmp_path):
    code = "from tests.manual.references import *; print(*(f() for f in GENERATED.values()))"
    env = {**os.environ, "PYTHONHASHSEED": "1", "HOME": str(tmp_path), "FABCI_MODE": "dbg"}
    other = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    assert other == " ".join(render() for render in GENERATED.values()) + "\n"
    assert str(ROOT) not in other and sys.prefix + "/lib" not in other


def listed_flags(sections, heading):
    """The flags that a section names, and those of the sections that it takes whole."""
    whole = re.search(r"(?m)^- All of (.*)", sections[heading])
    found = set(" ".join(code_spans(sections[heading])).split())
    for link in links(whole[1]) if whole else ():
        found |= listed_flags(sections, link.removeprefix("#"))
    return found


def test_the_task_reference_has_every_flag_under_its_task():
    text = GENERATED["task-reference.md"]()
    found = re.findall(r"(?ms)^## ([^\n]+)$(.*?)(?=^## |\Z)", text)
    assert [title.strip("`") for title, _ in found if title.startswith("`")] == list(TASKS)
    sections = {anchor(title): section for title, section in found}
    everywhere = re.search(r"Every task takes:\s+- `(\S+)", text)[1]
    for name, task in TASKS.items():
        shown = {everywhere, *listed_flags(sections, anchor(name))}
        assert everywhere in {flag.option for flag in task.flags.values()}, name
        for flag in task.flags.values():
            assert (flag.name.upper() if flag.positional else flag.option) in shown, name
            assert help_of(flag) in text, (name, flag.name)


def test_every_key_is_explained():
    """By its flag or docstring in the reference, or else on the page that its table links to.

    For a required key, an example will do.
    """
    unexplained, listed = [], set()
    for _, path, owner, fields in settings.all_tables():
        page = settings.page_of(path)
        text = page.read_text()
        named = {re.split(r"[ =]", span)[0] for span in code_spans(text)}
        named |= {one.name for one in fields if one.required and f"\n{one.name} = " in text}
        named = {part for name in named for part in name.strip("[]").split(".")}
        for name in (field.name for field in fields):
            listed.add(key := ".".join([*path, name]))
            if not settings.meaning(owner, path, name) and name not in named:
                unexplained.append(f"{key} in {page.name}")
    assert not unexplained, ", ".join(unexplained)
    assert listed >= setting_types().keys()


def test_every_task_is_in_a_written_page():
    written = (page.read_text() for page in PAGES if page.name not in GENERATED)
    named = {word for text in written for span in code_spans(text) for word in span.split()}
    assert sorted(TASKS.keys() - named) == []


def test_every_name_of_the_api_is_described():
    rows = (row for table in tables((DOCS / "interface.md").read_text()) for row in table)
    spans = (span for row in rows for span in code_spans(row.get("Name", "")))
    assert sorted(re.search(r"\w+", span)[0] for span in spans) == sorted(api.__all__)


def test_every_field_of_the_results_is_described():
    text = (DOCS / "results.md").read_text().partition("## The format of results.json")[2]
    kinds = ("Report", "Suite", "Case", "Output", "Measurement", "MetricChange", "TrendPoint")
    fields = {one.name for kind in kinds for one in msgspec.structs.fields(getattr(results, kind))}
    assert sorted(fields - set(code_spans(text))) == []


def test_the_example_of_results_is_a_report_that_passes(ws):
    (example,) = (
        code for kind, code in blocks((DOCS / "results.md").read_text()) if kind == "json"
    )
    ws.write("fabci-out/results.json", example)
    assert "1 passed" in ws.run("exit-status").stdout


@EACH_PAGE
def test_links_and_anchors_resolve(page):
    broken = []
    for link in map(urlsplit, links(page.read_text())):
        target = page.parent / unquote(link.path) if link.path else page
        if link.scheme:
            continue
        if not target.exists() or (
            link.fragment and link.fragment not in anchors(target.read_text())
        ):
            broken.append(link.geturl())
    assert broken == []


def test_the_readme_lists_every_page_and_shows_the_report():
    manual = README.read_text().partition("## Manual")[2]
    assert [p.name for p in PAGES[1:] if f"docs/{p.name}" not in links(manual)] == []
    assert re.search(r"!\[.+\]\(docs/report\.png\)", README.read_text())


@EACH_PAGE
def test_commands_have_real_tasks_and_flags(page):
    shell = (code for kind, code in blocks(page.read_text()) if kind in ("sh", "console"))
    lines = (line.removeprefix("$ ") for code in shell for line in commands(code))
    found = [(call, mistakes(call)) for line in lines for call in calls(line)]
    assert [one for one in found if one[1]] == []


@pytest.mark.parametrize(
    ("line", "wrong"),
    [
        ("inv build --mode dbg run-fabtests --oob --filter=x  # fine", []),
        ("fabci build run-fabtest", ["run-fabtest"]),
        ('eval "$(fabci lab.up --slrum)"', ["--slrum"]),
        ("fabci lab.cut h1 h2", ["h2"]),
        ("fabci build; fabci compare --oob", ["--oob"]),
    ],
)
def test_a_wrong_command_is_noticed(line, wrong):
    assert [word for call in calls(line) for word in mistakes(call)] == wrong


@EACH_PAGE
def test_examples_of_settings_are_valid(page, tmp_path):
    examples = [code for kind, code in blocks(page.read_text()) if kind == "toml"]
    for code in examples:
        # One example has a suite that is built from the reader's own recipe.
        (path := tmp_path / "fabci.toml").write_text(f'{code}\n[recipes.halo]\nsource = "."\n')
        load_settings(str(path), suites=True)


def test_the_tasks_and_flags_to_move_to_exist():
    rows = [*(row["Task"] for row in column("Task")), *(row["Flag"] for row in column("Flag"))]
    spans = [span for cell in rows for span in code_spans(cell)]
    assert len(spans) > 100
    for name, *rest in map(str.split, spans):
        assert name in TASKS
        options = {flag.option for flag in TASKS[name].flags.values()}
        assert {word for word in rest if word.startswith("-")} <= options, name


def test_the_scripts_variables_lead_to_their_settings():
    listed = {row["Variable"]: row["Setting"] for row in column("Setting") if row["Setting"]}
    of_the_scripts = {
        f"`{name}`": f"`{key}`"
        for name, key in settings.LEGACY.items()
        if key != "change.target" or name == "CHANGE_TARGET"
    }
    assert listed == of_the_scripts
