"""Environment Modules and Lmod. A module changes the environment of commands, never fabci's."""

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from fabci.execution.short_commands import check_output, environment_with
from fabci.model.errors import MissingPart

Changes = dict[str, str | None]
"""Changes to an environment, in which None removes a variable."""
# The first listing is of the same shell before the change, so what a shell adds cancels out.
_APPLY = 'env -0; printf "\\0"; eval "$("$@" 2>/dev/null)" >/dev/null 2>&1; env -0'
_LMOD = "/usr/share/lmod/lmod/libexec/lmod"


def load(name: str, earlier: Mapping[str, str | None] | None = None) -> Changes:
    """Return the changes of `earlier` plus those of this module. Raise MissingPart if it fails.

    Exit codes and the output of `avail` differ between versions, so success is judged by the list
    of loaded modules.
    """
    before = environment_with(earlier or {})
    changes = {**(earlier or {}), **_apply("load", name, before)}
    after = environment_with(changes)
    added = set(_loaded(after)) - set(_loaded(before))
    # Lmod accepts the start of a name for the whole name. That does not count as an alias.
    may_be_alias = added and not any(module.startswith(name) for module in added)
    is_alias = may_be_alias and _is_alias(name, before)
    if not (_is_loaded(after, name) or is_alias):
        raise MissingPart(f"the module {name} cannot be loaded")
    return changes


def unload(name: str, earlier: Mapping[str, str | None] | None = None) -> Changes:
    """Add to `earlier` the changes of unloading a module, which need not be loaded."""
    before = environment_with(earlier or {})
    return {**(earlier or {}), **(_apply("unload", name, before) if _loaded(before) else {})}


def as_shell(changes: Mapping[str, str | None]) -> list[str]:
    """Return shell commands that make these changes."""
    return [
        f"unset {name};" if value is None else f"export {name}={shlex.quote(value)};"
        for name, value in sorted(changes.items())
        if name.isidentifier()
    ]


def _apply(action: str, name: str, environ: Mapping[str, str]) -> Changes:
    if not name or name.startswith("-"):
        raise MissingPart(f'"{name}" is not the name of a module')
    argv = [_command(environ), "sh", action, name]
    listings = check_output("sh", "-c", _APPLY, "sh", *argv, env=_exactly(environ)) or "\0\0"
    before, after = (
        dict(entry.partition("=")[::2] for entry in listing.split("\0") if entry)
        for listing in listings.partition("\0\0")[::2]
    )
    changed = {key for key in {*before, *after} if before.get(key) != after.get(key)}
    return {key: after.get(key) for key in changed - {"_"}} if after else {}


def _is_alias(name: str, environ: Mapping[str, str]) -> bool:
    """Tell whether a name that loaded other modules is an alias for them.

    A module that fails to load may still load those that it needs, but only one that works exits 0.
    """
    script = 'code=$("$@" 2>/dev/null) && eval "$code" >/dev/null 2>&1'
    argv = [_command(environ), "sh", "load", name]
    return check_output("sh", "-c", script, "sh", *argv, env=_exactly(environ)) is not None


def _command(environ: Mapping[str, str]) -> str:
    named = [environ.get("LMOD_CMD"), environ.get("MODULES_CMD")]
    found = [*named, shutil.which("modulecmd", path=environ.get("PATH")), _LMOD]
    if program := next((one for one in found if one and Path(one).is_file()), None):
        return program
    raise MissingPart("neither Environment Modules nor Lmod is installed")


def _exactly(environ: Mapping[str, str]) -> Changes:
    """Return the changes that turn fabci's environment into `environ`."""
    return {**dict.fromkeys(os.environ), **environ}


def _loaded(environ: Mapping[str, str]) -> list[str]:
    return list(filter(None, environ.get("LOADEDMODULES", "").split(":")))


def _is_loaded(environ: Mapping[str, str], name: str) -> bool:
    return any(f"{module}/".startswith(f"{name.rstrip('/')}/") for module in _loaded(environ))
