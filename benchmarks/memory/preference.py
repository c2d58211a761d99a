"""The memory of a step of DPO or ORPO, against `sft` and against plain autodiff."""

from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
from mlx_lm.tuner import trainer

from benchmarks.support import targets
from benchmarks.support.mlx_lm_peer import load_with_adapters, token_losses
from benchmarks.support.models import save_narrow_llama
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import train_for_events
from mlxtune.commands.bench.linear_attention import linear_attention
from mlxtune.device import backend
from tests import tiny
from tests.oracle import peak
from tests.runs import of_kind

ROW_TOKENS = 2048  # The prompt and both answers.
PROMPT_TOKENS = (1024, 512, 32)
LORA = {"rank": 1, "scale": 20.0, "dropout": 0.0}


def our_peak(scratch, model, objective, row):
    """Return a step's peak above what is live between steps. It also scores the reference."""
    config = {
        "model": model,
        "adapter_path": str(scratch),
        "objective": objective,
        "chat_template": "none",  # A template would make the row longer than the peer's.
        "iters": 1,
        "batch_size": 1,
        "val_batches": 0,
        "num_layers": -1,
        "lora_parameters": LORA,
        "grad_checkpoint": True,
        "tile_tokens": 256,
    }
    [step] = of_kind(train_for_events(config, train_data=[row]), "step")
    return step.peak_bytes - step.active_bytes


def plain_peak(_scratch, folder, objective, prompt_tokens):
    """Return the peak with mlx-lm's layers and checkpointing, and with no reference to score."""
    model, _ = load_with_adapters(folder, -1, LORA)
    trainer.grad_checkpoint(model.layers[0])
    if backend.on_cpu():
        mx.fast.scaled_dot_product_attention = linear_attention
    answer_tokens = (ROW_TOKENS - prompt_tokens) // 2
    tokens = mx.random.randint(0, 8000, (2, prompt_tokens + answer_tokens))
    mx.eval(model.parameters(), tokens)

    def loss():
        losses = token_losses(model, tokens)
        logprobs = -losses[:, prompt_tokens - 1 :].sum(axis=1)
        if objective == "dpo":
            return -nn.log_sigmoid(0.1 * (logprobs[0] - logprobs[1]))
        means = logprobs / answer_tokens
        log_odds = means - mx.log1p(-mx.exp(means))
        return losses[0].mean() - 0.1 * nn.log_sigmoid(log_odds[0] - log_odds[1])

    return peak(nn.value_and_grad(model, loss))


def main(scratch):
    model = save_narrow_llama(scratch / "model")
    tiny.save_tokenizer(Path(model))
    sft = in_own_process(our_peak, model, "sft", {"text": "a" * (ROW_TOKENS - 2)})
    targets.figure("sft: peak, MB", sft / 1e6)
    for prompt_tokens in PROMPT_TOKENS:
        answer_letters = (ROW_TOKENS - prompt_tokens) // 2 - 1
        row = {
            "prompt": "p" * (prompt_tokens - 1),
            "chosen": "c" * answer_letters,
            "rejected": "r" * answer_letters,
        }
        for objective in ("dpo", "orpo"):
            ours = in_own_process(our_peak, model, objective, row)
            plain = in_own_process(plain_peak, model, objective, prompt_tokens)
            name = f"{objective}, a prompt of {prompt_tokens}"
            targets.figure(f"{name}: peak, MB", ours / 1e6)
            targets.at_most(f"{name}: peak / sft's", ours / sft, 1.2)
            targets.at_least(f"{name}: plain checkpointing / ours", plain / ours, 4)
