"""Set up mlx-lm's trainer, and score models with mlx-lm alone."""

import contextlib
import io
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
from mlx_lm import lora
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.utils import linear_to_lora_layers


class Reports(TrainingCallback):
    """Keeps what a trainer reports of its training."""

    def __init__(self):
        self.all = []

    def on_train_loss_report(self, train_info):
        self.all.append(train_info)


@contextlib.contextmanager
def silenced():
    """Hide what a peer prints."""
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        yield


def load_with_adapters(folder, num_layers, lora_parameters):
    """Return a frozen model with new adapters of mlx-lm's own, and its tokenizer."""
    model, tokenizer = mlx_lm.load(folder)
    model.freeze()
    linear_to_lora_layers(model, num_layers, lora_parameters)
    return model, tokenizer


def lora_arguments(config):
    """Return what `mlx_lm.lora` would parse from a config file with these settings."""
    return SimpleNamespace(**lora.CONFIG_DEFAULTS | config)


def token_losses(model, tokens):
    """Return the cross-entropy of each token but the first, for a batch of rows."""
    return nn.losses.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:])


def mean_loss(model, tokenizer, texts):
    """Return the loss per real token, one row at a time, with no code of either trainer."""
    total = count = 0
    for text in texts:
        tokens = mx.array([[*tokenizer.encode(text), tokenizer.eos_token_id]])
        total += float(token_losses(model, tokens).sum())
        count += tokens.size - 1
    return total / count
