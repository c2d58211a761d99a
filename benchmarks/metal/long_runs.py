"""The run that was reported dead at iteration 7,320, at its real size under the Metal twin.

python -m benchmarks.overnight

Writes the table in docs/overnight.md. Llama's tokenizer is gated, so SmolLM2's stands in for it.
"""

from benchmarks import dry_runs  # isort: skip

import json
import shutil
from pathlib import Path

import psutil

import mlxtune
import twin
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.models import SMOL
from benchmarks.pages import write_table
from benchmarks.public_data import public
from mlxtune.config import load_config
from mlxtune.data.splits import load_splits
from mlxtune.device import system
from mlxtune.model.files import ModelFiles
from twin import models

ITERS, PERIOD, LONGEST = 7500, 1500, 8192
SAME_FOR_BOTH = {"batch_size": 1, "max_seq_length": LONGEST, "grad_checkpoint": True}


def settings(scratch):
    smol = ModelFiles.find(SMOL + "-Instruct").fetch_weights()
    eos = json.loads((smol / "config.json").read_text("utf-8"))["eos_token_id"]
    folder = models.save(scratch / "model", models.CONFIGS["Llama 3 8B"] | {"eos_token_id": eos})
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(smol / name, Path(folder, name))
    config = {"model": folder, "data": str(public("glaive-toolcall.json")), "iters": ITERS}
    return (
        config | SAME_FOR_BOTH | {"chat_template": "chatml", "adapter_path": str(scratch / "run")}
    )


def ours(scratch):
    """The highest of each figure in each period, and the events that are not routine."""
    periods, others = [], []

    def note(event):
        if event.event in ("plan", "alarm"):
            others.append(event)
        elif event.event == "step":
            now = [event.seq_len, event.active_bytes, event.peak_bytes, event.process_bytes, 0]
            periods.extend([now] * (event.iter > PERIOD * len(periods)))
            if event.iter % PERIOD == 0:  # The twin's host is constant, so ask for the real one.
                system.trim()
                now[-1] = psutil.Process().memory_info().rss
                print(event.iter, *now, flush=True)
            periods[-1] = list(map(max, periods[-1], now))

    twin.configure(mac="M4 Pro", dry=True, gibibytes=16, lag_seconds=5)
    valid = json.loads(public("glaive-toolcall.json").read_bytes())[:4]
    with twin.modelled_time(), dry_runs.without_files():
        mlxtune.train(settings(scratch), [note], valid_data=valid, quiet=True)
    return periods, others


def theirs(scratch):
    """mlx-lm's peak in one epoch of the same rows, on a Mac that has room for it."""
    twin.configure(mac="M4 Pro", dry=True, gibibytes=512)
    config = load_config(settings(scratch))
    data = load_splits(config, files := ModelFiles.find(config.model))
    decode = files.tokenizer().decode
    records = [
        {"text": decode(row.examples[0].tokens.tolist())} for row in data.train.feeds[0].rows
    ]
    steps = dry_runs.theirs(
        scratch, config.model, records, None, False, iters=len(records), **SAME_FOR_BOTH
    )
    return max(step["peak_bytes"] + step["live_bytes"] for step in steps)


if __name__ == "__main__":
    their_peak = alone(theirs)
    targets.figure("mlx-lm's peak, in GB", their_peak / 1e9)
    periods, others = alone(ours)
    rows = [
        (f"{start + 1:,} to {start + PERIOD:,}", *(f"{size / 1e9:.3f} GB" for size in sizes))
        for start, (_, *sizes, _) in zip(range(0, ITERS, PERIOD), periods, strict=True)
    ]
    rows.append(("mlx-lm, one epoch", "", f"{their_peak / 1e9:.3f} GB", ""))
    write_table("overnight.md", ("Iterations", "Live between steps", "MLX's peak", "Process"), rows)
    first, last = periods[0], periods[-1]
    targets.at_least("the longest row", last[0], LONGEST - 1)
    targets.at_most("alarms, and plans after the first", len(others) - 1, 0)
    targets.at_most("growth of MLX's live bytes", last[1] - first[1], 0)
    targets.at_most("peak, last period / first", last[2] / first[2], 1.01)
    targets.at_most("real host's bytes an iteration", (last[4] - first[4]) / (ITERS - PERIOD), 1000)
    targets.finish()
