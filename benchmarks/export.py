"""How much of an adapter's gain a 4-bit model keeps when it is merged, by us and by mlx-lm.

python -m benchmarks.merge
"""

import json
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx_lm.utils import dequantize_model

import mlxtune
from benchmarks import targets
from benchmarks.commands import run
from benchmarks.convergence import run_mlx_lm
from benchmarks.models import SMOL
from benchmarks.public_data import public
from mlxtune.model.files import ModelFiles

RATES = {"small update": 1e-5, "large update": 2e-4}


def texts():
    """WikiSQL's validation rows, and prose that has nothing to do with them."""
    lines = (public("wikisql") / "valid.jsonl").read_text("utf-8").splitlines()
    chats = json.loads(public("glaive-toolcall.json").read_bytes())
    said = (
        turn["value"] for chat in chats for turn in chat["conversations"] if turn["from"] == "gpt"
    )
    return [json.loads(line)["text"] for line in lines], [t[:600] for t in said if len(t) > 600][
        :30
    ]


def losses(folder, adapter_path=None):
    """With mlx-lm alone. It loads the model as it is stored, and computes in float32."""
    model, tokenizer = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    model = dequantize_model(model)
    if adapter_path:
        mlx_lm.utils.load_adapters(model, str(adapter_path))
    for group in texts():
        rows = [mx.array([*tokenizer.encode(text), tokenizer.eos_token_id]) for text in group]
        sums = (nn.losses.cross_entropy(model(row[None, :-1])[0], row[1:]).sum() for row in rows)
        yield sum(map(float, sums)) / sum(len(row) - 1 for row in rows)


def main(scratch):
    model = scratch / "model"
    mlx_lm.convert(str(ModelFiles.find(SMOL).fetch_weights()), str(model), quantize=True)
    base, unrelated = losses(model)
    print(f"       the base model: loss {base:.3f}, on unrelated text {unrelated:.3f}")
    for name, rate in RATES.items():
        adapter, ours, theirs = (scratch / f"{name} {kind}" for kind in ("run", "ours", "theirs"))
        config = {"model": str(model), "data": str(public("wikisql")), "val_batches": 0}
        config |= {"adapter_path": str(adapter), "iters": 60, "learning_rate": rate}
        mlxtune.train(config | {"cache_frozen": True}, quiet=True)
        run("export", adapter, "--format", "merged", "--quantize", "--output", ours)
        run_mlx_lm("fuse", "--model", model, "--adapter-path", adapter, "--save-path", theirs)
        kinds = {"adapter": (model, adapter), "ours": (ours,), "mlx_lm.fuse": (theirs,)}
        found = {kind: [*losses(*places)] for kind, places in kinds.items()}
        for kind, (loss, unrelated) in found.items():
            print(f"       {name}, {kind}: loss {loss:.3f}, on unrelated text {unrelated:.3f}")
        kept = {kind: (base - own[0]) / (base - found["adapter"][0]) for kind, own in found.items()}
        targets.figure(f"{name}: share of the gain that mlx_lm.fuse keeps", kept["mlx_lm.fuse"])
        targets.at_least(f"{name}: share of the gain that we keep", kept["ours"], 0.95)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
    targets.finish()
