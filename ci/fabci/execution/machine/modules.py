"""Environment Modules, Lmod and Spack. They change the environment of commands, never fabci's.

modules.sh does the loading, on the machine where the commands run, since only that machine knows
its modules.
"""

import functools
import os
import shlex
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from fabci.execution import short_commands
from fabci.model.errors import EXIT_INFRASTRUCTURE, MissingPart

Changes = dict[str, str | None]
"""Changes to an environment, in which None removes a variable."""
_Env = Mapping[str, str | None]
_CheckOutput = Callable[..., str | None]
"""`Host.check_output` of the machine that loads."""
_SEPARATOR = "\0=\0"


class NamesSoftware(Protocol):
    """A table of the settings that has the keys `modules` and `spack`."""

    @property
    def modules(self) -> Sequence[str]: ...

    @property
    def spack(self) -> str | None: ...


@dataclass(frozen=True)
class SoftwareEnvironment:
    """Modules to load in this order, and a Spack environment to activate after them."""

    modules: Sequence[str] = ()
    spack: str | None = None

    @classmethod
    def of(cls, *tables: NamesSoftware | None) -> "SoftwareEnvironment":
        """Combine tables. Only one Spack environment can be active, so the last one counts."""
        given = [table for table in tables if table]
        spack = next((table.spack for table in reversed(given) if table.spack), None)
        return cls(list(dict.fromkeys(name for table in given for name in table.modules)), spack)

    def __bool__(self) -> bool:
        return bool(self.modules or self.spack)

    @property
    def code(self) -> str:
        """The calls of modules.sh's functions that load this."""
        calls = [f"_load_module {shlex.quote(name)}" for name in self.modules]
        calls += [f"_activate_spack {shlex.quote(self.spack)}"] if self.spack else []
        return " && ".join(calls)

    def around(self, argv: Sequence[str]) -> list[str]:
        """Return a command that loads this where it runs, and then executes `argv`."""
        if not self:
            return list(argv)
        script = f'{_functions()}\n{self.code} || exit {EXIT_INFRASTRUCTURE}\nexec "$@"'
        return ["sh", "-c", script, "sh", *argv]

    def load(
        self,
        earlier: _Env | None = None,
        check_output: _CheckOutput = short_commands.check_output,
        host: str = "",
    ) -> Changes:
        """Return the changes of `earlier` plus those of loading this. Raises MissingPart."""
        earlier = earlier or {}
        return _changes_of(self.code, earlier, check_output, host) if self else dict(earlier)


class HostSoftware:
    """The software that all commands on one host get. It is loaded for the first of them."""

    def __init__(
        self, software: SoftwareEnvironment, check_output: _CheckOutput, host: str
    ) -> None:
        self.wanted = software
        self._load = functools.partial(software.load, None, check_output, host)
        self._changes: Changes | None = None
        self._lock = threading.RLock()

    @property
    def changes(self) -> Changes:
        with self._lock:
            if self._changes is None:
                self._changes = {}  # for the command that loads, which comes here again
                try:
                    self._changes = self._load()
                except BaseException:
                    self._changes = None
                    raise
            return self._changes

    def under(self, env: _Env) -> Changes:
        """Add the software's variables to a command's own, which win. Search paths are merged."""
        merged = {**self.changes, **env}
        for name, own in env.items():
            if own and name.endswith("PATH") and (loaded := self.changes.get(name)):
                merged[name] = _merge_paths(own, loaded, os.environ.get(name, ""))
        return merged


def load(name: str, earlier: _Env | None = None) -> Changes:
    """Return the changes of `earlier` plus those of a module of this machine."""
    return SoftwareEnvironment([name]).load(earlier)


def unload(name: str, earlier: _Env | None = None) -> Changes:
    """Add to `earlier` the changes of unloading a module, which need not be loaded."""
    if not short_commands.environment_with(earlier := earlier or {}).get("LOADEDMODULES"):
        return dict(earlier)
    if not name or name.startswith("-"):
        raise MissingPart(f'"{name}" is not the name of a module')
    code = f"_unload_module {shlex.quote(name)}"
    return _changes_of(code, earlier, short_commands.check_output, "")


def as_shell(changes: _Env) -> list[str]:
    """Return shell commands that make these changes."""
    return [
        f"unset {name};" if value is None else f"export {name}={shlex.quote(value)};"
        for name, value in sorted(changes.items())
        if name.isidentifier()
    ]


@functools.cache
def _functions() -> str:
    lines = Path(__file__).with_name("modules.sh").read_text().splitlines()
    return "\n".join(line for line in lines if line and not line.lstrip().startswith("#"))


def _changes_of(code: str, earlier: _Env, check_output: _CheckOutput, host: str) -> Changes:
    """Run shell code, and return `earlier` plus what that does to the environment."""
    # The first listing is of the same shell before the change, so what a shell adds cancels out.
    separate = 'printf "\\0=\\0"'
    script = f"{_functions()}\nenv -0; {separate}; {{ {code}; }} 2>&1 && {separate} && env -0; true"
    before, *rest = (check_output("sh", "-c", script, env=earlier) or "").split(_SEPARATOR)
    if len(rest) != 2:
        *details, cause = _lines(rest) or ["loading modules or Spack failed or timed out"]
        detail = f" ({' '.join(details)[:300]})" if details else ""
        raise MissingPart(f"{cause}{f' on {host}' if host else ''}{detail}")
    old, new = (
        dict(entry.partition("=")[::2] for entry in listing.split("\0") if entry)
        for listing in (before, rest[1])
    )
    changed = {name for name in {*old, *new} - {"_"} if old.get(name) != new.get(name)}
    return {**earlier, **{name: new.get(name) for name in sorted(changed)}}


def _lines(texts: Iterable[str]) -> list[str]:
    return [line.strip() for text in texts for line in text.splitlines() if line.strip()]


def _merge_paths(own: str, loaded: str, inherited: str) -> str:
    """Put a module's directories after a command's own, but before those that it only inherited."""
    entries, usual = own.split(":"), set(inherited.split(":"))
    first = [entry for entry in entries if entry not in usual]
    return ":".join(dict.fromkeys(filter(None, [*first, *loaded.split(":"), *entries])))
