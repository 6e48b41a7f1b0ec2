"""Where a project's source comes from: a directory, a tarball, a URL or a git ref."""

import dataclasses
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging.version import InvalidVersion, Version

from fabci.builds import git_refs, snapshot
from fabci.builds.downloads import (
    APT_HELPER,
    download,
    download_from_debian,
    split_credentials,
)
from fabci.config.files import FILE_NAME
from fabci.config.notations import is_url
from fabci.config.settings import DebianSource, Recipe
from fabci.context.context import Context
from fabci.execution.files import remove_tree, sha256_of
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, UsageError

_NOT_FETCHED = "not fetched in a dry run"
_MAKEFILES = ("Makefile", "makefile", "GNUmakefile")
_IMPORTS_FABCI = re.compile(rb"^(from|import) fabci\b", re.MULTILINE)
_DECLARATIONS = {
    "configure.ac": re.compile(r"^\s*AC_INIT\(\s*\[?\s*([\w.+-]+)", re.MULTILINE),
    "CMakeLists.txt": re.compile(r'^\s*project\s*\(\s*"?([\w.+-]+)', re.MULTILINE | re.IGNORECASE),
    "meson.build": re.compile(r"^\s*project\s*\(\s*'([\w.+-]+)", re.MULTILINE),
}


@dataclass(frozen=True)
class Source:
    """The source of a project, which has been found but not yet unpacked."""

    description: str
    digest: str
    """A value that changes whenever the content does."""
    unpack: Callable[[Path], None]
    """Creates a directory and puts a private copy of the source in it."""
    properties: Mapping[str, str] = field(default_factory=dict)
    """What reports say about it: its commit and any uncommitted changes, or its checksum."""
    files: snapshot.SourceFiles | None = None
    """If it is a directory, the files, which can then be compared and copied one by one."""
    is_archive: bool = False
    """Nobody edits a tarball, so its build needs no warm tree."""


def find_source(context: Context, project: str) -> Source:
    """Find a project's source, downloading or fetching it if needed."""
    whole, subdirectory = _find(context, project), context.settings.recipes[project].subdirectory
    if not subdirectory:
        return whole

    def unpack(destination: Path) -> None:
        staging = destination.with_name("whole")
        whole.unpack(staging)
        wanted = staging / subdirectory
        (wanted if wanted.is_dir() else staging).rename(destination)
        remove_tree(staging)

    return dataclasses.replace(whole, unpack=unpack, files=None)


def _find(context: Context, project: str) -> Source:
    """Take the source that was asked for, else this checkout, else Debian's, else the recipe's."""
    settings, recipe = context.settings, context.settings.recipes[project]
    is_main_project = project == settings.project
    location, ref, sha256 = (
        (settings.source, settings.ref, settings.sha256) if is_main_project else (None, None, None)
    )
    if location := location or checkout_around(
        project, any_name=is_main_project and not recipe.source
    ):
        return _source_at(context, recipe, location, ref, sha256)
    if recipe.debian and not ref and APT_HELPER.exists():
        try:
            return _debian(context, recipe.debian)
        except InfrastructureError as error:
            if not recipe.source:
                raise
            context.console.warn(f"{error}\nTaking the source from {recipe.source} instead.")
    if not recipe.source:
        raise UsageError(f"no source for {project}: pass --source, or set recipes.{project}.source")
    # A recipe's version tag names a release, which does not move.
    release = not ref and _is_release_tag(recipe.ref or "")
    ref, sha256 = ref or recipe.ref, sha256 or recipe.sha256
    return _source_at(context, recipe, recipe.source, ref, sha256, release)


def _is_release_tag(ref: str) -> bool:
    """True for `v2.1.0`, `v2.2.0rc1` and `IMB-v2021.3`. `v2.1.x` and `v2.1` are branches."""
    if re.fullmatch(r"[A-Z]+-v20\d\d\.\d+", ref):
        return True
    try:
        return ref.startswith("v") and len(Version(ref).release) >= 3
    except InvalidVersion:
        return False


def declared_name(build_file: Path) -> str:
    """Return the project's name as configure.ac, CMakeLists.txt or meson.build gives it, or ""."""
    found = _DECLARATIONS[build_file.name].search(build_file.read_text("utf-8", "replace"))
    return found[1] if found else ""


def checkout_around(project: str, *, any_name: bool) -> str | None:
    """Find the directory, from the working directory up, that declares itself to be `project`.

    With `any_name`, the working directory itself counts whatever project it declares.
    """
    here = Path.cwd()
    for directory in (here, *here.parents):
        for file in filter(Path.is_file, (directory / name for name in _DECLARATIONS)):
            if declared_name(file).lower() == project.lower() or (any_name and directory == here):
                return str(directory)
    return None


