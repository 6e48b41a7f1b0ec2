"""The Nox sessions that fabci.toml describes. `fabci init` writes this file."""

from fabci.sessions import register

register()
