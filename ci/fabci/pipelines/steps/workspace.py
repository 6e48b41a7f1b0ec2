"""Clones the repositories that a pipeline needs into the CI workspace, and empties it safely."""

import contextlib
import errno
import os
import pwd
import re
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fabci.builds.git_refs import run_git, without_credentials
from fabci.config.pipeline import target_branch
from fabci.config.settings import Settings
from fabci.context.context import Context
from fabci.execution.files import remove_tree
from fabci.execution.ledger import Directory
from fabci.model.errors import InfrastructureError, UsageError

_CLONE_MARKER = ".git/fabci-clone"
"""The file that shows that fabci made a clone, and so may replace it."""

_SYSTEM_DIRECTORIES = (
    *("/bin", "/boot", "/dev", "/dev/shm", "/etc", "/home", "/lib", "/lib64", "/media", "/mnt"),
    *("/opt", "/proc", "/root", "/run", "/sbin", "/srv", "/sys", "/tmp", "/usr/bin", "/usr/lib"),
    *("/usr/local", "/usr/share", "/var/lib", "/var/log", "/var/tmp"),
)
_OPEN_FLAGS = os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW


@dataclass(frozen=True)
class Clone:
    """A repository to clone into the workspace."""

    location: str
    branch: str | None
    destination: Path


def upstream(settings: Settings) -> Clone:
    """Return the clone of the project's target branch."""
    if not settings.change.upstream:
        raise UsageError("no upstream repository: pass --upstream, or set UPSTREAM")
    destination = _destination(settings, f"upstream/{settings.project}")
    return Clone(settings.change.upstream, target_branch(settings.change), destination)


def ci_resources(settings: Settings) -> Clone:
    """Return the clone of the site's repository of CI resources."""
    if not settings.workspace.ci_resources:
        raise UsageError("no repository of CI resources: pass --ci-resources, or set CI_RESOURCES")
    return Clone(settings.workspace.ci_resources, None, _destination(settings, "ci_resources"))


def check_out(context: Context, clone: Clone) -> Path:
    """Make a fresh clone and return its path. An earlier one stays until that is complete."""
    (url, env), destination = without_credentials(clone.location), clone.destination
    what = f"{clone.branch} of {url}" if clone.branch else url
    context.console.note(f"{'would clone' if context.dry_run else 'cloning'} {what}")
    if context.dry_run:
        return destination
    destination.parent.mkdir(parents=True, exist_ok=True)
    draft = destination.with_name(f"fabci-{context.supervisor.run_id}-clone")
    branch = [f"--branch={clone.branch}"] if clone.branch else []
    with context.supervisor.ledger.holding(Directory(str(draft))):
        arguments = ("clone", "--quiet", *branch, "--", url, str(draft))
        run_git(context, f"clone {what}", destination.parent, *arguments, env=env)
        (draft / _CLONE_MARKER).touch()
        remove_tree(destination)
        draft.rename(destination)
    return destination


def _destination(settings: Settings, name: str) -> Path:
    """Return a clone's path in the workspace. Raises UsageError if something else is there."""
    path = Path(settings.workspace.root or Path.cwd()).resolve() / name
    if path.resolve() != path:
        raise UsageError(f"{path} leads through a symbolic link, to {path.resolve()}")
    is_free = not path.exists() or (path.is_dir() and not any(path.iterdir()))
    if not is_free and not (path / _CLONE_MARKER).exists():
        raise UsageError(f"{path} is not a clone that fabci made. Move it away")
    return path


def clean_workspace(context: Context) -> None:
    """Remove the workspace or its chosen parts, and nothing outside it.

    Mount points, fabci's ledgers and optionally the report are kept. This starts no process and
    ignores signals, so it also works after an abort.
    """
    settings = context.settings
    root = _root(settings.workspace.root)
    targets = [_part(root, part) for part in settings.workspace.parts] or [root]
    kept = {path: "a mount point" for path in _mount_points() if root in path.parents}
    own = {settings.state: "fabci's ledgers"}
    own |= {settings.out: "the report"} if settings.workspace.keep_report else {}
    for name, why in own.items():
        kept |= {path: why for path in _paths_to_keep(Path(name)) if path.is_relative_to(root)}
    remover = _Remover(kept, Path.cwd())
    for target in targets:
        if not os.path.lexists(target):
            context.console.say(f"{target} is gone already")
        elif holder := next((path for path in kept if target.is_relative_to(path)), None):
            context.console.say(f"keeping {target}: {kept[holder]}")
        else:
            context.console.say(f"{'would remove' if context.dry_run else 'removing'} {target}")
            for path in (path for path in kept if target in path.parents and path.exists()):
                context.console.say(f"keeping {path}: {kept[path]}")
            if not context.dry_run:
                remover.remove(target)
    if problems := remover.problems:
        more = f", and {len(problems) - 1} more" if len(problems) > 1 else ""
        raise InfrastructureError(f"cannot remove {problems[0]}{more}")


