"""Reads the markers and the options of an installed runfabtests.py, without running it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from fabci.model.errors import UsageError, unknown
from fabci.model.text import read_text

GROUPS = ("quick", "all", "verify", "ubertest", "complex")
"""The names of sets that are no markers. They can be listed, but not used in an expression."""

# What the suite has up to libfabric 2.7. Anything else in it is reported as not understood.
_MARKERS = """
    unit functional short standard multinode ubertest_all ubertest_quick ubertest_verify
    cuda_memory neuron_memory rocr_memory serial unstable pr_ci message_sizes fabric memory_type
    hw_cntr gda pre_release run_last
""".split()  # noqa: SIM905
_OPTIONS = """
    -t -v --marker-expression --expression --html --junit-xml --junit-logging --nworkers
    --good-address --exclusion-list --environments --exclusion-file --exclude-negative-tests
    --binpath --client-interface --server-interface --ubertest-config-file --timeout --pin-core
    --strict-fabtests-mode --additional-client-arguments --additional-server-arguments
    --oob-address-exchange --do-dmabuf-reg-for-hmem --randomize-test-order --randomize-seed
""".split()  # noqa: SIM905

_MARKER_LINES = re.compile(r"^markers *=(.*(?:\n[ \t]+.*)*)", re.MULTILINE)
_OWN_OPTION = re.compile(r"""add_argument\(\s*(?:["']-\w["'],\s*(?=["']))?["'](-[\w-]+)["']""")
_SHARED_OPTION = re.compile(r"^(\w+):((?:\n[ \t]+.*)*)", re.MULTILINE)
_OPERATORS = ("and", "or", "not")


def is_device_marker(name: str) -> bool:
    """Tell whether a marker, such as `cuda_memory`, is on tests that choose device memory."""
    return bool(re.fullmatch(r"\w+_memory", name))


@dataclass(frozen=True)
class PytestTree:
    """fabtests' pytest suite in a prefix."""

    prefix: Path

    @property
    def script(self) -> Path:
        return self.prefix / "bin" / "runfabtests.py"

    @cached_property
    def markers(self) -> list[str]:
        """The markers that pytest.ini declares."""
        found = _MARKER_LINES.search(self._text("pytest.ini"))
        return re.findall(r"^\s*(\w+)", found[1] if found else "", re.MULTILINE)

    def check_sets(self, sets: Sequence[str]) -> None:
        """Refuse a marker that the suite lacks. pytest would take `not typo` for every test."""
        for expression in (one for one in sets if one not in GROUPS):
            # The arguments of a marker, as in `fabric(name="efa")`, are no markers.
            bare = re.sub(r"\([^()]*=[^()]*\)", "", expression)
            for name in re.findall(r"[^\s()]+", bare):
                if name in GROUPS:
                    raise UsageError(f'"{name}" is no marker, so it cannot be in "{expression}"')
                if name not in (*_OPERATORS, *self.markers) and not self._is_used(name):
                    choices = [*self.markers, *GROUPS]
                    raise UsageError(f"runfabtests.py: {unknown('marker', name, choices)}")

    def not_understood(self) -> Iterator[str]:
        """Yield a sentence for each marker and option that is new to fabci."""
        for name in self.markers:
            if name not in _MARKERS:
                yield (
                    f"pytest.ini has the marker {name}, which fabci does not know. "
                    f"--suite {name} selects its tests"
                )
        for option in self._options():
            if option not in _OPTIONS:
                yield (
                    f"runfabtests.py has the option {option}, which fabci does not know. "
                    "Give it in --runner-args"
                )

    @property
    def _directory(self) -> Path:
        return self.prefix / "share" / "fabtests" / "pytest"

    def _text(self, name: str) -> str:
        return read_text(path) if (path := self._directory / name).is_file() else ""

    def _is_used(self, marker: str) -> bool:
        """pytest also takes a marker that is not declared."""
        use = re.compile(rf"\bmark\.{re.escape(marker)}\b")
        return any(use.search(read_text(path)) for path in self._directory.rglob("*.py"))

    def _options(self) -> Iterator[str]:
        yield from _OWN_OPTION.findall(read_text(self.script))
        for name, keys in _SHARED_OPTION.findall(self._text("options.yaml")):
            renamed = re.search(r"""longform: *["']?([\w-]+)""", keys)
            yield renamed[1] if renamed else "--" + name.replace("_", "-")
