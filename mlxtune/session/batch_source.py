"""Turn the data's rows into the batches that run, with all that their objective adds to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlxtune.data.order import EvaluationBatches
from mlxtune.rows import Row
from mlxtune.session.session import Session


@dataclass(frozen=True)
class TrainingBatch:
    """A batch whose loss is the sum over its `rows`, divided by `count`.

    The other fields are only for a batch that the model has sampled. Checkpoints store their names.
    """

    rows: Sequence[Row]
    count: float
    figures: dict[str, float] = field(default_factory=dict)  # Such as the mean reward.
    longest: int = 0  # The length of the longest row, before any were left out.
    peak_bytes: int = 0  # While sampling.
    shown: dict[str, Any] = field(default_factory=dict)  # The fields of a `Completions` event.
    sampled_tokens: int = 0
    episodes: list[dict[str, Any]] = field(default_factory=list)  # Lines for `rollouts.jsonl`.

    @property
    def tokens(self) -> int:
        """The number of tokens that are trained, or that were sampled for the batch."""
        return self.sampled_tokens or sum(row.targets for row in self.rows)


class BatchSource:
    """Gives a session the batches of its data set. `rl/` has one that samples them instead.

    All ranks call its methods together, and get the same batches.
    """

    phase = "data"  # Where an alarm says that a leak in here is.

    def __init__(self, session: Session) -> None:
        self.session = session
        self.max_seq_length = session.data.encoder.limit
        self._config = session.config
        self._data = session.data
        self._objective = session.objective
        self._ranks = session.process.ranks

    def next_batches(self, done: int, count: int) -> list[TrainingBatch]:
        """Return the batches of the `count` iterations after `done`, which are in one update."""
        rows = self._data.train.batch(done, count)
        size = self._config.batch_size
        return [self._prepared(rows[start : start + size]) for start in range(0, len(rows), size)]

    def given(self, rows: Sequence[Row], done: int) -> TrainingBatch:
        """Make a batch of the rows that a program has passed to `Trainer.step`."""
        return self._prepared(rows)

    def held_out(self, evaluation: EvaluationBatches) -> Iterator[TrainingBatch]:
        """Yield the batches of a validation set or a test set."""
        return map(self._prepared, evaluation)

    def share(self, rows: Sequence[Row]) -> list[int]:
        """Return the indices of the rows that this rank computes."""
        return self._ranks.share([row.size for row in rows])

    def logprobs(self, rows: Sequence[Row], reference: bool = False) -> list[np.ndarray]:
        """Compute each token's log-probability, for an objective that consults the model."""
        mine = self.share(rows)
        found = self.session.scores([rows[index] for index in mine], by_reference=reference)
        of_all_ranks = self._gather_in_order(mine, [line.tolist() for line in found])
        return [np.array(line) for line in of_all_ranks]

    def _prepared(self, rows: Sequence[Row]) -> TrainingBatch:
        """Make a batch of the rows, with the extras that the objective adds."""
        rows = self._objective.consult_model(self._objective.prepare(rows), self)
        return TrainingBatch(rows, self._objective.total(rows))

    def _gather_in_order(self, mine: Sequence[int], values: Sequence[Any]) -> list[Any]:
        """Exchange the `values` at the indices `mine`, and return all ranks' values by index."""
        shares = self.session.gather(list(zip(mine, values, strict=True)))
        by_index = dict(pair for share in shares for pair in share)
        return [by_index[index] for index in sorted(by_index)]
