"""Shows a script, or saves it."""

import os
from pathlib import Path

from fabci.cloud.install.script import Script
from fabci.context.context import Context
from fabci.model.errors import UsageError, explain


def show(context: Context, script: Script) -> None:
    """Standard output is a log, so secrets stay out."""
    secrets = context.supervisor.secrets
    script.tell_secrets(secrets)
    context.console.answer(script.text(lambda value: secrets.mask(value) != value).rstrip("\n"))


def save(script: Script, path: Path) -> None:
    """With its secrets, for its owner alone."""
    text = os.fsencode(script.text())
    try:
        with path.open("wb") as file:
            if path.is_file():
                path.chmod(0o700)
            file.write(text)
    except OSError as error:
        raise UsageError(f"--output: cannot write {explain(error)}") from None
