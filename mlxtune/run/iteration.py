"""One iteration: read a batch, find its gradient, update, and report."""

import dataclasses
import math
import time
from collections.abc import Sequence
from functools import partial

import mlx.core as mx

from mlxtune import events
from mlxtune.data.demand import shape_of
from mlxtune.data.rows import Row
from mlxtune.engine import Plan
from mlxtune.engine.split import derive
from mlxtune.engine.trees import Arrays
from mlxtune.errors import MlxtuneError, OutOfMemoryError, some
from mlxtune.memory import failures, meter
from mlxtune.run.state import Run

MAX_SKIPS_IN_A_ROW = 3


class TornUpdateError(OutOfMemoryError):
    """MLX failed in the middle of an update, so the last good state is the checkpoint."""


def iterate(run: Run) -> None:
    started, count = time.perf_counter(), _span(run)
    with run.phase("data"):
        rows = run.data.train.batch(run.progress.done, count)
    mine, weight = run.ranks.share([len(r.tokens) for r in rows]), sum(r.weight for r in rows)
    own_rows, rate = [rows[index] for index in mine], float(run.rate(run.updater.optimizer.step))
    if own_rows:
        run.guard.admit(shape_of(own_rows))
    with run.phase("step"):
        own_losses, grads = run.guard.attempt(partial(_gradient, run, own_rows, weight))
        run.guard.unclog_cache()
        mx.random.seed(derive(run.config.seed, run.progress.done, 1))  # Renews its key too.
    with run.signals.held():
        with run.phase("optimizer"):
            shares = run.ranks.reduce(list(zip(mine, own_losses, strict=True)), grads)
            losses = [loss for _, loss in sorted(pair for share in shares for pair in share)]
            broken = [r for r, loss in zip(rows, losses, strict=True) if not math.isfinite(loss)]
            norm, skipped = _update(run, grads, weight, broken or rows, count)
        _report(run, rows, losses, rate, norm, (time.perf_counter() - started) / count)
    if skipped:
        _report_skip(run, skipped)


def _span(run: Run) -> int:
    """How many iterations run as one. Streamed weights are read once for all of an update's."""
    config, done = run.config, run.progress.done
    if not run.streams_weights:
        return 1
    periods = config.grad_accumulation_steps, config.save_every, config.steps_per_eval
    return min(config.iters - done, *(period - done % period for period in periods))


def _gradient(run: Run, rows: list[Row], weight: float, plan: Plan) -> tuple[list[float], Arrays]:
    mx.reset_peak_memory()
    mx.random.seed(derive(run.config.seed, run.progress.done, 0, run.ranks.rank))
    return run.worker.gradient(rows, weight, plan)


def _update(
    run: Run, grads: Arrays, weight: float, suspects: Sequence[Row], count: int
) -> tuple[float | None, tuple[str, ...]]:
    """Returns the norm of a gradient that was applied, or the rows that spoiled one."""
    config, progress, updater = run.config, run.progress, run.updater
    done = progress.done + count
    norm, skipped = None, tuple[str, ...]()
    run.is_whole = False
    try:
        updater.accumulate(grads, weight, [row.origin for row in suspects])
        if done % config.grad_accumulation_steps == 0 or done == config.iters:
            skipped = updater.discard() if updater.culprits else ()
            norm = None if skipped else updater.apply()
            progress.skips_in_a_row = progress.skips_in_a_row + 1 if skipped else 0
    except (RuntimeError, MemoryError) as error:
        if not (failure := failures.recognize(error)):
            raise
        raise TornUpdateError(
            f"Stopped in the update of iteration {done:,}: {failure.what}. {failure.remedy}"
            f" The run is saved at iteration {run.saved_at:,}."
        ) from None
    progress.done, run.is_whole = done, True
    return norm, skipped


def _report(
    run: Run, rows: list[Row], losses: list[float], rate: float, norm: float | None, seconds: float
) -> None:
    size, reading = run.config.batch_size, dataclasses.asdict(meter.read())
    for start in range(0, len(rows), size):
        batch, later = rows[start : start + size], (len(rows) - start) // size - 1
        step = events.Step(
            iter=run.progress.done - later,
            loss=sum(losses[start : start + size]) / sum(row.weight for row in batch),
            learning_rate=rate,
            grad_norm=None if later else norm,
            tokens=sum(row.targets for row in batch),
            seq_len=max(len(row.tokens) for row in batch),
            seconds=seconds,
            **reading,
        )
        run.report(step)


def _report_skip(run: Run, rows: tuple[str, ...]) -> None:
    run.report(events.Skip(run.progress.done, rows))
    if run.progress.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
        raise MlxtuneError(
            f"Stopped: {MAX_SKIPS_IN_A_ROW} updates in a row had a gradient that is not"
            f" finite, the last from {some(rows)}. None reached the weights. Lower"
            " learning_rate, set max_grad_norm, or use bfloat16 rather than float16."
        )