def _source_at(
    context: Context,
    recipe: Recipe,
    location: str,
    ref: str | None,
    sha256: str | None,
    immutable: bool = False,
) -> Source:
    if location.startswith("file://"):
        location = unquote(urlsplit(location).path)
    remote = is_url(location)
    if not remote and not Path(location).exists():
        raise UsageError(f"the source {location} does not exist")
    over_http = location.startswith(("http://", "https://", "ftp://"))
    repository = location.rstrip("/").endswith(".git") or (remote and not over_http)
    if sha256 and (ref or repository or (not remote and Path(location).is_dir())):
        raise UsageError(f"a checksum verifies a tarball, and {location} is not used as one")
    if ref or repository:
        return _git(context, location, ref or "HEAD", immutable)
    if remote:
        address, _ = split_credentials(location)
        if context.dry_run:
            return _tarball(context, address, Path(), sha256 or _NOT_FETCHED)
        return _tarball(context, address, *download(context, location, sha256))
    if Path(location).is_dir():
        return _directory(context, recipe, Path(location).resolve())
    actual = sha256_of(Path(location))
    if sha256 and actual != sha256:
        raise UsageError(f"{location} has the checksum {actual}, not {sha256}")
    return _tarball(context, location, Path(location), actual)


def _directory(context: Context, recipe: Recipe, root: Path) -> Source:
    build_files = _MAKEFILES if recipe.system == "make" else ("configure", *_DECLARATIONS)
    places = (root, root / (recipe.subdirectory or ""))
    if not any((place / name).exists() for place in places for name in build_files):
        raise UsageError(
            f"the source {root} has no {', '.join(build_files[:-1])} or {build_files[-1]}"
        )
    settings = context.settings
    # The build settings in fabci.toml are in the cache key already, and the others need no rebuild.
    ours = [Path(settings.out), Path(settings.cache), Path(settings.state), root / FILE_NAME]
    names = snapshot.source_files(root, [*ours, *_files_from_init(root)])
    absent = git_refs.absent_submodules(root)
    with context.signals.interruptible():
        digests = snapshot.digests(root, names) | snapshot.submodule_digests(absent)
    files = snapshot.SourceFiles(root, digests)

    def unpack(destination: Path) -> None:
        with context.signals.interruptible():
            files.copy(names, destination)
        git_refs.add_submodules(context, root, absent, destination)

    checkout = context.report.checkouts.around(root)
    return Source(str(root), files.digest, unpack, checkout.properties if checkout else {}, files)


def _files_from_init(root: Path) -> list[Path]:
    """Return the other files that `init` writes. A script counts only if it imports fabci."""
    scripts = [path for name in ("tasks.py", "noxfile.py") if (path := root / name).is_file()]
    ours = [path for path in scripts if _IMPORTS_FABCI.search(path.read_bytes())]
    return [*ours, root / "fabci.schema.json"]


def _debian(context: Context, debian: DebianSource) -> Source:
    archive = Path() if context.dry_run else download_from_debian(context, debian)
    return _tarball(context, f"Debian's {Path(debian.path).name}", archive, debian.sha256)


def _tarball(context: Context, description: str, archive: Path, sha256: str) -> Source:
    def unpack(destination: Path) -> None:
        staging = destination.with_name("unpacking")
        staging.mkdir()
        tar = Command(["tar", "--no-same-owner", "-xf", str(archive)], {"LC_ALL": "C"}, staging)
        try:
            context.supervisor.check_call(
                tar, f"unpack {description}", context.settings.build.timeout
            )
        except InfrastructureError as error:
            if "not look like a tar archive" in str(error):
                raise UsageError(f"the source {description} is not a tar archive") from None
            raise
        # A tarball made on macOS has a ._ file beside its top directory.
        tops = [path for path in staging.iterdir() if not path.name.startswith("._")]
        (tops[0] if len(tops) == 1 and tops[0].is_dir() else staging).rename(destination)
        # Debian moves a project's own packaging aside, and UCX's configure.ac needs it.
        if (destination / "debian.upstream").is_dir() and not (destination / "debian").exists():
            (destination / "debian.upstream").rename(destination / "debian")

    return Source(description, sha256, unpack, {"source_sha256": sha256}, is_archive=True)


def _git(context: Context, location: str, ref: str, immutable: bool) -> Source:
    description = f"{split_credentials(location)[0]} at {ref}"
    commit = git_refs.find_commit(context, location, ref, immutable=immutable)
    if commit is None:
        return Source(description, _NOT_FETCHED, lambda _: None)
    return Source(
        f"{description} ({commit.sha[:12]})",
        commit.tree,
        lambda destination: git_refs.check_out(context, commit, destination),
        {"commit": commit.sha, "uncommitted_changes": "no"},
    )
