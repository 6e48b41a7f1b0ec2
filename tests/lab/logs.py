"""Reads logs in this process, and dresses them up as CI systems and editors do."""

import bz2
import gzip
import io
import lzma
import re
import tempfile
from pathlib import Path

from fabci.logs.decoding import DamagedLog, clean_text, unpacked
from fabci.logs.reading import Expectations, LogReading
from fabci.model.secrets import Secrets

NOISE = """\
checking for a BSD-compatible install... /usr/bin/install -c
checking whether the C compiler works... ok
ok
+ make -j2 install
  CC       src/fabric.lo
src/x.c:12:5: warning: unused variable 'pass' [-Wunused-variable]
   12 |     int pass; /* - name: [ RUN      ] x */
- name: Install packages
2 warnings generated.
100 1024k  100 1024k    0     0  10.0M      0 --:--:-- --:--:-- --:--:-- 10.0M
Summary: Pass
make[1]: Leaving directory '/build'
"""


def read(log, accepted=(), **expect):
    """The cases of a log that is given as text or bytes."""
    data = log.encode() if isinstance(log, str) else log
    with tempfile.TemporaryDirectory() as directory:
        reading = LogReading(
            Path(directory, "log"), "log", Expectations(**expect), accepted=accepted
        )
        with reading.path.open("w", encoding="utf-8") as copy:
            try:
                copy.writelines(clean_text(unpacked(io.BytesIO(data)), Secrets()))
            except DamagedLog as damage:
                reading.problem = str(damage)
        return list(reading.cases())


def verdicts(log, **expect):
    return [(case.name, case.outcome.value) for case in read(log, **expect)]


def figures(case):
    return {(one.name, one.size): one.value for one in case.measurements}


def problem(log, **expect):
    """The reasons of all that failed."""
    return " / ".join(case.reason for case in read(log, **expect) if case.outcome.bad)


def _prefixed(template):
    def dress(text):
        lines = enumerate(text.splitlines(keepends=True))
        hosts = ("ash", "elm", "oak")
        return "".join(
            template.format(n=n % 60, rank=n % 12, host=hosts[n % 3]) + line for n, line in lines
        ).encode()

    return dress


def _coloured(text):
    return re.sub(
        r"(\[[ A-Z=]{10}\] |Pass|Fail|not ok|\d+\.\d+)", "\x1b[0;32m\\1\x1b[m", text
    ).encode()


DISGUISES = {
    "address": _prefixed("192.0.2.7 "),
    "host": _prefixed("node-a "),
    "pdsh": _prefixed("ip-10-0-0-{rank}: "),
    "compose": _prefixed("tests-1  | "),
    "clock": _prefixed("09:15:{n:02} "),
    "syslog clock": _prefixed("Mar  3 09:15:{n:02} "),
    "clock and host": _prefixed("[2026-03-03 09:15:{n:02}] node7 "),
    "Jenkins": _prefixed("[2026-03-03T09:15:{n:02}.120Z] "),
    "Jenkins' short clock": _prefixed("09:15:{n:02}  "),
    "Jenkins branch": _prefixed("[2026-03-03T09:15:{n:02}.120Z] [tcp stage] "),
    "Jenkins note": _prefixed("\x1b[8mha:////4AbCd+/=\x1b[0m"),
    "GitHub": _prefixed("2026-03-03T09:15:{n:02}.1234567Z "),
    "gh run view": _prefixed("linux (gcc)\tRun tests\t2026-03-03T09:15:{n:02}.1234567Z "),
    "GitLab": _prefixed("2026-03-03T09:15:{n:02}.123456Z 01O "),
    "journald": _prefixed("Mar 03 09:15:{n:02} node7 run.sh[41{rank}]: "),
    "BuildKit": _prefixed("#9 {n}.250 "),
    "Kubernetes": _prefixed("2026-03-03T09:15:{n:02}.123456789Z stderr F "),
    "hosts by name": _prefixed("{host}: "),
    "indented": _prefixed(" " * 8),
    "clock and indented": _prefixed("09:15:{n:02}       "),
    "Open MPI 4": _prefixed("[1,0]<stdout>:"),
    "Open MPI 5": _prefixed("[1,0]<stdout>: "),
    "Open MPI clock": _prefixed("Tue Mar  3 09:15:{n:02} 2026[1,0]<stdout>:"),
    "Jenkins and Open MPI": _prefixed("09:15:{n:02}  [1,0]<stdout>:"),
    "Hydra": _prefixed("[{rank}] "),
    "srun": _prefixed("{rank:2}: "),
    "colour": _coloured,
    "CRLF": lambda text: text.replace("\n", "\r\n").encode(),
    "CR CR LF": lambda text: text.replace("\n", "\r\r\n").encode(),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "BOM": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": lambda text: text.encode("utf-16-be"),
    "invalid UTF-8": lambda text: b"caf\xe9 \xff\xfe\n" + text.encode(),
    "NUL": lambda text: bytes(5000) + text.replace("\n", "\0\n").encode(),
    "noise": lambda text: (NOISE + text + NOISE).encode(),
    "no final newline": lambda text: text.rstrip("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode()),
    "xz": lambda text: lzma.compress(text.encode()),
    "bzip2": lambda text: bz2.compress(text.encode()),
    "all at once": lambda text: gzip.compress(
        _prefixed("09:15:{n:02} 192.0.2.7 ")(NOISE + _coloured(text).decode())
        .decode()
        .replace("\n", "\r\n")
        .encode("utf-16")
    ),
}
