import sys
from dataclasses import dataclass, field
from typing import Literal

import jsonschema
import pytest

from fabci.config import plugins
from fabci.config.json_schema import settings_schema
from fabci.config.loading import Override, load_settings, variables_in_effect
from fabci.config.plugins import (
    load_named,
    load_plugins,
    loaded_plugins,
    options_of,
    register_table,
)
from fabci.model.errors import UsageError

WITH_TABLE = """
from __future__ import annotations
from dataclasses import dataclass
from fabci.config.plugins import register_table

@dataclass
class Options:
    size: int = 8

register_table("{}", Options)
"""


@dataclass
class Options:
    peer: str
    size: int = 8
    ratio: float | None = None
    warm_up: bool = False
    sizes: list[int] = field(default_factory=lambda: [1])
    mode: Literal["send", "write"] = "send"
    bits: Literal[32, 64] = 64


@pytest.fixture(autouse=True)
def no_plugins(monkeypatch, tmp_path):
    """Each test starts, and leaves the process, without any plug-in."""
    monkeypatch.setattr(plugins, "_attempts", {})
    plugins.load_shipped_tables()
    monkeypatch.setattr(plugins, "_tables", dict(plugins._tables))
    monkeypatch.setattr(plugins, "_entry_point_problems", None)
    monkeypatch.setattr(plugins, "has_entry_points", plugins.has_entry_points.__wrapped__)
    monkeypatch.chdir(tmp_path)
    yield
    plugins.settings_class.cache_clear()
    plugins.setting_types.cache_clear()


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)


def test_files_of_one_name_and_modules_are_each_loaded_once(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    monkeypatch.syspath_prepend(tmp_path / "lib")
    files = [write(tmp_path / f"ci/{n}/checks.py", WITH_TABLE.format(n)) for n in "ab"]
    write(tmp_path / "lib/site_checks.py", "print('imported')")
    text = 'plugins = ["a/checks.py", "b/checks.py", "site_checks"]\n[b]\nsize = 3'
    config = write(tmp_path / "ci/fabci.toml", text)
    load_plugins(config)
    settings = load_settings(config)
    assert [options_of(settings, name).size for name in "ab"] == [8, 3]
    assert loaded_plugins() == settings.plugins == [*files, "site_checks"]
    assert capsys.readouterr().out == "imported\n"
    assert not list(tmp_path.rglob("__pycache__"))


def test_the_variable_replaces_the_list_in_the_file(tmp_path):
    write(tmp_path / "fabci.toml", 'plugins = ["gone.py"]')
    file = write(tmp_path / "checks.py", WITH_TABLE.format("echo"))
    settings = load_settings(environ={"FABCI_PLUGINS": "checks.py", "FABCI_ECHO_SIZE": "5"})
    assert (loaded_plugins(), options_of(settings, "echo").size) == ([file], 5)


def test_entry_points_are_loaded(tmp_path, monkeypatch):
    write(tmp_path / "lib/x-1.dist-info/METADATA", "Name: x\nVersion: 1\n")
    points = "[fabci.plugins]\nbad = installed_bad\ngood = installed_good\n"
    write(tmp_path / "lib/x-1.dist-info/entry_points.txt", points)
    write(tmp_path / "lib/installed_bad.py", "\n1 / 0")
    write(tmp_path / "lib/installed_good.py", WITH_TABLE.format("echo"))
    monkeypatch.syspath_prepend(tmp_path / "lib")
    with pytest.raises(UsageError, match=r"bad \(installed_bad\), line 2: ZeroDivisionError"):
        load_settings()
    assert options_of(load_settings(plugins=False), "echo").size == 8
    assert loaded_plugins() == []


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        (None, ": No such file or directory"),
        ("\ndef f(:", ", line 2: SyntaxError: "),
        ("def f():\n  raise KeyError\nf()", ", line 2: KeyError"),
        ("raise ValueError('two\\nlines')", ", line 1: ValueError: two lines"),
        ("import sys\nsys.exit(0)", ", line 2: it called sys.exit(0)"),
        ("import not_there", ", line 1: ModuleNotFoundError: No module named 'not_there'"),
        (WITH_TABLE.format("ssh"), ', line 10: "ssh" is one of fabci\'s own settings'),
    ],
)
def test_a_failure_is_one_line_every_time_and_other_plugins_load(tmp_path, text, problem):
    if text:
        write(tmp_path / "bad.py", text)
    good = write(tmp_path / "good.py", "")
    for _ in range(2):
        with pytest.raises(UsageError) as caught:
            load_named(["bad.py", good])
        assert str(caught.value).startswith(f"plug-in {tmp_path}/bad.py{problem}")
        assert "\n" not in str(caught.value)
    assert loaded_plugins() == [good]


