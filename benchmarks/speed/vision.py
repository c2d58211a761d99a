"""Epochs of SmolVLM-256M on generated pictures, against mlx-vlm's trainer."""

import time

import mlx.core as mx
import mlx_vlm

import mlxtune
from benchmarks.support import mlx_vlm_peer, targets
from benchmarks.support.datasets import picture_rows
from benchmarks.support.models import weights_folder
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import on_step, shipped_config
from examples.pictures import generate

ROWS = 8
BATCH_SIZE = 4
EPOCHS = 3
EPOCH_ITERS = ROWS // BATCH_SIZE


def our_times(scratch, settings, rows):
    """Return when the run began to work on its data, and when each iteration ended."""
    times = []

    def note_time(_step):
        times.append(time.perf_counter())

    config = settings | {
        "adapter_path": str(scratch / "run"),
        "epochs": EPOCHS,
        "batch_size": BATCH_SIZE,
        "val_batches": 0,
    }
    trainer = mlxtune.Trainer(config, train_data=rows, callbacks=[on_step(note_time)], quiet=True)
    times.append(time.perf_counter())
    trainer.fit()
    return times


def their_times(scratch, settings, rows):
    """Return the same for mlx-vlm."""
    model, processor = mlx_vlm.load(str(weights_folder(settings["model"])))
    model.set_dtype(mx.float32)  # As ours on the CPU.
    mx.eval(model.parameters())
    vars(processor.image_processor).update(settings["image_processor_kwargs"])
    times = [time.perf_counter()]

    def note_time(_report):
        times.append(time.perf_counter())

    mlx_vlm_peer.add_adapters(model)
    iters = EPOCHS * EPOCH_ITERS
    mlx_vlm_peer.train(
        scratch, model, processor, rows, note_time, batch_size=BATCH_SIZE, iters=iters
    )
    return times


def epoch_seconds(times):
    """Return the seconds of the first epoch, and the mean of the later ones."""
    end_of_first = times[EPOCH_ITERS]
    return end_of_first - times[0], (times[-1] - end_of_first) / (EPOCHS - 1)


def main(scratch):
    generate.generate(scratch / "data")
    rows = picture_rows(scratch / "data", "train")[:ROWS]
    example = shipped_config("vision.yaml")
    settings = {key: example[key] for key in ("model", "image_processor_kwargs")}
    our_first, our_later = epoch_seconds(in_own_process(our_times, settings, rows))
    their_first, their_later = epoch_seconds(in_own_process(their_times, settings, rows))
    targets.figure("a later epoch, ours: seconds", our_later)
    targets.figure("a later epoch, theirs: seconds", their_later)
    targets.at_least("speed from the second epoch, ours / theirs", their_later / our_later, 4)
    targets.figure("speed in the first epoch, with the fill", their_first / our_first)
