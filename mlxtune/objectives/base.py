"""The contract between an objective and the trainer."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Protocol

import mlx.core as mx
import numpy as np

from mlxtune.config.objectives import RowKind
from mlxtune.engine import Scorer
from mlxtune.engine.tile import Tile
from mlxtune.rows import Row

Losses = mx.array | tuple[mx.array, dict[str, mx.array]]
"""A loss for each row, and perhaps metrics by name, which also have a value for each row."""


class Model(Protocol):
    """The model that trains, as an objective may consult it."""

    max_seq_length: int

    def logprobs(self, rows: Sequence[Row], reference: bool = False) -> list[np.ndarray]:
        """Compute each token's log-probability, or 0 where its weight is 0.

        With `reference`, the model as the run began does the scoring.
        """


class Teacher(Protocol):
    """Another model, with what it makes of the rows that are about to be scored."""

    def hidden(self, tiles: Sequence[Tile]) -> list[mx.array]:
        """Return its last block's output for each tile."""

    def logits(self, hidden: mx.array) -> mx.array:
        """Apply its head to some of that output."""


class Objective:
    """What training minimizes. A subclass needs only `loss`:

        class Focal(Objective):
            def loss(self, logprobs, weights):
                return -(weights * (1 - logprobs.exp()) ** 2 * logprobs).sum(axis=1)

    `logprobs` and `weights` have the shape (examples, length - 1), and are padded with 0. A
    log-probability whose weight is 0 is not computed, and reads 0. The examples' extras arrive as
    keyword arguments of the same shape, or of shape (examples, 1) if each has just one number.

    The trainer may divide a batch between micro-batches and ranks. So `loss` returns one value for
    each row, which must not depend on the other rows. The batch's loss is the sum of those values
    over the sum of the rows' `count`, and so is each metric.
    """

    loss: Callable[..., Losses]

    pairs: ClassVar[bool] = False
    """Each row is two examples: the chosen one, and then the rejected one."""

    needs_reference: ClassVar[bool] = False
    """`loss` also gets `reference`: each example's weighted sum of log-probabilities under the
    model as it was when the run began."""

    scores_prompt: ClassVar[bool] = False
    """All log-probabilities of a pair's chosen example are computed, whatever their weights."""

    appends_eos: ClassVar[bool] = False
    """Both examples of a pair end in the end-of-text token, even if the chat template has none."""

    # What follows, as far as `count`, serves the built-in objectives and is not public.

    has_labels: ClassVar[bool] = False
    """Each row has the extra `label`, which is 1 for a good answer and 0 for a bad one."""

    needs_teacher: ClassVar[bool] = False
    """`head_scorer` gets a `Teacher`."""

    has_turns: bool = False
    """Tools or an environment respond to what is sampled, so it may go on for several turns."""

    has_environment: bool = False
    """An environment may write the prompt, so a row needs none."""

    @property
    def completions_per_prompt(self) -> int:
        """How many rows are sampled from each prompt, or 0 if the data's own rows train."""
        return 0

    @property
    def rows(self) -> RowKind:
        """The kind of row that the data has to have."""
        if self.completions_per_prompt:
            return "prompts"
        if self.has_labels:
            return "labelled"
        return "pairs" if self.pairs else "examples"

    @property
    def examples_in_a_row(self) -> int:
        return 2 if self.pairs else 1

    @property
    def scores_new_sequences(self) -> bool:
        """Whether its steps run sequences that are no rows of the data."""
        return self.rows in ("prompts", "labelled")

    @property
    def needs_only_the_model(self) -> bool:
        """Whether any model's loss can be found without a reference, a teacher or rewards."""
        return not (self.uses_reference or self.needs_teacher or self.completions_per_prompt)

    @property
    def uses_reference(self) -> bool:
        """Whether the run keeps a reference, for `needs_reference` or for `consult_model`."""
        return self.needs_reference

    @property
    def disables_dropout(self) -> bool:
        """Whether the loss compares passes of the model, which dropout would set apart."""
        return bool(self.pairs or self.uses_reference or self.completions_per_prompt)

    def head_scorer(self, teacher: Teacher | None) -> Scorer:
        """Return what turns the head's logits into the figure that `loss` gets for each token."""
        return Scorer()

    def consult_model(self, rows: Sequence[Row], model: Model) -> Sequence[Row]:
        """Add the extras that take a forward pass. It is called after `prepare`."""
        return rows

    def count(self, row: Row) -> float:
        """Return what a row adds to the denominator: 1 for a pair, else the size of its weights."""
        return 1.0 if self.pairs else float(np.abs(row.examples[0].weights).sum())

    def total(self, rows: Sequence[Row]) -> float:
        """Return a batch's denominator. It is 1 if there is nothing to learn, for a loss of 0."""
        return sum(map(self.count, rows)) or 1.0

    def prepare(self, rows: Sequence[Row]) -> Sequence[Row]:
        """Add extras that depend on the whole batch. It is called before the batch is divided."""
        return rows

    @property
    def name(self) -> str:
        return type(self).__name__.lower()

    @property
    def settings(self) -> dict[str, Any]:
        """The plain fields of a dataclass. Losses compare only while these stay the same."""
        values = {name: getattr(self, name) for name in getattr(self, "__dataclass_fields__", ())}
        return {
            name: value for name, value in values.items() if isinstance(value, int | float | str)
        }
