"""Reads runfabtests.sh without running it: its lists of tests, and how it runs each list."""

import enum
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from fabci.model.errors import unknown

NEGATIVE = "negative"
PROVIDER = "provider"
THREADED = "threaded"
NIC_AFFINITY = "nic_affinity_"
"""The start of the names under which the script reports the tests of fi_nic_affinity_test."""


class Kind(enum.Enum):
    """The ways in which runfabtests.sh runs a test."""

    SINGLE = enum.auto()
    NEGATIVE = enum.auto()
    PAIR = enum.auto()
    UBERTEST = enum.auto()
    MULTINODE = enum.auto()
    NIC_AFFINITY = enum.auto()
    UNKNOWN = enum.auto()
    """Only the script itself can run it."""

    @property
    def is_one_process(self) -> bool:
        return self in (Kind.SINGLE, Kind.NEGATIVE, Kind.NIC_AFFINITY)


# What the script has up to libfabric 2.7. Anything else in it is reported as not understood.
_USUAL_KINDS = {
    **dict.fromkeys(("unit", "regression"), Kind.SINGLE),
    NEGATIVE: Kind.NEGATIVE,
    **dict.fromkeys(("functional", "short", "standard", THREADED), Kind.PAIR),
    "complex": Kind.UBERTEST,
    "multinode": Kind.MULTINODE,
}
_CALLS = {
    "unit_test $test 0": Kind.SINGLE,
    "unit_test $test 1": Kind.NEGATIVE,
    "cs_test $test": Kind.PAIR,
    "cs_test $test --pin-core $PIN_CORE": Kind.PAIR,
    "complex_test $test $complex_type": Kind.UBERTEST,
    "complex_test $test $complex_cfg": Kind.UBERTEST,
    "multinode_test $test 3": Kind.MULTINODE,
}
_CONDITIONS = ("if [ ! -z $PIN_CORE ]; then", "else", "fi")
_OPTIONS = {*"vtpgefcsuTCLNRSbkPEGh", "pin-core", "help"}
_PLACEHOLDERS = ("GOOD_ADDR", "SERVER_ADDR")
_NIC_AFFINITY_FUNCTION = "run_nic_affinity_tests"

KNOWN_SETS = ("quick", "all", "verify", PROVIDER, *_USUAL_KINDS)
SINGLE_SETS = tuple(name for name, kind in _USUAL_KINDS.items() if kind.is_one_process)
"""The sets whose tests are one process each."""

_ARRAY = re.compile(r"^[ \t]*(?:declare +-\w+ +)?(\w+)_tests=\(", re.MULTILINE)
_OTHER_ARRAY = re.compile(
    r"^(?:(?:declare +-\w+ +)?(?!\w+_tests=)|[ \t]+(?=\w+_tests\+))(\w+\+?)=\(", re.MULTILINE
)
_WORD_OR_END = re.compile(
    r"""
    \#[^\n]* | \\\n | (?P<end> \) )
    | (?P<word> (?: "(?:\\.|[^"\\])*" | '[^']*' | [^\s()"'\\] )+ )
    """,
    re.VERBOSE,
)
_QUICK = re.compile(r'"quick".*\n\s*(?:local +(?:-r +)?)?tests="([\w ]+)"')
_ALL = re.compile(r"s/all/([\w,]+)/")
_LOOP = re.compile(r'for test in "\$\{(\w+)_tests\[@\]\}"; *do(.*?)\bdone\b', re.DOTALL)
_ENTRY_OF_ITS_OWN = re.compile(r'(?:el)?if \[\[? "\$test" ==? "([^"]+)" \]\]?; *then\s+(\w+)')
_BRANCHES = re.compile(r"^\s*case \$\{?ts\}? in$(.*?)^\s*esac", re.DOTALL | re.MULTILINE)
_GETOPT = re.compile(r"""(?:--options|getopts) +"?([\w:,]+)|--longoptions +"?([\w:,-]+)""")
_NIC_AFFINITY_NAMES = re.compile(
    rf"^function {_NIC_AFFINITY_FUNCTION}\b(?:(?!^\}}).)*?test_names=\(", re.DOTALL | re.MULTILINE
)


