"""What would keep a GPU waiting: Python's time, and evaluations, in an iteration.

Neither depends on a model's width, so this is Qwen2.5-0.5B's depth in a narrow model, with a GPU's
tile. The time that the real one would take at 10 TFLOPS follows from its weights.
"""

import time

import mlx.core as mx
import numpy as np

import mlxtune
from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import on_step
from tests import tiny

BLOCKS = 24
BLOCK_WEIGHTS = 14.9e6
HEAD_WEIGHTS = 136e6
TOKENS = 2048
GPU_FLOPS = 10e12


class TimeInMlx:
    """Patches MLX for good, to count its evaluations and the time that is spent waiting for it."""

    def __init__(self):
        self.seconds = 0.0
        self.evaluations = 0
        mx.eval = self._timed(mx.eval, is_evaluation=True)
        mx.async_eval = self._timed(mx.async_eval, is_evaluation=True)
        mx.synchronize = self._timed(mx.synchronize, is_evaluation=False)

    def _timed(self, function, is_evaluation):
        def call(*arguments):
            started = time.perf_counter()
            function(*arguments)
            self.seconds += time.perf_counter() - started
            if is_evaluation:
                self.evaluations += 1

        return call


def measure(scratch, num_layers, recompute):
    """Return Python's seconds and the number of evaluations, in the median of the iterations."""
    in_mlx = TimeInMlx()
    totals = []

    def note_totals(_step):
        totals.append((time.perf_counter() - in_mlx.seconds, in_mlx.evaluations))

    narrow = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = {
        "model": tiny.save(scratch / "model", "qwen2", num_hidden_layers=BLOCKS, **narrow),
        "data": tiny.write_jsonl(scratch / "rows.jsonl", tiny.texts(8, 513, 513)),
        "adapter_path": str(scratch / "run"),
        "iters": 16,
        "val_batches": 0,
        "num_layers": num_layers,
        "grad_checkpoint": recompute,
        "tile_tokens": TOKENS,
    }
    mlxtune.train(config, [on_step(note_totals)], quiet=True)
    return np.median(np.diff(totals, axis=0), axis=0)


def real_step_seconds(num_layers, recompute):
    """Count two operations for each weight and token, in each pass through a block or the head."""
    block_passes = BLOCKS + num_layers
    if recompute:
        block_passes += num_layers
    weights = block_passes * BLOCK_WEIGHTS + 2 * HEAD_WEIGHTS
    return 2 * weights * TOKENS / GPU_FLOPS


def main(_scratch):
    for num_layers, recompute in ((16, False), (BLOCKS, False), (16, True)):
        seconds, evaluations = in_own_process(measure, num_layers, recompute)
        share = seconds / real_step_seconds(num_layers, recompute)
        name = f"{num_layers} blocks trained"
        if recompute:
            name += ", recomputing"
        targets.figure(f"{name}: evaluations", evaluations)
        targets.figure(f"{name}: Python's milliseconds", 1000 * seconds)
        if recompute:
            targets.figure(f"{name}: as a share of the step", share)
        else:
            targets.at_most(f"{name}: as a share of the step", share, 0.1)
