"""How much of an adapter's gain a 4-bit model keeps when it is merged, by us and by mlx-lm."""

import mlx.core as mx
import mlx_lm
from mlx_lm.utils import dequantize_model, load_adapters

import mlxtune
from benchmarks.support import targets
from benchmarks.support.datasets import glaive_chats, public_data, wikisql_rows
from benchmarks.support.mlx_lm_peer import mean_loss
from benchmarks.support.models import SMOL, weights_folder
from benchmarks.support.processes import mlx_lm_command, mlxtune_command

RATES = {"small update": 1e-5, "large update": 2e-4}


def unrelated_texts():
    """Return prose that has nothing to do with WikiSQL."""
    turns = [turn for chat in glaive_chats() for turn in chat["conversations"]]
    answers = [turn["value"] for turn in turns if turn["from"] == "gpt"]
    return [answer[:600] for answer in answers if len(answer) > 600][:30]


def score(name, folder, adapter_path=None):
    """Print a model's losses, and return that on WikiSQL's validation rows.

    mlx-lm alone loads the model as it is stored, and computes in float32.
    """
    model, tokenizer = mlx_lm.load(str(folder))
    model.set_dtype(mx.float32)
    model = dequantize_model(model)
    if adapter_path:
        load_adapters(model, str(adapter_path))
    loss = mean_loss(model, tokenizer, [row["text"] for row in wikisql_rows("valid")])
    unrelated = mean_loss(model, tokenizer, unrelated_texts())
    targets.note(f"{name}: loss {loss:.3f}, on unrelated text {unrelated:.3f}")
    return loss


def merge(scratch):
    model = scratch / "model"
    mlx_lm.convert(str(weights_folder(SMOL)), str(model), quantize=True)
    base_loss = score("the base model", model)
    for name, rate in RATES.items():
        run = scratch / f"{name} run"
        ours = scratch / f"{name} ours"
        theirs = scratch / f"{name} theirs"
        config = {
            "model": str(model),
            "data": str(public_data("wikisql")),
            "adapter_path": str(run),
            "iters": 60,
            "learning_rate": rate,
            "val_batches": 0,
            "cache_frozen": True,
        }
        mlxtune.train(config, quiet=True)
        mlxtune_command("export", run, "--format", "merged", "--quantize", "--output", ours)
        mlx_lm_command("fuse", "--model", model, "--adapter-path", run, "--save-path", theirs)

        gain = base_loss - score(f"{name}, adapter", model, run)
        our_gain = base_loss - score(f"{name}, ours", ours)
        their_gain = base_loss - score(f"{name}, mlx_lm.fuse", theirs)
        targets.figure(f"{name}: share of the gain that mlx_lm.fuse keeps", their_gain / gain)
        targets.at_least(f"{name}: share of the gain that we keep", our_gain / gain, 0.95)
