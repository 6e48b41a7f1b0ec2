"""The settings reference."""

import json
import typing

import msgspec

from fabci.config import loading as reader
from fabci.config.json_schema import default_of, field_docstrings
from fabci.config.plugins import load_shipped_tables, setting_types, settings_class
from fabci.config.schema import value_type, variable_for
from tests.manual.pages import DOCS, NOTICE, anchor, prose, quoted, table
from tests.manual.tasks import TASKS, home

PAGE_OF = {
    "": "settings.md",
    "matrix": "settings.md#the-matrix",
    **dict.fromkeys(["build", "compilers"], "builds.md"),
    "recipes": "builds.md#your-own-recipes",
    "tests": "projects.md#programs-pairs-and-mpi-tests",
    "submit": "builds.md#builds-as-jobs",
    "fabtests": "libfabric.md#fabtests",
    "multinode": "libfabric.md#fi_multinode",
    "middleware": "mpi.md#mpi-and-middleware",
    "mpis": "mpi.md#mpis",
    "suites": "mpi.md#your-own-mpi-suites",
    "ucx": "ucx.md#ucx",
    "gtest": "suites.md#googletest",
    "fabric": "fabric.md#checking-a-cluster",
    "perftest": "fabric.md#rdma-benchmarks",
    "ssh": "hosts.md#connections",
    **dict.fromkeys(["pipeline", "job", "classes"], "pipelines.md#jobs"),
    **dict.fromkeys(["slurm", "pbs"], "pipelines.md#slurm-and-pbs"),
    "sites": "pipelines.md#sites",
    "containers": "environments.md#containers",
    "change": "pipelines.md#skipping-and-releases",
    **dict.fromkeys(["mail", "summaries"], "pipelines.md#summaries"),
    "workspace": "pipelines.md#the-workspace",
    **dict.fromkeys(["ec2", "ec2_matrix"], "ec2.md"),
    "install": "ec2.md#installing-software",
    "known_failures": "results.md#known-failures",
    "accepted_diagnostics": "results.md#diagnostics",
    "history": "regressions.md#the-history",
    "limits": "regressions.md#fixed-limits",
    "performance": "regressions.md#how-measurements-are-judged",
}
"""Where each table is explained."""
LEGACY = {**reader._LEGACY_VARIABLES, **reader._STEP_VARIABLES, **reader._AWS_VARIABLES}
# These depend on the user and the working directory, so the schema has none.
_DEFAULTS = {"cache": "~/.cache/fabci", "state": "~/.local/state/fabci", "out": reader.DEFAULT_OUT}
_GENERAL = ("build", "run-fabtests", "run-pipeline", "create-instance", "run-middleware")
"""Where tasks word the help of one setting differently, theirs is not about a special case."""
_NOTATIONS = {
    "commas": "names",
    "environment": "variables",
    "sha256": "SHA-256",
    "ports": "port range",
}
_SCALARS = {bool: "boolean", int: "integer", float: "number", str: "string"}
_INTRODUCTION = f"""# Settings reference

{NOTICE}
[Settings](settings.md) explains the [types](settings.md#types) and which layer wins. Each table
links to the page that explains it, and a key that has a flag links to that flag's description.

Each table gives the form of its variables, with `KEY` in capitals. A table without any can be set
only in the file. Other variables are those of [the original scripts](migration.md), the strongest
first. One marked † is read only by tasks that take `--label`, and by the AWS pipelines."""


def all_tables(struct=None, path=(), is_list=False):
    """The heading, the path and the plain fields of each table, in the order of the schema."""
    load_shipped_tables()
    struct, plain, below = struct or settings_class(), [], []
    for field in msgspec.structs.fields(struct):
        kind, arguments, _, fields = value_type(field.type)
        if fields:
            below += all_tables(kind, (*path, field.name))
        elif kind not in (list, dict) or not value_type(arguments[-1]).fields:
            plain.append(field)
        elif kind is list:
            below += all_tables(arguments[0], (*path, field.name), is_list=True)
        else:
            below += all_tables(arguments[1], (*path, field.name, "NAME"))
    heading = ("`[[{}]]`" if is_list else "`[{}]`").format(".".join(path)) if path else "Top level"
    return [(heading, path, struct, plain), *below]


def link_of(path):
    name = path[0] if path else ""
    if name not in PAGE_OF:
        raise LookupError(f"add the page that explains [{name}] to PAGE_OF in {__file__}")
    return PAGE_OF[name]


def page_of(path):
    return DOCS / link_of(path).partition("#")[0]


def meaning(owner, path, name):
    """Return a link to a flag that sets the key, or else the field's docstring."""
    for task in (*_GENERAL, *TASKS):
        for flag in TASKS[task].flags.values():
            if flag.setting == ".".join([*path, name]):
                return f"[`{flag.option}`](task-reference.md#{anchor(home(flag))})"
    return prose(field_docstrings(owner).get(name, ""))


def render():
    found = all_tables()
    outermost = (heading for heading, path, _, _ in found if set(path[1:]) <= {"NAME"})
    parts = [_INTRODUCTION, ",\n".join(f"[{one}](#{anchor(one)})" for one in outermost)]
    for heading, path, owner, fields in found:
        title = page_of(path).read_text().partition("\n")[0].removeprefix("# ")
        about = f"{prose(owner.__doc__ or '')} See [{title}]({link_of(path)})."
        keys = [".".join([*path, field.name]) for field in fields]
        (has_variables,) = {key in setting_types() for key in keys}
        about += f" Variables: `{variable_for('.'.join([*path, 'KEY']))}`." * has_variables
        columns = {
            "Key": [f"`{field.name}`" for field in fields],
            "Type": [_type(field.type) for field in fields],
            "Default": [_default(path, field) for field in fields],
            "Meaning": [
                " ".join(filter(None, [meaning(owner, path, field.name), _older_variables(key)]))
                for field, key in zip(fields, keys, strict=True)
            ],
        }
        columns = {name: cells for name, cells in columns.items() if any(cells)}
        rows = zip(*columns.values(), strict=True)
        parts += [f"## {heading}", about.strip(), table(columns, rows)]
    return "\n\n".join(parts) + "\n"


def _type(annotation):
    kind, arguments, notation, _ = value_type(annotation)
    if notation.name:
        return _NOTATIONS.get(notation.name, notation.name)
    if kind is typing.Literal:
        return " or ".join(f"`{value}`" for value in sorted(arguments))
    if kind in (list, dict):
        return f"{'list' if kind is list else 'table'} of {_type(arguments[-1])}"
    schema = msgspec.json.schema(annotation)
    schema = schema.get("anyOf", [schema])[0]
    words = {"minimum": "from", "maximum": "to"}
    bounds = [f"{word} {schema[keyword]}" for keyword, word in words.items() if keyword in schema]
    return " ".join([_SCALARS[kind], *bounds])


def _default(path, field):
    if not path and field.name in _DEFAULTS:
        return f"`{_DEFAULTS[field.name]}`"
    if field.required:
        return "required"
    value = default_of(field)
    if value in (None, "", [], {}):
        return ""
    if value_type(field.type).notation.name == "duration":
        units = {"d": 86400, "h": 3600, "m": 60, "s": 1}.items()
        value = next((f"{value / n:g}{unit}" for unit, n in units if not value % n), value)
    return f"`{json.dumps(value)}`"


def _older_variables(key):
    older = [name for name in reversed(LEGACY) if LEGACY[name] == key]
    marked = (quoted([name]) + "†" * (name in reader._AWS_VARIABLES) for name in older)
    return f"({', '.join(marked)})" if older else ""
