"""Memory over a long run of a tiny model with rows of many lengths.

python -m benchmarks.leak [keeping] [recomputing] [grpo]
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

import mlxtune
from benchmarks import targets
from tests import tiny

GRPO = {"objective": "grpo", "max_completion_length": 12, "num_generations": 4, "beta": 0.04}
RUNS = {
    "keeping": (10_000, {}),
    "recomputing": (10_000, {"grad_checkpoint": True}),
    "grpo": (2000, GRPO),
}


def measure(scratch, name, iters, settings):
    readings = np.ones((iters, 2))

    def note(event):
        if event.event == "step":
            readings[event.iter - 1] = event.active_bytes, event.process_bytes

    config = {
        "model": tiny.save(scratch / "model", num_hidden_layers=2),
        "adapter_path": str(scratch / "run"),
        "iters": iters,
        "batch_size": 2,
        "tile_tokens": 96,
        "lora_parameters": {"dropout": 0.1},
    }
    data = {"train_data": tiny.texts(500, 10, 120), "valid_data": tiny.texts(8, 10, 120, seed=1)}
    if "objective" in settings:
        data = {split: [{"prompt": row["text"]} for row in rows] for split, rows in data.items()}
        data["rewards"] = [lambda completions: [*map(len, completions)]]
    history = mlxtune.train(config | settings, [note], quiet=True, **data).history

    active, process = readings.T
    warm = iters // 10
    targets.at_most(f"{name}: alarms", sum(event["event"] == "alarm" for event in history), 0)
    targets.at_most(f"{name}: growth of live MLX bytes", active.max() - active[0], 0)
    # The process swings by megabytes between two readings, so a line is fitted to all of them.
    growth, _ = np.polyfit(np.arange(warm, iters), process[warm:], 1)
    targets.at_most(f"{name}: process bytes per iteration", growth, 1000)


if __name__ == "__main__":
    for name in sys.argv[1:] or RUNS:
        with tempfile.TemporaryDirectory() as scratch:
            measure(Path(scratch), name, *RUNS[name])
    targets.finish()
