import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fabci.config.loading import Override, load_settings
from fabci.config.plugins import setting_types
from fabci.model.errors import UsageError


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def load(text="", **flags):
        (tmp_path / "fabci.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        overrides = [Override(k.replace("__", "."), v, f"--{k}") for k, v in flags.items()]
        return load_settings(None, overrides)

    return load


def test_each_layer_beats_the_one_below(load, monkeypatch):
    assert load().provider == "tcp"
    assert load('provider = "udp"').provider == "udp"
    monkeypatch.setenv("PROVIDER", "shm")
    assert load('provider = "udp"').provider == "shm"
    monkeypatch.setenv("FABCI_PROVIDER", "sockets")
    assert load('provider = "udp"').provider == "sockets"
    assert load('provider = "udp"', provider="efa").provider == "efa"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('provder = "tcp"', 'fabci.toml: unknown key "provder". Did you mean "provider"?'),
        (
            "[fabtests]\ntimout = 3",
            'fabci.toml: fabtests: unknown key "timout". Did you mean "timeout"',
        ),
        ("[jobs.a]", 'unknown key "jobs". Did you mean "job"?'),
        ("[[pipeline.job]]", 'There is a "job" at the top level'),
        ('[build]\nmode = "dbg"', 'There is a "mode" at the top level'),
        ("strict = true", 'Did you mean "strict" under [fabtests]?'),
        ('[fabtests]\nstrict = "yes"', "fabtests.strict: expected true or false, found a string"),
        ("[build]\njobs = 0", "fabci.toml: build.jobs: must be at least 1"),
        ("build = 3", "build: expected a table"),
        ('provider = "tpc"', 'fabci.toml: provider: unknown provider "tpc". Did you mean "tcp"?'),
        ('provider = "rxm"', "runs on top of a core provider"),
        ('[matrix]\nmodes = ["debug"]', 'matrix.modes: unknown mode "debug". Did you mean "dbg"?'),
        ('[matrix]\ncompilers = ["clnag"]', 'unknown compiler "clnag". Did you mean "clang"?'),
        (
            '[[matrix.exclude]]\nmode = "dll"',
            'fabci.toml: matrix.exclude[0].mode: unknown mode "dll"',
        ),
        ("[[matrix.exclude]]", "would exclude every cell"),
        ("[[matrix.include]]\nenv = {A = 1}", "needs a name"),
        ('[fabtests]\nmemory = "d2h"', "fabtests.memory: unknown value"),
        ('[[known_failures]]\ntest = "x"', 'known_failures[0]: the key "reason" is required'),
        ('[recipes.a]\nneeds = ["b"]\n[recipes.b]\nneeds = ["a"]', "a -> b -> a"),
        ('[recipes."../up"]', "names a directory"),
        ("worker = 2\nnworkers = 2", "there is no worker 2"),
        ("provider = tcp", "fabci.toml: not valid TOML"),
    ],
)
def test_mistakes_name_the_file_the_key_and_the_way_out(load, text, message):
    with pytest.raises(UsageError) as caught:
        load(text)
    assert message in str(caught.value)


def test_a_file_of_known_failures_adds_to_the_users_own(load, tmp_path, monkeypatch):
    entry = '[[known_failures]]\ntest = "{}"\nreason = "why"\n'
    (site := tmp_path / "site.toml").write_text(entry.format("of the site"))
    monkeypatch.setenv("FABCI_KNOWN_FAILURES_FILE", str(site))
    both = load(entry.format("own")).known_failures
    assert [one.test for one in both] == ["own", "of the site"]

    for text, message in [
        ('mode = "dbg"', "site.toml: mode: this file can hold only"),
        (entry.format("x") + 'provider = "verps"', 'site.toml: known_failures.*"verps"'),
    ]:
        site.write_text(text)
        with pytest.raises(UsageError, match=message):
            load("")
    site.unlink()
    with pytest.raises(UsageError, match=r"cannot read .*site\.toml"):
        load("")


def test_mistakes_in_flags_and_variables_name_them(load, monkeypatch):
    with pytest.raises(UsageError, match='--build__jobs: "many" is not a whole number'):
        load(build__jobs="many")
    monkeypatch.setenv("FABCI_MODE", "dgb")
    with pytest.raises(UsageError, match='FABCI_MODE: unknown mode "dgb"'):
        load()
    monkeypatch.setenv("FABCI_PROVIDR", "udp")
    with pytest.raises(UsageError, match='Did you mean "FABCI_PROVIDER"'):
        load()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_as_editors_save_them(load, encoding, newline):
    text = f'# café{newline}provider = "udp"{newline}[fabtests]{newline}allow-empty = true'
    loaded = load(text.encode(encoding))
    assert (loaded.provider, loaded.fabtests.allow_empty) == ("udp", True)


def test_environments_merge_and_lists_split(load):
    loaded = load(
        "[fabtests.env]\nA = 1\nB = 2",
        fabtests__env=["B=x,y z"],
        fabtests__suite=["unit,short", "a"],
    )
    assert loaded.fabtests.env == {"A": "1", "B": "x,y z"}
    assert loaded.fabtests.suite == ["unit", "short", "a"]


def test_a_checksum_does_not_outlive_its_source(load):
    text = f'source = "a.tar"\nsha256 = "{"A" * 64}"'
    assert load(text).sha256 == "a" * 64
    assert load(text, source="b.tar").sha256 is None
    assert load(text + "\n[recipes.other]", project="other").source is None


def test_the_file_is_found_from_a_subdirectory_and_its_paths_stay_put(load, tmp_path, monkeypatch):
    load('out = "reports"')
    for name in (".git", "prov"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "prov")
    assert load_settings().out == str(tmp_path / "reports")


def test_legacy_sharding_needs_both_variables(load, monkeypatch):
    monkeypatch.setenv("worker", "2")
    assert (load().worker, load().nworkers) == (0, 1)
    monkeypatch.setenv("nworkers", "4")
    assert (load().worker, load().nworkers) == (2, 4)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
@given(
    key=st.sampled_from([*setting_types(), "recipes.x.then", "compilers.x", "known_failures"]),
    value=st.sampled_from(
        [
            "1",
            "-1",
            "1.5",
            "true",
            '""',
            '"x"',
            '"\\u0000"',
            "[]",
            "[1]",
            '["x"]',
            "[[]]",
            "[{}]",
            "{}",
            "{a = 1}",
            "{a = {}}",
            "2020-01-01",
            "nan",
        ]
    ),
)
def test_any_value_loads_or_names_the_file(load, key, value):
    try:
        outcome = load(f"{key} = {value}").project
    except UsageError as error:
        outcome = str(error).partition(":")[0]
    assert outcome in ("libfabric", "fabci.toml")
