"""The memory of a preference step, and what the shipped config achieves.

python -m benchmarks.preference [memory] [accuracy]
"""

import json
import sys
import tempfile
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import yaml
from mlx_lm.tuner import trainer
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxtune
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.models import save_narrow_llama, save_smol
from examples.preference.generate import FOLDER
from mlxtune.commands.bench.linear_attention import linear_attention
from mlxtune.device import backend
from tests import tiny
from tests.oracle import peak

TOKENS = 2048  # In a row: its prompt and both answers.
PROMPTS = (1024, 512, 32)
LORA = {"rank": 1, "scale": 20.0, "dropout": 0.0}


def our_peak(scratch, model, objective, row):
    """Above what is live between steps, in a real run. The first step also scores the reference."""
    steps = []
    config = {"model": model, "adapter_path": str(scratch), "objective": objective, "iters": 1}
    config |= {"batch_size": 1, "num_layers": -1, "lora_parameters": LORA, "val_batches": 0}
    config |= {"grad_checkpoint": True, "tile_tokens": 256}
    mlxtune.train(config, [steps.append], train_data=[row], quiet=True)
    [step] = [event for event in steps if event.event == "step"]
    return step.peak_bytes - step.active_bytes


def log_probs(model, tokens, start):
    losses = nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])
    return -losses[:, start - 1 :].sum(axis=1), losses


def plain_peak(_, folder, objective, prompt):
    """mlx-lm's layers and checkpointing. The reference's figures are given to it for free."""
    model = mlx_lm.load(folder)[0]
    model.freeze()
    linear_to_lora_layers(model, -1, LORA)
    trainer.grad_checkpoint(model.layers[0])
    if backend.on_cpu():
        mx.fast.scaled_dot_product_attention = linear_attention
    tokens = mx.random.randint(0, 8000, (2, (TOKENS + prompt) // 2))
    mx.eval(model.parameters(), tokens)

    def loss():
        sums, losses = log_probs(model, tokens, prompt)
        if objective == "dpo":
            return -nn.log_sigmoid(0.1 * (sums[0] - sums[1]))
        means = sums / ((TOKENS - prompt) // 2)
        odds = means - mx.log1p(-mx.exp(means))
        return losses[0].mean() - 0.1 * nn.log_sigmoid(odds[0] - odds[1])

    return peak(nn.value_and_grad(model, loss))


def memory(scratch):
    model = save_narrow_llama(scratch / "narrow")
    tiny.save_tokenizer(Path(model))
    sft = alone(our_peak, model, "sft", {"text": "a" * (TOKENS - 2)})
    targets.figure("sft: peak, MB", sft / 1e6)
    for prompt in PROMPTS:
        answer = (TOKENS - prompt) // 2 - 1
        row = {"prompt": "p" * (prompt - 1), "chosen": "c" * answer, "rejected": "r" * answer}
        for objective in ("dpo", "orpo"):
            name, ours = (
                f"{objective}, a prompt of {prompt}",
                alone(our_peak, model, objective, row),
            )
            targets.figure(f"{name}: peak, MB", ours / 1e6)
            targets.at_most(f"{name}: peak / sft's", ours / sft, 1.2)
            plain = alone(plain_peak, model, objective, prompt)
            targets.at_least(f"{name}: plain checkpointing / ours", plain / ours, 4)


def held_out_accuracy(folder, adapter_path):
    """The share of pairs whose chosen answer is the likelier, by mlx-lm alone."""
    model, tokenizer = mlx_lm.load(folder, adapter_path=adapter_path)
    pairs = [json.loads(line) for line in (FOLDER / "test.jsonl").read_text("utf-8").splitlines()]

    def score(pair, side):
        tokens = [*tokenizer.encode(pair["prompt"] + pair[side]), tokenizer.eos_token_id]
        return float(log_probs(model, mx.array([tokens]), len(tokenizer.encode(pair["prompt"])))[0])

    return sum(score(pair, "chosen") > score(pair, "rejected") for pair in pairs) / len(pairs)


def accuracy(scratch):
    model = save_smol(scratch / "model")
    config = yaml.safe_load(Path("configs/preference.yaml").read_bytes())
    before = held_out_accuracy(model, None)
    targets.figure("held-out accuracy, before", before)
    for objective in ("dpo", "orpo"):
        folder = str(scratch / objective)
        mlxtune.train(config | {"objective": objective, "adapter_path": folder})
        after = held_out_accuracy(model, folder)
        targets.at_least(f"held-out accuracy, after {objective}", after, before + 0.01)


if __name__ == "__main__":
    parts = {"memory": memory, "accuracy": accuracy}
    for part in sys.argv[1:] or parts:
        with tempfile.TemporaryDirectory() as scratch:
            parts[part](Path(scratch))
    targets.finish()
