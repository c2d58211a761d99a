"""Contexts and models past memory, and recurrent layers.

python -m benchmarks.offload [context] [recurrent] [8b] [streaming]
"""

import sys
import tempfile
from pathlib import Path

import mlx.core as mx

import mlxtune
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.models import SMOL, save_llama_8b, save_narrow_llama
from benchmarks.step import LINEAR, measure, ratio
from mlxtune.device import system
from tests import tiny
from tests.oracle import error


def footprints(name, rows):
    for method, row in rows.items():
        targets.figure(
            f"{name}: the process's peak with {method}, MB", row["process_peak_bytes"] / 1e6
        )


def context(scratch):
    methods = ["mlxtune-disk", "mlxtune", LINEAR]
    rows = measure(save_narrow_llama(scratch / "narrow"), 1, 8192, methods, timed=False)
    targets.at_least("8192: peak, linear / ours", ratio(rows, "peak_bytes", LINEAR, methods[0]), 12)
    targets.at_most("8192: time, on disk / in memory", ratio(rows, "seconds", *methods[:2]), 1.1)
    footprints("8192", rows)


def recurrent(scratch):
    heads = {"linear_num_value_heads": 8, "linear_num_key_heads": 4, "full_attention_interval": 4}
    heads |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    sizes = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 896, "head_dim": 64}
    folder = tiny.save(scratch / "qwen3_5", "qwen3_5", vocab_size=8016, **heads, **sizes)
    rows = measure(folder, 8, 1024, ["mlx-lm", "mlxtune"], timed=False, tile=None)
    targets.at_least(
        "qwen3_5: peak, mlx-lm / ours", ratio(rows, "peak_bytes", "mlx-lm", "mlxtune"), 10
    )
    footprints("qwen3_5", rows)


def run(scratch, config, rows):
    """The steps of a run, the process's peak, and where its adapter is."""
    events = []
    config = {"adapter_path": str(scratch), "num_layers": -1, "batch_size": 1} | config
    mlxtune.train(config, [events.append], train_data=rows)
    return [e for e in events if e.event == "step"], system.highest_process_bytes()


def eight_b(scratch):
    model = alone(_save_8b, scratch / "8b")
    size = sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))
    config = {"model": model, "iters": 1, "memory_budget": "2GB", "train_on": "assistant"}
    [step], highest = alone(run, config, [{"prompt": "p" * 219, "completion": "c" * 15}])
    targets.figure("8B: on disk, GB", size / 1e9)
    targets.figure(f"8B: seconds for {step.seq_len} tokens, {step.tokens} trained", step.seconds)
    targets.figure("8B: MLX's peak, GB", step.peak_bytes / 1e9)
    targets.figure("8B: the gradient's norm", step.grad_norm)
    targets.at_most("8B: the process's peak, GB", highest / 1e9, 2)


def _save_8b(_, folder):
    return save_llama_8b(folder)


def streaming(scratch):
    """One update of 4 x 512 tokens. With a rate of 1, SGD stores the gradient in the adapter."""
    config = {"model": SMOL, "iters": 4, "grad_accumulation_steps": 4, "grad_checkpoint": True}
    config |= {"optimizer": "sgd", "learning_rate": 1}
    seconds, grads = {}, {}
    for offload in ("none", "all", "all", "none"):
        folder = scratch / offload
        settings = config | {"offload": offload, "adapter_path": str(folder)}
        steps, highest = alone(run, settings, [{"text": f" {word}" * 511} for word in "abcd"])
        seconds[offload] = seconds.get(offload, 0) + sum(step.seconds for step in steps)
        stored = mx.load(str(folder / "adapters.safetensors"))
        grads[offload] = {name: value for name, value in stored.items() if name.endswith("lora_b")}
        targets.figure(f"Smol, offload {offload}: the process's peak, MB", highest / 1e6)
    targets.at_most("Smol: gradient error, streamed", error(grads["all"], grads["none"]), 1e-4)
    targets.at_most("Smol: time, streamed / resident", seconds["all"] / seconds["none"], 1.15)


if __name__ == "__main__":
    cases = {"context": context, "recurrent": recurrent, "8b": eight_b, "streaming": streaming}
    for name in sys.argv[1:] or cases:
        with tempfile.TemporaryDirectory() as scratch:
            cases[name](Path(scratch))
    targets.finish()
