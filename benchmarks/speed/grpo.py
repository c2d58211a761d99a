"""GRPO on SmolLM2-135M-Instruct: what rewards alone teach it, and its speed against mlx-lm-lora.

python -m benchmarks.rewards [learning] [speed]
"""

import contextlib
import io
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import mlx.optimizers as optim
import mlx_lm
from mlx_lm.tuner.callbacks import TrainingCallback
from mlx_lm.tuner.utils import linear_to_lora_layers

import mlxtune
from benchmarks import targets
from benchmarks.alone import alone
from benchmarks.commands import run
from benchmarks.models import SMOL, save_smol
from mlxtune.model.files import ModelFiles

GROUP, PROMPT_TOKENS, COMPLETION_TOKENS, ITERS = 8, 400, 32, 4
LORA = {"rank": 8, "dropout": 0.0, "scale": 10.0}
# mlx-lm-lora's defaults, so that both trainers do the same work.
LIKE_THE_PEER = {"num_layers": -1, "lora_parameters": LORA, "loss_type": "grpo", "beta": 0.1}
LIKE_THE_PEER |= {"temperature": 0.8, "top_p": 0.95, "top_k": 20, "batch_size": 1}


def learning(scratch):
    """The shipped example, judged by `eval` on its test set, with room for long answers."""
    started = time.perf_counter()
    run("lora", "-c", "configs/grpo.yaml", "--adapter-path", scratch / "run")
    minutes = (time.perf_counter() - started) / 60
    shown = run(
        "eval", scratch / "run", "--json", "--metric", "exact", "number", "--max-tokens", 64
    )
    base, tuned = (result["metrics"] for result in json.loads(shown)["results"])
    targets.at_most("exactly right, before", base["exact"], 0.3)
    targets.at_least("exactly right, after", tuned["exact"], 0.8)
    targets.figure("the last number is right, before", base["number"])
    targets.figure("the last number is right, after", tuned["number"])
    targets.at_most("minutes of training", minutes, 20)


def letters(completions, **_):
    """Hardly two completions get the same, so none is spared its backward pass."""
    return [sum(map(ord, text)) % 1009 / 1009 for text in completions]


def prompts(model):
    """Prose that breaks off in the middle, so that completions run to their full length."""
    tokenizer = ModelFiles.find(model).tokenizer()
    prose = Path("docs/memory.md").read_text("utf-8") + Path("docs/data.md").read_text("utf-8")
    tokens = tokenizer.encode(" ".join(word for word in prose.split() if word.isalpha()))
    pieces = (tokens[n * PROMPT_TOKENS :][:PROMPT_TOKENS] for n in range(ITERS))
    return [(piece, tokenizer.decode(piece)) for piece in pieces]


def ours(scratch, model):
    """Each iteration's seconds, and the mean length of its completions."""
    config = {"model": model, "adapter_path": str(scratch), "iters": ITERS, "val_batches": 0}
    config |= {"objective": "grpo", "max_completion_length": COMPLETION_TOKENS} | LIKE_THE_PEER
    rows = [{"prompt": text} for _, text in prompts(model)]
    history = mlxtune.train(config, train_data=rows, rewards=[letters], quiet=True).history
    steps = [event for event in history if event["event"] == "step"]
    return [(step["seconds"], step["metrics"]["completion_length"]) for step in steps]


def theirs(scratch, model, is_batched):
    from mlx_lm_lora.trainer import grpo_trainer

    def batched(real=grpo_trainer.generate_grpo, **arguments):
        return real(**arguments | {"batch_size": GROUP} if is_batched else arguments)

    (policy, tokenizer), (reference, _) = mlx_lm.load(model), mlx_lm.load(model)
    policy.freeze()
    linear_to_lora_layers(policy, len(policy.layers), LORA)
    rows = [(tokens, [0], text, "", None) for tokens, text in prompts(model)]
    arguments = grpo_trainer.GRPOTrainingArgs(
        batch_size=1,
        iters=ITERS,
        steps_per_report=1,
        adapter_file=scratch / "adapters.safetensors",
        group_size=GROUP,
        max_completion_length=COMPLETION_TOKENS,
    )
    callback, reports = TrainingCallback(), []
    callback.on_train_loss_report = reports.append
    with (
        mock.patch.object(grpo_trainer, "generate_grpo", batched),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        parts = policy, reference.freeze(), tokenizer, optim.Adam(1e-5), rows, None, [letters]
        grpo_trainer.train_grpo(*parts, arguments, training_callback=callback)
    return [(1 / r["iterations_per_second"], r["train_average_generated_tokens"]) for r in reports]


def speed(scratch):
    model = save_smol(scratch / "model", f"{SMOL}-Instruct")
    trainers = {"ours": (ours, model), "mlx-lm-lora": (theirs, model, False)}
    trainers["mlx-lm-lora, sampling in a batch"] = theirs, model, True
    seconds = {}
    for name, work in trainers.items():
        times, lengths = zip(*alone(*work)[1:], strict=True)  # The first one compiles kernels.
        seconds[name] = statistics.median(times)
        targets.figure(f"{name}: seconds an iteration", seconds[name])
        targets.figure(f"{name}: tokens in a completion", statistics.mean(lengths))
    own, default, batched = seconds.values()
    targets.at_least("speed, ours / mlx-lm-lora", default / own, 3)
    targets.figure("speed, ours / mlx-lm-lora with its sampling batched", batched / own)


if __name__ == "__main__":
    for name in sys.argv[1:] or ["learning", "speed"]:
        with tempfile.TemporaryDirectory() as folder:
            {"learning": learning, "speed": speed}[name](Path(folder))
    targets.finish()