@dataclass(frozen=True)
class FabtestsLists:
    """The tests that runfabtests.sh lists."""

    sets: Mapping[str, Mapping[str, Kind]]
    """Command lines by set, each with its kind. Provider-specific sets are named `prov_NAME`."""
    groups: Mapping[str, Sequence[str]]
    """Names that stand for several sets, such as `quick`."""
    not_understood: Sequence[str]
    """A sentence for each part of the script that is new to fabci."""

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
    findings: list[str] = []
    loops = dict(_LOOP.findall(script))
    sets = {}
    for found in _ARRAY.finditer(script):
        name = NEGATIVE if found[1] == "neg_unit" else found[1]
        lines = _array(script, found.end(), f"{found[1]}_tests")
        sets[name] = _tests_of_set(script, name, lines, loops.get(found[1]), findings)
    if not any(sets.values()):
        raise ValueError("it holds no test lists such as unit_tests=( ... )")
    branches = _BRANCHES.search(script)
    for name in re.findall(r"^\s*(\w+)\)", branches[1] if branches else "", re.MULTILINE):
        if name not in sets:
            sets[name] = {name: Kind.UNKNOWN}
            findings.append(f"has no list for the set {name}, so only --runner upstream runs that")
    quick, everything = _QUICK.search(script), _ALL.search(script)
    groups = {
        "quick": quick[1].split() if quick else ["unit", "functional", "short"],
        "all": everything[1].split(",")
        if everything
        else [name for name in sets if name != "short" and not name.startswith("prov_")],
        "verify": ["complex"],
    }
    for group, definition in {"quick": quick, "all": everything}.items():
        if branches and not definition:
            guess = ", ".join(groups[group])
            findings.append(f"defines {group} in a way that fabci cannot read, so it is {guess}")
    findings += _unknown_arrays_and_options(script)
    return FabtestsLists(sets, groups, [f"runfabtests.sh {finding}" for finding in findings])


def _tests_of_set(
    script: str, name: str, lines: Sequence[str], loop: str | None, findings: list[str]
) -> dict[str, Kind]:
    """Return a set's tests with their kinds, given the body of the script's loop over them."""
    functions = dict(_ENTRY_OF_ITS_OWN.findall(loop or ""))
    kind = _kind_of_set(name, loop and _ENTRY_OF_ITS_OWN.sub("", loop), findings)
    tests: dict[str, Kind] = {}
    for line in lines:
        words = re.findall(r"\$\{?\w+\}?|\b[A-Z]+_ADDR\b", line)
        if functions.get(line) == _NIC_AFFINITY_FUNCTION and (names := _nic_affinity(script)):
            tests |= dict.fromkeys(names, Kind.NIC_AFFINITY)
        elif new := functions.get(line) or next((w for w in words if w not in _PLACEHOLDERS), ""):
            tests[line] = Kind.UNKNOWN
            findings.append(
                f'needs {new} for "{line}". fabci does not know that, so only --runner upstream '
                "runs the test"
            )
        else:
            tests[line] = kind
    return tests


def _kind_of_set(name: str, loop: str | None, findings: list[str]) -> Kind:
    usual = Kind.PAIR if name.startswith("prov_") else _USUAL_KINDS.get(name)
    if loop is None:
        if not usual:
            findings.append(f"does not show how it runs the set {name}, so fabci runs it as pairs")
        return usual or Kind.PAIR
    lines = (" ".join(line.replace('"', "").split()) for line in loop.splitlines())
    statements = [line for line in lines if line and line[0] != "#" and line not in _CONDITIONS]
    kind = next(filter(None, map(_CALLS.get, statements)), usual or Kind.UNKNOWN)
    if new := next((line for line in statements if line not in _CALLS), None):
        result = "only --runner upstream runs the set" if kind is Kind.UNKNOWN else "it is left out"
        findings.append(f"has `{new}` for the set {name}. fabci does not know that, so {result}")
    return kind


def _nic_affinity(script: str) -> list[str]:
    found = _NIC_AFFINITY_NAMES.search(script)
    names = _array(script, found.end(), "test_names") if found else []
    return [NIC_AFFINITY + name for name in names]


def _unknown_arrays_and_options(script: str) -> Iterator[str]:
    for name in _OTHER_ARRAY.findall(script):
        yield f"has {name}=( ... ), which fabci does not read"
    for letters, words in _GETOPT.findall(script):
        for name in [*re.findall(r"\w", letters), *re.findall(r"[\w-]+", words)]:
            if name not in _OPTIONS:
                yield (
                    f"has the option {'--' if words else '-'}{name}, which fabci does not know. "
                    "Give it in --runner-args, with --runner upstream"
                )


def _array(script: str, start: int, name: str) -> list[str]:
    tests: list[str] = []
    for token in _WORD_OR_END.finditer(script, start):
        if token["end"]:
            return tests
        if token["word"]:
            tests += filter(str.strip, shlex.split(token["word"]))
    raise ValueError(f"the list {name} never ends")
