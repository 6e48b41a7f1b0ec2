"""Finds the providers that a libfabric tree has and fabci does not know."""

import re
from pathlib import Path

from msgspec.structs import replace

from fabci.config.providers import KNOWN
from fabci.config.settings import Settings
from fabci.model.errors import nearest

_SETUP = re.compile(r"^FI_PROVIDER_SETUP\(\[?(\w+)", re.MULTILINE)


def providers_in(source: Path) -> list[str]:
    """Return the providers that a tree's configure.ac sets up. Another project's has none."""
    try:
        return _SETUP.findall((source / "configure.ac").read_text("utf-8", "replace"))
    except OSError:
        return []


def with_new_providers(settings: Settings) -> Settings:
    """Add the providers of the tree under test to `extra_providers`.

    A ref or a tarball cannot be read yet. For those, any name that is not a likely misspelling is
    taken on trust, and the build checks it against the unpacked source.
    """
    if settings.ref or (settings.source and not Path(settings.source).is_dir()):
        core = re.split(r"[;-]", settings.provider)[0]
        given = (
            n.removeprefix("ofi_") for n in (core, *settings.build.enable, *settings.build.disable)
        )
        names = [name for name in given if name.isidentifier() and not nearest(name, KNOWN, 0.6)]
    else:
        roots = [Path(settings.source)] if settings.source else [Path.cwd(), *Path.cwd().parents]
        names = next(filter(None, map(providers_in, roots)), [])
    new = [name for name in dict.fromkeys(names) if name not in (*KNOWN, *settings.extra_providers)]
    return replace(settings, extra_providers=[*settings.extra_providers, *new]) if new else settings
