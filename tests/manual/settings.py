"""The settings reference."""

import ast
import functools
import inspect
import itertools
import json

import msgspec
from msgspec import inspect as types

from fabci.config import loading as reader
from fabci.config.plugins import setting_types
from fabci.config.schema import unwrap, variable_for
from fabci.config.settings import Settings
from tests.manual.pages import DOCS, NOTICE, anchor, prose, quoted, table
from tests.manual.tasks import TASKS, home

PAGE_OF = {
    "": "settings.md",
    "matrix": "settings.md#the-matrix",
    **dict.fromkeys(["build", "compilers"], "builds.md"),
    "recipes": "builds.md#your-own-recipes",
    "submit": "builds.md#builds-as-jobs",
    "fabtests": "suites.md#fabtests",
    "multinode": "suites.md#fi_multinode",
    "middleware": "suites.md#mpi-and-middleware",
    "mpis": "suites.md#mpis",
    "suites": "suites.md#your-own-mpi-suites",
    "ucx": "suites.md#ucx",
    "gtest": "suites.md#googletest",
    "ssh": "hosts.md#connections",
    **dict.fromkeys(["pipeline", "job", "classes"], "pipelines.md#jobs"),
    **dict.fromkeys(["slurm", "pbs"], "pipelines.md#slurm-and-pbs"),
    "sites": "pipelines.md#sites",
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
_SCALARS = {
    types.BoolType: "boolean",
    types.IntType: "integer",
    types.FloatType: "number",
    types.StrType: "string",
    types.DateType: "date",
}
_INTRODUCTION = f"""# Settings reference

{NOTICE}
[Settings](settings.md) explains the [types](settings.md#types) and which layer wins. Each table
links to the page that explains it, and a key that has a flag links to that flag's description.

Variables after the `FABCI_` one are those of [the original scripts](ci.md), the strongest first.
One marked † is read only by tasks that take `--label`, and by the AWS pipelines. A key without a
variable can be set only in the file."""


def all_tables(schema=None, path=(), is_list=False):
    """The heading, the path and the plain fields of each table, in the order of the schema."""
    schema = schema or types.type_info(Settings)
    plain, below = [], []
    for field in schema.fields:
        inner, _ = unwrap(field.type)
        element = getattr(inner, "item_type", None) or getattr(inner, "value_type", None)
        if isinstance(inner, types.StructType):
            below += all_tables(inner, (*path, field.name))
        elif not isinstance(element, types.StructType):
            plain.append(field)
        elif isinstance(inner, types.ListType):
            below += all_tables(element, (*path, field.name), is_list=True)
        else:
            below += all_tables(element, (*path, field.name, "NAME"))
    heading = ("`[[{}]]`" if is_list else "`[{}]`").format(".".join(path)) if path else "Top level"
    return [(heading, path, schema.cls, plain), *below]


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
    return prose(_docstrings(owner).get(name, ""))


def render():
    found = all_tables()
    outermost = (heading for heading, path, _, _ in found if set(path[1:]) <= {"NAME"})
    parts = [_INTRODUCTION, ",\n".join(f"[{one}](#{anchor(one)})" for one in outermost)]
    for heading, path, owner, fields in found:
        title = page_of(path).read_text().partition("\n")[0].removeprefix("# ")
        about = f"{prose(owner.__doc__ or '')} See [{title}]({link_of(path)})."
        columns = {
            "Key": [f"`{field.name}`" for field in fields],
            "Type": [_type(field.type) for field in fields],
            "Default": [_default(path, field) for field in fields],
            "Variables": [_variables(".".join([*path, field.name])) for field in fields],
            "Meaning": [meaning(owner, path, field.name) for field in fields],
        }
        columns = {name: cells for name, cells in columns.items() if any(cells)}
        rows = zip(*columns.values(), strict=True)
        parts += [f"## {heading}", about.strip(), table(columns, rows)]
    return "\n\n".join(parts) + "\n"


@functools.cache
def _docstrings(owner):
    (definition,) = ast.parse(inspect.getsource(owner)).body
    return {
        field.target.id: after.value.value
        for field, after in itertools.pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }


def _type(schema):
    inner, notation = unwrap(schema)
    if notation:
        return _NOTATIONS.get(notation, notation)
    if isinstance(inner, types.LiteralType):
        return " or ".join(f"`{value}`" for value in inner.values)
    if isinstance(inner, types.ListType):
        return f"list of {_type(inner.item_type)}"
    if isinstance(inner, types.DictType):
        return f"table of {_type(inner.value_type)}"
    least, most = getattr(inner, "ge", None), getattr(inner, "le", None)
    bounds = [f"from {least}"] * (least is not None) + [f"to {most}"] * (most is not None)
    return " ".join([_SCALARS[type(inner)], *bounds])


def _default(path, field):
    if not path and field.name in _DEFAULTS:
        return f"`{_DEFAULTS[field.name]}`"
    if field.required:
        return "required"
    is_made = field.default_factory is not msgspec.NODEFAULT
    value = field.default_factory() if is_made else field.default
    if value in (None, "", [], {}):
        return ""
    if unwrap(field.type)[1] == "duration":
        units = {"d": 86400, "h": 3600, "m": 60, "s": 1}.items()
        value = next((f"{value / n:g}{unit}" for unit, n in units if not value % n), value)
    return f"`{json.dumps(value)}`"


def _variables(key):
    if key not in _with_variables():
        return ""
    older = [name for name in reversed(LEGACY) if LEGACY[name] == key]
    marked = (quoted([name]) + "†" * (name in reader._AWS_VARIABLES) for name in older)
    return ", ".join([quoted([variable_for(key)]), *marked])


_with_variables = functools.cache(setting_types)
