"""Load a run's result in order to score rows and answer prompts, within the memory budget."""

import gc
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np

from mlxtune.config import Config, load_config
from mlxtune.config.remembered import remembered
from mlxtune.config.stored import settings_file
from mlxtune.data.splits import Splits
from mlxtune.device.retries import RetryPolicy, explained
from mlxtune.device.signals import Signals
from mlxtune.errors import InputError
from mlxtune.generation.sampler import Sample, Sampling
from mlxtune.model.files import ModelFiles
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.plan.guard import Guard
from mlxtune.rl.rollouts import batches_for
from mlxtune.session import build, inference
from mlxtune.session.batch_source import Batches
from mlxtune.session.cache_filling import fill
from mlxtune.session.loss_runner import LossRunner
from mlxtune.session.ranks import Ranks

OF_A_TEST = "Settings differ", "There is no test set"
"""How the warnings start that suit `--test`, but would be noise in another command."""


def settings_of(run: str, given: Config, **changes: Any) -> Config:
    """The settings for using the adapter at `run`: its own, except for those that are `given`."""
    if not (file := settings_file(Path(run).expanduser())).is_file():
        raise InputError(f"There is no {file}. Name a run's folder, which is its adapter_path.")
    command = {"adapter_path": run, "train": False, "test": True, "resume": False}
    return remembered(load_config(given, command | changes))


def base_of(config: Config) -> Config:
    return config.model_copy(update={"adapter_path": ""})


@dataclass(frozen=True)
class Losses:
    """For each row: its share of the objective's `sums`, by name, and of their denominator."""

    origins: list[str]
    sums: dict[str, np.ndarray]
    counts: np.ndarray

    @property
    def mean(self) -> float:
        return float(self.sums["loss"].sum() / self.counts.sum())


class Tuned:
    """A model with the adapter that the config names, or with none. Use it through `loaded`."""

    def __init__(self, data: Splits, policy: LossRunner, guard: Guard, batches: Batches) -> None:
        self.data, self._policy, self._guard, self._batches = data, policy, guard, batches

    def losses(self, title: str) -> Losses:
        """Those of the test rows, in the order in which they were drawn."""
        objective, test, rows, found = self._policy.objective, self.data.test, [], []
        with ProgressBar(title, "rows", len(test.places)) as bar:
            for batch in (prepared.rows for prepared in self._batches.held_out(test)):
                for attempt in self._guard.attempts():
                    with attempt as plan:
                        metrics = self._policy.evaluate(batch, plan)
                rows += [(row.origin, objective.count(row)) for row in batch]
                found += metrics
                bar.update(len(rows))
        position = {(id(among), index): n for n, (among, index) in enumerate(test.places)}
        order = [position[id(among), index] for among, index in test.drawn]
        sums = {name: np.array([found[n][name] for n in order]) for name in found[0]}
        return Losses([rows[n][0] for n in order], sums, np.array([rows[n][1] for n in order]))

    def answers(
        self,
        prompts: Sequence[list[int]],
        sampling: Sampling,
        watch: Callable[[list[list[int]]], object] = len,
    ) -> list[Sample]:
        parts = self.data.encoder, self._policy, self._guard
        return inference.generate(list(prompts), sampling, *parts, watch)


def _ignore(_: object) -> None:
    """Nobody listens for the events of a model that does not train."""


@contextmanager
def loaded(config: Config, files: ModelFiles, data: Splits) -> Iterator[Tuned]:
    """The model leaves memory afterwards, so that the next one has the whole budget."""
    ranks, objective = Ranks(config.rank_timeout), data.encoder.objective
    with explained(0):
        with redirect_stdout(sys.stderr):  # Some models print as they load.
            parts = build.load(config, files, objective, data, ranks, None, RetryPolicy(1), _ignore)
        policy, guard = parts[2], parts[4]
        uses = config, data, policy, guard, ranks, ranks.gather
        tuned = Tuned(data, policy, guard, batches_for(objective, parts[5], None, *uses))
        del parts, policy, guard, uses
        try:
            with tuned._guard.limits():
                fill(tuned._policy, tuned._guard, ranks, Signals())
                yield tuned
        finally:
            vars(tuned).clear()
            gc.collect()
            mx.clear_cache()
