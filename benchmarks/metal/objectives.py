"""The memory of GRPO and of distillation, for 4-bit Llama 3 8B."""

from typing import NamedTuple
from unittest import mock

import mlx.core as mx
import numpy as np

from benchmarks.metal import dry_runs
from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import letters
from mlxtune.generation.sampler import Sampling
from mlxtune.session.loss_runner import LossRunner


class Megabytes(NamedTuple):
    """The peaks of a step and of its whole iteration, above what is `live` between iterations."""

    step: float
    iteration: float
    live: float


def measure(scratch, settings, **data):
    """Return the figures of the second iteration, in batches of one row."""
    dry_runs.choose_mac()
    forward_backward = LossRunner.forward_backward
    step_bytes = []

    def measured(*arguments):
        mx.synchronize()
        before = mx.get_active_memory()
        result = forward_backward(*arguments)
        step_bytes.append(mx.get_peak_memory() - before)
        return result

    config = settings | {"model": dry_runs.save_model(scratch), "iters": 2, "batch_size": 1}
    with mock.patch.object(LossRunner, "forward_backward", measured):
        iterations, _ = dry_runs.run_mlxtune(scratch, config, **data)
    last = iterations[-1]
    return Megabytes(step_bytes[-1] / 1e6, last.step_bytes / 1e6, last.live_bytes / 1e6)


def measure_grpo(scratch, settings):
    draw = Sampling._draw
    rng = np.random.default_rng(0)

    def draw_at_random(*arguments):
        # A dry run computes nothing, so all its completions would be the same.
        drawn = draw(*arguments)
        mx.eval(drawn)
        return mx.array(rng.integers(5, 250, drawn.shape))

    config = settings | {
        "objective": "grpo",
        "chat_template": "none",
        "max_completion_length": 256,
        "max_seq_length": 2304,
    }
    rows = [{"prompt": row["text"]} for row in dry_runs.rows_of(2, 2048)]
    with mock.patch.object(Sampling, "_draw", draw_at_random):
        return measure(scratch, config, train_data=rows, rewards=[letters])


def grpo(_scratch):
    keeping = in_own_process(measure_grpo, {})
    targets.figure("GRPO, keeping activations: the step's MB", keeping.step)
    recomputing = in_own_process(measure_grpo, {"grad_checkpoint": True})
    targets.at_most("GRPO, recomputing: the step's MB", recomputing.step, 1500)
    targets.figure("GRPO, recomputing: the iteration's MB, with sampling", recomputing.iteration)


def measure_text(scratch, recompute, teacher=None):
    """Measure `sft`, or with a teacher distillation, on rows of 2,048 tokens."""
    config = {"grad_checkpoint": recompute, "cache_frozen": False, "max_seq_length": 2049}
    if teacher:
        config |= {"objective": "distill", "teacher": dry_runs.save_model(scratch, teacher)}
    return measure(scratch, config, train_data=dry_runs.rows_of(2, 2048))


def distillation(_scratch):
    for how, recompute in {"keeping activations": False, "recomputing": True}.items():
        sft = in_own_process(measure_text, recompute)
        distilled = in_own_process(measure_text, recompute, "Llama 3 70B")
        targets.figure(f"{how}: MB of sft's step", sft.step)
        targets.at_most(f"{how}: distillation's step / sft's", distilled.step / sft.step, 1.5)
    targets.figure("MB that the teacher keeps in memory", distilled.live - sft.live)
