"""Reads the test lists out of an installed runfabtests.sh, without running it."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from fabci.model.errors import unknown

NEGATIVE = "negative"
PROVIDER = "provider"
USUAL_SETS = (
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
class TestLists:
    sets: Mapping[str, Sequence[str]]
    """Command lines by set. Provider-specific sets are named `prov_NAME`."""
    groups: Mapping[str, Sequence[str]]
    """Names that stand for several sets, such as `quick`."""

    def expand(self, names: Sequence[str], provider: str) -> list[str]:
        """The sets that `names` stand for, in order. As upstream, `unit` brings `negative`."""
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


def read_test_lists(script: str) -> TestLists:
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
    return TestLists(sets, groups)


def _array(script: str, start: int, name: str) -> list[str]:
    tests: list[str] = []
    for token in _WORD_OR_END.finditer(script, start):
        if token["end"]:
            return tests
        if token["word"]:
            tests += filter(str.strip, shlex.split(token["word"]))
    raise ValueError(f"the list {name}_tests never ends")
