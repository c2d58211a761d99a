"""The model that is being trained: its log-probabilities, losses and gradients for some rows."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.engine import Engine, Plan, Scorer
from mlxtune.engine.neftune import with_noise
from mlxtune.engine.seeds import draw_seed
from mlxtune.engine.tile import padded
from mlxtune.engine.trees import Arrays, add
from mlxtune.errors import InputError, format_list
from mlxtune.frozen.cache import FrozenCache
from mlxtune.frozen.teacher import LoadedTeacher
from mlxtune.objectives import Objective
from mlxtune.plan.micro_batches import MicroBatch, micro_batches
from mlxtune.rows import Row
from mlxtune.session.reference import Reference

Metrics = dict[str, float]
"""A row's `loss`, and the objective's other metrics."""


@dataclass
class LossRunner:
    """Runs rows through the engine under a plan.

    It changes nothing, so an attempt that fails can be repeated under another plan.
    """

    engine: Engine
    objective: Objective
    neftune_alpha: float = 0
    reference: Reference | None = None
    cache: FrozenCache | None = None
    teacher: LoadedTeacher | None = None
    disable_dropout: bool | None = None  # None leaves it to the objective.

    def forward_backward(
        self, rows: Sequence[Row], count: float, seed: int, plan: Plan
    ) -> tuple[list[Metrics], Arrays]:
        """Compute each row's metrics, and the gradient of the sum of their losses over `count`."""
        rows = self._with_reference(rows, plan)
        self.set_mode(training=True)
        mx.random.seed(seed)  # Only now, since scoring rows for the reference may draw numbers.
        first_seed = draw_seed()
        scored = []
        grads: Arrays = {}
        # Nothing in this loop waits for the device, so each part is built while the last one ends.
        for number, micro in enumerate(self._micro_batches(rows, plan)):
            lengths = [len(example.tokens) for row in micro.rows for example in row.examples]
            batch = with_noise(micro.batch, self.neftune_alpha, lengths)
            loss = partial(self._loss, micro.rows, count)
            found = self.engine.start(batch, loss, micro.plan, first_seed + number)
            scored.append((micro.indices, micro.rows, found.logprobs))
            grads = add(grads, found.grads) if grads else found.grads
            del found
            mx.async_eval(grads)  # Frees this micro-batch's gradients.
        metrics: dict[int, Metrics] = {}
        for indices, own_rows, logprobs in scored:
            metrics |= zip(indices, self._metrics(own_rows, logprobs), strict=True)
        if not rows:  # This rank has no share of the batch, but it takes part in the sum.
            parameters = self.engine.split.parameters
            grads = {name: mx.zeros(value.shape) for name, value in parameters.get().items()}
        mx.synchronize()  # So that a failure is raised before the caller holds the gradients.
        return [metrics[index] for index in range(len(rows))], grads

    def evaluate(self, rows: Sequence[Row], plan: Plan) -> list[Metrics]:
        """Compute each row's metrics, without dropout."""
        found: dict[int, Metrics] = {}
        for micro, logprobs in self._scored(self._with_reference(rows, plan), plan):
            found |= zip(micro.indices, self._metrics(micro.rows, logprobs), strict=True)
        return [found[index] for index in range(len(rows))]

    def logprobs(self, rows: Sequence[Row], plan: Plan, plain: bool = True) -> list[np.ndarray]:
        """Compute the log-probability of each token that is wanted, and 0 for the others.

        Each row has one example. Unless they are `plain`, the objective's scorer makes the figures.
        """
        found: dict[int, np.ndarray] = {}
        for micro, logprobs in self._scored(rows, plan, plain):
            lines = np.pad(np.array(logprobs), [(0, 0), (1, 0)])  # The first token has none.
            found |= zip(micro.indices, lines, strict=True)
        return [found[index][: row.length] for index, row in enumerate(rows)]

    def scores(self, rows: Sequence[Row], plan: Plan, by_reference: bool) -> list[np.ndarray]:
        """Compute `logprobs` as the objective's loss gets them, such as at its temperature."""
        if by_reference and self.reference:
            with self.reference.in_the_model():
                return self.logprobs(rows, plan, plain=False)
        return self.logprobs(rows, plan, plain=False)

    def set_mode(self, training: bool) -> None:
        """Put the model into training mode or evaluation mode, with dropout to match."""
        if self.engine.model.training != training:  # Setting it walks through every module.
            self.engine.model.train(training)
        is_off = self.disable_dropout
        if is_off is None:
            is_off = self.objective.disables_dropout
        self.set_dropout(training and not is_off)

    def set_dropout(self, active: bool) -> None:
        """Switch dropout alone. In evaluation mode, some layers take kernels with no gradient."""
        for layer in self._dropouts:
            layer._training = active

    @cached_property
    def _dropouts(self) -> list[nn.Module]:
        return [layer for layer in self.engine.model.modules() if isinstance(layer, nn.Dropout)]

    def _micro_batches(
        self, rows: Sequence[Row], plan: Plan, plain: bool = False
    ) -> Iterator[MicroBatch]:
        """Divide the rows as the plan says, and give each part its cached states and its scorer."""
        for micro in micro_batches(self.engine, rows, plan):
            hidden = partial(self.cache.hidden, self.engine, micro.rows) if self.cache else None
            teacher = self.teacher.on(micro.rows) if self.teacher else None
            scorer = Scorer() if plain else self.objective.head_scorer(teacher)
            yield replace(micro, batch=replace(micro.batch, hidden=hidden, scorer=scorer))

    def _scored(
        self, rows: Sequence[Row], plan: Plan, plain: bool = False
    ) -> Iterator[tuple[MicroBatch, mx.array]]:
        self.set_mode(training=False)
        for micro in self._micro_batches(rows, replace(plan, keep_tokens=0), plain):
            yield micro, self.engine.score(micro.batch, plan.tile_tokens)

    def _with_reference(self, rows: Sequence[Row], plan: Plan) -> Sequence[Row]:
        if not self.reference or not self.objective.needs_reference:
            return rows
        return self.reference.added_to(rows, partial(self._summed_logprobs, plan))

    def _summed_logprobs(self, plan: Plan, rows: Sequence[Row]) -> list[list[float]]:
        """Sum each example's as a loss would, so that a model ties exactly with itself."""
        found: dict[int, list[float]] = {}
        for micro, logprobs in self._scored(rows, plan):
            sums = (_inputs(micro.rows, logprobs.shape[1])["weights"] * logprobs).sum(axis=1)
            by_row = np.array(sums).reshape(len(micro.rows), -1).tolist()
            found |= zip(micro.indices, by_row, strict=True)
        mx.synchronize()  # They are stored, so the device has to confirm them.
        return [found[index] for index in range(len(rows))]

    def _loss(self, rows: Sequence[Row], count: float, logprobs: mx.array) -> mx.array:
        return self._by_row(rows, logprobs)["loss"].sum() / count

    def _metrics(self, rows: Sequence[Row], logprobs: mx.array) -> list[Metrics]:
        columns = self._by_row(rows, logprobs)
        table = np.array(mx.stack(list(columns.values()), axis=1).astype(mx.float32))
        return [dict(zip(columns, line, strict=True)) for line in table.tolist()]

    def _by_row(self, rows: Sequence[Row], logprobs: mx.array) -> Arrays:
        """Call the objective as its contract says, and hold it to that."""
        objective = self.objective
        inputs = _inputs(rows, logprobs.shape[1])
        try:
            found = objective.loss(logprobs, inputs.pop("weights"), **inputs)
        except TypeError:
            _check_extras(objective, inputs, rows[0].origin)
            raise
        losses, metrics = found if isinstance(found, tuple) else (found, {})
        columns = {**metrics, "loss": losses}
        for name, values in columns.items():
            shape = getattr(values, "shape", ())
            if shape != (len(rows),):
                raise InputError(
                    f"{type(objective).__name__}.loss gave {name} the shape {shape}, but it should"
                    f" be ({len(rows)},), with one value for each row. Sum over axis 1 only. The"
                    " trainer takes the mean, because it may divide a batch."
                )
        return columns


