"""The plan's predictions against real runs, each under a budget that only just holds it.

python -m benchmarks.plan
"""

import itertools

import mlx.core as mx

import mlxtune
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.models import SMOL
from mlxtune.config import load_config
from mlxtune.engine import Plan
from mlxtune.memory import system
from mlxtune.memory.forecast import describe
from mlxtune.run.preview import preview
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
    config = settings(scratch, *case)
    return preview(load_config(config | {"clear_cache_threshold": "8MiB"})).process_bytes


def run(scratch, budget, *case):
    events = []
    mlxtune.train(settings(scratch, *case) | {"memory_budget": budget}, [events.append], quiet=True)
    plan = next(event for event in events if event.event == "plan")
    peak = max(event.peak_bytes for event in events if event.event in ("step", "validation"))
    highest = system.highest_process_bytes()  # From its start, and through its planning.
    how = describe(Plan(plan.recompute, plan.tile_tokens, plan.part_tokens, plan.inputs_on_disk))
    return how, plan.peak_bytes / peak - 1, highest / budget


if __name__ == "__main__":
    shapes = [(name, *batch) for name in MODELS for batch in BATCHES]
    shapes += [(SMOL, 4, 128), (SMOL, 1, 512)]
    errors, shares = [], []
    for shape, recompute in itertools.product(shapes, (False, True)):
        budget = int(1.02 * alone(predict, *shape, recompute))
        how, error, share = alone(run, budget, *shape, recompute)
        print(*shape, f"{how}: {error:+.1%}, {share:.0%} of the budget", flush=True)
        errors.append(abs(error))
        shares.append(share)
    targets.figure(
        f"median error of the peak, in {len(errors)} runs", sorted(errors)[len(errors) // 2]
    )
    targets.at_most("largest error of the peak", max(errors), 0.05)
    targets.at_most("largest share of its budget that a process used", max(shares), 1)
    targets.finish()
