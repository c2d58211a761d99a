"""What a smaller `memory_budget` costs in time, and the longest context that each budget holds."""

from benchmarks.metal import dry_runs
from benchmarks.support import targets
from benchmarks.support.runs import describe_plan
from benchmarks.support.tables import write_table
from mlxtune.config import load_config
from mlxtune.session.preview import preview
from tests.runs import of_kind
from twin import models

BUDGETS = ["16GB", "14GB", "12GB", "10GB", "8GB", "7GB", "6GB"]
MODELS = ["Llama 3.2 1B", "Llama 3 8B", "Qwen3-32B", "Llama 3 70B"]
MAC_GIBIBYTES = [8, 16, 32, 64]


def shrinking(scratch):
    dry_runs.choose_mac()
    config = {
        "model": dry_runs.save_model(scratch),
        "batch_size": 1,
        "max_seq_length": 4097,
        "cache_frozen": False,
    }
    rows = dry_runs.rows_of(1, 4096)
    for budget in BUDGETS:
        settings = config | {"memory_budget": budget}
        iterations, events = dry_runs.run_mlxtune(scratch, settings, train_data=rows)
        [plan] = of_kind(events, "plan")
        targets.figure(f"{budget}: {describe_plan(plan)}; seconds", iterations[-1].seconds)


def longest_context(folder, gibibytes, offload):
    """Return a cell of the table: the planner's estimate for two thirds of a Mac's memory."""
    config = {
        "model": folder,
        "batch_size": 1,
        "num_layers": -1,
        "memory_budget": gibibytes * 2**30 * 2 // 3,
        "offload": offload,
    }
    tokens = preview(load_config(config)).max_seq_length or 0
    return f"{tokens // 1024}k" if tokens >= 1024 else "none"


def contexts(scratch):
    table = []
    for name in MODELS:
        folder = models.save(scratch / name, models.CONFIGS[name], weights=False)
        for offload in ("none", "activations", "all"):
            cells = [longest_context(folder, gibibytes, offload) for gibibytes in MAC_GIBIBYTES]
            table.append([name, f"`{offload}`", *cells])
    macs = [f"{gibibytes} GB" for gibibytes in MAC_GIBIBYTES]
    write_table("metal contexts", ["Model", "`offload`", *macs], table)
