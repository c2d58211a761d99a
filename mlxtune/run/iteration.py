"""One iteration: read a batch, find its gradient, update, and report."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import TypeVar

import mlx.core as mx
import numpy as np

from mlxtune import events
from mlxtune.data.demand import shape_of
from mlxtune.data.rows import Row
from mlxtune.engine import Plan
from mlxtune.engine.split import derive
from mlxtune.engine.trees import Arrays
from mlxtune.errors import MlxtuneError, some
from mlxtune.memory import meter
from mlxtune.run.state import Run
from mlxtune.run.worker import Figures, means

T = TypeVar("T")

MAX_SKIPS_IN_A_ROW = 3


def iterate(run: Run) -> None:
    started, count = time.perf_counter(), _span(run)
    with run.phase("data"):
        rows = run.data.train.batch(run.progress.done, count)
    mine, objective = run.ranks.share([row.size for row in rows]), run.worker.objective
    weight, rate = sum(map(objective.weight, rows)), float(run.rate(run.updater.optimizer.step))
    own_rows = [rows[index] for index in mine]
    constants = np.vstack([objective.constants(batch) for batch in _batches(run, rows)])[mine]
    if own_rows:
        run.guard.admit(shape_of(own_rows))
    with run.phase("step"):
        own, grads = run.guard.attempt(partial(_gradient, run, own_rows, constants, weight))
        run.guard.unclog_cache()
        mx.random.seed(derive(run.config.seed, run.progress.done, 1))  # Renews its key too.
    with run.signals.held():
        with run.phase("optimizer"):
            shares = run.ranks.reduce(list(zip(mine, own, strict=True)), grads)
            figures = [line for _, line in sorted(pair for share in shares for pair in share)]
            broken = [
                r for r, line in zip(rows, figures, strict=True) if not math.isfinite(line[0])
            ]
            norm, skipped = _update(run, grads, weight, broken or rows, count)
        with run.phase("callback"):
            reading = meter.read()  # This waits for the device, which so confirms the update.
            run.progress.done, run.is_whole = run.progress.done + count, True
            seconds = (time.perf_counter() - started) / count
            _report(run, list(_steps(run, rows, figures, rate, norm, seconds, reading)), skipped)


def _span(run: Run) -> int:
    """How many iterations run as one. Streamed weights are read once for all of an update's."""
    config, done = run.config, run.progress.done
    if not run.streams_weights:
        return 1
    periods = config.grad_accumulation_steps, config.save_every, config.steps_per_eval
    return min(config.iters - done, *(period - done % period for period in periods))


def _gradient(
    run: Run, rows: list[Row], constants: np.ndarray, weight: float, plan: Plan
) -> tuple[Figures, Arrays]:
    mx.reset_peak_memory()
    seed = derive(run.config.seed, run.progress.done, 0, run.ranks.rank)
    return run.worker.gradient(rows, constants, weight, seed, plan)


def _update(
    run: Run, grads: Arrays, weight: float, suspects: Sequence[Row], count: int
) -> tuple[float | None, tuple[str, ...]]:
    """Returns the norm of a gradient that was applied, or the rows that spoiled one."""
    config, progress, updater = run.config, run.progress, run.updater
    done = progress.done + count
    norm, skipped = None, tuple[str, ...]()
    run.is_whole = False  # An update works in place, so one that fails leaves no good state.
    updater.accumulate(grads, weight, [row.origin for row in suspects])
    if done % config.grad_accumulation_steps == 0 or done == config.iters:
        skipped = updater.discard() if updater.culprits else ()
        norm = None if skipped else updater.apply()
        progress.skips_in_a_row = progress.skips_in_a_row + 1 if skipped else 0
    return norm, skipped


def _steps(
    run: Run,
    rows: list[Row],
    figures: Figures,
    rate: float,
    norm: float | None,
    seconds: float,
    reading: meter.Reading,
) -> Iterator[events.Step]:
    batches = _batches(run, rows)
    for number, (batch, lines) in enumerate(zip(batches, _batches(run, figures), strict=True), 1):
        yield events.Step(
            iter=run.progress.done - len(batches) + number,
            learning_rate=rate,
            grad_norm=norm if number == len(batches) else None,
            tokens=sum(row.targets for row in batch),
            seq_len=max(row.length for row in batch),
            seconds=seconds,
            **means(lines, sum(map(run.worker.objective.weight, batch))),
            **dataclasses.asdict(reading),
        )


def _batches(run: Run, by_row: list[T]) -> list[list[T]]:
    size = run.config.batch_size
    return [by_row[start : start + size] for start in range(0, len(by_row), size)]


def _report(run: Run, steps: list[events.Step], skipped: tuple[str, ...]) -> None:
    news = [run.progress.divergence.note_step(step.iter, step.loss, step.tokens) for step in steps]
    run.emit(*steps, *([events.Skip(run.progress.done, skipped)] if skipped else []))
    for message in filter(None, news):
        run.warn(message)
    if skipped and run.progress.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
        raise MlxtuneError(
            f"Stopped: {MAX_SKIPS_IN_A_ROW} updates in a row had a gradient that is not"
            f" finite, the last from {some(skipped)}. None reached the weights. Lower"
            " learning_rate, set max_grad_norm, or use bfloat16 rather than float16."
        )
