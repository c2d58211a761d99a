"""Run mlx-vlm's own trainer, with the adapters that mlxtune trains by default."""

import mlx.nn as nn
import mlx.optimizers as optim
from mlx_vlm.trainer.api import SFTTrainConfig, Trainer
from mlx_vlm.trainer.common.callbacks import TrainingCallback
from mlx_vlm.trainer.peft.utils import get_peft_model

from benchmarks.support.mlx_lm_peer import silenced

RANK = 8
SCALE = 20


def add_adapters(model, num_layers=16):
    """Adapt every linear layer in the top blocks of the language model."""
    in_blocks = {id(module) for block in model.layers[-num_layers:] for module in block.modules()}
    keys = [
        path
        for path, module in model.named_modules()
        if id(module) in in_blocks and isinstance(module, nn.Linear | nn.QuantizedLinear)
    ]
    get_peft_model(model, keys, RANK, RANK * SCALE, dropout=0, verbose=False)


def train(scratch, model, processor, rows, after_iteration, **settings):
    """Train on the answers of `rows`. `after_iteration` gets the trainer's report of each."""
    callback = TrainingCallback()
    callback.on_train_loss_report = after_iteration
    arguments = SFTTrainConfig(
        adapter_file=str(scratch / "theirs.safetensors"),
        steps_per_report=1,
        train_on_completions=True,
        **settings,
    )
    with silenced():
        trainer = Trainer(
            model,
            arguments,
            processing_class=processor,
            optimizer=optim.Adam(1e-5),
            train_dataset=rows,
            training_callback=callback,
        )
        trainer.train()
