"""An iteration of GRPO on SmolLM2-135M-Instruct, against mlx-lm-lora."""

import statistics
from pathlib import Path
from unittest import mock

import mlx.optimizers as optim
import mlx_lm

from benchmarks.support import targets
from benchmarks.support.mlx_lm_peer import Reports, load_with_adapters, silenced
from benchmarks.support.models import SMOL_INSTRUCT, save_smol
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import letters, train_for_events
from mlxtune.model.files import ModelFiles
from tests.runs import of_kind

GROUP_SIZE = 8
PROMPT_TOKENS = 400
COMPLETION_TOKENS = 32
ITERS = 4
LORA = {"rank": 8, "dropout": 0.0, "scale": 10.0}
# mlx-lm-lora's defaults, so that both trainers do the same work.
LIKE_THE_PEER = {
    "num_layers": -1,
    "lora_parameters": LORA,
    "loss_type": "grpo",
    "beta": 0.1,
    "temperature": 0.8,
    "top_p": 0.95,
    "top_k": 20,
    "batch_size": 1,
}


def prompts(model):
    """Yield the tokens and text of prose that breaks off, so that completions run to the limit."""
    tokenizer = ModelFiles.find(model).tokenizer()
    words = Path(__file__).with_name("prose.txt").read_text("utf-8").split()
    tokens = tokenizer.encode(" ".join(words))
    for start in range(0, ITERS * PROMPT_TOKENS, PROMPT_TOKENS):
        piece = tokens[start : start + PROMPT_TOKENS]
        yield piece, tokenizer.decode(piece)


def our_iterations(scratch, model):
    """Return each iteration's seconds, and the mean length of its completions."""
    config = LIKE_THE_PEER | {
        "model": model,
        "adapter_path": str(scratch),
        "objective": "grpo",
        "chat_template": "none",  # The peer gets the same tokens, with no template either.
        "max_completion_length": COMPLETION_TOKENS,
        "iters": ITERS,
        "val_batches": 0,
    }
    rows = [{"prompt": text} for _, text in prompts(model)]
    events = train_for_events(config, train_data=rows, rewards=[letters])
    return [(step.seconds, step.metrics["completion_length"]) for step in of_kind(events, "step")]


def their_iterations(scratch, model, is_batched):
    """Return the same for mlx-lm-lora. If `is_batched`, it samples a whole group at once."""
    from mlx_lm_lora.trainer import grpo_trainer  # Only the extra `benchmarks` installs it.

    generate = grpo_trainer.generate_grpo

    def generate_as_asked(**arguments):
        if is_batched:
            arguments["batch_size"] = GROUP_SIZE
        return generate(**arguments)

    policy, tokenizer = load_with_adapters(model, -1, LORA)
    reference, _ = mlx_lm.load(model)
    reference.freeze()
    rows = [(tokens, [0], text, "", None) for tokens, text in prompts(model)]
    arguments = grpo_trainer.GRPOTrainingArgs(
        batch_size=1,
        iters=ITERS,
        steps_per_report=1,
        adapter_file=scratch / "adapters.safetensors",
        group_size=GROUP_SIZE,
        max_completion_length=COMPLETION_TOKENS,
    )
    reports = Reports()
    with mock.patch.object(grpo_trainer, "generate_grpo", generate_as_asked), silenced():
        grpo_trainer.train_grpo(
            policy,
            reference,
            tokenizer,
            optim.Adam(1e-5),
            rows,
            None,  # No validation set.
            [letters],
            arguments,
            training_callback=reports,
        )
    return [
        (1 / report["iterations_per_second"], report["train_average_generated_tokens"])
        for report in reports.all
    ]


def report_seconds(trainer, iterations):
    """Print and return the median time, without the first iteration, which compiles kernels."""
    times, lengths = zip(*iterations[1:], strict=True)
    seconds = statistics.median(times)
    targets.figure(f"{trainer}: seconds an iteration", seconds)
    targets.figure(f"{trainer}: tokens in a completion", statistics.mean(lengths))
    return seconds


def main(scratch):
    model = save_smol(scratch / "model", SMOL_INSTRUCT)
    ours = report_seconds("ours", in_own_process(our_iterations, model))
    peer = report_seconds("mlx-lm-lora", in_own_process(their_iterations, model, False))
    batched = report_seconds("mlx-lm-lora, batched", in_own_process(their_iterations, model, True))
    targets.at_least("speed, ours / mlx-lm-lora", peer / ours, 3)
    targets.figure("speed, ours / mlx-lm-lora with its sampling batched", batched / ours)
