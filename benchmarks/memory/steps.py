"""Peak memory and time of a checkpointed step, against mlx-lm's."""

from dataclasses import replace

from benchmarks.support import targets
from benchmarks.support.models import SMOL, save_narrow_llama, weights_folder
from mlxtune.commands.bench.command import compare, print_table
from mlxtune.commands.bench.workload import Workload
from mlxtune.device import backend, system
from tests import tiny

# mlx-lm's attention is linear in memory on Metal. On the CPU we have to lend it that.
LINEAR = "mlx-lm-linear" if backend.on_cpu() else "mlx-lm"


def one_row(folder, tokens, **changes):
    """Describe a step on one row, with adapters in all blocks. With `steps=0` it runs only once."""
    work = Workload(
        folder=folder,
        vocabulary=8000,
        seq_lens=[tokens],
        batch_size=1,
        num_layers=-1,
        rank=1,
        tile_tokens=256,
        steps=1,
        cpu_float32=True,
        budget_bytes=int(0.8 * system.available_bytes()),
    )
    return replace(work, **changes)


def measure(work, methods):
    """Print the table of `mlxtune bench-checkpointing`, and return its rows by method."""
    rows = compare(work, dict.fromkeys(methods))  # On Metal, LINEAR repeats mlx-lm.
    print_table(rows)
    return {row["method"]: row for row in rows}


def times_less_memory(rows, peer, ours="mlxtune"):
    return rows[peer]["peak_bytes"] / rows[ours]["peak_bytes"]


def time_over(rows, peer, ours="mlxtune"):
    return rows[ours]["seconds"] / rows[peer]["seconds"]


def print_process_peaks(name, rows):
    for method, row in rows.items():
        megabytes = row["process_peak_bytes"] / 1e6
        targets.figure(f"{name}: the process's peak with {method}, MB", megabytes)


def narrow(scratch):
    folder = save_narrow_llama(scratch / "model")
    rows = measure(one_row(folder, 4096), ["mlx-lm", LINEAR, "mlxtune"])
    half = measure(one_row(folder, 2048, steps=0), ["mlxtune"])
    growth = rows["mlxtune"]["peak_bytes"] / half["mlxtune"]["peak_bytes"]
    targets.at_least("8B/16: peak, linear / ours", times_less_memory(rows, LINEAR), 4)
    targets.at_most("8B/16: time, ours / mlx-lm", time_over(rows, "mlx-lm"), 1)
    targets.figure("8B/16: time, ours / linear", time_over(rows, LINEAR))
    targets.at_most("peak at 4096 / at 2048", growth, 2)


def smol(_scratch):
    rows = measure(one_row(str(weights_folder(SMOL)), 1024, rank=8), ["mlx-lm", "mlxtune"])
    targets.at_least("Smol: peak, mlx-lm / ours", times_less_memory(rows, "mlx-lm"), 5)
    targets.at_most("Smol: time, ours / mlx-lm", time_over(rows, "mlx-lm"), 1)


def four_bit(scratch):
    folder = save_narrow_llama(scratch / "model", four_bit=True)
    rows = measure(one_row(folder, 1024, steps=0, cpu_float32=False), [LINEAR, "mlxtune"])
    targets.figure("4-bit bf16: peak, linear / ours", times_less_memory(rows, LINEAR))


def long_context(scratch):
    folder = save_narrow_llama(scratch / "model")
    on_disk = "mlxtune-disk"
    rows = measure(one_row(folder, 8192, steps=0), [on_disk, "mlxtune", LINEAR])
    targets.at_least("8192: peak, linear / ours", times_less_memory(rows, LINEAR, on_disk), 12)
    targets.at_most("8192: time, on disk / in memory", time_over(rows, "mlxtune", on_disk), 1.1)
    print_process_peaks("8192", rows)


def recurrent(scratch):
    folder = tiny.save(
        scratch / "model",
        "qwen3_5",
        vocab_size=8016,
        num_hidden_layers=4,
        hidden_size=256,
        intermediate_size=896,
        head_dim=64,
        full_attention_interval=4,
        linear_num_value_heads=8,
        linear_num_key_heads=4,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
    )
    rows = measure(one_row(folder, 1024, rank=8, steps=0, tile_tokens=None), ["mlx-lm", "mlxtune"])
    targets.at_least("qwen3_5: peak, mlx-lm / ours", times_less_memory(rows, "mlx-lm"), 10)
    print_process_peaks("qwen3_5", rows)
