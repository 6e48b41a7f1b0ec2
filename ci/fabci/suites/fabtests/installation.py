"""An installed fabtests: its programs, its configuration files and its test lists.

The lists are read out of runfabtests.sh, without running it.
"""

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.providers import Provider
from fabci.model.errors import UsageError, unknown
from fabci.model.text import read_text

NEGATIVE = "negative"
PROVIDER = "provider"
KNOWN_SETS = (
    *("quick", "all", "verify", NEGATIVE, PROVIDER),
    *("unit", "regression", "functional", "short", "standard", "complex", "multinode"),
)
_ARRAY = re.compile(r"^[ \t]*(?:declare +-\w+ +)?(\w+)_tests=\(", re.MULTILINE)
_WORD_OR_END = re.compile(
    r"""
    \#[^\n]* | \\\n | (?P<end> \) )
    | (?P<word> (?: "(?:\\.|[^"\\])*" | '[^']*' | [^\s()"'\\] )+ )
    """,
    re.VERBOSE,
)
_QUICK = re.compile(r'"quick".*\n\s*(?:local +(?:-r +)?)?tests="([\w ]+)"')
_ALL = re.compile(r"s/all/([\w,]+)/")


@dataclass(frozen=True)
class FabtestsLists:
    """The tests that runfabtests.sh lists."""

    sets: Mapping[str, Sequence[str]]
    """Command lines by set. Provider-specific sets are named `prov_NAME`."""
    groups: Mapping[str, Sequence[str]]
    """Names that stand for several sets, such as `quick`."""

    def expand(self, names: Sequence[str], provider: str) -> list[str]:
        """Return the sets that `names` stand for, in order.

        As upstream, `unit` includes `negative`.
        """
        chosen: list[str] = []
        for name in names:
            if name == PROVIDER:
                if f"prov_{provider}" not in self.sets:
                    raise ValueError(f"this fabtests has no tests specific to {provider}")
                chosen.append(f"prov_{provider}")
            elif name in self.groups or name in self.sets:
                for member in self.groups.get(name, [name]):
                    chosen += ["unit", NEGATIVE] if member == "unit" else [member]
            else:
                general = [known for known in self.sets if not known.startswith("prov_")]
                raise ValueError(unknown("test set", name, [*general, *self.groups, PROVIDER]))
        return [name for name in dict.fromkeys(chosen) if name in self.sets]


def read_test_lists(script: str) -> FabtestsLists:
    """Parse the text of runfabtests.sh. Raises ValueError if its lists cannot be read."""
    sets = {
        NEGATIVE if found[1] == "neg_unit" else found[1]: _array(script, found.end(), found[1])
        for found in _ARRAY.finditer(script)
    }
    if not any(sets.values()):
        raise ValueError("it holds no test lists such as unit_tests=( ... )")
    quick, everything = _QUICK.search(script), _ALL.search(script)
    groups = {
        "quick": quick[1].split() if quick else ["unit", "functional", "short"],
        "all": everything[1].split(",")
        if everything
        else [name for name in sets if name != "short" and not name.startswith("prov_")],
        "verify": ["complex"],
    }
    return FabtestsLists(sets, groups)


def _array(script: str, start: int, name: str) -> list[str]:
    tests: list[str] = []
    for token in _WORD_OR_END.finditer(script, start):
        if token["end"]:
            return tests
        if token["word"]:
            tests += filter(str.strip, shlex.split(token["word"]))
    raise ValueError(f"the list {name}_tests never ends")


@dataclass(frozen=True)
class FabtestsInstallation:
    """A prefix in which libfabric and fabtests are installed."""

    prefix: Path

    @property
    def script(self) -> Path:
        return self.prefix / "bin" / "runfabtests.sh"

    @property
    def configs(self) -> Path:
        return self.prefix / "share" / "fabtests" / "test_configs"

    def test_lists(self) -> FabtestsLists:
        if not self.script.is_file():
            raise UsageError(f"{self.prefix} has no fabtests: {self.script} does not exist")
        try:
            return read_test_lists(read_text(self.script))
        except ValueError as problem:
            raise UsageError(f"cannot read {self.script}: {problem}") from None

    def program(self, name: str) -> str:
        """Return a program's path. Early versions list their tests without the `fi_` prefix."""
        plain, prefixed = self.prefix / "bin" / name, self.prefix / "bin" / f"fi_{name}"
        return str(prefixed if prefixed.exists() and not plain.exists() else plain)

    def env(self) -> dict[str, str | None]:
        """Return the variables that make programs load this libfabric and its providers."""
        libraries = [path for name in ("lib", "lib64") if (path := self.prefix / name).is_dir()]
        loadable = [str(path / "libfabric") for path in libraries if (path / "libfabric").is_dir()]
        search = filter(None, [*map(str, libraries), os.environ.get("LD_LIBRARY_PATH")])
        return {
            "LD_LIBRARY_PATH": ":".join(search) or None,
            "FI_PROVIDER_PATH": ":".join(loadable) or None,
        }

    def exclude_file(self, provider: Provider, feature: str | None) -> Path | None:
        """Return the exclude file. As upstream, a utility provider's replaces the core's.

        `feature`, such as `cuda` or `io_uring`, may have a file of its own.
        """
        name = f"ofi_{provider.util}" if provider.util else provider.core
        for_feature = [f"{name}/{feature}.exclude", f"{name}/{name}-{feature}.exclude"]
        return self._first(
            *(for_feature if feature else []),
            f"{name}/{provider.core}/exclude",
            f"{name}/{name}.exclude",
            f"{name}/exclude",
        )

    def complex_config(self, provider: Provider, depth: str) -> Path | None:
        """Return fi_ubertest's configuration for a provider. `depth` is quick, all or verify."""
        if provider.util:
            return self._first(f"ofi_{provider.util}/{provider.core}.test")
        return self._first(f"{provider.core}/{depth}.test")

    def _first(self, *names: str) -> Path | None:
        return next((path for name in names if (path := self.configs / name).is_file()), None)
