"""Memory over a long run of a tiny model with rows of many lengths.

python -m benchmarks.leak [ITERATIONS]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import mlxtune
from benchmarks import targets
from tests import tiny


def measure(scratch, iters, grad_checkpoint):
    readings = np.ones((iters, 2))

    def note(event):
        if event.event == "step":
            readings[event.iter - 1] = event.active_bytes, event.process_bytes

    config = {
        "model": tiny.save(scratch / "model", num_hidden_layers=2),
        "adapter_path": str(scratch / "run"),
        "iters": iters,
        "batch_size": 2,
        "grad_checkpoint": grad_checkpoint,
        "tile_tokens": 96,
        "lora_parameters": {"dropout": 0.1},
    }
    data = {"train_data": tiny.texts(500, 10, 120), "valid_data": tiny.texts(8, 10, 120, seed=1)}
    mlxtune.train(config, [note], quiet=True, **data)

    active, process = readings.T
    warm = iters // 10
    name = f"grad_checkpoint {grad_checkpoint}"
    targets.at_most(f"{name}: growth of live MLX bytes", active.max() - active[0], 0)
    growth = (process[-1] - process[warm]) / (iters - warm)
    targets.at_most(f"{name}: process bytes per iteration", growth, 1000)


if __name__ == "__main__":
    for grad_checkpoint in (True, False):
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), int(sys.argv[1]) if sys.argv[1:] else 10_000, grad_checkpoint)
    targets.finish()
