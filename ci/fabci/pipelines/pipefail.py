"""Runs a user's shell code so that a failure anywhere in a pipeline fails it."""

from collections.abc import Sequence

from fabci.model.errors import EXIT_INFRASTRUCTURE
from fabci.pipelines import shell_syntax

_WITH_PIPEFAIL = ["sh", "-o", "pipefail"]
# With these options bash keeps dash's ways: it reads no BASH_ENV, expands no braces, knows escapes
# in echo, and keeps -e in $(...). `--posix` will not do, as its echo then prints a -n.
_BASH_LIKE_DASH = "bash -p +B -O xpg_echo -O expand_aliases -O inherit_errexit"
_CHOOSE_SHELL = (
    '(set -o pipefail) 2>/dev/null && exec sh -o pipefail "$@"; '
    f'command -v bash >/dev/null && exec {_BASH_LIKE_DASH} -o pipefail "$@" sh; '
    'echo "fabci: sh has no pipefail here. Install bash, or set pipefail = false" >&2; '
    f"exit {EXIT_INFRASTRUCTURE}"
)


def shell_command(code: str, *, pipefail: bool) -> list[str]:
    """Return the arguments of a job that runs this code. `portable` makes them fit to run."""
    needs_it = pipefail and shell_syntax.read(code).may_pipe
    return [*(_WITH_PIPEFAIL if needs_it else ["sh"]), "-ec", code]


def portable(argv: Sequence[str]) -> list[str]:
    """Have the job's own host choose the shell: Debian 12's sh, for one, has no pipefail."""
    if list(argv[: len(_WITH_PIPEFAIL)]) != _WITH_PIPEFAIL:
        return list(argv)
    return ["sh", "-c", _CHOOSE_SHELL, "sh", *argv[len(_WITH_PIPEFAIL) :]]
