"""A step of 4-bit Qwen3-VL-8B under the Metal twin, against mlx-vlm's trainer. It is simulated.

python -m benchmarks.vision_memory
"""

from benchmarks import dry_runs  # isort: skip

from unittest import mock

import mlx.core as mx
import mlx_vlm
from mlx_vlm.trainer.common.metrics import MetricAccumulator

import twin
from benchmarks import mlx_vlm_trainer, targets
from benchmarks.alone import alone
from benchmarks.metal import MAC
from mlxtune.vision.tower import Tower
from tests.vision.tiny import picture
from twin.vision_models import save_qwen3_vl_8b

TOKENS, IMAGE_TOKENS, TEMPLATE_TOKENS, ANSWER_TOKENS = 2048, 1024, 24, 512


def prepared(scratch):
    """The tiny tokenizer has one token for each letter."""
    twin.configure(**MAC)
    picture(0, (1024, 1024)).save(image := scratch / "picture.png")
    request = "a" * (TOKENS - IMAGE_TOKENS - TEMPLATE_TOKENS - ANSWER_TOKENS)
    row = {"image": str(image), "prompt": request, "completion": "b" * ANSWER_TOKENS}
    return save_qwen3_vl_8b(scratch / "model"), [row]


def ours(scratch, blocks):
    """A warm iteration's figures, with the tower's peak and what was predicted of that."""
    (folder, rows), run, tower = prepared(scratch), Tower.run, {}

    def measured(self, pictures):
        mx.reset_peak_memory()
        before = mx.get_active_memory()
        yield from run(self, pictures)
        tower.update(tower=mx.get_peak_memory() - before, predicted=self.peak_bytes(pictures[0]))

    config = {"model": folder, "batch_size": 1, "train_on": "assistant", "grad_checkpoint": True}
    with mock.patch.object(Tower, "run", measured):
        iterations, events = dry_runs.ours(scratch, config | {"num_layers": blocks}, rows)
    assert {event.seq_len for event in events if event.event == "step"} == {TOKENS}
    return iterations[-1] | tower


def theirs(scratch, blocks):
    (folder, rows), iterations = prepared(scratch), dry_runs.Iterations()
    settings = {"iters": dry_runs.WARM_ITERS, "grad_checkpoint": True}
    settings |= {"clear_cache_threshold": 2**50, "blocks": blocks}
    # A dry run's sums are zeros, and the trainer would take that for a batch without answers.
    counted = mock.patch.object(MetricAccumulator, "compute", lambda _: {"weight": 1, "loss": 0})
    with dry_runs.without_files(), counted:
        model = mlx_vlm.load(folder)
        mlx_vlm_trainer.train(scratch, *model, rows, iterations.on_train_loss_report, **settings)
    return iterations.all[-1]


if __name__ == "__main__":
    for blocks in (16, 36):
        peer, step = alone(theirs, blocks), alone(ours, blocks)
        for name, found in (("mlx-vlm", peer), ("mlxtune", step)):
            targets.figure(f"{name}: a step's MB", found["peak_bytes"] / 1e6)
            targets.figure(f"{name}: MB that stay between steps", found["live_bytes"] / 1e6)
            targets.figure(f"{name}: modelled seconds", found["seconds"])
        times = peer["peak_bytes"] / step["peak_bytes"]
        targets.at_least(f"{blocks} blocks train: a step's memory, theirs / ours", times, 4)
    targets.figure("the tower's MB, with its weights", step["tower"] / 1e6)
    targets.figure("the tower's MB, as planned", step["predicted"] / 1e6)
    targets.finish()
