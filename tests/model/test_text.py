import subprocess
import sys

import pytest

from fabci.logs.decoding import clean_text
from fabci.model.secrets import Secrets
from fabci.model.text import read_text

USUAL = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
UNICODE = [*USUAL, "utf-16-le", "utf-16-be"]
LOG = "PASS: größe\nlatency 3 µs\n" * 20
WESTERN = [
    'sender = "Jörg Müller"\ntitle = "“µs” €"\n',
    '# 3 µs\nmode = "dbg"\n',
    "h1\n",
    "~{abc~} +AGE- a+b-c\n",
    'mode = "dbg"\n' * 400 + "# café\n",
]
SYMBOLS = [
    "[==========] ±3 → ✓ ### $$$ ^^^\n",
    "1..1\nok 1 - ping ✅ 🚀\n",
    "a\n┌──┬──┐\n",
    "# Привет\n",
    "# 設定\n",
]


def decoded(data, *encoding):
    blocks = (data[at : at + 5001] for at in range(0, len(data), 5001))
    return "".join(clean_text(blocks, Secrets(), *encoding))


def read(directory, data):
    (directory / "file").write_bytes(data)
    return read_text(directory / "file")


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_a_file_that_a_person_wrote_keeps_its_letters(tmp_path, encoding):
    for text in ["", *WESTERN, *(SYMBOLS if encoding in USUAL else ())]:
        assert read(tmp_path, text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["shift_jis", "euc_jp", "gbk", "big5"])
@pytest.mark.parametrize("lines", [1, 2, 10])
def test_comments_in_a_legacy_encoding_leave_the_settings_readable(tmp_path, encoding, lines):
    text = '# 設定\nmode = "dbg"\n' * lines
    assert read(tmp_path, text.encode(encoding)).splitlines()[1::2] == ['mode = "dbg"'] * lines


def test_a_setting_that_names_an_encoding_does_not_change_that_of_its_file(tmp_path):
    text = 'encoding = "latin-1"\nname = "é"\n'
    assert read(tmp_path, text.encode()) == text


@pytest.mark.parametrize("encoding", UNICODE)
def test_short_logs_and_logs_of_symbols_are_read(encoding):
    for text in [*WESTERN, *(SYMBOLS if encoding in USUAL else ())]:
        assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize(
    "damage",
    [
        b"ok\0\n",
        b"1..1\0\n# ab\0cd\0\n",
        b"\0\0",
        b"\0\0\0",
        bytes(6000),
        b"ok\n\xe9\xff\n",
        b"ok\n\xe2\x82\n",
    ],
)
def test_damage_to_a_short_log_spoils_nothing_else(damage):
    assert decoded(damage + "ok 1 µ\n".encode()).endswith("ok 1 µ\n")


@pytest.mark.parametrize("encoding", UNICODE)
def test_a_log_keeps_its_letters_across_blocks(encoding):
    assert decoded((LOG * 30).encode(encoding)) == LOG * 30


@pytest.mark.parametrize(
    "data",
    [
        b"caf\xe9 \xff\xfe\n" + LOG.encode(),
        bytes(5000) + LOG.encode(),
        LOG.encode() + bytes(3001),
        LOG.replace("\n", "\0\n").encode(),
        b"ascii\0\n" * 1000 + LOG.encode(),
        LOG.encode("utf-16") + b"x",
        b"<?xml version='1.0' encoding='ISO-8859-1'?>" + b" " * 5000 + LOG.encode("latin-1"),
    ],
    ids=["invalid", "NULs first", "NULs last", "some NULs", "late", "cut short", "declared"],
)
def test_damage_to_a_log_spoils_nothing_else(data):
    assert LOG in decoded(data)


def test_binary_data_in_a_programs_output_hides_none_of_its_text():
    numbers = b"".join(number.to_bytes(2, "little") for number in range(100))
    assert decoded(numbers + LOG.encode(), "utf-8").endswith(LOG)


def test_listing_tasks_and_reading_the_shipped_settings_do_not_load_the_library(tmp_path):
    (tmp_path / "fabci.toml").write_text('mode = "dbg"')
    code = (
        "import os, sys, fabci.tasks; from fabci.config.loading import load_settings;"
        "os.remove('fabci.toml');"
        "print(load_settings(suites=True).mode, 'charset_normalizer' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"reg False\n"
