import json
import re
from pathlib import Path

import pytest
from jsonschema import Draft7Validator
from msgspec import convert

from fabci.config.files import tomllib
from fabci.config.json_schema import SHIPPED, settings_schema
from fabci.config.plugins import setting_types, settings_class
from fabci.config.schema import Origin
from fabci.model.errors import UsageError
from tests.lab.workspace import ROOT

SCHEMA = settings_schema()
FILES = [ROOT / "fabci.toml", *sorted((ROOT / "ci/fabci").rglob("*.toml"))]
NOT_SETTINGS = ("diagnostics.toml", "soft_roce.toml")
FILES = [path for path in FILES if path.name not in NOT_SETTINGS]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
VALUES = [
    *(True, 0, 1, -1, 0.75, 10**6, "", "word", "10m", "1h 30m", "10x", "/a", "a/../b", "A=b"),
    *("skip", "a" * 64, "2000-3000", [], ["word"], ["A=b"], [1], {}, {"A": "b"}, {"A": True}),
]


def problems(table):
    """An editor takes a date for a string."""
    plain = json.loads(json.dumps(table, default=str))
    return [error.message for error in Draft7Validator(SCHEMA).iter_errors(plain)]


def fabci_accepts(table):
    try:
        checked = Origin("file", Path(), is_file=True).check(table, settings_class())
        convert({"cache": "a", "state": "a", "out": "a", **checked}, settings_class())
    except UsageError:
        return False
    return True


def test_the_shipped_schema_is_that_of_the_settings(ws):
    Draft7Validator.check_schema(SCHEMA)
    ws.write("fabci.toml", "a file that the schema is wanted for")
    renew = f"Run: fabci schema > {SHIPPED.relative_to(SHIPPED.parents[2])} in ci/"
    assert (ws.run("schema").stdout == SHIPPED.read_text()) is True, renew


def test_keys_have_their_docstrings_and_defaults():
    assert "keeps what its report has passed" in SCHEMA["properties"]["rerun"]["description"]
    timeout = SCHEMA["definitions"]["Build"]["properties"]["timeout"]
    assert timeout["default"] == 7200 and "10m" in timeout["description"]


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.name)
def test_shipped_files_are_valid(path):
    assert problems(tomllib.loads(path.read_text())) == []


def test_the_manuals_examples_are_valid():
    blocks = [one for p in PAGES for one in re.findall(r"(?s)```toml\n(.*?)```", p.read_text())]
    assert len(blocks) > 5
    assert {one: found for one in blocks if (found := problems(tomllib.loads(one)))} == {}


def test_the_schema_and_fabci_agree_on_every_key():
    differences = []
    for key in setting_types():
        for value in VALUES:
            table = value
            for name in reversed(key.split(".")):
                table = {name: table}
            if bool(problems(table)) == fabci_accepts(table):
                differences.append((key, value))
    assert differences == []


@pytest.mark.parametrize(
    "text",
    [
        "fail-fast = true\n[ec2-matrix]\narchs = 'aarch64'",
        "multinode.processes-per_node = 2",
        "[[known_failures]]\ntest = 'a'\nreason = 'b'\nexpires = 2030-01-31\ntimeout = 5",
        "[[job]]\nname = 'a'\nrun = 'b'\nneeds = 'c'\nunless = 'mode=dbg'\nenv.N = 1",
    ],
)
def test_other_spellings_are_valid(text):
    assert fabci_accepts(table := tomllib.loads(text)) and problems(table) == []


@pytest.mark.parametrize(
    "text",
    [
        "provder = 'tcp'",
        "timeout = 5",
        "fail-fast = 'yes'",
        "[fabtests]\nruner = 'native'",
        "fabtests.runner = 'nativ'",
        "build.timeout = '10 minutes'",
        "build.env.'A B' = 'c'",
        "[job]\nname = 'a'",
        "[[job]]\nrun = 'make'",
        "[[job]]\nname = 'a'\nmatrix.n = [1, 2]",
        "[[job]]\nname = 'a'\nunless = { mode = 'dbg' }",
        "[[known_failures]]\ntest = 'a'",
        "[[known_failures]]\ntest = 'a'\nreason = 'b'\nexpires = 'soon'",
        "recipes.a.remove = ['../b']",
        "recipes.a.copy.'/bin' = ['b']",
        "recipes.a.sha256 = 'abc'",
    ],
)
def test_mistakes_are_not(text):
    assert not fabci_accepts(table := tomllib.loads(text)) and problems(table)
