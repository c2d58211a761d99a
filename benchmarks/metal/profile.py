"""The measured profile against every fixed tile, on GPUs that few and many tokens fill."""

import twin
from benchmarks.metal import dry_runs
from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from mlxtune.plan import profiler
from tests.runs import of_kind

MODELS = [dry_runs.LLAMA, "Qwen3-0.6B", "Qwen3-30B-A3B"]
FILL_TOKENS = [256, 4096]
FIXED_TILES = [256, 512, 1024, 2048, 4096, 8192]
ROWS, TOKENS = 16, 512


def run(scratch, folder, recompute, tile_tokens):
    """Return a warm iteration's seconds, and the tile that it ran in."""
    settings = {
        "model": folder,
        "batch_size": ROWS,
        "max_seq_length": TOKENS + 1,
        "grad_checkpoint": recompute,
        "tile_tokens": tile_tokens,
        "cache_frozen": False,
        "iters": 2,
    }
    rows = dry_runs.rows_of(ROWS, TOKENS)
    iterations, events = dry_runs.run_mlxtune(scratch, settings, train_data=rows)
    [plan] = of_kind(events, "plan")
    return iterations[-1].seconds, plan.tile_tokens


def runs(scratch, model, fill_tokens, recompute):
    """Return the seconds of measuring, the measured tile, its seconds, and each fixed tile's."""

    def timed(*arguments):
        began = twin.clock()
        found = measure(*arguments)
        measuring.append(twin.clock() - began)
        return found

    measuring = []
    measure, profiler.measure = profiler.measure, timed
    dry_runs.choose_mac(fill_tokens=fill_tokens)
    folder = dry_runs.save_model(scratch, model)
    seconds, tile = run(scratch, folder, recompute, tile_tokens=None)
    fixed = {each: run(scratch, folder, recompute, each)[0] for each in FIXED_TILES}
    return sum(measuring), tile, seconds, fixed


def main(_scratch, *models):
    for model in models or MODELS:
        for fill_tokens in FILL_TOKENS:
            for recompute in (False, True):
                how = "recomputing" if recompute else "keeping"
                name = f"{model}, filled by {fill_tokens:,}, {how}"
                measuring, tile, seconds, fixed = in_own_process(
                    runs, model, fill_tokens, recompute
                )
                times = ", ".join(f"{each}: {took:.2f}" for each, took in fixed.items())
                targets.note(f"{name}: {seconds:.2f} s with the measured {tile}. Fixed: {times}")
                slowdown = seconds / min(fixed.values())
                if recompute:  # Tiles then repeat arithmetic to save memory, on any GPU.
                    targets.figure(f"{name}: measured / best", slowdown)
                else:
                    targets.at_most(f"{name}: measured / best", slowdown, 1.05)
                targets.at_most(f"{name}: seconds of measuring", measuring, 10)
