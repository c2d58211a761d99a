"""What would keep a GPU waiting: Python's time, and evaluations, in an iteration.

python -m benchmarks.feeding

Neither depends on a model's width, so this is Qwen2.5-0.5B's depth in a narrow model, with a GPU's
tile. The time that the real one would take at 10 TFLOPS follows from its weights.
"""

import itertools
import statistics
import time

import mlx.core as mx

import mlxtune
from benchmarks import targets
from benchmarks.alone import alone
from tests import tiny

BLOCKS, BLOCK_WEIGHTS, HEAD_WEIGHTS, TOKENS = 24, 14.9e6, 136e6, 2048


def measure(scratch, settings):
    waited, evaluations, marks = [0.0], [0], []

    def timed(function, counts):
        def call(*arguments):
            started = time.perf_counter()
            function(*arguments)
            waited[0] += time.perf_counter() - started
            evaluations[0] += counts

        return call

    def note(event):
        if event.event == "step":
            marks.append((time.perf_counter() - waited[0], evaluations[0]))

    mx.eval, mx.async_eval = timed(mx.eval, 1), timed(mx.async_eval, 1)
    mx.synchronize = timed(mx.synchronize, 0)
    narrow = {"hidden_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = {"model": tiny.save(scratch / "model", "qwen2", num_hidden_layers=BLOCKS, **narrow)}
    config["data"] = tiny.write_jsonl(scratch / "rows.jsonl", tiny.texts(8, 513, 513))
    config |= {"adapter_path": str(scratch / "run"), "iters": 16, "val_batches": 0}
    mlxtune.train(config | settings | {"tile_tokens": TOKENS}, [note], quiet=True)
    steps = [(b[0] - a[0], b[1] - a[1]) for a, b in itertools.pairwise(marks)]
    return [statistics.median(column) for column in zip(*steps, strict=True)]


if __name__ == "__main__":
    for layers, recompute in ((16, False), (BLOCKS, False), (16, True)):
        seconds, count = alone(measure, {"num_layers": layers, "grad_checkpoint": recompute})
        passes = (BLOCKS + layers * (1 + recompute)) * BLOCK_WEIGHTS + 2 * HEAD_WEIGHTS
        name = f"{layers} blocks trained" + ", recomputing" * recompute
        targets.figure(f"{name}: evaluations", count)
        targets.figure(f"{name}: Python's milliseconds", 1000 * seconds)
        share = f"{name}: as a share of the step", seconds / (2 * passes * TOKENS / 10e12)
        targets.figure(*share) if recompute else targets.at_most(*share, 0.1)
    targets.finish()