def test_a_missing_module_is_named():
    with pytest.raises(UsageError, match=r'plug-in no_such\.checks: no module "no_such"'):
        load_named(["no_such.checks"])


def test_a_table_is_set_by_the_file_variables_and_flags(tmp_path, monkeypatch):
    register_table("my-echo", Options)
    write(tmp_path / "fabci.toml", '[my-echo]\npeer = "a"\nsize = 1\nwarm-up = true\nbits = 32')
    monkeypatch.setenv("FABCI_MY_ECHO_SIZES", "2,3")
    flags = [Override("my-echo.size", "4", "--size"), Override("my-echo.ratio", "0.5", "--ratio")]
    found = options_of(load_settings(flags=flags), "my-echo")
    assert found == Options("a", 4, 0.5, True, [2, 3], "send", 32)
    assert variables_in_effect()["FABCI_MY_ECHO_SIZES"] == "2,3"
    validator = jsonschema.Draft7Validator(settings_schema())
    assert validator.is_valid({"my-echo": {"size": 1, "warm-up": True, "bits": 32}})
    assert not validator.is_valid({"my-echo": {"size": "big"}})


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("siez = 1", 'fabci.toml: echo: unknown key "siez". Did you mean "size"?'),
        ('size = "big"', "fabci.toml: echo.size: expected a whole number, found a string"),
        ('mode = "sned"', 'fabci.toml: echo.mode: unknown value "sned". Did you mean "send"?'),
    ],
)
def test_a_table_is_checked_like_any_other(tmp_path, line, problem):
    register_table("echo", Options)
    write(tmp_path / "fabci.toml", f"[echo]\n{line}")
    with pytest.raises(UsageError) as caught:
        load_settings()
    assert str(caught.value).startswith(problem)


def test_an_option_without_a_default_is_required_only_when_it_is_used():
    register_table("echo", Options)
    settings = load_settings()
    with pytest.raises(UsageError, match=r'"peer" is required.* FABCI_ECHO_PEER'):
        options_of(settings, "echo")


def test_clashes_and_unusable_types_are_refused():
    @dataclass
    class Fast:
        fast: bool = False

    @dataclass
    class Odd:
        either: int | str = 1

    register_table("echo", Options)
    for name, options, problem in [
        ("echo", Fast, "already belongs to"),
        ("fail", Fast, "both be set by FABCI_FAIL_FAST"),
        ("odd", Odd, r'"odd\.either" cannot have the type'),
        ("plain", dict, "must be a dataclass"),
    ]:
        with pytest.raises(UsageError, match=problem):
            register_table(name, options)


def test_a_broken_plugin_stops_a_task_but_not_the_tear_down(ws):
    ws.write("fabci.toml", 'plugins = ["checks.py"]')
    ws.write("checks.py", "1 / 0")
    problem = "checks.py, line 1: ZeroDivisionError"
    (line,) = ws.run("schema", code=2).stderr.splitlines()
    assert problem in line
    for env in ({}, {"FABCI_PLUGINS": "checks.py"}):
        assert problem in ws.run("cleanup", env=env).stderr
        assert problem in ws.run("on-exit", env=env).stderr
