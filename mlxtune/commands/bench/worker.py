"""Measure one method, in a process of its own that ends itself rather than pass the budget."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten

from mlxtune.commands.bench import methods
from mlxtune.commands.bench.isolation import as_worker
from mlxtune.commands.bench.workload import Workload, randomize_adapters
from mlxtune.device import meter, system
from mlxtune.model.weights import materialize


def measure(method: str, work: Workload, scratch: Path) -> None:
    """Append a line for each length to `scratch / method`. Plain autodiff must run first."""
    model = work.base_model()
    make_step = methods.prepare(method, model, work)
    randomize_adapters(model)
    model.train()
    materialize(model)
    step = make_step()
    for seq_len in work.seq_lens:
        row = _measure_length(step, work, seq_len, scratch / f"{seq_len}.safetensors", method)
        with (scratch / method).open("a", encoding="utf-8") as results:
            print(json.dumps(row), file=results)


def _measure_length(
    step: methods.StepFunction, work: Workload, seq_len: int, reference: Path, method: str
) -> dict[str, Any]:
    """Run several steps of one length, and return their figures."""
    tokens = work.tokens(seq_len)
    weights = meter.active_bytes()
    peaks = []
    seconds = []
    floors = []  # What is live between steps.
    error = None
    for number in range(work.steps + 1):
        mx.clear_cache()
        mx.reset_peak_memory()
        started = time.perf_counter()
        loss, grads = step(tokens)
        mx.eval(loss, grads)
        seconds.append(time.perf_counter() - started)
        peaks.append(meter.read().peak_bytes - weights)
        if number == 0:
            error = _gradient_error(dict(tree_flatten(grads)), reference, method == "plain")
        last_loss = float(loss)
        del loss, grads
        floors.append(meter.active_bytes())
    return {
        "weights_bytes": weights,
        "peak_bytes": max(peaks),
        "process_peak_bytes": system.highest_process_bytes(),
        "seconds": statistics.median(seconds[1:] or seconds),  # The first step also compiles.
        "loss": last_loss,
        "gradient_error": error,
        "growth_bytes_per_step": (floors[-1] - floors[0]) / max(work.steps, 1),
    }


def _gradient_error(
    grads: dict[str, mx.array], reference: Path, is_reference: bool
) -> float | None:
    """Return the largest difference from plain autodiff, as a share of its largest entry.

    Plain autodiff itself `is_reference`, and writes its gradients to that file.
    """
    if is_reference:
        mx.save_safetensors(str(reference), grads)
    if is_reference or not reference.exists():
        return None
    expected: Any = mx.load(str(reference))
    difference = mx.stack([mx.abs(grads[name] - grad).max() for name, grad in expected.items()])
    magnitude = mx.stack([mx.abs(grad).max() for grad in expected.values()])
    return float(difference.max() / magnitude.max())


def _main(method: str, work: Workload, scratch: Path) -> None:
    with as_worker(work.budget_bytes):
        measure(method, work, scratch)


if __name__ == "__main__":
    _main(sys.argv[1], Workload(**json.loads(sys.argv[2])), Path(sys.argv[3]))
