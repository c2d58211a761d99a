"""Turn the data's rows into the batches that run, with all that their objective adds to them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mlxtune.data.order import Evaluation
from mlxtune.rows import Row
from mlxtune.session.session import Session


@dataclass(frozen=True)
class TrainingBatch:
    """A batch whose loss is the sum over its `rows`, divided by `count`.

    The rest is of a batch that was sampled: its `figures`, the `longest` row before any were left
    out, the peak of sampling, the fields of a `Completions` event, and the number of its tokens.
    """

    rows: Sequence[Row]
    count: float
    figures: dict[str, float] = field(default_factory=dict)
    longest: int = 0
    peak_bytes: int = 0
    shown: dict[str, Any] = field(default_factory=dict)
    sampled_tokens: int = 0

    @property
    def tokens(self) -> int:
        """Those that are trained, or that were sampled for it."""
        return self.sampled_tokens or sum(row.targets for row in self.rows)


class BatchSource:
    """Gives a session the batches of its data set. `rl/` has one that samples them instead.

    All ranks call its methods together, and get the same batches.
    """

    phase = "data"  # Where an alarm says that a leak in here is.

    def __init__(self, session: Session) -> None:
        self.session, self.max_seq_length = session, session.data.encoder.limit
        self._config, self._data = session.config, session.data
        self._objective, self._ranks = session.objective, session.process.ranks

    def following(self, done: int, count: int) -> list[TrainingBatch]:
        """Those of so many iterations, which are all in one update."""
        rows, size = self._data.train.batch(done, count), self._config.batch_size
        return [self._prepared(rows[start : start + size]) for start in range(0, len(rows), size)]

    def given(self, rows: Sequence[Row], done: int) -> TrainingBatch:
        return self._prepared(rows)

    def held_out(self, evaluation: Evaluation) -> Iterator[TrainingBatch]:
        return map(self._prepared, evaluation)

    def share(self, rows: Sequence[Row]) -> list[int]:
        """The numbers of those that this rank computes."""
        return self._ranks.share([row.size for row in rows])

    def logprobs(self, rows: Sequence[Row], reference: bool = False) -> list[np.ndarray]:
        """This is what an objective consults."""
        mine = self.share(rows)
        found = self.session.scores([rows[index] for index in mine], by_reference=reference)
        return [np.array(line) for line in self._joined(mine, [line.tolist() for line in found])]

    def _prepared(self, rows: Sequence[Row]) -> TrainingBatch:
        rows = self._objective.consult_model(self._objective.prepare(rows), self)
        return TrainingBatch(rows, self._objective.total(rows))

    def _joined(self, mine: Sequence[int], values: Sequence[Any]) -> list[Any]:
        """The values of all ranks, in the order of their numbers."""
        shares = self.session.gather(list(zip(mine, values, strict=True)))
        return [value for _, value in sorted(pair for share in shares for pair in share)]
