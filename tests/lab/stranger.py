"""A user other than root, who exists only in a mount namespace of the test's."""

import os
import shlex
import sys
from pathlib import Path

from tests.lab.netns import own_network
from tests.lab.workspace import ROOT, require

UID = 54321


def as_stranger(home):
    """Goes before a command, which then runs as a user who owns `home`. Empty unless root."""
    if os.geteuid() != 0:
        return []
    require("setpriv")
    passwd = home / "passwd"
    passwd.write_text(f"{Path('/etc/passwd').read_text()}stranger:x:{UID}:{UID}::{home}:/bin/sh\n")
    for path in (home, *home.rglob("*")):
        os.chown(path, UID, UID)
    # Python, the checkout and pytest's directories may lie below directories that only root can
    # enter. Those are covered, and the parts that are needed are mounted in the cover.
    needed = sorted({Path(one).resolve() for one in (sys.base_prefix, sys.prefix, ROOT, home)})
    closed = sorted({up for one in needed for up in one.parents if not up.stat().st_mode & 1})
    lines = [shlex.join(["mount", "--bind", str(passwd), "/etc/passwd"]), "umask 022"]
    lines += [f"exec {fd}<{shlex.quote(str(path))}" for fd, path in enumerate(needed, 3)]
    for path in (shlex.quote(str(one)) for one in closed):
        lines.append(f"mkdir -p {path}; mount -t tmpfs -o mode=755 none {path}")
    for fd, path in enumerate((shlex.quote(str(one)) for one in needed), 3):
        lines.append(f"mkdir -p {path}; mount --no-canonicalize --bind /proc/self/fd/{fd} {path}")
    lines.append(f'exec setpriv --reuid {UID} --regid {UID} --clear-groups "$@"')
    return [*own_network(), "sh", "-ec", "\n".join(lines), "sh"]
