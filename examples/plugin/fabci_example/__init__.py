"""An example plug-in for fabci. pyproject.toml names its modules as entry points."""
