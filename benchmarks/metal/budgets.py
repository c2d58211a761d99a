"""The longest context that the planner predicts for each Mac. Writes docs/offloading.md's table.

python -m benchmarks.contexts
"""

from benchmarks import dry_runs  # noqa: F401  # isort: skip

import tempfile
from pathlib import Path

from benchmarks.pages import write_table
from mlxtune.config import load_config
from mlxtune.session.preview import preview
from twin import models

MODELS = ["Llama 3.2 1B", "Llama 3 8B", "Qwen3-32B", "Llama 3 70B"]
MACS = (8, 16, 32, 64)


def longest(folder, gibibytes, offload):
    config = {"model": folder, "batch_size": 1, "num_layers": -1}
    config |= {"memory_budget": gibibytes * 2**30 * 2 // 3, "offload": offload}
    found = preview(load_config(config)).max_seq_length or 0
    return f"{found // 1024}k" if found >= 1024 else "none"


if __name__ == "__main__":
    rows = []
    with tempfile.TemporaryDirectory() as scratch:
        for name in MODELS:
            folder = models.save(Path(scratch, name), models.CONFIGS[name], weights=False)
            for offload in ("none", "activations", "all"):
                rows.append(
                    (name, f"`{offload}`", *(longest(folder, mac, offload) for mac in MACS))
                )
    write_table("offloading.md", ("Model", "`offload`", *(f"{mac} GB" for mac in MACS)), rows)
