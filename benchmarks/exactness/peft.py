"""Three steps of SGD on SmolLM2-135M, here and in transformers with PEFT.

python -m benchmarks.peft_match
"""

import json

import mlx.optimizers as optim
import torch

import mlxtune
from benchmarks import targets
from benchmarks.models import SMOL
from examples.function_calling.generate import FOLDER
from mlxtune.config import LoraParameters
from mlxtune.model.attach import attach
from mlxtune.model.cpu import fast_on_cpu
from mlxtune.model.files import ModelFiles
from mlxtune.model.weights import load_model
from tests.oracle import error, padded
from tests.peft_oracle import Peer

RATE = 1e-3

files = ModelFiles.find(SMOL)
model = fast_on_cpu(load_model(files.fetch_weights()))
attach(model, "lora", 16, LoraParameters())
peer = Peer(SMOL, model)
step = mlxtune.value_and_grad(model, tile_tokens=32)
ours, theirs = optim.SGD(RATE), torch.optim.SGD(peer.parameters.values(), RATE)
lines = (FOLDER / "test.jsonl").read_text("utf-8").splitlines()
records = [{"text": str(json.loads(line)["messages"])} for line in lines]

for number in range(3):
    batch = padded(files.tokenizer(), records[2 * number : 2 * number + 2])
    (loss, grads), (their_loss, their_grads) = step(*batch), peer.step(*batch)
    targets.at_most(f"step {number + 1}: loss error", abs(float(loss) / their_loss - 1), 1e-4)
    targets.at_most(f"step {number + 1}: gradient error", error(grads, their_grads), 1e-4)
    ours.update(model, grads)
    theirs.step()
targets.finish()
