"""The same step in one of TRL's trainers."""

import shutil
from pathlib import Path

import datasets
import mlx.core as mx
import torch
import transformers
from mlx_lm import load

from tests import tiny
from tests.peft_oracle import Peer
from tests.runs import of_kind, weights


class SecondStep:
    """Our second step from a trained adapter, so that the policy, reference and base all differ.

    With plain SGD, the change of the weights is the gradient times the `rate`. A small gradient
    needs a large rate, or it is lost in the rounding of the weights.
    """

    def __init__(self, train, config, scratch, rows, first_rate, **settings):
        rate = settings.pop("rate", 1)
        self.folder, self.scratch, self.rows = config["model"], scratch, rows
        self.start, self.first = scratch / "start", scratch / "first"
        plain = {"objective": "sft", "train_data": tiny.texts(4), "val_batches": 0}
        train(adapter_path=str(self.start), **plain)
        settings |= {"optimizer": "sgd", "resume_adapter_file": str(self.start), "val_batches": 0}
        settings |= {"train_data": rows, "batch_size": len(rows)}
        train(iters=1, learning_rate=first_rate, **settings)
        shutil.copytree(config["adapter_path"], self.first)
        [self.event] = of_kind(train(iters=2, learning_rate=rate, resume=True, **settings), "step")
        before, after = weights(self.first), weights(config["adapter_path"])
        self.grads = {name: (before[name] - after[name]) / rate for name in before}

    def peer(self, adapter: Path):
        return Peer(self.folder, load(self.folder, adapter_path=adapter)[0])

    def reference(self):
        return self.peer(self.start).model.merge_and_unload()

    def settings(self, **changes):
        """For TRL's config."""
        settings = {"output_dir": self.scratch, "use_cpu": True, "bf16": False, "report_to": []}
        settings |= {"per_device_train_batch_size": len(self.rows), "gradient_checkpointing": False}
        return settings | changes

    def arguments(self, rows=None):
        """For TRL's trainer."""
        tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, pad_token="<unk>")
        data = datasets.Dataset.from_list(rows or self.rows)
        return {"processing_class": tokenizer, "train_dataset": data}


def gradients(peer, loss):
    """Under our names."""
    loss.backward()
    return {name: mx.array(p.grad.numpy().T) for name, p in peer.parameters.items()}


def first_batch(trainer):
    trainer.model.train()
    return next(iter(trainer.get_train_dataloader()))


def grpo_inputs_and_loss(trainer, peer, ours, is_reused):
    """Have TRL's GRPOTrainer score its first batch, and take the loss of our second step."""
    trainer.current_gradient_accumulation_steps = 1
    # Completions that are reused were sampled before the first step.
    peer.load(weights(ours.start if is_reused else ours.first))
    with torch.no_grad():
        inputs = trainer._generate_and_score_completions(first_batch(trainer))
    peer.load(weights(ours.first))
    loss = trainer.compute_loss(peer.model.train(), inputs)
    return inputs, loss
