"""The longest context that the planner predicts for each Mac. Writes docs/offloading.md's table.

python -m benchmarks.contexts
"""

import json
import tempfile
from pathlib import Path
from unittest import mock

from benchmarks.pages import write_table
from mlxtune.config import load_config
from mlxtune.run.preview import preview

# Hidden size, feed-forward size, blocks, heads, vocabulary, and whether the embedding is tied.
MODELS = {
    "1B": (2048, 8192, 16, 32, 128256, True),
    "8B": (4096, 14336, 32, 32, 128256, False),
    "32B": (5120, 27648, 64, 40, 152064, False),
    "70B": (8192, 28672, 80, 64, 128256, False),
}
MACS = (8, 16, 32, 64)
CONTEXT = 131072


def describe(folder, hidden, inner, blocks, heads, vocabulary, tied):
    config = {"model_type": "llama", "hidden_size": hidden, "intermediate_size": inner}
    config |= {"num_hidden_layers": blocks, "num_attention_heads": heads, "num_key_value_heads": 8}
    config |= {"vocab_size": vocabulary, "tie_word_embeddings": tied, "rms_norm_eps": 1e-5}
    config |= {"max_position_embeddings": CONTEXT, "quantization": {"group_size": 64, "bits": 4}}
    (folder / "config.json").write_text(json.dumps(config))


def longest(folder, gibibytes, offload):
    config = {"model": str(folder), "batch_size": 1, "num_layers": -1, "cpu_float32": False}
    config |= {"memory_budget": gibibytes * 2**30 * 2 // 3, "offload": offload}
    found = preview(load_config(config)).max_seq_length or 0
    return f"{found // 1024}k" if found >= 1024 else "none"


if __name__ == "__main__":
    rows = []
    with (
        tempfile.TemporaryDirectory() as scratch,
        mock.patch("mlxtune.device.on_cpu", lambda: False),
    ):
        for name, shape in MODELS.items():
            describe(Path(scratch), *shape)
            for offload in ("none", "activations", "all"):
                rows.append(
                    (name, f"`{offload}`", *(longest(scratch, mac, offload) for mac in MACS))
                )
    write_table("offloading.md", ("Model", "`offload`", *(f"{mac} GB" for mac in MACS)), rows)
