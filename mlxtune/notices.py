"""Tell the user something. Each notice has a key, so that no code depends on its words.

Notices go to the logger `mlxtune`, and a log record has the key as `record.key`.
"""

import logging

PROGRESS = "progress"
"""The key of the lines that stand in for a progress bar in a pipe."""

logger = logging.getLogger("mlxtune")


def warn(key: str, message: str) -> None:
    """Give a note about something that the user may not expect."""
    logger.warning("%s", message, extra={"key": key}, stacklevel=2)


def inform(key: str, message: str) -> None:
    """Say what is happening."""
    logger.info("%s", message, extra={"key": key}, stacklevel=2)


class Once:
    """Gives the note of each key only the first time. If it `is_silent`, it gives none."""

    def __init__(self, is_silent: bool = False) -> None:
        self.is_silent = is_silent
        self._given: set[str] = set()

    def warn(self, key: str, message: str) -> None:
        if key not in self._given and not self.is_silent:
            warn(key, message)
        self.dismiss(key)

    def dismiss(self, key: str) -> None:
        """Make sure that this note does not come."""
        self._given.add(key)
