"""The debug log, which `FABCI_LOG=debug`, `info` or `warning` prints to standard error.

Modules write to `logger` with the lazy `%s` arguments of `logging`, so that no message is formatted
while the log is off. Importing this module turns the log on if the variable asks for it. That
covers the processes that read no settings, such as the watchdog.
"""

import logging
import os
import sys
import weakref
from collections.abc import Mapping

from fabci.model.errors import UsageError
from fabci.model.secrets import Secrets

VARIABLE = "FABCI_LOG"
_LEVELS = {"debug": logging.DEBUG, "info": logging.INFO, "warning": logging.WARNING}
_OFF = logging.CRITICAL + 1

logger = logging.getLogger("fabci")
_task_secrets: "weakref.WeakSet[Secrets]" = weakref.WeakSet()


class _MaskingFormatter(logging.Formatter):
    """Masks the secrets of the environment, of the command line and of every running task."""

    def __init__(self) -> None:
        super().__init__(
            "%(asctime)s.%(msecs)03d fabci[%(process)d] %(levelname)s %(message)s", "%H:%M:%S"
        )
        self._secrets = Secrets()
        self._secrets.learn(os.environ)
        self._secrets.learn_from_words(sys.argv[1:])

    def format(self, record: logging.LogRecord) -> str:
        text = super().format(record)
        for secrets in (*_task_secrets, self._secrets):
            text = secrets.mask_log(text)
        return text


def configure_log() -> None:
    """Turn the log on or off as FABCI_LOG says. A bad value leaves it off."""
    level = _LEVELS.get(os.environ.get(VARIABLE, "").lower(), _OFF)
    logger.setLevel(level)
    logger.propagate = False  # Nox gives the root logger a handler, which masks nothing
    logger.handlers.clear()
    if level != _OFF:
        handler = logging.StreamHandler()
        handler.setFormatter(_MaskingFormatter())
        logger.addHandler(handler)


def check_log_level(environ: Mapping[str, str]) -> None:
    """Raise UsageError if FABCI_LOG is set to something that is not a level."""
    if (value := environ.get(VARIABLE)) and value.lower() not in _LEVELS:
        raise UsageError(
            f'{VARIABLE}: "{value}" is not a log level. Use debug, info or warning, or unset it'
        )


def is_log_on() -> bool:
    return logger.level != _OFF


def mask_in_log(secrets: Secrets) -> None:
    """Mask what `secrets` knows, now or later, in every line of the log."""
    _task_secrets.add(secrets)


configure_log()
