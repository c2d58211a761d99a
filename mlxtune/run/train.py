"""`mlxtune.train`."""

import gc
import logging
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxtune import device, events, failures
from mlxtune.config import ConfigSource, load_config
from mlxtune.data.read.sources import GivenData
from mlxtune.memory import meter
from mlxtune.run.folder import RunFolder
from mlxtune.run.loading import settled
from mlxtune.run.ranks import Ranks
from mlxtune.run.session import run_session
from mlxtune.run.setbacks import Setbacks, stop_for
from mlxtune.run.trackers import Trackers
from mlxtune.terminal import Display, notices

log = logging.getLogger(__name__)


@dataclass
class Result:
    """How a run ended. A loss is the last of its kind, or None if there was none."""

    adapter_path: Path
    iters: int = 0
    train_loss: float | None = None
    valid_loss: float | None = None
    test_loss: float | None = None
    peak_bytes: int = 0

    def _note(self, event: events.Event) -> None:
        self.iters = event.iter
        if isinstance(event, events.Step | events.Validation):
            name = {"step": "train", "validation": "valid", "test": "test"}[event.event]
            setattr(self, f"{name}_loss", event.loss)
            self.peak_bytes = max(self.peak_bytes, event.peak_bytes)


def train(
    config: ConfigSource,
    callbacks: Iterable[events.Callback] = (),
    *,
    train_data: Sequence[Any] | None = None,
    valid_data: Sequence[Any] | None = None,
    quiet: bool = False,
) -> Result:
    """Do what `mlxtune lora` does.

    Args:
        config: The path of a YAML file, a mapping or a `Config`.
        callbacks: Each is called with every event, as it happens.
        train_data: Records such as `{"text": ...}`, in place of the files under `data`.
        valid_data: The same for validation.
        quiet: Print nothing. Notices still go to the `mlxtune` logger.

    Raises:
        InputError: A setting, a row, the model or an adapter is wrong.
        OutOfMemoryError: The run cannot fit, or it was saved and stopped for lack of memory.
        MlxtuneError: The run could not finish for another reason.
    """
    given = {"train": train_data, "valid": valid_data}
    return train_through(Setbacks(), config, callbacks, given, quiet)


def train_through(
    setbacks: Setbacks,
    config: ConfigSource,
    callbacks: Iterable[events.Callback],
    given: GivenData,
    quiet: bool = False,
) -> Result:
    """`train`. Wherever MLX or the GPU fails, it is loaded again from its last checkpoint."""
    with ExitStack() as stack:
        if not quiet:
            stack.enter_context(notices())
        config = load_config(config)
        ranks = Ranks(config.rank_timeout)
        stack.enter_context(ranks.together())
        config = settled(config, given, ranks)
        setbacks.can_restart &= ranks.size == 1
        if config.on_leak == "restart" and ranks.size > 1:
            log.warning("Several ranks cannot restart by themselves, so on_leak is stop.")
            config = config.model_copy(update={"on_leak": "stop"})
        result = Result(Path(config.adapter_path))
        listeners = [result._note, *callbacks]
        if not quiet and ranks.leads:
            listeners.insert(0, stack.enter_context(Display(config.steps_per_report)))
        device.warn_if_slow()
        folder = stack.enter_context(RunFolder(config)) if config.trains and ranks.leads else None
        if folder:
            listeners.append(stack.enter_context(Trackers(config)))
        has_begun = False

        def note(event: events.Event) -> None:
            nonlocal has_begun  # From its first plan on, the folder's checkpoint is this run's.
            has_begun |= isinstance(event, events.Planned)

        while True:
            try:
                run_session(config, given, ranks, folder, [note, *listeners], setbacks)
                return result
            except (RuntimeError, MemoryError) as error:
                if not (failure := failures.recognize(error)):
                    raise
            if ranks.size > 1:  # The other ranks have gone on, and cannot be called back.
                raise stop_for(failure, result.iters)
            setbacks.note(failure, result.iters)
            log.warning("Loading the run again, because %s.", failure.what)
            config = config.model_copy(update={"resume": config.resume or has_begun})
            gc.collect()  # The old model has to go before it is loaded again.
            meter.recover()
