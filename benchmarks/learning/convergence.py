"""Train SmolLM2-135M on WikiSQL with both trainers, and score both adapters alike."""

import statistics

import mlx.core as mx
import mlx.nn as nn
import mlx_lm
import yaml
from mlx_lm import lora

import mlxtune
from benchmarks.support import targets
from benchmarks.support.datasets import public_data, wikisql_rows
from benchmarks.support.mlx_lm_peer import lora_arguments, mean_loss, silenced
from benchmarks.support.models import SMOL, save_smol, weights_folder
from benchmarks.support.processes import in_own_process, mlx_lm_command
from benchmarks.support.runs import train_for_events
from mlxtune.device import backend
from tests.runs import of_kind

SETTINGS = {"batch_size": 4, "num_layers": 16, "learning_rate": 1e-4, "iters": 30, "train": True}
SEEDS = (0, 1, 2)


def config_for(model):
    return SETTINGS | {"model": str(model), "data": str(public_data("wikisql"))}


def score(folder, adapter_path, rows):
    model, tokenizer = mlx_lm.load(str(folder), adapter_path=adapter_path)
    return mean_loss(model, tokenizer, [row["text"] for row in rows])


def compare(scratch, train, config, scorer, seeds):
    """Call `train(scratch, trainer, config)` for both trainers and each seed, and score them."""
    valid = wikisql_rows("valid")
    losses = {"mlxtune": [], "mlx-lm": []}
    for seed in seeds:
        for trainer in losses:
            folder = str(scratch / f"{trainer}-{seed}")
            settings = {"seed": int(seed), "val_batches": 1, "adapter_path": folder}
            in_own_process(train, trainer, config | settings)
            loss = score(scorer, folder, valid)
            losses[trainer].append(loss)
            targets.figure(f"seed {seed}: validation loss, {trainer}", loss)
    ratio = statistics.mean(losses["mlxtune"]) / statistics.mean(losses["mlx-lm"])
    targets.at_most("mean loss, ours / mlx-lm", ratio, 1)


def train_as_users_do(scratch, trainer, config):
    if trainer == "mlxtune":
        mlxtune.train(config, quiet=True)
    else:
        (scratch / "run.yaml").write_text(yaml.safe_dump(config))
        mlx_lm_command("lora", "-c", scratch / "run.yaml")


def use_ours_in_mlx_lm(scratch, model, adapter, rows):
    options = ["--model", model, "--adapter-path", adapter]
    prompt = rows[0]["text"].rpartition("A:")[0] + "A:"
    print(mlx_lm_command("generate", *options, "--prompt", prompt, "--max-tokens", 30))
    mlx_lm_command("fuse", *options, "--save-path", scratch / "fused")
    change = score(scratch / "fused", None, rows) / score(model, adapter, rows) - 1
    targets.at_most("our adapter, fused by mlx-lm: change of loss", abs(change), 1e-3)


def resume_theirs(scratch, model, adapter, rows):
    config = config_for(model) | {
        "adapter_path": str(scratch / "resumed"),
        "resume_adapter_file": str(adapter / "adapters.safetensors"),
        "iters": 1,
    }
    before_training = of_kind(train_for_events(config, valid_data=rows), "validation")[0]
    change = before_training.loss / score(model, adapter, rows) - 1
    targets.at_most("mlx-lm's adapter, resumed by us: change of loss", abs(change), 1e-3)


def main(scratch, *seeds):
    """Compare the trainers, and then give each the other's adapter."""
    seeds = seeds or SEEDS
    model = save_smol(scratch / "model")
    valid = wikisql_rows("valid")
    targets.figure("validation loss, untrained", score(model, None, valid))
    compare(scratch, train_as_users_do, config_for(model), model, seeds)
    use_ours_in_mlx_lm(scratch, model, scratch / f"mlxtune-{seeds[0]}", valid[:4])
    resume_theirs(scratch, model, scratch / f"mlx-lm-{seeds[0]}", valid[:4])


def through_blas(layer, x):
    """Multiply in bfloat16 as MLX's kernels do: sum in float32, and round once."""
    assert x.dtype == layer.weight.dtype == mx.bfloat16
    return (x.astype(mx.float32) @ layer.weight.astype(mx.float32).T).astype(x.dtype)


def share_rounded_otherwise():
    layer = nn.Linear(576, 1536, bias=False)
    layer.set_dtype(mx.bfloat16)
    x = mx.random.normal((64, 576), mx.bfloat16)
    return float((through_blas(layer, x) != layer(x)).mean())


def train_in_bfloat16(_scratch, trainer, config):
    if backend.on_cpu():
        nn.Linear.__call__ = through_blas
        nn.Embedding.as_linear = through_blas
    if trainer == "mlxtune":
        mlxtune.train(config | {"cpu_float32": False}, quiet=True)
    else:
        with silenced():
            lora.run(lora_arguments(config))


def bfloat16(scratch, *seeds):
    """Compare the trainers with every array and operation in bfloat16, as on a Mac.

    The CPU's own bfloat16 product is 40 times slower than its BLAS, so for both trainers the
    frozen layers' products go through the BLAS. The adapters' products are MLX's own.
    """
    scorer = save_smol(scratch / "scorer")
    targets.figure("share of products that the BLAS rounds otherwise", share_rounded_otherwise())
    compare(scratch, train_in_bfloat16, config_for(weights_folder(SMOL)), scorer, seeds or SEEDS)
