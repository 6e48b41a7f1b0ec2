"""Turning libfabric's providers on and off, and checking that configure obeyed."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fabci.config.new_providers import providers_in
from fabci.config.providers import HARDWARE, KNOWN, configure_name
from fabci.config.references import selected_provider
from fabci.config.settings import Settings
from fabci.model.errors import UsageError, unknown

_ALWAYS = ("tcp", "udp", "shm", "sockets", "rxm", "rxd")
_TESTED_BY_FABTESTS_ITSELF = ("efa", "lpp")
_LOADABLE_MODE = "dl"
_RETIRED = ("psm", "gni", "bgq", "mlx", "rstream", "xnet", "tcp2")
"""Providers of libfabric 1.x, which are no news. configure decides whether they are built."""
_OPTIONS_OF_CONFIGURE = re.compile(r"^ac_user_opts='([^']*)'", re.MULTILINE)
_OPTION = re.compile(r"--(enable|disable|with|without)-([\w.+-]+)")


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

    def check_source(self, source: Path) -> None:
        """Raise UsageError for a provider that the user named and the source does not have."""
        in_tree = providers_in(source)
        asked = [*self.enabled, *(name for name in self.disabled if name not in KNOWN)]
        for name in asked if in_tree else ():
            if name not in in_tree and needs_enabling(name):
                raise UsageError(f"the source's configure.ac: {unknown('provider', name, in_tree)}")

    def not_understood(self, source: Path) -> Iterator[str]:
        """Yield a sentence for each provider that is new to fabci, and each flag that did nothing.

        `source` has been configured. configure only warns of an option that it does not have.
        """
        for name in providers_in(source):
            if name not in (*KNOWN, *_RETIRED, *self.enabled, *self.disabled):
                yield (
                    f"this libfabric has the provider {name}, which fabci does not know. configure "
                    "decides whether to build it, unless --enable, --disable or --provider names it"
                )
        options, of_fabtests = _options_of(source), _options_of(source / "fabtests")
        for found in filter(None, map(_OPTION.match, self.user_flags if options else ())):
            kind = "with" if found[1].startswith("with") else "enable"
            if (option := f"{kind}_{re.sub(r'[.+-]', '_', found[2])}") not in options:
                hint = ". fabtests' has: give it in recipes.libfabric.then"
                hint *= option in of_fabtests
                yield f"this libfabric's configure has no option {found[0]}, and ignored it{hint}"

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


def _options_of(source: Path) -> list[str]:
    """Return the options of a generated configure, in its own spelling, such as `enable_debug`."""
    script = source / "configure"
    found = script.is_file() and _OPTIONS_OF_CONFIGURE.search(script.read_text("utf-8", "replace"))
    return found[1].split() if found else []


def libfabric_project(settings: Settings) -> str:
    """Return the name of the recipe that gives libfabric, which may be a fork's."""
    return settings.project if settings.recipes[settings.project].providers else "libfabric"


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
