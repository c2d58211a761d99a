"""The training loop."""

import dataclasses
import logging
import time
from contextlib import suppress
from functools import partial
from typing import Any

import mlx.core as mx

from mlxtune import events
from mlxtune.config import Config
from mlxtune.data.demand import shape_of
from mlxtune.data.rows import Row
from mlxtune.data.splits import Splits
from mlxtune.engine import Engine, Plan
from mlxtune.engine.split import derive
from mlxtune.errors import MlxtuneError, OutOfMemoryError, some
from mlxtune.memory import failures, meter
from mlxtune.run import checkpoint
from mlxtune.run.evaluate import evaluate
from mlxtune.run.folder import BEST, RunFolder
from mlxtune.run.guard import Guard
from mlxtune.run.optimizer import learning_rate
from mlxtune.run.signals import Signals
from mlxtune.run.updates import Gradient, Updater, gradient

log = logging.getLogger(__name__)

MAX_SKIPS_IN_A_ROW = 3


class TornUpdateError(OutOfMemoryError):
    """MLX failed in the middle of an update, so the last good state is the checkpoint."""


@dataclasses.dataclass
class Loop:
    config: Config
    data: Splits
    engine: Engine
    updater: Updater
    guard: Guard
    folder: RunFolder
    progress: checkpoint.Progress
    facts: dict[str, Any]
    emit: events.Callback

    def __post_init__(self) -> None:
        self._phase = self.guard.watcher.phase
        self._signals = Signals()
        self._saved_at = self.progress.done
        self._is_whole = True

    def run(self) -> None:
        """Whatever ends the run early, it is saved first."""
        progress = self.progress
        progress.finished = False
        with self._signals:
            try:
                self._checkpoint()
                self.guard.start(progress.done)
                self._validate_if_due()
                while not self._is_over():
                    self.guard.clear_the_way(self._save)
                    self._iterate()
                    self._validate_if_due()
                    if progress.done % self.config.save_every == 0 and not self._is_over():
                        self._save()
                    self.guard.observe(progress.done)
            except BaseException:
                self._rescue()
                raise
            self._finish()

    def _iterate(self) -> None:
        started, size, count = time.perf_counter(), self.config.batch_size, self._span()
        with self._phase("data"):
            rows = self.data.train.batch(self.progress.done, count)
        self.guard.admit(shape_of(rows))
        rate = float(learning_rate(self.config)(self.updater.optimizer.step))
        with self._phase("step"):
            found = self.guard.attempt(partial(self._gradient, rows))
            self.guard.unclog_cache()
            mx.random.seed(derive(self.config.seed, self.progress.done, 1))  # Renews its key too.
        with self._signals.held():
            with self._phase("optimizer"):
                grad_norm, skipped = self._update(found, count)
            seconds, reading = (time.perf_counter() - started) / count, meter.read()
            for number in range(1, count + 1):
                batch = rows[(number - 1) * size : number * size]
                step = events.Step(
                    iter=self.progress.done - count + number,
                    loss=found.loss(batch),
                    learning_rate=rate,
                    grad_norm=grad_norm if number == count else None,
                    tokens=sum(row.targets for row in batch),
                    seq_len=max(len(row.tokens) for row in batch),
                    seconds=seconds,
                    **dataclasses.asdict(reading),
                )
                self._report(step)
        if skipped:
            self._skipped(skipped)

    def _span(self) -> int:
        """How many iterations run as one. Streamed weights are read once for all of an update's."""
        config, done = self.config, self.progress.done
        if not self.engine.weights.streamed:
            return 1
        periods = config.grad_accumulation_steps, config.save_every, config.steps_per_eval
        return min(config.iters - done, *(period - done % period for period in periods))

    def _gradient(self, rows: list[Row], plan: Plan) -> Gradient:
        mx.reset_peak_memory()
        mx.random.seed(derive(self.config.seed, self.progress.done))
        return gradient(self.engine, rows, plan, self.config.neftune_alpha)

    def _update(self, found: Gradient, count: int) -> tuple[float | None, tuple[str, ...]]:
        """Returns the norm of a gradient that was applied, or the rows that spoiled one."""
        config, progress, updater = self.config, self.progress, self.updater
        done = progress.done + count
        norm, skipped = None, tuple[str, ...]()
        self._is_whole = False
        try:
            updater.accumulate(found)
            if done % config.grad_accumulation_steps == 0 or done == config.iters:
                skipped = updater.discard() if updater.culprits else ()
                norm = None if skipped else updater.apply()
                progress.skips_in_a_row = progress.skips_in_a_row + 1 if skipped else 0
        except (RuntimeError, MemoryError) as error:
            if not (failure := failures.recognize(error)):
                raise
            raise TornUpdateError(
                f"Stopped in the update of iteration {done:,}: {failure.what}. {failure.remedy}"
                f" The run is saved at iteration {self._saved_at:,}."
            ) from None
        progress.done, self._is_whole = done, True
        return norm, skipped

    def _skipped(self, rows: tuple[str, ...]) -> None:
        self._report(events.Skip(self.progress.done, rows))
        if self.progress.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise MlxtuneError(
                f"Stopped: {MAX_SKIPS_IN_A_ROW} updates in a row had a gradient that is not"
                f" finite, the last from {some(rows)}. None reached the weights. Lower"
                " learning_rate, set max_grad_norm, or use bfloat16 rather than float16."
            )

    def _validate_if_due(self) -> None:
        config, progress, valid = self.config, self.progress, self.data.valid
        done = progress.done
        due = done % config.steps_per_eval == 0 or done == config.iters
        if not valid or not due or progress.validated_at == done:
            return
        with self._phase("validation", rare=True):
            score = self.guard.attempt(
                partial(evaluate, events.Validation, done, self.engine, valid)
            )
        with self._signals.held():
            progress.validations_since_best += 1
            if score.loss < (float("inf") if progress.best_loss is None else progress.best_loss):
                self.folder.save_best(self.engine.model)
                progress.best_loss, progress.best_iter = score.loss, done
                progress.validations_since_best = 0
            progress.validated_at = done
            self._report(score, rare=True)

    def _is_over(self) -> bool:
        patience = self.config.early_stopping_patience or float("inf")
        progress = self.progress
        return progress.done >= self.config.iters or progress.validations_since_best >= patience

    def _finish(self) -> None:
        progress = self.progress
        progress.finished = True
        self._save()
        if progress.done < self.config.iters:
            log.warning("Stopped early: the validation loss no longer improves.")
        if progress.best_iter not in (None, progress.done):
            best = self.folder.path / BEST
            log.info("The best adapter, of iteration %d, is in %s.", progress.best_iter, best)
        self.emit(events.End(progress.done))

    def _rescue(self) -> None:
        if self._is_whole and self._saved_at != self.progress.done:
            try:
                with suppress(KeyboardInterrupt):  # It is on its way out already.
                    self._save()
            except Exception as error:
                if self._saved_at != self.progress.done:
                    log.warning("%s", error)
        if self._saved_at:
            log.warning("The run is saved at iteration %d. --resume continues it.", self._saved_at)

    def _save(self) -> None:
        done = self.progress.done
        with self._signals.held():
            with self._phase("save", rare=True):
                numbered = done if done % self.config.save_every == 0 else None
                path = self.folder.save(self.engine.model, numbered)
                self._checkpoint()  # Last: until then a resumed run would write the rest again.
            self._report(events.Save(done, str(path)), rare=True)

    def _checkpoint(self) -> None:
        data = self.data.train.fingerprint(self.progress.done)
        facts = self.facts | {"data": data, "plan": dataclasses.asdict(self.guard.home)}
        checkpoint.save(self.folder.checkpoint_path, self.updater, self.progress, facts)
        self._saved_at = self.progress.done

    def _report(self, event: events.Event, rare: bool = False) -> None:
        with self._phase("callback", rare):
            self.emit(event)
