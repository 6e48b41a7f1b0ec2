"""Builds the settings from their layers.

A flag beats a FABCI_* variable, which beats a variable of an older CI job, the user's file, the
shipped files and the defaults, in that order.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import platformdirs
from msgspec.structs import replace

from fabci.config.files import read_one_line, read_toml, settings_file
from fabci.config.instrumentation import plain_modes_of
from fabci.config.new_providers import with_new_providers
from fabci.config.plugins import load_for_file, load_shipped_tables, setting_types, settings_class
from fabci.config.references import check_references
from fabci.config.schema import Key, Origin, fields_of, variable_for
from fabci.config.settings import Settings
from fabci.model.debug_log import check_log_level, configure_log
from fabci.model.errors import UsageError, nearest, unknown

DEFAULT_OUT = "fabci-out"
_LEGACY_VARIABLES = {
    "PROVIDER": "provider",
    "worker": "worker",
    "nworkers": "nworkers",
    "WEEKLY": "middleware.weekly",
}
# These steer only a pipeline's own steps, so no command that reproduces a failure needs them.
_STEP_VARIABLES = {
    "GITHUB_BASE_REF": "change.target",
    "CI_MERGE_REQUEST_TARGET_BRANCH_NAME": "change.target",
    "SYSTEM_PULLREQUEST_TARGETBRANCH": "change.target",
    "CHANGE_TARGET": "change.target",
    "UPSTREAM": "change.upstream",
    "CI_RESOURCES": "workspace.ci_resources",
    "WORKSPACE": "workspace.root",
    "slave_security_group": "ec2.security_group",
}
# These are read only for tasks on EC2. Elsewhere, names such as NODES and label mean other things.
_AWS_VARIABLES = {
    "NODES": "ec2.nodes",
    "label": "ec2.label",
    "ami_arch": "ec2.arch",
    "slave_keypair": "ec2.keypair",
    "BUILD_SUBNET_ID": "ec2.subnets",
    "BUILD_GDR": "ec2.gdr",
    "ENABLE_PLACEMENT_GROUP": "ec2.placement_group",
    "USER_DATA_FILE": "ec2.user_data",
    "CapacityReservationId": "ec2.capacity_reservation",
    "TEST_SKIP_KMOD": "install.skip_kmod",
    "TARGET_BRANCH": "install.target_branch",
    "EFA_INSTALLER_URL": "install.installer_url",
    "LIBFABRIC_INSTALL_PATH": "install.libfabric_path",
    "RUN_IMPI_TESTS": "install.impi",
    "PULL_REQUEST_ID": "install.pull_request_id",
    "PULL_REQUEST_REF": "install.pull_request_ref",
}
_OTHER_VARIABLES = ("FABCI_CONFIG", "FABCI_LOG", "FABCI_NO_INSTALL")

# Keys that describe the value of another key are dropped when a stronger layer changes that key:
# the file's checksum must not be applied to a tarball named on the command line.
_DESCRIBED_BY = {
    "project": ("source", "ref", "sha256"),
    "source": ("ref", "sha256", "debian"),
    "ref": ("debian",),
    "provider": ("util",),
}


@dataclass(frozen=True)
class Override:
    """A value for one dotted key, given by a flag or a variable."""

    key: str
    value: object
    given_by: str


def load_settings(
    config: str | None = None,
    flags: Iterable[Override] = (),
    project: str = "",
    *,
    suites: bool = False,
    on_ec2: bool = False,
    stored: Mapping[Path, dict[str, Any]] | None = None,
    environ: Mapping[str, str] = os.environ,
    plugins: bool = True,
) -> Settings:
    """Load the plug-ins, and then read, check and merge all layers. Raises UsageError.

    `project` is the project that the task is about. A `source` that names no project is taken to
    be its source, and the source of another project is dropped.

    The shipped `suites` are left out unless asked for, as reading them slows every start.
    `stored` holds the settings that earlier tasks stored, by file. They beat the user's file.
    Without `plugins`, no plug-in is imported, though those that are loaded already still count.
    """
    configure_log()
    check_log_level(environ)
    here, file, flags = Path.cwd(), settings_file(config), list(flags)
    shipped = Path(__file__).parent
    own = {file: read_toml(file)} if file else {}
    if plugins:
        load_for_file(file, own[file] if file else {}, environ)

    def load(pipeline: str | None) -> Settings:
        layers = _Layers(
            cache=str(platformdirs.user_cache_path("fabci")),
            state=str(platformdirs.user_state_path("fabci")),
            out=str(here / DEFAULT_OUT),
            project=project or "libfabric",
        )
        files = [shipped / "recipes.toml", *[shipped / "middleware.toml"] * suites]
        for path in [*files, *_shipped_pipeline(pipeline)]:
            layers.add_table(path, read_toml(path))
        for path, table in [*own.items(), *(stored or {}).items()]:
            layers.add_table(path, table)
        files_project = layers.merged["project"]
        layers.add_overrides(_legacy_variables(environ), here)
        layers.add_overrides(_named(_STEP_VARIABLES, environ), here)
        if on_ec2 or (pipeline or "").startswith("aws-"):
            layers.add_overrides(_named(_AWS_VARIABLES, environ), here)
        layers.add_overrides(_variables(environ), here)
        if project:
            layers.add_overrides([Override("project", project, "the task")], here)
        layers.add_overrides(flags, here)
        layers.add_known_failures_file()
        settings = with_new_providers(msgspec.convert(layers.merged, settings_class()))
        if "modes" not in layers.merged.get("matrix", {}):
            settings = _with_modes_of_project(settings)
        # Flags may name the project's modes, or others, that only the pipeline's file brings.
        if pipeline or not settings.pipeline.use:
            check_references(settings, layers.error_for, files_project)
        return settings

    settings = load(None)
    return load(settings.pipeline.use) if settings.pipeline.use else settings


def _with_modes_of_project(settings: Settings) -> Settings:
    """Make the recipe's own modes the default of `matrix.modes`, in place of libfabric's."""
    if settings.project not in settings.recipes or not settings.has_own_project:
        return settings
    modes = plain_modes_of(settings.recipes[settings.project]) or ["reg"]
    return replace(settings, matrix=replace(settings.matrix, modes=modes))


def _shipped_pipeline(name: str | None) -> list[Path]:
    """Return the files of a shipped pipeline: those of the one it builds on, and then its own."""
    if not name:
        return []
    shipped = {path.stem: path for path in Path(__file__).parents[1].glob("pipelines/*.toml")}
    if name not in shipped:
        raise UsageError(unknown("pipeline", name, shipped))
    base = re.search(r'(?m)^use = "(.+)"', shipped[name].read_text())
    return [*_shipped_pipeline(base and base[1]), shipped[name]]


def salvage_path(key: str, config: str | None) -> list[Override]:
    """Find a directory such as `state` among broken settings. Only its own line need be valid."""
    if given := os.environ.get(variable_for(key)):
        return [Override(key, given, variable_for(key))]
    if (file := settings_file(config)) and (line := read_one_line(file, key)) is not None:
        path = file.parent / os.path.expanduser(line)  # noqa: PTH111
        return [Override(key, str(path), str(file))]
    return []


def variables_in_effect(*, on_ec2: bool = False) -> dict[str, str]:
    """Return the environment variables that are set and change a setting."""
    known = {variable_for(key) for key in setting_types()}
    names = [override.given_by for override in _legacy_variables(os.environ)]
    names += [*(name for name in os.environ if name in known), "FABCI_CONFIG"]
    names += [*_AWS_VARIABLES, "slave_security_group"] if on_ec2 else []
    return {name: os.environ[name] for name in names if os.environ.get(name)}


class _Layers:
    """Merges layers from the weakest to the strongest, and remembers which one set each key."""

    def __init__(self, **defaults: str) -> None:
        self.merged: dict[str, Any] = {"provider": "tcp", **defaults}
        self._origins: dict[Key, Origin] = {}

    def add_table(self, path: Path, raw: dict[str, Any]) -> None:
        origin = Origin(str(path), path.absolute().parent, True, fields_of(settings_class()))
        for key in (key for key in raw if not hasattr(settings_class(), key.replace("-", "_"))):
            load_shipped_tables(key)
        self._merge(self.merged, origin.check(raw, settings_class()), (), lambda _: origin)

    def add_overrides(self, overrides: Iterable[Override], directory: Path) -> None:
        layer: dict[str, Any] = {}
        origins: dict[Key, Origin] = {}
        for override in overrides:
            key = override.key.replace("-", "_")
            if key not in setting_types():
                load_shipped_tables(key)
            section, _, name = key.rpartition(".")
            origin = origins[tuple(key.split("."))] = Origin(override.given_by, directory)
            table = layer.setdefault(section, {}) if section else layer
            table[name] = origin.check(override.value, setting_types()[key])
        self._merge(self.merged, layer, (), origins.get)

    def add_known_failures_file(self) -> None:
        """Put the entries of `known_failures_file` after those that the layers gave."""
        if not (name := self.merged.get("known_failures_file")):
            return
        path = Path(name)
        origin = Origin(name, path.parent, True, fields_of(settings_class()))
        table = origin.check(read_toml(path), settings_class())
        if others := sorted(table.keys() - {"known_failures"}):
            raise origin.error((others[0],), "this file can hold only [[known_failures]]")
        entries = self.merged.setdefault("known_failures", [])
        for entry in table.get("known_failures", []):
            self._origins["known_failures", len(entries)] = origin
            entries.append(entry)

    def error_for(self, key: Key, problem: object) -> UsageError:
        """Return an error that names the file, variable or flag that set `key`."""
        for length in range(len(key), 0, -1):
            if origin := self._origins.get(key[:length]):
                return origin.error(key, problem)
        return Origin("defaults", Path(), is_file=True).error(key, problem)

    def _merge(
        self,
        base: dict[str, Any],
        layer: Mapping[str, Any],
        key: Key,
        origin_of: Callable[[Key], Origin | None],
    ) -> None:
        if not key or (key[0] == "recipes" and len(key) == 2):
            for name, described in _DESCRIBED_BY.items():
                if name in layer and layer[name] != base.get(name):
                    for stale in described:
                        base.pop(stale, None)
        for name, value in layer.items():
            inner = (*key, name)
            if isinstance(value, dict):
                self._merge(base.setdefault(name, {}), value, inner, origin_of)
            elif inner == ("job",):  # a site's jobs are added to those of a shipped pipeline
                base[name] = [*base.get(name, []), *value]
            else:
                base[name] = value
            if origin := origin_of(inner):
                self._origins[inner] = origin


def _legacy_variables(environ: Mapping[str, str]) -> Iterator[Override]:
    names = {name for name in _LEGACY_VARIABLES if environ.get(name)}
    if not {"worker", "nworkers"} <= names:  # UCX's jobs shard only when both are set
        names -= {"worker", "nworkers"}
    return (Override(_LEGACY_VARIABLES[name], environ[name], name) for name in sorted(names))


def _named(keys: Mapping[str, str], environ: Mapping[str, str]) -> Iterator[Override]:
    given = ((name, key) for name, key in keys.items() if environ.get(name, "").strip())
    return (Override(key, environ[name], name) for name, key in given)


def _variables(environ: Mapping[str, str]) -> Iterator[Override]:
    """Yield the FABCI_* variables. An unknown one is an error only if it looks like a typo."""
    keys = {variable_for(key): key for key in setting_types()}
    for name, value in environ.items():
        if not value or not name.startswith("FABCI_") or name in _OTHER_VARIABLES:
            continue
        if name not in keys:
            load_shipped_tables(name)
            keys = {variable_for(key): key for key in setting_types()}
        if name in keys:
            yield Override(keys[name], value, name)
        elif guess := nearest(name, [*keys, *_OTHER_VARIABLES], cutoff=0.92):
            raise UsageError(f'unknown variable "{name}". Did you mean "{guess}"?')
