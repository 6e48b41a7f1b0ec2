"""The task reference."""

import textwrap
from collections import Counter, defaultdict

from fabci.runtime.definition import CONFIG
from fabci.tasks import namespace
from fabci.tasks.flags import DRY_RUN, OUT, TAP
from tests.manual.pages import NOTICE, anchor, prose, quoted, table


def _place(name):
    collection, _, own = name.rpartition(".")
    return collection, name != "ucx.run-tests", own  # it has the flags that its parts share


TASKS = {name: namespace[name] for name in sorted(namespace.task_names, key=_place)}
USES = Counter(flag for task in TASKS.values() for flag in task.flags.values())
_COMMON = (CONFIG, OUT, DRY_RUN, TAP)
_WIDELY_USED = 5
"""A flag that this many tasks take is explained under the first of them."""
_MANY = 20
"""A task that takes this many flags of another, and those are all, only points to that one."""
_INTRODUCTION = f"""# Task reference

{NOTICE}
`fabci TASK --help` prints the same. `VALUE...` marks a flag that can be repeated, and a name in
capitals is an argument that needs no flag. A flag overrides the [setting](settings-reference.md)
beside it."""


def render():
    summaries = ([_link(name), prose(task.__doc__)] for name, task in TASKS.items())
    parts = [_INTRODUCTION, table(["Task", "What it does"], summaries)]
    parts += ["## Common flags", _flags(_COMMON)]
    models = {name: _model(name) for name in TASKS}
    for name, task in TASKS.items():
        parts += [f"## `{name}`", prose(task.__doc__)]
        parts += _flags_of(name, models[name], in_full=name in models.values())
    return "\n\n".join(parts) + "\n"


def _model(name):
    """The task of the same collection whose many flags this one has too, and perhaps more."""
    own, collection = set(TASKS[name].flags.values()), name.rpartition(".")[0]
    for other in TASKS:
        flags = set(TASKS[other].flags.values())
        if other.rpartition(".")[0] == collection and len(flags) >= _MANY and flags <= own:
            return other if collection and other != name else None
    return None


def _flags_of(name, model, in_full):
    own, shared = [], defaultdict(list)
    for flag in TASKS[name].flags.values():
        first = next(other for other, task in TASKS.items() if flag in task.flags.values())
        if model and flag in TASKS[model].flags.values():
            continue
        if flag in _COMMON:
            shared["[Common flags](#common-flags)"].append(flag.option)
        elif in_full or first == name or flag.positional or USES[flag] < _WIDELY_USED:
            own.append(flag)
        else:
            shared[f"As in {_link(first)}"].append(flag.option)
    lines = [f"All flags of {_link(model)}."] if model else []
    lines += [f"{where}: {quoted(options)}." for where, options in sorted(shared.items())]
    wrap = textwrap.TextWrapper(100, "- ", "  ", break_on_hyphens=False, break_long_words=False)
    return filter(None, [own and _flags(own), "\n".join(map(wrap.fill, lines))])


def _flags(flags):
    rows = ([_usage(f), prose(f.help), quoted(filter(None, [f.setting]))] for f in flags)
    return table(["Flag", "Meaning", "Setting"], rows)


def _usage(flag):
    if flag.positional:
        return f"`{flag.name.upper()}`"
    value = {bool: "", list: " VALUE..."}.get(flag.kind, " VALUE")
    return quoted([f"-{flag.short}"] * bool(flag.short) + [flag.option + value])


def _link(name):
    return f"[`{name}`](#{anchor(name)})"
