"""The memory of GRPO and distillation for 4-bit Llama 3 8B, under the Metal twin. It is simulated.

python -m benchmarks.sampled_memory
"""

from benchmarks import dry_runs  # isort: skip

from unittest import mock

import mlx.core as mx
import numpy as np

import twin
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.metal import LLAMA, MAC, rows_of
from mlxtune.generation.sampler import Sampling
from mlxtune.session.loss_runner import LossRunner
from twin import models


def peaks(scratch, settings, rows, teacher=None):
    """In MB: the last step's own, its iteration's, and what is live between iterations."""
    twin.configure(**MAC)
    settings = settings | {"model": models.save(scratch / "model", models.CONFIGS[LLAMA])}
    if teacher:
        settings["teacher"] = models.save(scratch / "teacher", models.CONFIGS[teacher])
    steps, rng, step = [], np.random.default_rng(0), LossRunner.forward_backward

    def measured(*arguments):
        mx.synchronize()
        before, found = mx.get_active_memory(), step(*arguments)
        steps.append(mx.get_peak_memory() - before)
        return found

    def at_random(sampling, logits, noises, draw=Sampling._draw):
        """A dry run computes nothing, so all its completions would be the same."""
        drawn = draw(sampling, logits, noises)
        mx.eval(drawn)
        return mx.array(rng.integers(5, 250, drawn.shape))

    with (
        mock.patch.object(LossRunner, "forward_backward", measured),
        mock.patch.object(Sampling, "_draw", at_random),
    ):
        iterations, _ = dry_runs.ours(scratch, settings | {"iters": 2, "batch_size": 1}, rows)
    last = iterations[-1]
    return steps[-1] / 1e6, last["peak_bytes"] / 1e6, last["live_bytes"] / 1e6


def grpo():
    settings = {"objective": "grpo", "max_completion_length": 256, "max_seq_length": 2304}
    settings["rewards"] = ["benchmarks/rewards.py:letters"]
    rows = [{"prompt": row["text"]} for row in rows_of(2, 2048)]
    kept, whole, _ = alone(peaks, settings, rows)
    targets.figure("GRPO, keeping activations: the step's MB", kept)
    step, whole, _ = alone(peaks, settings | {"grad_checkpoint": True}, rows)
    targets.at_most("GRPO, recomputing: the step's MB", step, 1500)
    targets.figure("GRPO: MB for sampling all 8 completions at once", whole)


def distillation():
    for how, recompute in {"keeping activations": False, "recomputing": True}.items():
        settings = {"grad_checkpoint": recompute, "cache_frozen": False, "max_seq_length": 2049}
        plain, _, live = alone(peaks, settings, rows_of(2, 2048))
        settings["objective"] = "distill"
        step, _, more = alone(peaks, settings, rows_of(2, 2048), "Llama 3 70B")
        targets.figure(f"{how}: MB of sft's step", plain)
        targets.at_most(f"{how}: distillation's step / sft's", step / plain, 1.5)
    targets.figure("MB that the teacher keeps in memory", more - live)


if __name__ == "__main__":
    grpo()
    distillation()
    targets.finish()
