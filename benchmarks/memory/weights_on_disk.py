"""Training with the frozen weights on disk: how little memory it takes, and what it costs."""

from collections import Counter
from pathlib import Path

from benchmarks.support import targets
from benchmarks.support.models import SMOL, save_llama_8b
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import lora_updates, train_for_events
from mlxtune.device import system
from tests.oracle import error
from tests.runs import of_kind


def train(scratch, settings, rows):
    """Return the steps of a run, and the process's peak."""
    config = {"adapter_path": str(scratch), "num_layers": -1, "batch_size": 1} | settings
    events = train_for_events(config, train_data=rows)
    return of_kind(events, "step"), system.highest_process_bytes()


def save_model(_scratch, folder):
    return save_llama_8b(folder)


def llama_8b(scratch):
    # On Linux a process inherits its parent's peak, so this one must not hold the weights.
    model = in_own_process(save_model, scratch / "model")
    disk_bytes = sum(file.stat().st_size for file in Path(model).glob("*.safetensors"))
    config = {"model": model, "iters": 1, "memory_budget": "2GB", "train_on": "assistant"}
    rows = [{"prompt": "p" * 219, "completion": "c" * 15}]
    [step], process_bytes = in_own_process(train, config, rows)
    targets.figure("8B: on disk, GB", disk_bytes / 1e9)
    targets.figure(f"8B: seconds for {step.seq_len} tokens, {step.tokens} trained", step.seconds)
    targets.figure("8B: MLX's peak, GB", step.peak_bytes / 1e9)
    targets.figure("8B: the gradient's norm", step.grad_norm)
    targets.at_most("8B: the process's peak, GB", process_bytes / 1e9, 2)


def streaming(scratch):
    """Compare one update of 4 x 512 tokens. With a rate of 1, SGD stores the gradient."""
    rows = [{"text": f" {word}" * 511} for word in "abcd"]
    seconds = Counter()
    for offload in ("none", "all", "all", "none"):  # A drift in the machine's speed cancels out.
        config = {
            "model": SMOL,
            "adapter_path": str(scratch / offload),
            "offload": offload,
            "iters": 4,
            "grad_accumulation_steps": 4,
            "grad_checkpoint": True,
            "optimizer": "sgd",
            "learning_rate": 1,
        }
        steps, process_bytes = in_own_process(train, config, rows)
        seconds[offload] += sum(step.seconds for step in steps)
        targets.figure(f"Smol, offload {offload}: the process's peak, MB", process_bytes / 1e6)
    difference = error(lora_updates(scratch / "all"), lora_updates(scratch / "none"))
    targets.at_most("Smol: gradient error, streamed", difference, 1e-4)
    targets.at_most("Smol: time, streamed / resident", seconds["all"] / seconds["none"], 1.15)
