"""The parts of a run that is under way."""

from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

from mlxtune import events
from mlxtune.config import Config
from mlxtune.data.splits import Splits
from mlxtune.run.checkpoint import Progress
from mlxtune.run.folder import RunFolder
from mlxtune.run.guard import Guard
from mlxtune.run.optimizer import Rate
from mlxtune.run.ranks import Ranks
from mlxtune.run.signals import Signals
from mlxtune.run.updates import Updater
from mlxtune.run.worker import Worker


@dataclass
class Run:
    """Only rank 0 has a `folder`. `facts` go into each checkpoint.

    The state `is_whole` unless an update has failed half-way.
    """

    config: Config
    data: Splits
    worker: Worker
    updater: Updater
    rate: Rate
    guard: Guard
    ranks: Ranks
    folder: RunFolder | None
    progress: Progress
    facts: dict[str, Any]
    emit: events.Callback
    streams_weights: bool  # On any rank.
    saved_at: int
    is_whole: bool = True
    signals: Signals = field(default_factory=Signals)

    def phase(self, name: str, rare: bool = False) -> AbstractContextManager[None]:
        return self.guard.watcher.phase(name, rare)

    def report(self, event: events.Event, rare: bool = False) -> None:
        with self.phase("callback", rare):
            self.emit(event)
