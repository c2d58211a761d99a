"""A loaded model that runs rows."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune.data.splits import Splits
from mlxtune.device import meter
from mlxtune.engine import WeightLoader
from mlxtune.engine.seeds import derive_seed, random_stream_restored
from mlxtune.engine.trees import Arrays
from mlxtune.errors import InputError, MlxtuneError
from mlxtune.generation.conversation_cache import ConversationCache
from mlxtune.generation.dialogue import Dialogue, SingleTurn
from mlxtune.generation.queue import OnTokens, Queue
from mlxtune.generation.sample import Endings, Sample
from mlxtune.generation.sampler import Allowance, Sampling, block_by_block
from mlxtune.model.attach import switched_off
from mlxtune.plan.guard import Guard
from mlxtune.rows import Row
from mlxtune.session.loss_runner import LossRunner, Metrics
from mlxtune.session.process import Process
from mlxtune.session.updates import Updater

_IN_USE = threading.RLock()  # The engine's patches and MLX's limits hold for the whole process.


@dataclass(frozen=True)
class Gradient:
    """One rank's part of a batch's gradient. `metrics` are those of its rows, by their indices."""

    rows: Sequence[Row]
    count: float
    metrics: list[tuple[int, Metrics]]
    grads: Arrays


@dataclass(frozen=True)
class Update:
    """What became of an update: its gradient's norm, or the rows for which it was `skipped`."""

    grad_norm: float | None = None
    skipped: tuple[str, ...] = ()


