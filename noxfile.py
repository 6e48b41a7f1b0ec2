"""One Nox session per cell of the matrix in fabci.toml."""

from fabci.sessions import register

register()
