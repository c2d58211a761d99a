"""`on_leak: restart`: carry on in a fresh process, which no leak survives."""

import logging
import os
import sys
from collections.abc import Sequence

from mlxtune import events
from mlxtune.config import Config
from mlxtune.errors import DoesNotFitError, OutOfMemoryError
from mlxtune.run.train import train

log = logging.getLogger(__name__)

_RESTARTED_AT = "MLXTUNE_RESTARTED_AT"


def train_with_restarts(config: Config, python_arguments: Sequence[str]) -> None:
    """The new process takes this one's place, so it keeps the terminal and the process id."""
    previous = os.environ.pop(_RESTARTED_AT, None)
    if previous:
        config = config.model_copy(update={"resume": True, "overwrite": False})
    saved_at = floor = int(previous or 0)
    ranks = 1

    def note(event: events.Event) -> None:
        nonlocal saved_at, ranks
        if isinstance(event, events.Start):
            ranks = event.ranks
        elif isinstance(event, events.Save):
            saved_at = event.iter

    try:
        train(config, [note])
    except OutOfMemoryError as error:
        if config.on_leak != "restart" or ranks > 1 or isinstance(error, DoesNotFitError):
            raise
        if saved_at <= floor:
            raise OutOfMemoryError(f"{error} A fresh process gets no further.") from None
        log.warning("%s Restarting in a fresh process.", error)
        environment = os.environ | {_RESTARTED_AT: str(saved_at)}
        os.execve(sys.executable, [sys.executable, *python_arguments], environment)
