"""An installed fabtests: its programs, its test lists and its configuration files."""

import os
from dataclasses import dataclass
from pathlib import Path

from fabci.config.providers import Provider
from fabci.model.errors import UsageError
from fabci.model.text import read_text
from fabci.suites.fabtests.runfabtests import TestLists, read_test_lists


@dataclass(frozen=True)
class Installation:
    prefix: Path

    @property
    def script(self) -> Path:
        return self.prefix / "bin" / "runfabtests.sh"

    @property
    def configs(self) -> Path:
        return self.prefix / "share" / "fabtests" / "test_configs"

    def test_lists(self) -> TestLists:
        if not self.script.is_file():
            raise UsageError(f"{self.prefix} has no fabtests: {self.script} does not exist")
        try:
            return read_test_lists(read_text(self.script))
        except ValueError as problem:
            raise UsageError(f"cannot read {self.script}: {problem}") from None

    def program(self, name: str) -> str:
        """Early versions list their tests without the `fi_` that the programs have."""
        plain, prefixed = self.prefix / "bin" / name, self.prefix / "bin" / f"fi_{name}"
        return str(prefixed if prefixed.exists() and not plain.exists() else plain)

    def env(self) -> dict[str, str | None]:
        """Makes programs load this libfabric and its providers, whatever the shell has set."""
        libraries = [path for name in ("lib", "lib64") if (path := self.prefix / name).is_dir()]
        loadable = [str(path / "libfabric") for path in libraries if (path / "libfabric").is_dir()]
        search = filter(None, [*map(str, libraries), os.environ.get("LD_LIBRARY_PATH")])
        return {
            "LD_LIBRARY_PATH": ":".join(search) or None,
            "FI_PROVIDER_PATH": ":".join(loadable) or None,
        }

    def exclude_file(self, provider: Provider, device: str | None) -> Path | None:
        """The utility provider's file if there is one on top, as upstream chooses."""
        name = f"ofi_{provider.util}" if provider.util else provider.core
        for_device = [f"{name}/{device}.exclude", f"{name}/{name}-{device}.exclude"]
        return self._first(
            *(for_device if device else []),
            f"{name}/{provider.core}/exclude",
            f"{name}/{name}.exclude",
            f"{name}/exclude",
        )

    def complex_config(self, provider: Provider, depth: str) -> Path | None:
        if provider.util:
            return self._first(f"ofi_{provider.util}/{provider.core}.test")
        return self._first(f"{provider.core}/{depth}.test")

    def _first(self, *names: str) -> Path | None:
        return next((path for name in names if (path := self.configs / name).is_file()), None)
