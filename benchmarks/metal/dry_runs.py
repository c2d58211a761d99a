"""Whole runs of real-size models under the twin, by mlxtune and by mlx-lm's own trainer."""

import contextlib
import json
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import mlx.core as mx
import mlx.optimizers as optim
from mlx_lm.tuner import callbacks, datasets, trainer

import twin
from benchmarks.support.mlx_lm_peer import load_with_adapters, silenced
from benchmarks.support.models import SMOL_INSTRUCT, weights_folder
from benchmarks.support.runs import on_step, train_for_events
from mlxtune.commands.bench.methods import attention_that_trains
from mlxtune.config import LoraParameters
from mlxtune.session import checksums
from mlxtune.training.folder import RunFolder
from tests import tiny
from twin import models

LLAMA = "Llama 3 8B"
WARM_ITERS = 4  # By the last, each trainer has compiled what it needs and filled its cache.
# By default mlx-lm and mlx-vlm empty MLX's buffer cache after every step. Keeping it is faster.
KEEP_BUFFER_CACHE = {"clear_cache_threshold": 2**50}


def choose_mac(mac="M4 Max", gibibytes=2048, **choices):
    """Configure the twin for dry runs. By default no run is short of memory."""
    twin.configure(mac=mac, gibibytes=gibibytes, dry=True, **choices)


def save_model(scratch, name=LLAMA):
    return models.save(scratch / name, models.CONFIGS[name])


def save_model_with_real_tokenizer(scratch):
    """Write Llama 3 8B. SmolLM2's tokenizer stands in for the gated one."""
    smol = weights_folder(SMOL_INSTRUCT)
    eos = json.loads((smol / "config.json").read_text("utf-8"))["eos_token_id"]
    folder = models.save(scratch / "model", models.CONFIGS[LLAMA] | {"eos_token_id": eos})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol / name, Path(folder, name))
    return folder


def rows_of(count, tokens):
    """Make rows in which the model reads exactly `tokens` tokens, and predicts one further."""
    return tiny.texts(count, tokens + 1, tokens + 1)


@dataclass(frozen=True)
class Iteration:
    """What the twin counted. `step_bytes` is the peak above the `live_bytes` that stay after it."""

    seconds: float
    flops: float
    step_bytes: int
    live_bytes: int

    @property
    def peak_bytes(self):
        return self.step_bytes + self.live_bytes


class Recorder(callbacks.TrainingCallback):
    """Collects the iterations of a trainer. It is a callback for mlx-lm and mlx-vlm as it is."""

    def __init__(self):
        self.iterations = []
        self._before = twin.counts()

    def note(self, peak_bytes):
        mx.synchronize()
        now = twin.counts()
        live_bytes = mx.get_active_memory()
        iteration = Iteration(
            seconds=now["seconds"] - self._before["seconds"],
            flops=now["flops"] - self._before["flops"],
            step_bytes=peak_bytes - live_bytes,
            live_bytes=live_bytes,
        )
        self.iterations.append(iteration)
        self._before = now

    def on_train_loss_report(self, _report):
        self.note(mx.get_peak_memory())
        mx.reset_peak_memory()


@contextlib.contextmanager
def without_files():
    """Leave a run's files empty. Its adapters are zeros, and not worth a gigabyte of writing."""
    with (
        mock.patch.object(mx, "save_safetensors", lambda file, *_, **__: Path(file).touch()),
        mock.patch.object(checksums, "save", lambda file, *_: file.touch()),
        mock.patch.object(RunFolder, "_write_report", lambda _: None),
    ):
        yield


def run_mlxtune(scratch, settings, callbacks=(), **data):
    """Return the iterations of a run, and all its events."""
    recorder = Recorder()
    record = on_step(lambda step: recorder.note(step.peak_bytes))
    config = {"adapter_path": tempfile.mkdtemp(dir=scratch), "iters": WARM_ITERS, "val_batches": 0}
    with twin.modelled_time(), without_files():
        events = train_for_events(config | settings, [record, *callbacks], **data)
    return recorder.iterations, events


def run_mlx_lm(scratch, folder, records, settings, keys=None):
    """Return the iterations of a run. mlx-lm's checkpointing stays on for the whole process."""
    model, tokenizer = load_with_adapters(folder, 16, LoraParameters(keys=keys).model_dump())
    defaults = {"iters": WARM_ITERS, "steps_per_report": 1, "steps_per_save": 10**9}
    adapter_file = scratch / "theirs.safetensors"
    arguments = trainer.TrainingArgs(adapter_file=adapter_file, **defaults | settings)
    data = datasets.CacheDataset(datasets.TextDataset(records, tokenizer))
    recorder = Recorder()
    with silenced(), without_files(), attention_that_trains(model):
        trainer.train(model, optim.Adam(1e-5), data, args=arguments, training_callback=recorder)
    return recorder.iterations
