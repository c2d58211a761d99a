"""mlx-vlm's own trainer, with the adapters that mlxtune trains by default."""

import contextlib
import io

import mlx.nn as nn
import mlx.optimizers as optim
from mlx_vlm.trainer.api import SFTTrainConfig, Trainer
from mlx_vlm.trainer.common.callbacks import TrainingCallback
from mlx_vlm.trainer.peft.utils import get_peft_model

RANK, SCALE = 8, 20


def train(scratch, model, processor, rows, on_step, blocks=16, **settings):
    """`on_step` is called after each iteration. Only the answers are trained."""
    inside = {id(module) for block in model.layers[-blocks:] for module in block.modules()}
    layers = [(path, m) for path, m in model.named_modules() if id(m) in inside]
    keys = [path for path, m in layers if isinstance(m, nn.Linear | nn.QuantizedLinear)]
    get_peft_model(model, keys, RANK, RANK * SCALE, dropout=0, verbose=False)
    callback = TrainingCallback()
    callback.on_train_loss_report = on_step
    settings |= {"steps_per_report": 1, "train_on_completions": True}
    arguments = SFTTrainConfig(adapter_file=str(scratch / "theirs.safetensors"), **settings)
    parts = {"processing_class": processor, "optimizer": optim.Adam(1e-5), "train_dataset": rows}
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        Trainer(model, arguments, training_callback=callback, **parts).train()