def means(metrics: Sequence[Metrics], count: float) -> Metrics:
    """Sum each metric over the rows, and divide it by `count`."""
    names = metrics[0] if metrics else ["loss"]
    return {name: sum(row[name] for row in metrics) / count for name in names}


def _inputs(rows: Sequence[Row], width: int) -> Arrays:
    """Make arrays of the weights and the extras, in line with the log-probabilities."""
    examples = [example for row in rows for example in row.examples]
    names = examples[0].extras.keys()
    origin = rows[0].origin
    if any(example.extras.keys() != names for example in examples):
        raise InputError(
            f"The examples in the batch of {origin} differ in their extras. Give each the same."
        )
    columns = {name: [example.extras[name] for example in examples] for name in names}
    columns["weights"] = [example.weights for example in examples]
    inputs = {}
    for name, values in columns.items():
        if any(value.ndim for value in values):
            lines = [
                np.broadcast_to(value, example.tokens.shape)[1:]
                for value, example in zip(values, examples, strict=True)
            ]
            inputs[name] = mx.array(padded(lines, width, np.float32))
        else:
            inputs[name] = mx.array(np.array(values)[:, None])
    return inputs


def _check_extras(objective: Objective, extras: Arrays, origin: str) -> None:
    """Raise if the objective's `loss` has no argument for one of the extras, or lacks an extra."""
    try:
        inspect.signature(objective.loss).bind(None, None, **extras)
    except TypeError as error:
        raise InputError(
            f"{origin} has the extras ({format_list(list(extras))}), which"
            f" {type(objective).__name__}.loss cannot take ({error}). It needs logprobs, weights"
            " and an argument for each extra."
        ) from None
