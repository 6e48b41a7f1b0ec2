"""The task reference. It describes each flag once, in a shared group or under one task."""

import itertools
import textwrap
from collections import defaultdict

from fabci.tasks import namespace
from tests.manual.pages import NOTICE, anchor, prose, quoted

TASKS = {
    name: namespace[name]
    for name in sorted(namespace.task_names, key=lambda name: name.rpartition(".")[::2])
}


def _flags_of(task, options):
    by_option = {flag.option: flag for flag in TASKS[task].flags.values()}
    return [by_option[option] for option in options.split()]


_EVERYWHERE = _flags_of("build", "--config")
GROUPS = {
    "Common flags": _flags_of("run-fabtests", "--out --dry-run --tap"),
    "Source flags": _flags_of("build", "--source --ref --sha256"),
    "Build flags": _flags_of(
        "build", "--compiler --configure-flags --build-env --hardware --no-ccache"
    ),
    "Recipe flags": _flags_of("build", "--project --mode --enable --disable"),
    "Test flags": _flags_of(
        "run-fabtests", "--hosts --interface --retries --fail-fast --keep-cores"
    ),
    "Shard flags": _flags_of("run-fabtests", "--worker --nworkers --durations"),
}
_DESCRIBED_FIRST = ("build", "run-fabtests", "run-pipeline", "ec2.install", "ucx.run-ucp-hello")
"""A flag that several tasks take is described under the most general of them."""
_ORDER = list(dict.fromkeys([*_DESCRIBED_FIRST, *TASKS]))
_MANY = 15
"""A task that takes all flags of another one, and at least this many, refers to that task."""
_INTRODUCTION = f"""# Task reference

{NOTICE}
`fabci TASK --help` shows all flags of one task together. Here each flag is described once, and
other tasks link to it. `VALUE...` marks a flag that can be repeated, and a name in capitals is a
positional argument. In parentheses is the [setting](settings-reference.md) that a flag overrides.

Every task takes:"""


def render():
    parts = [_INTRODUCTION, _describe(_EVERYWHERE), _index()]
    for title, flags in GROUPS.items():
        parts += [f"## {title}", _describe(flags)]
    for name, task in TASKS.items():
        parts += [f"## `{name}`", *_section(name, list(task.flags.values()))]
    return "\n\n".join(filter(None, parts)) + "\n"


def home(flag):
    """Return the heading under which a flag is described."""
    for title, flags in GROUPS.items():
        if flag in flags:
            return title
    return next(f"`{name}`" for name in _ORDER if flag in TASKS[name].flags.values())


def help_of(flag):
    """Return a flag's help, without what `VALUE...` already says."""
    return prose(flag.help.replace(" Can be repeated.", ""))


def _index():
    """Link to every task outside a collection, and to the first task of each collection."""
    plain, collections = [], []
    for collection, names in itertools.groupby(TASKS, key=lambda name: name.rpartition(".")[0]):
        if collection:
            collections.append(f"[`{collection}.*`](#{anchor(next(names))})")
        else:
            plain = [_link(f"`{name}`") for name in names]
    return textwrap.fill(
        f"The tasks are {', '.join(plain + collections)}.", 100, break_on_hyphens=False
    )


def _model(name):
    """Return an earlier task all of whose many flags this task takes too, or None."""
    own = set(TASKS[name].flags.values())
    for other in _ORDER[: _ORDER.index(name)]:
        flags = set(TASKS[other].flags.values())
        if len(flags) >= _MANY and flags <= own:
            return other
    return None


def _section(name, flags):
    model = _model(name)
    inherited = [*_EVERYWHERE, *(TASKS[model].flags.values() if model else ())]
    by_home = defaultdict(list)
    for flag in flags:
        if flag not in inherited:
            by_home[f"`{name}`" if flag.positional else home(flag)].append(flag)
    own = by_home.pop(f"`{name}`", [])
    whole = [f"`{model}`"] if model else []
    whole += [title for title in GROUPS if set(by_home.get(title, ())) == set(GROUPS[title])]
    shared = [f"- All of {', '.join(_link(title.lower()) for title in whole)}."] if whole else []
    others = [
        f"[`{flag.option}`](#{anchor(title)})"
        for title, some in by_home.items()
        if title not in whole
        for flag in some
    ]
    shared += [f"- Also {', '.join(others)}."] if others else []
    return [prose(TASKS[name].__doc__), "\n".join(filter(None, [_describe(own), *shared]))]


def _describe(flags):
    lines = []
    for flag in flags:
        setting = f" (`{flag.setting}`)" if flag.setting else ""
        lines.append(f"- {_usage(flag)}{setting}: {help_of(flag)}")
    return "\n".join(lines)


def _usage(flag):
    if flag.positional:
        return f"`{flag.name.upper()}`"
    value = {bool: "", list: " VALUE..."}.get(flag.kind, " VALUE")
    return quoted([f"-{flag.short}"] * bool(flag.short) + [flag.option + value])


def _link(heading):
    return f"[{heading}](#{anchor(heading)})"
