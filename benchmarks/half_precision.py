"""Whether training in bfloat16 converges as well as mlx-lm's, on SmolLM2-135M and WikiSQL.

python -m benchmarks.half_precision [SEED ...]

Every array and operation is bfloat16, as on a Mac. But the CPU's own bfloat16 product is 40 times
slower than its BLAS, so for both trainers the frozen layers' products go through the BLAS. Like
MLX's kernels, that sums in float32 and rounds once. The adapters' products are MLX's own.
"""

import contextlib
import io
import json
import statistics
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import mlx.core as mx
import mlx.nn as nn
import mlx_lm.lora

import mlxtune
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.convergence import SETTINGS, score
from benchmarks.models import SMOL, save_smol
from benchmarks.public_data import public
from mlxtune.device import backend
from mlxtune.model.files import ModelFiles


def through_blas(layer, x):
    assert x.dtype == layer.weight.dtype == mx.bfloat16
    return (x.astype(mx.float32) @ layer.weight.astype(mx.float32).T).astype(x.dtype)


def share_rounded_otherwise():
    layer, x = nn.Linear(576, 1536, bias=False), mx.random.normal((64, 576), mx.bfloat16)
    layer.set_dtype(mx.bfloat16)
    return float((through_blas(layer, x) != layer(x)).mean())


def train(_, trainer, config):
    if backend.on_cpu():
        nn.Linear.__call__ = nn.Embedding.as_linear = through_blas
    if trainer == "mlxtune":
        mlxtune.train(config | {"cpu_float32": False}, quiet=True)
    else:
        with contextlib.redirect_stdout(io.StringIO()):
            mlx_lm.lora.run(SimpleNamespace(**mlx_lm.lora.CONFIG_DEFAULTS | config))


def main(seeds, scratch):
    data, scorer = public("wikisql"), save_smol(scratch / "scorer")
    valid = [json.loads(line) for line in (data / "valid.jsonl").read_text("utf-8").splitlines()]
    config = SETTINGS | {"model": str(ModelFiles.find(SMOL).fetch_weights()), "data": str(data)}
    targets.figure("share of products that the BLAS rounds otherwise", share_rounded_otherwise())
    losses = {"mlxtune": [], "mlx-lm": []}
    for seed in seeds:
        for trainer, found in losses.items():
            folder = str(scratch / f"{trainer}-{seed}")
            own = {"seed": seed, "val_batches": 1, "adapter_path": folder}
            alone(train, trainer, config | own)
            found.append(score(scorer, folder, valid))
            targets.figure(f"seed {seed}: validation loss, {trainer}", found[-1])
    ours, theirs = map(statistics.mean, losses.values())
    targets.at_most("mean loss, ours / mlx-lm", ours / theirs, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main([int(seed) for seed in sys.argv[1:]] or [0, 1, 2], Path(scratch))
    targets.finish()
