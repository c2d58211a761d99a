"""The training loop."""

import dataclasses
import time

import mlx.core as mx

from mlxtune import events
from mlxtune.config import Config
from mlxtune.data.order import evaluation_batches, update_rows
from mlxtune.data.rows import Row
from mlxtune.data.splits import Splits
from mlxtune.engine import Engine, Plan
from mlxtune.engine.split import derive
from mlxtune.errors import MlxtuneError, some
from mlxtune.memory import meter
from mlxtune.objectives import token_mean
from mlxtune.run.evaluate import evaluate, pad
from mlxtune.run.folder import RunFolder
from mlxtune.run.optimizer import learning_rate
from mlxtune.run.updates import Updater

MAX_SKIPS_IN_A_ROW = 3


@dataclasses.dataclass
class Loop:
    config: Config
    data: Splits
    engine: Engine
    plan: Plan
    updater: Updater
    folder: RunFolder
    emit: events.Callback
    done: int = 0
    skips_in_a_row: int = 0

    def run(self) -> None:
        config = self.config
        self.engine.model.train()
        self._validate()
        while self.done < config.iters:
            self._iterate()
            last = self.done == config.iters
            if last or self.done % config.save_every == 0:
                self._save()
            if last or self.done % config.steps_per_eval == 0:
                self._validate()
        self.emit(events.End(self.done))

    def _iterate(self) -> None:
        started = time.perf_counter()
        mx.reset_peak_memory()
        rows, update_weight, completes_update = self._next_batch()
        rate = float(learning_rate(self.config)(self.updater.optimizer.step))
        loss = self._accumulate(rows, update_weight)
        spoiled = completes_update and bool(self.updater.culprits)
        grad_norm = self.updater.apply() if completes_update and not spoiled else None
        self.done += 1
        self.emit(
            events.Step(
                iter=self.done,
                loss=loss,
                learning_rate=rate,
                grad_norm=grad_norm,
                tokens=sum(row.targets for row in rows),
                seq_len=max(len(row.tokens) for row in rows),
                seconds=time.perf_counter() - started,
                **dataclasses.asdict(meter.read()),
            )
        )
        if spoiled:
            self._skip()
        elif completes_update:
            self.skips_in_a_row = 0

    def _next_batch(self) -> tuple[list[Row], float, bool]:
        """This iteration's rows, the weight of their whole update, and whether they end it."""
        config, train = self.config, self.data.train
        size, steps = config.batch_size, config.grad_accumulation_steps
        update, part = divmod(self.done, steps)
        parts = min(steps, config.iters - update * steps)
        chosen = update_rows(len(train), size * steps, config.seed, update)[: parts * size]
        rows = [train[index] for index in chosen]
        weight = sum(row.weight for row in rows)
        return rows[part * size : (part + 1) * size], weight, part + 1 == parts

    def _accumulate(self, rows: list[Row], update_weight: float) -> float:
        mx.random.seed(derive(self.config.seed, self.done))
        step = self.engine.step(pad(rows), token_mean(update_weight), self.plan)
        self.updater.accumulate(step, rows)
        return -float(step.sums.sum()) / sum(row.weight for row in rows)

    def _skip(self) -> None:
        rows = self.updater.discard()
        self.emit(events.Skip(self.done, rows))
        self.skips_in_a_row += 1
        if self.skips_in_a_row == MAX_SKIPS_IN_A_ROW:
            self._save()
            raise MlxtuneError(
                f"Stopped: {MAX_SKIPS_IN_A_ROW} updates in a row had a gradient that is not"
                f" finite, the last from {some(rows)}. None reached the weights, which are saved."
                " Lower learning_rate, set max_grad_norm, or use bfloat16 rather than float16."
            )

    def _validate(self) -> None:
        config = self.config
        if self.data.valid:
            batches = evaluation_batches(
                self.data.valid, config.batch_size, config.val_batches, config.seed
            )
            self.emit(
                evaluate(events.Validation, self.done, self.engine, batches, self.plan.tile_tokens)
            )

    def _save(self) -> None:
        numbered = self.done if self.done % self.config.save_every == 0 else None
        self.emit(events.Save(self.done, str(self.folder.save(self.engine.model, numbered))))
