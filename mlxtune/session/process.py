"""What belongs to the process, and so outlives a session that is loaded again."""

from dataclasses import dataclass, field

from mlxtune import events
from mlxtune.device.retries import RetryPolicy
from mlxtune.device.signals import Signals
from mlxtune.session.ranks import Ranks


@dataclass(frozen=True)
class Process:
    """The ranks, the count of the device's failures, the signals, and where events go."""

    ranks: Ranks
    retries: RetryPolicy
    emit: events.Callback
    signals: Signals = field(default_factory=Signals)
