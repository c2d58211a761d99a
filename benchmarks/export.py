"""How much of an adapter's gain a 4-bit model keeps when it is merged, by us and by others."""

import shutil
import subprocess
import sys

import gguf
import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import numpy as np
from mlx_lm.utils import dequantize_model, load_adapters

import mlxtune
from benchmarks.support import targets
from benchmarks.support.datasets import glaive_chats, public_data, wikisql_rows
from benchmarks.support.mlx_lm_peer import mean_loss
from benchmarks.support.models import SMOL, weights_folder
from benchmarks.support.processes import mlx_lm_command, mlxtune_command
from tests.programs import program

RATES = {"small update": 1e-5, "large update": 2e-4}
GGUF_ITERS = 30
GGUF_ROWS = 30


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


def four_bit_smol(scratch):
    model = scratch / "model"
    mlx_lm.convert(str(weights_folder(SMOL)), str(model), quantize=True)
    return model


def train(model, run, rate, iters, cache_frozen):
    config = {
        "model": str(model),
        "data": str(public_data("wikisql")),
        "adapter_path": str(run),
        "iters": iters,
        "learning_rate": rate,
        "val_batches": 0,
        "cache_frozen": cache_frozen,
    }
    mlxtune.train(config, quiet=True)


def merge(scratch):
    model = four_bit_smol(scratch)
    base_loss = score("the base model", model)
    for name, rate in RATES.items():
        run = scratch / f"{name} run"
        ours = scratch / f"{name} ours"
        theirs = scratch / f"{name} theirs"
        train(model, run, rate, iters=60, cache_frozen=True)
        mlxtune_command("export", run, "--format", "merged", "--quantize", "--output", ours)
        mlx_lm_command("fuse", "--model", model, "--adapter-path", run, "--save-path", theirs)

        gain = base_loss - score(f"{name}, adapter", model, run)
        our_gain = base_loss - score(f"{name}, ours", ours)
        their_gain = base_loss - score(f"{name}, mlx_lm.fuse", theirs)
        targets.figure(f"{name}: share of the gain that mlx_lm.fuse keeps", their_gain / gain)
        targets.at_least(f"{name}: share of the gain that we keep", our_gain / gain, 0.95)


def whole_gguf(scratch):
    model = four_bit_smol(scratch)
    for name, rate in RATES.items():
        run = scratch / f"{name} run"
        train(model, run, rate, iters=GGUF_ITERS, cache_frozen=False)
        compare_gguf_files(name, run, scratch / f"{name} files")


def compare_gguf_files(name, run, folder):
    """Score our 4-bit file, and the one that `llama-quantize` makes of the merged 16-bit model."""
    base, adapter, ours, unpacked, theirs = (
        folder / f"{stem}.gguf" for stem in ("base", "adapter", "ours", "unpacked", "theirs")
    )
    mlxtune.export(without_tuning(run, folder / "untuned"), format="gguf", output=base)
    mlxtune.export(run, format="gguf-adapter", output=adapter)
    mlxtune.export(run, format="gguf", output=ours)
    mlxtune.export(run, format="gguf", output=unpacked, q_bits=16)
    llama_cpp("llama-quantize", "--pure", unpacked, theirs, "Q4_1")

    base_loss = score_by_llama_cpp(f"{name}, the base model", base)
    gain = base_loss - score_by_llama_cpp(f"{name}, adapter", base, "--lora", adapter)
    our_gain = base_loss - score_by_llama_cpp(f"{name}, ours", ours)
    their_gain = base_loss - score_by_llama_cpp(f"{name}, llama-quantize", theirs)
    targets.figure(f"{name}: share of the gain that llama-quantize keeps", their_gain / gain)
    targets.at_least(f"{name}: share of the gain that we keep", our_gain / gain, 0.95)


def without_tuning(run, copy):
    """Copy a run with an adapter of zeros, whose export is the base model."""
    copy.mkdir(parents=True)
    shutil.copy(run / "adapter_config.json", copy)
    adapter = mx.load(str(run / "adapters.safetensors"))
    zeros = {name: mx.zeros_like(array) for name, array in adapter.items()}
    mx.save_safetensors(str(copy / "adapters.safetensors"), zeros)
    return copy


def score_by_llama_cpp(name, file, *flags):
    """Print and return the loss on WikiSQL's validation rows, from llama.cpp's logits."""
    results = file.with_suffix(".logits")
    losses = []
    for row in wikisql_rows("valid")[:GGUF_ROWS]:
        prompt = "--no-escape", "--prompt", row["text"], "--ctx-size", 512
        llama_cpp("llama-results", "--model", file, *flags, *prompt, "--output", results)
        found = {tensor.name: np.array(tensor.data) for tensor in gguf.GGUFReader(results).tensors}
        tokens = mx.array(found["tokens"])
        logits = mx.array(found["logits"]).reshape(len(tokens), -1)
        losses += nn.losses.cross_entropy(logits[:-1], tokens[1:]).tolist()
    targets.note(f"{name}: loss {np.mean(losses):.3f}, {file.stat().st_size / 1e6:.1f} MB")
    return np.mean(losses)


def llama_cpp(name, *arguments):
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(done.stderr)
