"""Turning libfabric's providers on and off, and checking that configure obeyed."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.providers import HARDWARE, configure_name
from fabci.config.references import selected_provider
from fabci.config.settings import Settings
from fabci.model.errors import UsageError

_ALWAYS = ("tcp", "udp", "shm", "sockets", "rxm", "rxd")
_TESTED_BY_FABTESTS_ITSELF = ("efa", "lpp")
_LOADABLE_MODE = "dl"


@dataclass(frozen=True)
class ProviderChoice:
    """The providers to turn on and off. Those that are in neither list are left to configure."""

    enabled: Sequence[str]
    disabled: Sequence[str]
    loadable: bool
    user_flags: Sequence[str]

    def flags(self) -> list[str]:
        how = "dl" if self.loadable else "yes"
        return [f"--enable-{name}={how}" for name in self.enabled] + [
            f"--disable-{name}" for name in self.disabled
        ]

    def fabtests_flags(self) -> list[str]:
        return [f"--disable-{name}" for name in _TESTED_BY_FABTESTS_ITSELF if name in self.disabled]

    def dropped(self, tree: Path) -> str | None:
        """Say which requested provider configure left out, if any. configure itself only warns."""
        header = (tree / "config.h").read_text("utf-8", "replace")
        defined = set(re.findall(r"^#define HAVE_(\w+) 1$", header, re.MULTILINE))
        for name in self.enabled:
            if name.upper() not in defined:
                return f"configure dropped the requested provider {name}"
            built_in = f"{name.upper()}_DL" not in defined
            if self.loadable and built_in and not _mentioned(name, self.user_flags):
                return f"configure does not build {name} as a loadable library"
        return None


def needs_enabling(name: str) -> bool:
    """Tell whether a provider is built only on request."""
    return name not in _ALWAYS


def choose_providers(settings: Settings, mode: str, user_flags: Sequence[str]) -> ProviderChoice:
    """Enable the software providers and those asked for. Hardware ones are slow to build."""

    def names(given: Sequence[str]) -> set[str]:
        return {configure_name(name, settings.extra_providers) for name in given}

    asked = names(settings.build.enable)
    refused = names(settings.build.disable)
    if both := sorted(asked & refused):
        raise UsageError(f"the provider {both[0]} is both enabled and disabled")
    by_hand = {name for name in (*_ALWAYS, *HARDWARE) if _mentioned(name, user_flags)}
    under_test = set(filter(needs_enabling, selected_provider(settings).parts))
    enabled = asked | ((({*_ALWAYS} - by_hand) | under_test) - refused)
    disabled = refused | ({*HARDWARE} - enabled - by_hand)
    return ProviderChoice(sorted(enabled), sorted(disabled), mode == _LOADABLE_MODE, user_flags)


def _mentioned(name: str, flags: Sequence[str]) -> bool:
    return any(
        flag.partition("=")[0] in (f"--enable-{name}", f"--disable-{name}") for flag in flags
    )
