"""Real-size models in 4 bits and bfloat16 under the Metal twin. Every figure is simulated.

python -m benchmarks.metal [steps] [gradual] [lag] [clock]
"""

from benchmarks import dry_runs  # isort: skip

import itertools
import json
import sys
from unittest import mock

import mlx.core as mx
import mlx_lm

import mlxtune
import twin
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.pages import write_table
from benchmarks.public_data import public
from mlxtune.config import load_config
from mlxtune.engine import Plan
from mlxtune.plan.forecast import describe
from mlxtune.session.preview import preview
from tests import tiny
from twin import models

MAC = {"mac": "M4 Max", "dry": True, "gibibytes": 2048}  # No run is to be short of memory.
LLAMA = "Llama 3 8B"
MODELS = [LLAMA, "Qwen3-0.6B", "Qwen3-30B-A3B", "Gemma 3 4B", "Qwen3.5-9B"]
# Rows and tokens, and how many times less than mlx-lm to need when keeping and when recomputing.
BATCHES = {(4, 128): (1.7, 3.5), (4, 512): (2, 5.5), (1, 4096): (2, 7)}
# mlx-lm unrolls a scan over tokens, into a graph of a million operations at 4,096 of them.
LONGEST_UNROLLED = 512


def rows_of(count, tokens):
    return tiny.texts(count, tokens + 1, tokens + 1)


def our_steps(scratch, name, in_flight, recompute):
    """For each batch, a warm iteration's figures and what was predicted of them."""
    twin.configure(in_flight=in_flight, **MAC)
    folder = models.save(scratch / "model", models.CONFIGS[name])
    bare = models.save(scratch / "bare", models.CONFIGS[name], weights=False)
    found = {}
    for rows, tokens in BATCHES:
        data = tiny.write_jsonl(scratch / "train.jsonl", rows_of(rows, tokens))
        config = {"model": folder, "data": data, "batch_size": rows, "val_batches": 0}
        config |= {"max_seq_length": tokens + 1, "grad_checkpoint": recompute}
        config["cache_frozen"] = False  # Both trainers are to run all blocks.
        with twin.modelled_time():
            plan, estimate = (preview(load_config(config | {"model": m})) for m in (folder, bare))
        predicted = {"plan": plan.need.peak_bytes, "estimate": estimate.need.peak_bytes}
        predicted["planned_seconds"] = plan.seconds / plan.steps
        del plan, estimate
        found[rows, tokens] = dry_runs.ours(scratch, config)[0][-1] | predicted
    return found


def their_step(scratch, name, in_flight, recompute, batch, fused_loss=True):
    twin.configure(in_flight=in_flight, **MAC)
    folder, (rows, tokens) = models.save(scratch / "model", models.CONFIGS[name]), batch
    settings = {"batch_size": rows, "max_seq_length": tokens + 1, "grad_checkpoint": recompute}
    with mock.patch.object(
        mx, "default_device", mx.default_device if fused_loss else lambda: mx.cpu
    ):
        return dry_runs.theirs(scratch, folder, rows_of(rows, tokens), **settings)[-1]


