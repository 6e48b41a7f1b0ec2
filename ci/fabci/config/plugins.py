"""Imports plug-ins, and adds the tables of options that they declare to the settings.

A plug-in is a Python file or module that registers suites, log formats or schedulers when it is
imported. It is named by the setting `plugins`, or by an entry point in the group `fabci.plugins`.
"""

import dataclasses
import functools
import importlib.util
import os
import re
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec

from fabci.config.files import ENTRY_POINT_GROUP, has_entry_points, read_toml, settings_file
from fabci.config.notations import COMMAS, Plugins, is_plugin_file
from fabci.config.schema import Origin, plain_keys, value_type, variable_for
from fabci.config.settings import Settings
from fabci.config.tables import (
    SHIPPED_SCHEDULERS,
    SHIPPED_SUITES,
    for_each_table,
    import_shipped,
    modules_of,
)
from fabci.model.errors import FabciError, UsageError, explain

_SHIPPED = (SHIPPED_SUITES, SHIPPED_SCHEDULERS)
_OPTION_TYPES = (str, int, float, bool, typing.Literal)

_attempts: dict[str, str | None] = {}
"""Each file and module that was named so far, with the error message if it failed to load."""


class PluginError(UsageError):
    """A plug-in failed to load. The message is one line."""


class _Table(typing.NamedTuple):
    options: type
    struct: type[msgspec.Struct]
    """The same fields as in `options`, in the form that the settings are checked against."""


_tables: dict[str, _Table] = {}


def load_plugins(config: str | None = None) -> None:
    """Import the installed plug-ins and those that the settings name, each once per process.

    This runs code that the settings file names. For a task that must not trust that file, such as
    `pipeline.trusted-settings`, do not call it. Raises UsageError if the file is not valid TOML,
    and PluginError if a plug-in fails to load.
    """
    file = settings_file(config)
    # A pipe can be read only once, and `load_settings` reports a file that is missing.
    load_for_file(file, read_toml(file) if file and file.is_file() else {}, os.environ)


def load_for_file(file: Path | None, table: Mapping[str, Any], environ: Mapping[str, str]) -> None:
    """Do what `load_plugins` does, for a settings file that has been read into `table`."""
    names = []
    if given := environ.get("FABCI_PLUGINS"):
        names = Origin("FABCI_PLUGINS", Path.cwd()).check(given, Plugins)
    elif file and "plugins" in table:
        origin = Origin(str(file), file.absolute().parent, is_file=True)
        names = origin.check(table["plugins"], Plugins, ("plugins",))
    load_named(names)


def load_named(names: Iterable[str]) -> None:
    """Import the installed plug-ins, and then these files and modules.

    One that fails does not keep the others from loading, since `cleanup` may need them. The first
    failure is raised afterwards as a PluginError, and again by every later call that includes it.
    """
    problems = [*_load_entry_points(), *map(_load_once, names)]
    if problem := next(filter(None, problems), None):
        raise PluginError(problem)


def loaded_plugins() -> list[str]:
    """Return the absolute files and the module names that were loaded, without entry points."""
    return [name for name, problem in _attempts.items() if not problem]


def _load_once(name: str) -> str | None:
    is_file = is_plugin_file(name)
    name = os.path.abspath(name) if is_file else name  # noqa: PTH100
    if name not in _attempts:
        _attempts[name] = None  # The plug-in may load the settings while it is imported.
        load = _import_file if is_file else importlib.import_module
        _attempts[name] = _try_import(name, name, functools.partial(load, name))
    return _attempts[name]


def _import_file(path: str) -> None:
    real = os.path.realpath(path)
    for module in list(sys.modules.values()):
        known = getattr(module, "__dict__", {}).get("__file__") or ""
        if known.endswith(Path(path).name) and os.path.realpath(known) == real:
            return  # A tasks.py or noxfile.py has imported it already.
    # The number keeps apart files of the same name.
    name = f"fabci_plugin_{len(_attempts)}_{re.sub(r'[^A-Za-z0-9]', '_', Path(path).stem)}"
    spec = importlib.util.spec_from_file_location(name, path)
    if not spec or not spec.loader:
        raise UsageError("a plug-in must be a .py file, or the name of a module")
    # Dataclasses look up their module while they are being defined.
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)


_entry_point_problems: list[str | None] | None = None


def _load_entry_points() -> list[str | None]:
    global _entry_point_problems
    if _entry_point_problems is None:
        _entry_point_problems = []
        if has_entry_points():
            from importlib.metadata import entry_points  # slow to import

            for one in entry_points(group=ENTRY_POINT_GROUP):
                label = f"{one.name} ({one.value})"
                _entry_point_problems.append(_try_import(label, one.module, one.load))
    return _entry_point_problems


def _try_import(label: str, source: str, load: Callable[[], object]) -> str | None:
    """Call `load`, and return one line about its failure. `source` is the file or the module."""
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        load()
    except (Exception, SystemExit) as error:
        return " ".join(f"plug-in {label}{_place(error, source)}: {_cause(error, source)}".split())
    finally:
        sys.dont_write_bytecode = before
    return None


def _place(error: BaseException, source: str) -> str:
    """Return the plug-in's last line in the traceback, as in ", line 3", or an empty string."""
    place, entry = "", error.__traceback__
    while entry:
        if source in (entry.tb_frame.f_code.co_filename, entry.tb_frame.f_globals.get("__name__")):
            place = f", line {entry.tb_lineno}"
        entry = entry.tb_next
    if not place and isinstance(error, SyntaxError) and error.lineno:
        return f", line {error.lineno}"
    return place


