"""The tags by which fabci recognises its own EC2 resources, even when their ledger is lost."""

import getpass
import os
import socket
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Any

from fabci.config.ec2 import Ec2
from fabci.model.errors import UsageError

OWNER, RUN, EXPIRES = "fabci:owner", "fabci:run", "fabci:expires"
_TIME_FORMAT = "%Y-%m-%dT%H:%M:%S%z"
_JENKINS_VARIABLES = {"Workspace": "WORKSPACE", "Build_Number": "BUILD_NUMBER"}
_MOST_USER_TAGS, _LONGEST_KEY, _LONGEST_VALUE = 44, 128, 256


def owner(options: Ec2) -> str:
    """Return the value of the owner tag: ec2.owner, or by default user@host."""
    try:
        user = getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        user = str(os.getuid())
    return options.owner or f"{user}@{socket.gethostname()}"


def check(tags: Mapping[str, str]) -> None:
    """Raise UsageError if the user's own tags are reserved or exceed EC2's limits."""
    if len(tags) > _MOST_USER_TAGS:
        raise UsageError(f"ec2.tags: EC2 has room for {_MOST_USER_TAGS} besides fabci's own")
    for key, value in tags.items():
        if key.lower().startswith(("aws:", "fabci:")):
            raise UsageError(f'ec2.tags: "{key}" is reserved')
        if not 0 < len(key) <= _LONGEST_KEY or len(value) > _LONGEST_VALUE:
            raise UsageError(
                f'ec2.tags: "{key}": a key takes 1 to {_LONGEST_KEY} characters, '
                f"and a value up to {_LONGEST_VALUE}"
            )


def specifications(options: Ec2, run: str, expires: float, *kinds: str) -> list[dict[str, Any]]:
    """Return the TagSpecifications that tag each of these kinds of resource at its creation."""
    tags = {
        "Name": f"fabci-{run}",
        **{
            key: os.environ.get(name, "")[:_LONGEST_VALUE]
            for key, name in _JENKINS_VARIABLES.items()
        },
        **options.tags,
        OWNER: owner(options),
        RUN: run,
        EXPIRES: datetime.fromtimestamp(expires, timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ"),
    }
    listed = [{"Key": k, "Value": v} for k, v in tags.items() if v or k in options.tags]
    return [{"ResourceType": kind, "Tags": listed} for kind in kinds]


def of(resource: Mapping[str, Any]) -> dict[str, str]:
    """Return the tags of a resource that EC2 has described."""
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags", [])}


def expiry(tags: Mapping[str, str]) -> float | None:
    """Return the expiry as a Unix time, or None if its tag is missing or malformed."""
    try:
        return datetime.strptime(tags.get(EXPIRES, ""), _TIME_FORMAT).timestamp()
    except ValueError:
        return None