def compare(name, in_flight, recompute, errors):
    """A cell of the table for each batch."""
    for batch, ours in alone(our_steps, name, in_flight, recompute).items():
        for kind in ("plan", "estimate"):
            errors[kind].append(ours[kind] / ours["peak_bytes"] - 1)
        errors["time"].append(ours["planned_seconds"] / ours["seconds"] - 1)
        if "linear_num_key_heads" in models.CONFIGS[name] and batch[1] > LONGEST_UNROLLED:
            yield "not run", f"{ours['peak_bytes'] / 1e6:,.0f}", "", ""
            continue
        theirs = alone(their_step, name, in_flight, recompute, batch)
        times = theirs["peak_bytes"] / ours["peak_bytes"]
        time = ours["seconds"] / theirs["seconds"]
        if (name, in_flight) == (LLAMA, 10):
            label = f"{'recomputing' if recompute else 'keeping'} {batch[0]} x {batch[1]}"
            targets.at_least(f"{label}: memory, theirs / ours", times, BATCHES[batch][recompute])
            targets.at_most(f"{label}: time, ours / theirs", time, 1.1 if recompute else 1)
            flops = f"{label}: FLOPs, ours / theirs", round(ours["flops"] / theirs["flops"], 4)
            targets.figure(*flops) if recompute else targets.at_most(*flops, 1)
            unfused = alone(their_step, name, in_flight, recompute, batch, False)["peak_bytes"]
            targets.figure(
                f"{label}: memory, if their loss were unfused", unfused / ours["peak_bytes"]
            )
        sizes = (f"{step['peak_bytes'] / 1e6:,.0f}" for step in (theirs, ours))
        yield *sizes, f"{times:.1f}", f"{time:.2f}"


def steps():
    table, errors = [], {"plan": [], "estimate": [], "time": []}
    for name, in_flight in [(LLAMA, 10), (LLAMA, 1), *((name, 10) for name in MODELS[1:])]:
        cells = [list(compare(name, in_flight, recompute, errors)) for recompute in (False, True)]
        label = name + ", one buffer in flight" * (in_flight == 1)
        for (rows, tokens), keeping, recomputing in zip(BATCHES, *cells, strict=True):
            table.append((label, f"{rows} x {tokens:,}", *keeping, *recomputing))
            print(*table[-1], sep=" | ", flush=True)
            label = ""
    header = "Model", "Batch", "mlx-lm", "Keeping", "Ratio", "Time"
    write_table(
        "benchmarks.md", (*header, "mlx-lm, checkpointed", "Recomputing", "Ratio", "Time"), table
    )
    for kind, found in errors.items():
        print(kind, *(f"{error:+.1%}" for error in found))
    targets.at_most("largest error of the plan", max(map(abs, errors["plan"])), 0.05)
    targets.at_most("largest error of the estimate", max(map(abs, errors["estimate"])), 0.15)
    targets.figure("largest error of the plan's time", max(map(abs, errors["time"])))


def under_budgets(scratch, budgets):
    twin.configure(**MAC)
    folder = models.save(scratch / "model", models.CONFIGS[LLAMA])
    for budget in budgets:
        config = {"model": folder, "batch_size": 1, "max_seq_length": 4097, "memory_budget": budget}
        config["cache_frozen"] = False
        iterations, events = dry_runs.ours(scratch, config, rows_of(1, 4096))
        [plan] = (event for event in events if event.event == "plan")
        how = describe(Plan(plan.recompute, plan.tile_tokens, keep_blocks=plan.keep_blocks))
        targets.figure(f"{budget}: {how}; seconds", iterations[-1]["seconds"])


def gradual():
    alone(under_budgets, ["16GB", "14GB", "12GB", "10GB", "8GB", "7GB", "6GB"])


def lagging(scratch, gibibytes, lag_seconds, leaked_bytes):
    """A default run's events, and the share of its time that it has spent waiting."""

    def leak(event):
        twin.mac.HOST_BYTES += leaked_bytes * (event.event == "step")

    def sleep(seconds):
        waits.append(seconds * bool(events))
        twin.clock(seconds)

    twin.configure(**MAC | {"gibibytes": gibibytes, "lag_seconds": lag_seconds})
    folder, events, waits = models.save(scratch / "model", models.CONFIGS[LLAMA]), [], []
    rows = {"train_data": tiny.texts(360, 20, 600) + tiny.texts(40, 600, 2048, seed=1)}
    rows["valid_data"] = tiny.texts(8, 20, 2048)
    config = {"model": folder, "adapter_path": str(scratch / "run"), "iters": 150}
    with twin.modelled_time(), mock.patch("time.sleep", sleep), dry_runs.without_files():
        mlxtune.train(config, [events.append, leak], quiet=True, **rows)
    return events, sum(waits) / sum(event.seconds for event in events if event.event == "step")


