"""Reads the CI scripts of the UCX under test, without running them."""

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from packaging.version import Version

from fabci.suites.ucx import facts
from fabci.suites.ucx.facts import Fact

JENKINS = "contrib/test_jenkins.sh"
_NAMESPACE, _COMMON = "contrib/test_namespace.sh", "buildlib/tools/common.sh"
_FUNCTION = re.compile(
    r"^(?:function +(\w+)(?: *\(\))?|(\w+) *\(\))\s*\{(?:([^\n]*)\}[ \t]*$|(.*?)^\})",
    re.MULTILINE | re.DOTALL,
)
_TASK = re.compile(r"\bdo_distributed_task +\d+ +\d+ +([\w./-]+)")
_EXPORT = re.compile(r'^\s*export (UCX_\w+)="?([^"$\s]+)"?$', re.MULTILINE)


@dataclass(frozen=True)
class UcxScript:
    """What test_jenkins.sh and its companions state. Without them, the version decides."""

    source: Path | None = None
    version: Version | None = None
    """None is taken for the oldest version that fabci supports."""
    functions: Mapping[str, str] = field(default_factory=dict)
    """The text of each function, without comments. It is empty if there is no script."""

    @classmethod
    def read(cls, source: Path | None, version: Version | None = None) -> "UcxScript":
        """Read the scripts in `source`. `version` is the installed one, if that is known."""
        if not source:
            return cls(None, version)
        declared = _text(source / "configure.ac")
        numbers = re.findall(r"define\(\[ucx_ver_m(?:aj|in)or\], *(\d+)", declared)
        functions = {}
        if jenkins := _text(source / JENKINS):
            found = _FUNCTION.findall(f"{jenkins}\n{_text(source / _NAMESPACE)}")
            functions = {one or other: line + lines for one, other, line, lines in found}
            functions[facts.TOP_LEVEL] = _FUNCTION.sub("", _text(source / _COMMON))
        return cls(source, Version(".".join(numbers)) if numbers else version, functions)

    def has(self, fact: Fact) -> bool:
        """Return whether this UCX has the fact: by its script, or without one by its version."""
        return bool(self._find(fact)) if self.functions else self._is_at_least(fact.since)

    def words(self, fact: Fact) -> list[str]:
        """Return a fact's value as the script states it, or else its default.

        It is empty for a version of UCX that does not have the fact yet.
        """
        if (stated := self._stated(fact)) is not None:
            return stated
        return fact.default.split() if self._is_at_least(fact.since) else []

    def exports(self, function: str) -> dict[str, str]:
        """Return the variables of UCX to which a function gives a fixed value."""
        return dict(_EXPORT.findall(self.functions.get(function, "")))

    def gaps(self) -> Iterator[tuple[str, str]]:
        """Yield a name and a reason for each thing that the scripts do and fabci does not."""
        if not self.functions and self.version and self.version > Version(facts.NEWEST):
            yield (
                JENKINS,
                (
                    f"UCX {self.version} came without {JENKINS}, so fabci runs the tests of "
                    f"{facts.NEWEST} and cannot tell what is new"
                ),
            )
        for name, text in self.functions.items():
            if name in facts.NOT_REPLACED:
                yield name, f"fabci has no replacement for {name}: {facts.NOT_REPLACED[name]}"
            elif name in facts.REPLACED:
                yield from self._unknown_names(name, text)
            elif name not in (facts.TOP_LEVEL, *facts.HELPERS_OF_NOT_REPLACED):
                yield name, f"fabci does not know the function {name}, and does not run it"
        for fact in facts.VALUES:
            is_due = self.functions.get(fact.function) and self._is_at_least(fact.since)
            if is_due and self._stated(fact) is None:
                place = fact.function or _COMMON
                reason = f'fabci cannot read a value from {place}, and takes "{fact.default}"'
                yield f"{place}[{fact.default}]", reason

    def _unknown_names(self, function: str, text: str) -> Iterator[tuple[str, str]]:
        for fact in facts.VALUES:  # fabci runs whatever these hold
            if fact.function == function:
                text = re.sub(fact.pattern, "", text, count=1, flags=re.MULTILINE)
        for name in sorted(set(_TASK.findall(text)) - {*self.functions, *facts.REPLACED}):
            yield (
                f"{function}[{name}]",
                f"{function} runs {name} of another file, and fabci does not",
            )
        for kind, (pattern, known) in facts.KNOWN_NAMES.items():
            for name in sorted(set(re.findall(pattern, text)) - set(known.split())):
                yield f"{function}[{name}]", f"{function} runs {kind} {name}, and fabci does not"

    def _find(self, fact: Fact) -> re.Match[str] | None:
        text = self.functions.get(fact.function)
        return None if text is None else re.search(fact.pattern, text, re.MULTILINE)

    def _stated(self, fact: Fact) -> list[str] | None:
        try:
            return (shlex.split(found[1]) or None) if (found := self._find(fact)) else None
        except ValueError:  # an open quotation or a continued line
            return None

    def _is_at_least(self, version: str) -> bool:
        return version == facts.OLDEST or bool(self.version and self.version >= Version(version))


def _text(path: Path) -> str:
    text = path.read_text(errors="replace") if path.is_file() else ""
    return re.sub(r"^[ \t]*#.*\n", "", text, flags=re.MULTILINE)
