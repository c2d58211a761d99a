"""Three steps of SGD on SmolLM2-135M, here and in transformers with PEFT."""

import mlx.optimizers as optim
import torch

import mlxtune
from benchmarks.support import targets
from benchmarks.support.datasets import read_jsonl
from benchmarks.support.models import SMOL
from examples.function_calling.generate import FOLDER
from mlxtune.config import LoraParameters
from mlxtune.model.attach import attach
from mlxtune.model.cpu import fast_on_cpu
from mlxtune.model.files import ModelFiles
from mlxtune.model.weights import load_model
from tests.oracle import error, padded
from tests.peft_oracle import Peer

RATE = 1e-3


def main(_scratch):
    files = ModelFiles.find(SMOL)
    model = fast_on_cpu(load_model(files.fetch_weights()))
    attach(model, "lora", 16, LoraParameters())
    peer = Peer(SMOL, model)
    value_and_grad = mlxtune.value_and_grad(model, tile_tokens=32)
    our_optimizer = optim.SGD(RATE)
    their_optimizer = torch.optim.SGD(peer.parameters.values(), RATE)
    records = [{"text": str(row["messages"])} for row in read_jsonl(FOLDER / "test.jsonl")]

    for done in range(3):
        tokens, weights = padded(files.tokenizer(), records[2 * done : 2 * done + 2])
        loss, grads = value_and_grad(tokens, weights)
        their_loss, their_grads = peer.step(tokens, weights)
        targets.at_most(f"step {done + 1}: loss error", abs(float(loss) / their_loss - 1), 1e-4)
        targets.at_most(f"step {done + 1}: gradient error", error(grads, their_grads), 1e-4)
        our_optimizer.update(model, grads)
        their_optimizer.step()
