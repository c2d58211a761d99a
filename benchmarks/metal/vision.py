"""A step of 4-bit Qwen3-VL-8B, against mlx-vlm's trainer."""

from unittest import mock

import mlx.core as mx
import mlx_vlm
from mlx_vlm.trainer.common.metrics import MetricAccumulator

from benchmarks.metal import dry_runs
from benchmarks.support import mlx_vlm_peer, targets
from benchmarks.support.processes import in_own_process
from mlxtune.vision.tower import Tower
from tests.runs import of_kind
from tests.vision.tiny import picture
from twin.vision_models import save_qwen3_vl_8b

ROW_TOKENS = 2048
IMAGE_TOKENS = 1024
TEMPLATE_TOKENS = 24
ANSWER_TOKENS = 512


def prepare(scratch):
    """Return the model's folder and a single row. The tokenizer has one token for each letter."""
    dry_runs.choose_mac()
    image = scratch / "picture.png"
    picture(0, (1024, 1024)).save(image)
    request = "a" * (ROW_TOKENS - IMAGE_TOKENS - TEMPLATE_TOKENS - ANSWER_TOKENS)
    row = {"image": str(image), "prompt": request, "completion": "b" * ANSWER_TOKENS}
    return save_qwen3_vl_8b(scratch / "model"), [row]


def our_step(scratch, num_layers):
    """Return a warm iteration, and the tower's peak as it was measured and as it was planned."""
    folder, rows = prepare(scratch)
    run = Tower.run
    tower_bytes = {}

    def measured_run(tower, pictures):
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        yield from run(tower, pictures)
        tower_bytes["measured"] = mx.get_peak_memory() - before
        tower_bytes["planned"] = tower.peak_bytes(pictures[0])

    config = {
        "model": folder,
        "batch_size": 1,
        "num_layers": num_layers,
        "train_on": "assistant",
        "grad_checkpoint": True,
    }
    with mock.patch.object(Tower, "run", measured_run):
        iterations, events = dry_runs.run_mlxtune(scratch, config, train_data=rows)
    assert {step.seq_len for step in of_kind(events, "step")} == {ROW_TOKENS}
    return iterations[-1], tower_bytes


def their_step(scratch, num_layers):
    folder, rows = prepare(scratch)
    recorder = dry_runs.Recorder()
    settings = {"iters": dry_runs.WARM_ITERS, "grad_checkpoint": True} | dry_runs.KEEP_BUFFER_CACHE
    # A dry run's sums are zeros, and the trainer would take that for a batch without answers.
    counted = mock.patch.object(MetricAccumulator, "compute", lambda _: {"weight": 1, "loss": 0})
    with dry_runs.without_files(), counted:
        model, processor = mlx_vlm.load(folder)
        mlx_vlm_peer.add_adapters(model, num_layers)
        record = recorder.on_train_loss_report
        mlx_vlm_peer.train(scratch, model, processor, rows, record, **settings)
    return recorder.iterations[-1]


def main(_scratch):
    for num_layers in (16, 36):
        theirs = in_own_process(their_step, num_layers)
        ours, tower_bytes = in_own_process(our_step, num_layers)
        for trainer, iteration in {"mlx-vlm": theirs, "mlxtune": ours}.items():
            targets.figure(f"{trainer}: a step's MB", iteration.step_bytes / 1e6)
            targets.figure(f"{trainer}: MB that stay between steps", iteration.live_bytes / 1e6)
            targets.figure(f"{trainer}: modelled seconds", iteration.seconds)
        ratio = theirs.step_bytes / ours.step_bytes
        targets.at_least(f"{num_layers} blocks train: a step's memory, theirs / ours", ratio, 4)
    targets.figure("the tower's MB, with its weights", tower_bytes["measured"] / 1e6)
    targets.figure("the tower's MB, as planned", tower_bytes["planned"] / 1e6)
