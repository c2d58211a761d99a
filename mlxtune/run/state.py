"""The parts of a run that is under way."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

from mlxtune import events
from mlxtune.data.splits import Splits
from mlxtune.run.checkpoint import Progress
from mlxtune.run.folder import RunFolder
from mlxtune.run.guard import Guard
from mlxtune.run.optimizer import learning_rate
from mlxtune.run.ranks import Ranks
from mlxtune.run.signals import Signals
from mlxtune.run.updates import Updater
from mlxtune.run.worker import Worker

log = logging.getLogger(__name__)


@dataclass
class Run:
    """Only rank 0 has a `folder`. `facts` go into each checkpoint.

    `emit` takes any number of events, and delivers them all even if a callback raises.
    """

    data: Splits
    worker: Worker
    updater: Updater
    guard: Guard
    ranks: Ranks
    folder: RunFolder | None
    progress: Progress
    facts: dict[str, Any]
    emit: Callable[..., None]
    streams_weights: bool  # On any rank.

    def __post_init__(self) -> None:
        self.config = self.data.config
        self.rate = learning_rate(self.config)
        self.signals = Signals()
        self.saved_at = self.progress.done
        self.is_whole = True  # Not from the start of an update until the device has confirmed it.

    def phase(self, name: str, rare: bool = False) -> AbstractContextManager[None]:
        return self.guard.watcher.phase(name, rare)

    def warn(self, message: str) -> None:
        """For what all ranks find alike, so that it is said once."""
        if self.ranks.leads:
            log.warning("%s", message)

    def report(self, event: events.Event) -> None:
        """For events that come now and then."""
        with self.phase("callback", rare=True):
            self.emit(event)