def lag():
    for gibibytes, lag_seconds in itertools.product((16, 32), (2, 5)):
        events, waiting = alone(lagging, gibibytes, lag_seconds, 0)
        name, kinds = f"{gibibytes} GB, a lag of {lag_seconds} s", [e.event for e in events]
        targets.at_most(f"{name}: alarms", kinds.count("alarm"), 0)
        targets.at_most(f"{name}: plans", kinds.count("plan"), 1)
        targets.at_most(f"{name}: share of the time spent waiting", waiting, 0.01)
    events, _ = alone(lagging, 16, 5, 256_000)
    named = [event.iter for event in events if event.event == "alarm" and event.cause == "host"]
    targets.figure(
        "256 KB a step on the host, under a lag of 5 s: named after", min(named, default=-1)
    )


def generation(scratch, mac):
    """Tokens a second for a prompt of 2,048, and for those that follow it."""
    twin.configure(**MAC | {"mac": mac})
    model, _ = mlx_lm.load(models.save(scratch / "model", models.CONFIGS["Qwen3-4B"]))
    for _ in range(2):  # The first pass compiles.
        cache, started = mlx_lm.models.cache.make_prompt_cache(model), twin.clock()
        model(mx.ones((1, 2048), mx.int32), cache=cache)
        mx.eval([layer.state for layer in cache])
        prefilled, token = twin.clock(), mx.ones((1, 1), mx.int32)
        for _ in range(64):
            following = model(token, cache=cache).argmax(axis=-1)  # Built while the last one runs.
            mx.synchronize()
            mx.async_eval(token := following)
        mx.synchronize()
    return 2048 / (prefilled - started), 64 / (twin.clock() - prefilled)


def training(scratch, mac, config, records, batch_size):
    """Iterations a second of mlx-lm's trainer with adapters on q and v, and its peak in GB."""
    twin.configure(**MAC | {"mac": mac})
    folder, keys = models.save(scratch / "model", config), ["self_attn.q_proj", "self_attn.v_proj"]
    settings = {"batch_size": batch_size, "iters": 100, "max_seq_length": 1025}
    warm = dry_runs.theirs(scratch, folder, records, keys, False, **settings)[50:]
    peak_bytes = max(step["peak_bytes"] + step["live_bytes"] for step in warm)
    return len(warm) / sum(step["seconds"] for step in warm), peak_bytes / 1e9


def clock():
    """The time model against what others have published. docs/twin.md names the sources."""
    for mac, published in (("M4 Max", (1622, 135)), ("M3 Pro", (615, 45))):
        for what, found, real in zip(
            ("prefill", "decode"), alone(generation, mac), published, strict=True
        ):
            targets.figure(f"{mac}, Qwen3-4B: {what} tokens/s (published {real})", found)
    lines = (public("wikisql") / "train.jsonl").read_text("utf-8").splitlines()[:200]
    # The tiny tokenizer has a token for each byte, and Llama's about one for every three.
    records = [
        {"text": text[: len(text) // 3]} for text in (json.loads(line)["text"] for line in lines)
    ]
    speed, _ = alone(training, "M4 Max", models.CONFIGS[LLAMA], records, 2)
    targets.figure("M4 Max, Llama 3 8B on WikiSQL: iterations/s (published 2.63)", speed)
    dense = models.CONFIGS["Qwen3-0.6B"] | {"quantization": None}
    speed, peak = alone(training, "M4 Pro", dense, rows_of(4, 1024), 1)
    targets.figure("M4 Pro, Qwen3-0.6B in bfloat16: iterations/s (published 2.2)", speed)
    targets.figure("M4 Pro, Qwen3-0.6B in bfloat16: GB (published 2.6)", peak)


if __name__ == "__main__":
    parts = {"steps": steps, "gradual": gradual, "lag": lag, "clock": clock}
    for part in sys.argv[1:] or parts:
        parts[part]()
    targets.finish()
