"""An installed fabtests: its programs, its configuration files and its test lists."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import get_args, get_type_hints

from fabci.builds.fabtests_only import find_library
from fabci.config.providers import Provider
from fabci.config.suites import Fabtests
from fabci.model.errors import UsageError
from fabci.model.text import read_text
from fabci.suites.fabtests.lists import FabtestsLists, read_test_lists

IO_URING = "io_uring"
_FOR_OTHER_SYSTEMS = ("freebsd.exclude", "osx.exclude")
_EXCLUDES_NOT_INSTALLED = ("sm2",)
"""The providers whose exclude file `make install` leaves out, up to libfabric 2.7."""


@dataclass(frozen=True)
class FabtestsInstallation:
    """A prefix in which fabtests are installed."""

    prefix: Path
    libfabric: Path | None = None
    """The prefix of the library that the programs are to load. The default is their own."""
    source: Path | None = None
    """The source that they were built from, which has files that `make install` leaves out."""

    @property
    def script(self) -> Path:
        return self.prefix / "bin" / "runfabtests.sh"

    @property
    def configs(self) -> Path:
        return self.prefix / "share" / "fabtests" / "test_configs"

    def test_lists(self) -> FabtestsLists:
        if not self.script.is_file():
            raise UsageError(f"{self.prefix} has no fabtests: {self.script} does not exist")
        try:
            return read_test_lists(read_text(self.script))
        except ValueError as problem:
            raise UsageError(f"cannot read {self.script}: {problem}") from None

    def program(self, name: str) -> str:
        """Return a program's path. Early versions list their tests without the `fi_` prefix."""
        plain, prefixed = self.prefix / "bin" / name, self.prefix / "bin" / f"fi_{name}"
        return str(prefixed if prefixed.exists() and not plain.exists() else plain)

    def programs(self, tests: Iterable[str]) -> list[str]:
        """Return the installed programs that these tests start with, or else a typical one."""
        named = (self.program(test.split()[0]) for test in tests)
        found = [path for path in dict.fromkeys(named) if Path(path).is_file()]
        return found or [self.program("fi_rdm")]

    def env(self) -> dict[str, str | None]:
        """Return the variables that make programs load this libfabric and its providers."""
        prefix = self.libfabric or self.prefix
        places = [library.parent] if (library := find_library(prefix)) else []
        places += [prefix / "lib", prefix / "lib64"]
        libraries = [path for path in dict.fromkeys(places) if path.is_dir()]
        loadable = [str(path / "libfabric") for path in libraries if (path / "libfabric").is_dir()]
        search = filter(None, [*map(str, libraries), os.environ.get("LD_LIBRARY_PATH")])
        return {
            "LD_LIBRARY_PATH": ":".join(search) or None,
            "FI_PROVIDER_PATH": ":".join(loadable) or None,
        }

    def exclude_file(self, provider: Provider, feature: str | None) -> Path | None:
        """Return the exclude file. As upstream, a utility provider's replaces the core's.

        `feature`, such as `cuda` or `io_uring`, may have a file of its own.
        """
        return self._first(*_exclude_names(provider, feature))

    def not_understood(self, provider: Provider) -> Iterator[str]:
        """Yield a sentence for each exclude file that might be for a provider, and is not read."""
        directory = _directory_of(provider)
        features = (*get_args(get_type_hints(Fabtests)["device"]), IO_URING)
        known = {name for one in features for name in _exclude_names(provider, one)}
        for name in self._names("*exclude", f"{directory}/*exclude"):
            if name not in (*known, *_FOR_OTHER_SYSTEMS):
                yield (
                    f"fabci does not know when test_configs/{name} applies, and does not read it. "
                    "--exclude-file does"
                )
        if directory in _EXCLUDES_NOT_INSTALLED and not (
            self.source or self.exclude_file(provider, None)
        ):
            yield (
                f"{self.prefix} lacks test_configs/{directory}/{directory}.exclude, which `make "
                "install` leaves out. Give the one in fabtests' source as --exclude-file"
            )

    def configs_not_installed(self, provider: Provider) -> list[Path]:
        """Return fi_ubertest's configurations that are only in the source, which hosts lack."""
        found = filter(None, map(self._first, self._names(f"{_directory_of(provider)}/*.test")))
        return [path for path in found if not path.is_relative_to(self.configs)]

    def complex_config(self, provider: Provider, depth: str) -> Path | None:
        """Return fi_ubertest's configuration for a provider. `depth` is quick, all or verify."""
        if provider.util:
            return self._first(f"ofi_{provider.util}/{provider.core}.test")
        return self._first(f"{provider.core}/{depth}.test")

    @property
    def _config_directories(self) -> list[Path]:
        """The installed directory comes first. A source is all of libfabric, or fabtests alone."""
        below = ("fabtests/test_configs", "test_configs")
        return [self.configs, *(self.source / name for name in below if self.source)]

    def _first(self, *names: str) -> Path | None:
        paths = (directory / name for name in names for directory in self._config_directories)
        return next((path for path in paths if path.is_file()), None)

    def _names(self, *patterns: str) -> list[str]:
        return sorted(
            {
                str(path.relative_to(directory))
                for directory in self._config_directories
                for pattern in patterns
                for path in directory.glob(pattern)
            }
        )


def _directory_of(provider: Provider) -> str:
    return f"ofi_{provider.util}" if provider.util else provider.core


def _exclude_names(provider: Provider, feature: str | None) -> list[str]:
    """Return the names that a provider's exclude file may have, the most specific first."""
    name = _directory_of(provider)
    return [
        *([f"{name}/{feature}.exclude", f"{name}/{name}-{feature}.exclude"] if feature else []),
        f"{name}/{provider.core}/exclude",
        f"{name}/{name}.exclude",
        f"{name}/exclude",
    ]