def _cause(error: BaseException, source: str) -> str:
    if isinstance(error, SystemExit):
        return f"it called sys.exit({error.code!r}) while it was imported"
    if isinstance(error, SyntaxError) and error.filename == source:
        return f"{type(error).__name__}: {error.msg}"
    if isinstance(error, OSError) and error.filename == source:
        return str(error.strerror)
    if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
        return f'no module "{error.name}" is installed. To name a file, end the name with ".py"'
    if isinstance(error, FabciError):
        return str(error)
    return f"{type(error).__name__}: {explain(error)}" if str(error) else type(error).__name__


def load_shipped_tables(unknown: str = "") -> None:
    """Import the shipped suites and schedulers, so that the settings have their tables.

    Importing them all would slow every start. So the settings ask only when they meet an `unknown`
    key or variable, and if that begins with a module's name, only that module is imported.
    """
    start = re.sub(r"[.-]", "_", unknown.removeprefix("FABCI_").lower()) + "_"
    own = [full for name, full in modules_of(*_SHIPPED).items() if start.startswith(f"{name}_")]
    for module in own:
        importlib.import_module(module)
    if not own:
        import_shipped(*_SHIPPED)


def register_table(name: str, options: type) -> None:
    """Make the settings accept the table `[name]`, with the fields of a dataclass as its keys.

    The variables FABCI_NAME_KEY and overrides of "name.key" then work too. A dash in `name` is
    the same as an underscore, as it is in every key.
    """
    key = name.replace("-", "_")
    if key in _tables and _tables[key].options is options:
        return
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", key):
        raise UsageError(f'"{name}" cannot name a table: use letters, digits, "-" and "_"')
    if hasattr(Settings, key) or (key in modules_of(*_SHIPPED) and not _is_shipped(options)):
        raise UsageError(f'"{name}" is one of fabci\'s own settings. Choose another name')
    if key in _tables:
        other = _tables[key].options.__module__
        owner = getattr(sys.modules.get(other), "__file__", other)
        raise UsageError(f"the table [{name}] already belongs to {owner}. Choose another name")
    if not (isinstance(options, type) and dataclasses.is_dataclass(options)):
        raise UsageError(f"the options of [{name}] must be a dataclass, not {options!r}")
    hints = typing.get_type_hints(options, include_extras=True)
    fields = [_field(key, one, hints[one.name]) for one in dataclasses.fields(options) if one.init]
    taken = {variable_for(other): other for other in setting_types()}
    for field, _, _ in fields:
        if (variable := variable_for(f"{key}.{field}")) in taken:
            raise UsageError(
                f'"{key}.{field}" and "{taken[variable]}" would both be set by {variable}. '
                "Choose another name"
            )
    # A dataclass without a docstring is given its signature as one.
    about = None if str(options.__doc__).startswith(f"{options.__name__}(") else options.__doc__
    struct = msgspec.defstruct(
        f"{key}_options", fields, frozen=True, module=__name__, namespace={"__doc__": about}
    )
    _tables[key] = _Table(options, struct)
    settings_class.cache_clear()
    setting_types.cache_clear()


def _is_shipped(options: type) -> bool:
    return getattr(options, "__module__", "").startswith("fabci.")


def declared_as(struct: type) -> type:
    """Return the dataclass from which a table of the settings was made, or else `struct` itself."""
    return next((table.options for table in _tables.values() if table.struct is struct), struct)


def _field(table: str, field: dataclasses.Field[Any], hint: Any) -> tuple[str, Any, Any]:
    """Return a dataclass's field in the form that `msgspec.defstruct` takes."""
    kind, arguments, notation, _ = value_type(hint)
    is_list = kind is list and bool(arguments)
    if (value_type(arguments[0]).kind if is_list else kind) not in _OPTION_TYPES:
        raise UsageError(
            f'the option "{table}.{field.name}" cannot have the type {hint}. Use str, int, '
            "float, bool or Literal, or a list or an Optional of one of these"
        )
    if is_list and not notation.split:
        hint = Annotated[hint, COMMAS]
    if field.default_factory is not dataclasses.MISSING:
        return field.name, hint, msgspec.field(default_factory=field.default_factory)
    # A required option is checked only by `options_of`, so that other tasks run without it.
    default = None if field.default is dataclasses.MISSING else field.default
    return field.name, hint, default


def options_of(settings: Settings, name: str) -> Any:
    """Return the table `[name]` as an instance of the dataclass that was registered for it."""
    key = name.replace("-", "_")
    options, struct = _tables[key]
    given = msgspec.structs.asdict(getattr(settings, key, None) or struct())
    for one in dataclasses.fields(options):
        if (
            one.default is one.default_factory is dataclasses.MISSING
            and one.init
            and given[one.name] is None
        ):
            raise UsageError(
                f'{name}: the key "{one.name}" is required. Set it under [{name}] in the settings, '
                f"or with {variable_for(f'{key}.{one.name}')}"
            )
    try:
        return options(**given)
    except ValueError as problem:  # from the plug-in's own __post_init__
        raise UsageError(f"{name}: {problem}") from None


@functools.cache
def settings_class() -> type[Settings]:
    """Return `Settings`, or a subclass of it that has a field for each declared table."""
    if not _tables:
        return Settings
    fields = [(key, table.struct, table.struct()) for key, table in sorted(_tables.items())]
    made = msgspec.defstruct(
        "Settings",
        fields,
        bases=(Settings,),
        module=Settings.__module__,
        namespace={"__doc__": Settings.__doc__},
    )
    return typing.cast(type[Settings], made)


@functools.cache
def setting_types() -> dict[str, Any]:
    """Return the annotation of every dotted key that a flag or a variable can set."""
    return dict(plain_keys(settings_class()))


for_each_table(register_table)
