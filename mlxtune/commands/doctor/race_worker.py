"""Run one trainer of the race and measure it, in a process of its own.

mlx-lm's checkpointing patches a class for good, and its trainer changes MLX's limits.
"""

import json
import sys
import time
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim
import mlx_lm
from mlx.utils import tree_flatten
from mlx_lm.tuner import callbacks, datasets, trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

from mlxtune import events
from mlxtune.atomic import write_json
from mlxtune.commands.bench.isolation import as_worker
from mlxtune.commands.doctor.race_workload import FIRST_ADAPTERS_FILE, MODEL_FOLDER, RaceWorkload
from mlxtune.config import Config, LoraParameters
from mlxtune.device import meter
from mlxtune.training.trainer import train

MLXTUNE = "mlxtune"
MLX_LM = "mlx-lm"
MLX_LM_CHECKPOINTED = "mlx-lm (checkpointed)"

# mlx-lm compiles its step twice, since the first gives the optimizer its state.
_COLD_ITERS = 2
_ITERS = 4
# By default mlx-lm empties MLX's buffer cache after every step. Keeping it is faster.
_NEVER_CLEAR_CACHE = 2**50


@dataclass(frozen=True)
class Figures:
    """What a warm iteration of one trainer takes, and the work that it did.

    `step_bytes` is MLX's peak above what is live between steps, and `process_bytes` is the
    footprint after a step, with the buffer cache. Only mlxtune has a `tile_tokens`.
    """

    step_bytes: int
    process_bytes: int
    seconds: float
    first_loss: float
    last_loss: float
    trained_tokens: int
    trainable_parameters: int
    tile_tokens: int | None = None


@dataclass(frozen=True)
class _Iteration:
    loss: float
    tokens: int
    seconds: float
    memory: meter.Reading


class _Recorder:
    """Measures both trainers alike: from the end of one iteration to the end of the next."""

    def __init__(self) -> None:
        self._iterations: list[_Iteration] = []
        self._started = time.perf_counter()

    def end_iteration(self, loss: float, tokens: int) -> None:
        memory = meter.read()  # This waits for the device.
        seconds = time.perf_counter() - self._started
        self._iterations.append(_Iteration(loss, tokens, seconds, memory))
        mx.reset_peak_memory()
        self._started = time.perf_counter()

    def figures(self, trainable_parameters: int, tile_tokens: int | None = None) -> Figures:
        """Return the most memory and the least time of the warm iterations."""
        warm = self._iterations[_COLD_ITERS:]
        return Figures(
            step_bytes=max(step.memory.peak_bytes - step.memory.active_bytes for step in warm),
            process_bytes=max(step.memory.process_bytes for step in warm),
            seconds=min(step.seconds for step in warm),
            first_loss=self._iterations[0].loss,
            last_loss=self._iterations[-1].loss,
            trained_tokens=sum(step.tokens for step in self._iterations),
            trainable_parameters=trainable_parameters,
            tile_tokens=tile_tokens,
        )


def figures_file(folder: Path, name: str) -> Path:
    """Return where the worker of the trainer `name` leaves its `Figures`."""
    return folder / f"{name}.json"


def _run_mlxtune(work: RaceWorkload, folder: Path) -> Figures:
    recorder = _Recorder()
    seen: list[events.Event] = []

    def record(event: events.Event) -> None:
        if isinstance(event, events.Step):
            recorder.end_iteration(event.loss, event.tokens)

    config = work.batch_settings() | {
        "model": str(folder / MODEL_FOLDER),
        "resume_adapter_file": str(folder / FIRST_ADAPTERS_FILE),
        "lora_parameters": LoraParameters().model_dump(),  # The file does not hold its scale.
        "adapter_path": str(folder / "adapters"),
        "iters": _ITERS,
        "cache_frozen": False,
    }
    train(config, [seen.append, record], train_data=work.records(), quiet=True)
    start = next(event for event in seen if isinstance(event, events.Start))
    plans = [event for event in seen if isinstance(event, events.Planned)]
    return recorder.figures(start.trainable_parameters, plans[-1].tile_tokens)


def _run_mlx_lm(work: RaceWorkload, folder: Path, grad_checkpoint: bool) -> Figures:
    recorder = _Recorder()

    class Record(callbacks.TrainingCallback):
        tokens_so_far = 0

        def on_train_loss_report(self, report: dict[str, Any]) -> None:
            tokens = report["trained_tokens"] - self.tokens_so_far
            self.tokens_so_far += tokens
            recorder.end_iteration(report["train_loss"], tokens)

    model, tokenizer = mlx_lm.load(str(folder / MODEL_FOLDER))
    model.freeze()
    linear_to_lora_layers(model, work.blocks, LoraParameters().model_dump())
    model.load_weights(str(folder / FIRST_ADAPTERS_FILE), strict=False)
    optimizer = optim.Adam(Config.model_fields["learning_rate"].default)
    rows = datasets.CacheDataset(datasets.TextDataset(work.records(), tokenizer))
    arguments = trainer.TrainingArgs(
        **work.batch_settings(),
        iters=_ITERS,
        steps_per_report=1,
        adapter_file=str(folder / "mlx-lm.safetensors"),
        grad_checkpoint=grad_checkpoint,
        clear_cache_threshold=_NEVER_CLEAR_CACHE,
    )
    trainer.train(model, optimizer, rows, args=arguments, training_callback=Record())
    adapters = tree_flatten(model.trainable_parameters())
    return recorder.figures(sum(adapter.size for _, adapter in adapters))


def _main(name: str, work: RaceWorkload, folder: Path, budget_bytes: int) -> None:
    with as_worker(budget_bytes):
        if name == MLXTUNE:
            figures = _run_mlxtune(work, folder)
        else:
            figures = _run_mlx_lm(work, folder, grad_checkpoint=name == MLX_LM_CHECKPOINTED)
        write_json(figures_file(folder, name), asdict(figures))


if __name__ == "__main__":
    _main(sys.argv[1], RaceWorkload(**json.loads(sys.argv[2])), Path(sys.argv[3]), int(sys.argv[4]))
