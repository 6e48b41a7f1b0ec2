"""Copies files to hosts that do not share them, and back. The copies are removed with the run."""

import io
import os
import tarfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path

from fabci.execution.files import short_digest
from fabci.execution.host import on_each
from fabci.execution.ssh.host import SshHost
from fabci.execution.supervisor import Supervisor
from fabci.model.commands import Command
from fabci.model.errors import HostError, InfrastructureError

_SAMPLE = 200
_ONLY_FOR_MAKE = (".o", ".lo", ".deps", "autom4te.cache", "__pycache__")
_STAT = 'test -e "$1" || exit; shift; [ $# = 0 ] || stat -Lc "%s %Y" -- "$@" 2>/dev/null; true'
# Hosts that share their scratch directory share the link, so they must need the same build.
_LINK = """mkdir -p "${2%/*}" || exit
ln -sn "$3" "$2.of" 2>/dev/null && exec ln -s "$1" "$2"
[ "$(readlink "$2.of")" = "$3" ] || { echo "ssh.scratch is shared between platforms" >&2; exit 1; }
"""


def provide(
    supervisor: Supervisor,
    sources: Mapping[SshHost, Path],
    path: Path,
    trusted: Collection[SshHost] = (),
) -> None:
    """Make `path`, in each host's commands, stand for that host's entry in `sources`.

    Nothing is copied to a host that already has the same files, nor to a `trusted` host that has
    anything at that path.
    """
    hosts = list(sources)
    if all(path in host.path_map for host in hosts):
        return
    samples = {source: _newest(source) for source in set(sources.values())}

    def has(host: SshHost) -> bool:
        sample = {} if host in trusted else samples[sources[host]]
        listing = host.check_output("sh", "-c", _STAT, "sh", sources[host], *sample)
        return listing is not None and listing.splitlines() == list(sample.values())

    lacking = [host for host, found in zip(hosts, on_each(hosts, has), strict=True) if not found]
    if not lacking and all(sources[h] == path and path not in h.path_map for h in hosts):
        return
    link = hosts[0].new_path() / path.name
    with supervisor.scratch() as scratch:
        needed = enumerate({sources[host] for host in lacking})
        archives = {source: _pack(source, scratch / str(n)) for n, source in needed}

        def place(host: SshHost) -> None:
            source = sources[host]
            there = _unpack(host, source, archives[source]) if host in lacking else source
            words = [str(there), str(link), short_digest(str(source))]
            _check_call(host, Command(["sh", "-c", _LINK, "sh", *words]), f"link {path}")
            host.path_map[path] = link

        on_each(hosts, place)


def send(supervisor: Supervisor, host: SshHost, source: Path, directory: Path) -> None:
    """Copy `source` into a directory below the run's directory on the host."""
    with supervisor.scratch() as scratch:
        _unpack(host, source, _pack(source, scratch / "archive", whole=True), directory)


def fetch(
    supervisor: Supervisor, host: SshHost, directory: Path, names: Sequence[str], to: Path
) -> None:
    """Copy the entries `names` of a directory on the host into the local directory `to`."""
    to.mkdir(parents=True, exist_ok=True)
    skipped = [f"--exclude=*{ending}" for ending in _ONLY_FOR_MAKE]
    with supervisor.scratch() as scratch:
        with (scratch / "archive").open("wb") as archive:
            tar = Command(["tar", "-cf", "-", *skipped, *names], cwd=directory)
            if (reply := host.pipe(tar, None, archive)).status:
                raise HostError(f"cannot copy {directory} from {host.name}: {reply.error_text}")
        untar = Command(["tar", "--no-same-owner", "-xf", str(scratch / "archive")], cwd=to)
        if supervisor.run(untar, scratch / "log", float("inf")).status:
            problem = (scratch / "log").read_text(errors="replace").strip().partition("\n")[0]
            raise InfrastructureError(f"cannot unpack {directory} of {host.name}: {problem}")


def _newest(source: Path) -> dict[Path, str]:
    """Return the size and time of the files that changed last, where a stale copy would differ."""
    found = [(path, path.stat()) for path in _files(source) if path.is_file()]
    found.sort(key=lambda one: -one[1].st_mtime)
    return {path: f"{status.st_size} {int(status.st_mtime)}" for path, status in found[:_SAMPLE]}


def _files(source: Path) -> Iterator[Path]:
    yield source
    for directory, children, names in os.walk(source):
        children[:] = [name for name in children if not name.endswith(_ONLY_FOR_MAKE)]
        yield from (Path(directory, name) for name in names if not name.endswith(_ONLY_FOR_MAKE))


def _pack(source: Path, archive: Path, *, whole: bool = False) -> Path:
    def wanted(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        return member if whole or not member.name.endswith(_ONLY_FOR_MAKE) else None

    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT) as tar:
        tar.add(source.resolve(), source.name, filter=wanted)
    return archive


def _unpack(host: SshHost, source: Path, archive: Path, directory: Path | None = None) -> Path:
    directory = directory or host.new_path()
    with archive.open("rb") as data:
        reply = host.pipe(Command(["tar", "-xof", "-"], cwd=directory), data, io.BytesIO())
    if reply.status:
        raise HostError(f"cannot copy {source} to {host.name}: {reply.error_text}")
    return directory / source.name


def _check_call(host: SshHost, command: Command, what: str) -> None:
    if (reply := host.pipe(command, None, io.BytesIO())).status:
        raise HostError(f"cannot {what} on {host.name}: {reply.error_text}")
