"""Downloads, kept in the cache under their checksums."""

import base64
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from urllib.parse import unquote, urlsplit

from fabci.builds.cache import DOWNLOADS, Cache
from fabci.config.settings import DebianSource
from fabci.context.context import Context
from fabci.execution.files import sha256_of
from fabci.execution.short_commands import check_output
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, UsageError, explain

APT_HELPER = Path("/usr/lib/apt/apt-helper")
_STALL_SECONDS = 60
"""Seconds without a byte after which a download has failed."""
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")


def download(context: Context, url: str, sha256: str | None) -> tuple[Path, str]:
    """Return the downloaded file and its checksum. Without `sha256` it cannot be cached."""
    if sha256:
        return _cached(context, sha256, url, lambda draft: _fetch(context, url, draft)), sha256
    draft = context.held.enter_context(context.supervisor.scratch()) / "archive"
    _fetch(context, url, draft)
    sha256 = sha256_of(draft)
    context.console.warn(f"{url} is not verified. To pin and cache it: --sha256 {sha256}")
    return draft, sha256


def download_from_debian(context: Context, source: DebianSource) -> Path:
    """Download through apt, which knows the machine's mirror, proxy and credentials."""

    def fetch(draft: Path) -> None:
        problem = InfrastructureError("apt has no Debian mirror")
        for mirror in debian_mirrors():
            url = f"{mirror.rstrip('/')}/{source.path}"
            context.console.note(f"downloading {url}")
            try:
                argv = [
                    str(APT_HELPER),
                    "download-file",
                    url,
                    str(draft),
                    f"SHA256:{source.sha256}",
                ]
                return context.supervisor.check_call(
                    Command(argv), f"download {url}", context.settings.build.timeout
                )
            except InfrastructureError as error:
                problem = error
        raise problem

    return _cached(context, source.sha256, Path(source.path).name, fetch)


def debian_mirrors() -> list[str]:
    """Return the URLs of Debian's main archive in apt's settings. No other has the sources."""
    listed = (
        check_output("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)")
        or ""
    )
    named = [uri for uri in listed.split() if uri.rstrip("/").endswith(("/debian", "/debian.list"))]
    # A mirror at another path is known by its label, once apt has fetched its lists.
    labelled = (
        check_output("apt-get", "indextargets", "--format", "$(REPO_URI)", "Label: Debian") or ""
    )
    return list(dict.fromkeys(labelled.split() or named))


def _cached(context: Context, sha256: str, what: str, fetch: Callable[[Path], None]) -> Path:
    cache = Cache(Path(context.settings.cache))
    directory = cache.root / DOWNLOADS / sha256[:32]
    archive, draft = directory / "archive", directory / "partial"
    with cache.lock_for_writing(context, directory, what):
        if archive.exists() and sha256_of(archive) == sha256:
            return archive
        directory.mkdir(exist_ok=True)
        try:
            draft.unlink(missing_ok=True)
            fetch(draft)
            if (actual := sha256_of(draft)) != sha256:
                raise InfrastructureError(f"{what} has the checksum {actual}, not {sha256}")
            return draft.replace(archive)
        finally:
            if not archive.exists():
                shutil.rmtree(directory)


def _fetch(context: Context, url: str, destination: Path) -> None:
    import http.client  # slow to import, and a warm cache needs neither
    import urllib.request

    address, authorization = split_credentials(url)
    context.console.note(f"downloading {address}")
    try:
        request = urllib.request.Request(address, headers={"User-Agent": "fabci"})
        if authorization:
            request.add_unredirected_header("Authorization", authorization)
        with (
            context.signals.interruptible(),
            urllib.request.urlopen(request, timeout=_STALL_SECONDS) as response,
            destination.open("wb") as file,
        ):
            shutil.copyfileobj(response, file)
    except (OSError, ValueError, http.client.HTTPException) as error:
        raise InfrastructureError(f"cannot download {address}: {explain(error)}") from None


def split_credentials(url: str) -> tuple[str, str | None]:
    """Return the URL without its user and password, and those as an Authorization header."""
    parts = urlsplit(url)
    credentials, at, host = parts.netloc.rpartition("@")
    is_http = parts.scheme in ("http", "https")
    if is_http and not at and "@" in url and not _HOST_AND_PORT.fullmatch(host):
        raise UsageError("in a URL's password, write / as %2F, ? as %3F and # as %23")
    if not at or not is_http:
        return url, None
    user, _, password = credentials.partition(":")
    token = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
    return parts._replace(netloc=host).geturl(), f"Basic {token}"
