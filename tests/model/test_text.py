import subprocess
import sys

import pytest

from fabci.logs.decoding import clean_text
from fabci.model.secrets import Secrets
from fabci.model.text import read_text

UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
LOG = "PASS: größe\nlatency 3 µs\n" * 20


def decoded(data, *encoding):
    blocks = (data[at : at + 5001] for at in range(0, len(data), 5001))
    return "".join(clean_text(blocks, Secrets(), *encoding))


@pytest.mark.parametrize("encoding", [*UNICODE, "cp1252"])
def test_a_file_that_a_person_wrote_keeps_its_letters(tmp_path, encoding):
    text = 'sender = "Jörg Müller"\ntitle = "“µs” €"\n'
    (tmp_path / "file").write_bytes(text.encode(encoding))
    assert read_text(tmp_path / "file") == text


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


def test_ascii_settings_do_not_load_the_detector(tmp_path):
    (tmp_path / "fabci.toml").write_text('mode = "dbg"')
    code = (
        "import sys; from fabci.config.loading import load_settings;"
        "print(load_settings(suites=True).mode, 'charset_normalizer' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True)
    assert done.stdout == b"dbg False\n"
