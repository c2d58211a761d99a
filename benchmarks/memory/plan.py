"""The plan's predictions against real runs, each under a budget that only just holds it.

python -m benchmarks.plan
"""

import itertools
from dataclasses import fields
from statistics import median
from unittest import mock

import mlx.core as mx

import mlxtune
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.models import SMOL
from mlxtune.config import load_config
from mlxtune.device import system
from mlxtune.engine import Plan
from mlxtune.model.files import ModelFiles
from mlxtune.plan.forecast import describe
from mlxtune.session.preview import preview
from tests import tiny

SMALL = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 12}
SMALL |= {"vocab_size": 4000}
FOUR_BIT = {"bits": 4, "dtype": mx.bfloat16, "hidden_size": 64, "intermediate_size": 128}
MODELS = {
    "llama": (SMALL, {}),
    "qwen3, full": (SMALL | {"family": "qwen3"}, {"fine_tune_type": "full", "num_layers": 4}),
    "gemma3, DoRA": (SMALL | {"family": "gemma3_text"}, {"fine_tune_type": "dora"}),
    "qwen3_moe": (SMALL | {"family": "qwen3_moe"}, {"grad_accumulation_steps": 2}),
    "llama, 4-bit": (SMALL | FOUR_BIT, {"cpu_float32": False}),
}
BATCHES = [(4, 64), (2, 256), (1, 768)]


def settings(scratch, name, rows, length, recompute):
    """Rows of uneven lengths, of which the longest come last."""
    if name == SMOL:
        config = {"model": SMOL}
    else:
        arguments, config = MODELS[name]
        config = config | {"model": tiny.save(scratch / "model", **arguments)}
    records = tiny.texts(2 * rows - 1, length // 3, length) + tiny.texts(1, length, length)
    if name == SMOL:  # Its tokens are longer than a letter.
        records = [{"text": " a" * len(record["text"])} for record in records]
    tiny.write_jsonl(scratch / "data" / "train.jsonl", records)
    tiny.write_jsonl(scratch / "data" / "valid.jsonl", records[-1:])
    config |= {"data": str(scratch / "data"), "adapter_path": str(scratch / "run"), "iters": 2}
    return config | {"batch_size": rows, "grad_checkpoint": recompute}


def predict(scratch, *case):
    """The process's peak by the plan, and the estimate of a step over the plan's."""
    config = load_config(settings(scratch, *case) | {"clear_cache_threshold": "8MiB"})
    plan = preview(config)
    with mock.patch.object(ModelFiles, "has_weights", False):
        return plan.process_bytes, preview(config).need.peak_bytes / plan.need.peak_bytes - 1


def run(scratch, budget, *case):
    events = []
    mlxtune.train(settings(scratch, *case) | {"memory_budget": budget}, [events.append], quiet=True)
    plan = next(event for event in events if event.event == "plan")
    peak = max(event.peak_bytes for event in events if event.event in ("step", "validation"))
    live = min(event.active_bytes for event in events if event.event == "step")
    highest = system.highest_process_bytes()  # From its start, and through its planning.
    how = describe(Plan(**{field.name: getattr(plan, field.name) for field in fields(Plan)}))
    return how, (plan.peak_bytes - peak) / (peak - live), highest / budget


if __name__ == "__main__":
    shapes = [(name, *batch) for name in MODELS for batch in BATCHES]
    shapes += [(SMOL, 4, 128), (SMOL, 1, 512)]
    errors, guesses, shares = [], [], []
    for shape, recompute in itertools.product(shapes, (False, True)):
        needed, guess = alone(predict, *shape, recompute)
        how, error, share = alone(run, int(1.02 * needed), *shape, recompute)
        print(*shape, f"{how}: {error:+.1%}, estimate {guess:+.0%}, {share:.0%} of the budget")
        errors.append(abs(error))
        guesses.append(abs(guess))
        shares.append(share)
    targets.figure(f"median error of a step's peak, in {len(errors)} runs", median(errors))
    targets.at_most("largest error of a step's peak", max(errors), 0.05)
    targets.figure("median error of the estimate", median(guesses))
    targets.figure("largest error of the estimate", max(guesses))
    targets.at_most("largest share of its budget that a process used", max(shares), 1)
    targets.finish()