class Session:
    """A model with its data, its memory plan and its optimizer. `build.py` makes one.

    Each method that runs rows first sees that they fit, planning anew if they do not, and tries
    again if the device fails. Only `accumulate` and `optim_step` change anything. They work in
    place, so from the first of them until `confirm`, the session is not `is_intact`.
    """

    def __init__(
        self, data: Splits, runner: LossRunner, guard: Guard, updater: Updater, process: Process
    ) -> None:
        self.config = guard.config
        self.data = data
        self.process = process
        self.runner = runner
        self.guard = guard
        self.updater = updater
        self.objective = runner.objective
        self.is_intact = True
        self._profiles = process.ranks.gather(runner.engine.profile.as_json())
        runner.set_dropout(False)

    @property
    def model(self) -> nn.Module:
        return self.runner.engine.model

    def choices(self) -> dict[str, Any]:
        """Return the choices on which rounding depends, which a resumed run has to keep."""
        return {
            "plan": asdict(self.guard.preferred_plan),
            "is_cached": bool(self.runner.cache),
            "profiles": self._profiles,  # One for each rank, as their machines may differ.
        }

    @contextmanager
    def running(self) -> Iterator[None]:
        """Hold MLX's limits for the plan, and put the program's own back afterwards."""
        if not _IN_USE.acquire(blocking=False):
            raise MlxtuneError(
                "Another thread is running a model with mlxtune. Use one thread at a time, or a"
                " process for each model."
            )
        try:
            with self.guard.limits():
                yield
        finally:
            _IN_USE.release()

    def phase(self, name: str, rare: bool = False) -> AbstractContextManager[None]:
        """Name a part of an iteration, so that an alarm can say which part leaks."""
        return self.guard.detector.phase(name, rare)

    def make_room(self, save: Callable[[], None]) -> None:
        """See that the next iteration will fit. If it has to wait for memory, `save` first."""
        self.runner.set_mode(training=True)  # A new plan is measured as the step will run.
        self.guard.make_room(save)

    def forward_backward(
        self, rows: Sequence[Row], mine: Sequence[int], count: float, iteration: int
    ) -> Gradient:
        """Compute the gradient of the loss over `count`, for the rows at the indices `mine`."""
        own = [rows[index] for index in mine]
        seed = derive_seed(self.config.seed, iteration, 0, self.process.ranks.rank)
        self.guard.admit(own)
        with self.phase("step"):
            metrics, grads = self.guard.run(partial(self.runner.forward_backward, own, count, seed))
            self.runner.set_dropout(False)  # Callbacks and the caller may use the model next.
            self.guard.clear_full_cache()
            mx.random.seed(derive_seed(self.config.seed, iteration, 1))  # This also renews its key.
        return Gradient(rows, count, list(zip(mine, metrics, strict=True)), grads)

    def accumulate(self, gradient: Gradient) -> list[Metrics]:
        """Add all ranks' gradients to the coming update, and return the metrics of all rows."""
        shares = self.process.ranks.reduce(gradient.metrics, gradient.grads)
        by_row = dict(pair for share in shares for pair in share)
        metrics = [by_row[index] for index in range(len(gradient.rows))]
        broken = [
            row
            for row, own in zip(gradient.rows, metrics, strict=True)
            if not math.isfinite(own["loss"])
        ]
        suspects = [row.origin for row in broken or gradient.rows]
        self.is_intact = False
        self.updater.accumulate(gradient.grads, gradient.count, suspects)
        return metrics

    def optim_step(self) -> Update:
        """Update the weights, unless a gradient was not finite."""
        self.is_intact = False
        if self.updater.culprits:
            return Update(skipped=self.updater.discard())
        return Update(grad_norm=self.updater.apply())

    def confirm(self) -> meter.Reading:
        """Wait until the device has done the update, and read the memory."""
        reading = meter.read()
        self.is_intact = True
        return reading

    def evaluate(self, rows: Sequence[Row]) -> list[Metrics]:
        """Compute each row's loss and metrics, without a gradient."""
        return self.guard.run(partial(self.runner.evaluate, rows))

    def scores(self, rows: Sequence[Row], by_reference: bool = False) -> list[np.ndarray]:
        """Compute each token's log-probability as the objective's loss gets it."""
        self.guard.admit(rows, trains=False)
        return self.guard.run(partial(self.runner.scores, rows, by_reference=by_reference))

    def logprobs(self, rows: Sequence[Row], adapter: bool = True) -> list[np.ndarray]:
        """Compute each token's plain log-probability. Without the `adapter`, the base's."""
        parameters = self.runner.engine.split.parameters
        if not adapter and parameters and not switched_off(self.model):
            raise InputError("adapter=False needs adapters, and fine_tune_type: full has none.")
        with self._leaving_no_trace(), parameters.restored():
            self.guard.admit(rows, trains=False)
            if not adapter:
                parameters.put(switched_off(self.model))
            return self.guard.run(partial(self.runner.logprobs, rows))

    def sample(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        on_tokens: OnTokens | None = None,
        kept: ConversationCache | None = None,
    ) -> list[Sample]:
        """Sample an answer to each prompt, as `converse` does."""
        dialogues = [SingleTurn(prompt) for prompt in prompts]
        self.converse(dialogues, sampling, on_tokens, kept)
        return [dialogue.sample for dialogue in dialogues]

    def converse(
        self,
        dialogues: Sequence[Dialogue],
        sampling: Sampling,
        on_tokens: OnTokens | None = None,
        kept: ConversationCache | None = None,
    ) -> None:
        """Answer the prompts of each dialogue until all are over, as many at once as fit.

        A single dialogue may bring a cache that is `kept` from call to call, so that only what its
        prompt adds is read.
        """
        encoder = self.data.encoder
        endings = Endings(encoder.tokenizer, encoder.stops, encoder.limit, sampling.stop)

        def decode(allowance: Allowance, loader: WeightLoader) -> None:
            with block_by_block(self.runner.engine, loader):
                queue.run(allowance, on_tokens)

        self.runner.set_mode(training=False)
        with self._leaving_no_trace():
            queue = Queue(self.model, self.guard.cache_layout, sampling, endings)
            queue.start(dialogues, kept)
            while queue:  # It comes back early when a conversation outgrows its allowance.
                self.guard.run_sampling(decode, len(queue), queue.longest, queue.nbytes)

    def gather(self, value: Any) -> list[Any]:
        """Exchange a value with all ranks. No signal cuts that short."""
        with self.process.signals.held():
            return self.process.ranks.gather(value)

    @contextmanager
    def _leaving_no_trace(self) -> Iterator[None]:
        """Run within the limits, and let MLX's random stream go on where it was."""
        with random_stream_restored(), self.running():
            yield
