"""Whole runs of real-size models under the Metal twin, by mlxtune and by mlx-lm's own trainer.

Importing this starts the twin, so it has to come before MLX.
"""

import contextlib
import io
import sys
import tempfile
from pathlib import Path
from unittest import mock

import twin

if sys.platform == "darwin":
    print("This benchmark simulates a Mac on Linux. Here, run mlxtune bench-checkpointing.")
    sys.exit()
twin.start(dry=True)

import mlx.core as mx
import mlx.optimizers as optim
import mlx_lm
from mlx_lm.tuner import callbacks, datasets, trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxtune
from mlxtune.config import LoraParameters
from mlxtune.session import checksums
from mlxtune.training.folder import RunFolder

WARM_ITERS = 4  # By the last, each trainer has compiled what it needs and filled its cache.


class Iterations(callbacks.TrainingCallback):
    """The twin's counts for each iteration, and its `peak_bytes` above what is live after it."""

    def __init__(self):
        self.all, self._before = [], twin.counts()

    def note(self, peak_bytes):
        mx.synchronize()
        now = twin.counts()
        counts = {name: now[name] - self._before[name] for name in now}
        live = mx.get_active_memory()
        self.all.append(counts | {"peak_bytes": peak_bytes - live, "live_bytes": live})
        self._before = now

    def on_train_loss_report(self, _):
        self.note(mx.get_peak_memory())
        mx.reset_peak_memory()


@contextlib.contextmanager
def without_files():
    """The adapters of a dry run are zeros, which are not worth a gigabyte of writing."""
    with (
        mock.patch.object(mx, "save_safetensors", lambda file, *_, **__: Path(file).touch()),
        mock.patch.object(checksums, "save", lambda file, *_: file.touch()),
        mock.patch.object(RunFolder, "_write_report", lambda _: None),
    ):
        yield


def ours(scratch, settings, records=None, valid=None, listeners=()):
    """The figures of each iteration, and all events."""
    iterations, events = Iterations(), []

    def note(event):
        events.append(event)
        if event.event == "step":
            iterations.note(event.peak_bytes)

    config = {"adapter_path": tempfile.mkdtemp(dir=scratch), "iters": WARM_ITERS, "val_batches": 0}
    with twin.modelled_time(), without_files():
        data = {"train_data": records, "valid_data": valid}
        mlxtune.train(config | settings, [note, *listeners], quiet=True, **data)
    return iterations.all, events


def theirs(scratch, folder, records, keys=None, keeps_its_cache=True, **settings):
    """The figures of each iteration. mlx-lm's checkpointing lasts as long as the process.

    By default mlx-lm empties the buffer cache after every step. Keeping it makes it faster.
    """
    model, tokenizer = mlx_lm.load(folder)
    model.freeze()
    linear_to_lora_layers(model, 16, LoraParameters(keys=keys).model_dump())
    kind = datasets.TextDataset if "text" in records[0] else datasets.ChatDataset
    settings = {"iters": WARM_ITERS, "steps_per_report": 1, "steps_per_save": 10**9} | settings
    settings |= {"clear_cache_threshold": 2**50 * keeps_its_cache}
    arguments = trainer.TrainingArgs(adapter_file=scratch / "theirs.safetensors", **settings)
    data, iterations = datasets.CacheDataset(kind(records, tokenizer)), Iterations()
    with contextlib.redirect_stdout(io.StringIO()), without_files():
        trainer.train(model, optim.Adam(1e-5), data, args=arguments, training_callback=iterations)
    return iterations.all
