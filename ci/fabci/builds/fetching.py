"""What git sources and downloads share: credentials, and helper programs that must succeed."""

import base64
import re
from urllib.parse import unquote, urlsplit

from fabci.context.context import Context
from fabci.model.commands import Command
from fabci.model.errors import InfrastructureError, UsageError
from fabci.model.text import excerpt

_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*)(:\d*)?")


def split_credentials(url: str) -> tuple[str, str | None]:
    """The URL without its user and password, and those as an Authorization header's value."""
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


def run_tool(context: Context, purpose: str, command: Command) -> None:
    """Run a slow helper, such as tar or git fetch, under supervision."""
    with context.supervisor.scratch() as scratch:
        log = scratch / "output"
        ended = context.supervisor.run(command, log, context.settings.build.timeout)
        if ended.stopped or ended.status:
            cause = "timed out" if ended.stopped else excerpt(log) or str(ended)
            raise InfrastructureError(f"cannot {purpose}: {cause}")
