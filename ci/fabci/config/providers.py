"""Lists libfabric's providers, and parses the different spellings of their names."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fabci.model.errors import unknown

SOFTWARE = ("tcp", "udp", "shm", "sockets", "sm2", "net", "lnx")
HARDWARE = ("verbs", "efa", "psm2", "psm3", "opx", "cxi", "usnic", "ucx", "lpp")
UTILITY = ("rxm", "rxd", "mrail")
HOOKS = ("perf", "trace", "profile", "monitor", "hook_debug", "hook_hmem", "dmabuf_peer_mem")
KNOWN = (*SOFTWARE, *HARDWARE, *UTILITY, *HOOKS)
"""The providers up to libfabric 2.7. Those of a newer tree are read from it."""


@dataclass(frozen=True)
class Provider:
    """A core provider, with or without a utility provider on top."""

    core: str
    util: str | None = None

    @property
    def parts(self) -> list[str]:
        """The names of the core and the utility provider, as configure knows them."""
        return [self.core, self.util] if self.util else [self.core]

    @property
    def label(self) -> str:
        """The spelling in the names of sessions, suites and files, such as `verbs-rxm`."""
        return "-".join(self.parts)

    def __str__(self) -> str:
        """Return libfabric's own spelling, such as `verbs;ofi_rxm`."""
        return f"{self.core};ofi_{self.util}" if self.util else self.core


def parse_provider(text: str, extra: Sequence[str] = ()) -> Provider:
    """Parse `tcp`, `verbs;ofi_rxm` or `verbs-rxm`. `extra` are more core providers."""
    core, *utils = (part.strip() for part in re.split(r"[;-]", text, maxsplit=1))
    cores = (*SOFTWARE, *HARDWARE, *extra)
    if (name := core.removeprefix("ofi_")) in UTILITY:
        raise ValueError(f'"{core}" runs on top of a core provider, as in "tcp-{name}"')
    if core not in cores:
        raise ValueError(unknown("provider", core, cores))
    return Provider(core, utility_name(utils[0]) if utils else None)


def utility_name(text: str) -> str:
    """Check the name of a utility provider, and return it without `ofi_`."""
    if (name := text.removeprefix("ofi_")) not in UTILITY:
        raise ValueError(unknown("utility provider", text, UTILITY))
    return name


def configure_name(text: str, extra: Sequence[str] = ()) -> str:
    """Return the name under which configure turns a provider on or off."""
    known = (*KNOWN, *extra)
    if (name := text.removeprefix("ofi_")) not in known:
        raise ValueError(unknown("provider", text, known))
    return name
