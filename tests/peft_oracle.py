"""The same model and adapter in transformers and PEFT."""

import mlx.core as mx
import numpy as np
import peft
import torch
import transformers
from mlx.utils import tree_flatten

_LEAVES = {"lora_a": "lora_A", "lora_b": "lora_B", "m": "lora_magnitude_vector"}


class Peer:
    def __init__(self, folder, model, dora=False):
        """Loads the base from `folder`, and copies the adapters of `model`."""
        layers = {path: m for path, m in model.named_modules() if "lora_a" in m}
        sample = next(iter(layers.values()))
        rank = sample.lora_a.shape[1]
        settings = peft.LoraConfig(
            r=rank, lora_alpha=sample.scale * rank, target_modules=list(layers), use_dora=dora
        )
        base = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.model = peft.get_peft_model(base, settings)
        theirs = dict(self.model.named_parameters())
        self.parameters = {}
        for name, value in tree_flatten(model.parameters()):
            path, _, leaf = name.rpartition(".")
            if leaf not in _LEAVES:
                continue
            self.parameters[name] = theirs[
                f"base_model.model.{path}.{_LEAVES[leaf]}.default.weight"
            ]
            self.load({name: value})

    def load(self, tensors):
        for name, value in tensors.items():
            self.parameters[name].data = torch.tensor(np.array(value).T.copy())

    def step(self, tokens, weights):
        """The loss, and its gradients under our names. They also stay on the parameters."""
        self.model.zero_grad()
        tokens, weights = torch.tensor(tokens).long(), torch.tensor(weights)[:, 1:]
        logits = self.model(tokens[:, :-1]).logits.transpose(1, 2)
        losses = torch.nn.functional.cross_entropy(logits, tokens[:, 1:], reduction="none")
        loss = (losses * weights).sum() / weights.sum()
        loss.backward()
        return loss.item(), {k: mx.array(p.grad.numpy().T) for k, p in self.parameters.items()}
