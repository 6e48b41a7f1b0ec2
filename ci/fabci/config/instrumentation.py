"""The instrumented modes, which every recipe has: what they add to a build and to a test."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fabci.config.settings import Recipe


@dataclass(frozen=True)
class Instrumentation:
    """A mode in which the compiler adds checks or counters to every program and library."""

    tool: str
    """The name of what is added, for messages. A sanitizer prints this name itself."""
    flags: Sequence[str]
    """Arguments for every call of the compiler, whether it compiles or links."""
    mark: str
    """A name that every instrumented program and library holds, with gcc and with clang."""
    gcc_flags: Sequence[str] = ()
    """Further arguments that only gcc gets."""
    build_env: Mapping[str, str] = field(default_factory=dict)
    """Variables for the programs that a build runs, such as configure's probes."""
    options: Mapping[str, str] = field(default_factory=dict)
    """The runtime's options for tests, by variable. The sanitizer's own variable is the first."""
    to_accept_reports: str = ""
    """Options that keep a report out of the exit code, so that an accepted one fails nothing."""
    to_allow_preloads: str = ""
    """Options with which the runtime starts although another library was loaded before it."""
    suppressions: Mapping[str, str] = field(default_factory=dict)
    """For each variable, the name of a file of suppressions that a source tree may have."""
    counts: bool = False
    """The programs write gcov's counts."""

    @property
    def variable(self) -> str | None:
        """The variable that holds the sanitizer's own options."""
        return next(iter(self.options), None)


# gcc documents that sanitizers cause false warnings, on which a project's -Werror would stop.
_FALSE_WARNINGS = tuple(
    f"-Wno-{name}"
    for name in (
        *("maybe-uninitialized", "array-bounds", "nonnull", "format-overflow"),
        *("format-truncation", "stringop-overflow", "stringop-truncation", "tsan"),
    )
)
# Tests of limits expect malloc to return NULL. clang needs a program to name the frames.
_COMMON_OPTIONS = "allocator_may_return_null=1:symbolize=1:allow_addr2line=1"

INSTRUMENTED = {
    "asan": Instrumentation(
        tool="AddressSanitizer",
        flags=("-g", "-fno-omit-frame-pointer", "-fsanitize=address,undefined"),
        gcc_flags=_FALSE_WARNINGS,
        mark="__asan_init",
        build_env={"ASAN_OPTIONS": "detect_leaks=0"},
        options={
            # CUDA maps memory into the shadow gap.
            "ASAN_OPTIONS": f"{_COMMON_OPTIONS}:detect_leaks=1:protect_shadow_gap=0:print_legend=0",
            "UBSAN_OPTIONS": "print_stacktrace=1",
        },
        # An error that ends the process must not look like success then.
        to_accept_reports="exitcode=0:abort_on_error=1",
        to_allow_preloads="verify_asan_link_order=0",
        suppressions={
            "ASAN_OPTIONS": "asan.supp",
            "LSAN_OPTIONS": "lsan.supp",
            "UBSAN_OPTIONS": "ubsan.supp",
        },
    ),
    "tsan": Instrumentation(
        tool="ThreadSanitizer",
        flags=("-g", "-fno-omit-frame-pointer", "-fsanitize=thread"),
        gcc_flags=_FALSE_WARNINGS,
        mark="__tsan_init",
        build_env={"TSAN_OPTIONS": "report_bugs=0"},
        options={"TSAN_OPTIONS": f"{_COMMON_OPTIONS}:second_deadlock_stack=1"},
        to_accept_reports="exitcode=0:abort_on_error=1",
        suppressions={"TSAN_OPTIONS": "tsan.supp"},
    ),
    "cov": Instrumentation(
        tool="gcov",
        flags=("-g", "--coverage", "-fprofile-update=atomic"),
        mark="GCOV_FABCI_TEST",  # in builds/save_counts.c
        counts=True,
    ),
}


def modes_of(recipe: Recipe) -> list[str]:
    """Return the modes in which a recipe can be built: its own, then the instrumented ones."""
    return list(dict.fromkeys([*recipe.modes, *INSTRUMENTED]))


def plain_modes_of(recipe: Recipe) -> list[str]:
    """Return a recipe's modes without the instrumented ones."""
    return [mode for mode in recipe.modes if mode not in INSTRUMENTED]


def base_mode(recipe: Recipe, mode: str) -> str:
    """Return the mode whose flags a recipe is built with: `mode` if it has it, else its first."""
    return mode if mode in recipe.modes else next(iter(recipe.modes), "reg")
