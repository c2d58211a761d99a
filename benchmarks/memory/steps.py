"""Peak memory and time of a checkpointed step, against mlx-lm's.

python -m benchmarks.step [narrow] [smol] [4bit]
"""

import sys
import tempfile
from pathlib import Path

from benchmarks import targets
from benchmarks.models import SMOL, save_narrow_llama
from mlxtune.commands.bench.command import compare, print_table
from mlxtune.commands.bench.workload import Workload
from mlxtune.device import backend, system
from mlxtune.model.files import ModelFiles

# mlx-lm's attention is linear in memory on Metal; on the CPU we have to lend it that.
LINEAR = "mlx-lm-linear" if backend.on_cpu() else "mlx-lm"


def measure(folder, rank, seq_len, methods, timed=True, cpu_float32=True, tile=256):
    budget = int(0.8 * system.available_bytes())
    work = Workload(folder, 8000, [seq_len], 1, -1, rank, tile, int(timed), cpu_float32, budget)
    rows = compare(work, dict.fromkeys(methods))
    print_table(rows)
    return {row["method"]: row for row in rows}


def ratio(rows, field, above, below):
    return rows[above][field] / rows[below][field]


def narrow(scratch):
    folder = save_narrow_llama(scratch / "narrow")
    rows = measure(folder, 1, 4096, ["mlx-lm", LINEAR, "mlxtune"])
    half = measure(folder, 1, 2048, ["mlxtune"], timed=False)
    ours = rows["mlxtune"]
    targets.at_least("8B/16: peak, linear / ours", ratio(rows, "peak_bytes", LINEAR, "mlxtune"), 4)
    targets.at_most("8B/16: time, ours / mlx-lm", ratio(rows, "seconds", "mlxtune", "mlx-lm"), 1)
    targets.figure("8B/16: time, ours / linear", ratio(rows, "seconds", "mlxtune", LINEAR))
    targets.at_most("peak at 4096 / at 2048", ours["peak_bytes"] / half["mlxtune"]["peak_bytes"], 2)


def smol(_):
    rows = measure(str(ModelFiles.find(SMOL).fetch_weights()), 8, 1024, ["mlx-lm", "mlxtune"])
    targets.at_least("Smol: peak, mlx-lm / ours", ratio(rows, "peak_bytes", "mlx-lm", "mlxtune"), 5)
    targets.at_most("Smol: time, ours / mlx-lm", ratio(rows, "seconds", "mlxtune", "mlx-lm"), 1)


def four_bit(scratch):
    folder = save_narrow_llama(scratch / "4bit", four_bit=True)
    rows = measure(folder, 1, 1024, [LINEAR, "mlxtune"], timed=False, cpu_float32=False)
    targets.figure("4-bit bf16: peak, linear / ours", ratio(rows, "peak_bytes", LINEAR, "mlxtune"))


if __name__ == "__main__":
    cases = {"narrow": narrow, "smol": smol, "4bit": four_bit}
    with tempfile.TemporaryDirectory() as scratch:
        for name in sys.argv[1:] or cases:
            cases[name](Path(scratch))
    targets.finish()
