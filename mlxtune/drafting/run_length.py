"""Choose how long a first run is, and how often it is validated."""

import math

from mlxtune.config import Config
from mlxtune.drafting.draft import Draft
from mlxtune.text import count

_VALIDATIONS = 5
# Epochs are added to reach so many updates, up to a limit. Five epochs overfit a set of 100 rows,
# so only a set that would otherwise get very few updates has more than two.
_MOST_EPOCHS_FOR_UPDATES = {200: 2, 40: 5}


def choose_run_length(draft: Draft, rows: int) -> None:
    config = draft.config()
    rows_per_update = config.batch_size * config.grad_accumulation_steps
    epochs = max(
        min(most_epochs, math.ceil(updates * rows_per_update / rows))
        for updates, most_epochs in _MOST_EPOCHS_FOR_UPDATES.items()
    )
    choose_epochs(draft, epochs, rows)


def choose_epochs(draft: Draft, epochs: int, rows: int) -> None:
    """Choose so many passes over the rows. For a stream they are given as iterations."""
    config = draft.config()
    iters = _iterations(epochs, rows, config)
    why = f"That is {count(iters, 'iteration')} of {count(config.batch_size, 'row')}."
    if config.streaming:
        draft.choose("iters", iters, why)
    else:
        draft.choose("epochs", epochs, why)


def choose_validation_interval(draft: Draft, rows: int) -> None:
    config = draft.config()
    iters = _iterations(config.epochs, rows, config) if config.epochs else config.iters
    every = min(Config().steps_per_eval, math.ceil(iters / _VALIDATIONS))
    keeping = ", and keep the best adapter" if config.preferred_adapter == "best" else ""
    draft.choose("steps_per_eval", every, f"Validate this often{keeping}.")


def _iterations(epochs: float, rows: int, config: Config) -> int:
    return math.ceil(epochs * rows / config.batch_size) * config.num_iterations