def _root(named: str | None) -> Path:
    """Return the workspace's real path. Refuses links, and home and system directories."""
    if not named:
        raise UsageError("no workspace to clean: pass --workspace, or set WORKSPACE")
    root = Path(os.path.realpath(named))
    if Path(named).is_symlink():
        raise UsageError(f"the workspace {named} is a symbolic link. If you mean {root}, name that")
    for protected in (*_homes(), *_SYSTEM_DIRECTORIES):
        if Path(os.path.realpath(protected)).is_relative_to(root):
            raise UsageError(f"{root} cannot be a workspace: cleaning it would remove {protected}")
    if root.exists() and not root.is_dir():
        raise UsageError(f"the workspace {root} is not a directory")
    return root


def _homes() -> Iterator[str]:
    yield from filter(None, [os.environ.get("HOME")])
    with contextlib.suppress(KeyError):  # a container's user may have no entry
        yield pwd.getpwuid(os.getuid()).pw_dir


def _part(root: Path, part: str) -> Path:
    path = root / part
    if os.path.realpath(path.parent) != str(path.parent):
        raise UsageError(f"the part {part} lies behind a symbolic link")
    return path


def _paths_to_keep(path: Path) -> Iterator[Path]:
    """Yield the real directory, and each symbolic link that is needed to reach it by this path."""
    yield Path(os.path.realpath(path))
    for link in (one for one in (path, *path.parents) if one.is_symlink()):
        yield Path(os.path.realpath(link.parent), link.name)


def _mount_points() -> Iterator[Path]:
    """Yield all mount points. Comparing devices would miss some bind mounts."""
    for line in Path("/proc/self/mountinfo").read_bytes().splitlines():
        name = re.sub(rb"\\([0-7]{3})", lambda code: bytes([int(code[1], 8)]), line.split(b" ")[4])
        yield Path(os.fsdecode(name))


@dataclass
class _Remover:
    """Removes trees through directory descriptors, and collects the errors.

    A directory that is replaced by a symbolic link meanwhile is therefore never followed.
    """

    kept: dict[Path, str]
    """The paths to leave, each with the reason."""
    cwd: Path
    """The working directory. It is emptied but not removed, for the tasks that follow."""
    problems: list[str] = field(default_factory=list)

    def remove(self, path: Path) -> None:
        with self._recording_errors(path), contextlib.ExitStack() as stack:
            parent = stack.enter_context(_open_directory("/", None))
            for name in path.parent.parts[1:]:
                parent = stack.enter_context(_open_directory(name, parent))
            self._remove(path, parent)

    def _remove(self, path: Path, parent: int) -> None:
        if path in self.kept:
            return
        if not stat.S_ISDIR(os.lstat(path.name, dir_fd=parent).st_mode):
            os.unlink(path.name, dir_fd=parent)
            return
        before = len(self.problems)
        with _open_directory(path.name, parent) as directory:
            handle = Path(f"/proc/self/fd/{directory}")
            if not os.access(handle, os.R_OK | os.W_OK | os.X_OK):
                handle.chmod(stat.S_IRWXU)
            for child in [path / entry.name for entry in handle.iterdir()]:
                with self._recording_errors(child):
                    self._remove(child, directory)
        needed = any(one.is_relative_to(path) and one.exists() for one in (*self.kept, self.cwd))
        if needed or len(self.problems) > before:
            return
        try:
            os.rmdir(path.name, dir_fd=parent)
        except OSError as error:
            if error.errno != errno.EBUSY:  # the workspace itself is a mount point
                raise

    @contextlib.contextmanager
    def _recording_errors(self, path: Path) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            pass
        except OSError as error:
            self.problems.append(f"{path}: {error.strerror}")
        except RecursionError:
            self.problems.append(f"{path}: it is nested too deeply")


@contextlib.contextmanager
def _open_directory(name: str, parent: int | None) -> Iterator[int]:
    handle = os.open(name, _OPEN_FLAGS, dir_fd=parent)
    try:
        yield handle
    finally:
        os.close(handle)
