"""An iteration's memory and time in 4 bits and bfloat16: ours, mlx-lm's, and the plan's."""

from dataclasses import dataclass
from typing import NamedTuple

import twin
from benchmarks.metal import dry_runs
from benchmarks.metal.dry_runs import LLAMA, rows_of
from benchmarks.support import targets
from benchmarks.support.processes import in_own_process
from benchmarks.support.tables import write_table
from mlxtune.config import load_config
from mlxtune.session.preview import preview
from tests import tiny
from twin import models


class Batch(NamedTuple):
    """A batch's shape."""

    rows: int
    tokens: int

    def __str__(self):
        return f"{self.rows} x {self.tokens:,}"

    def settings(self, recompute):
        """Return the settings that both trainers get."""
        return {
            "batch_size": self.rows,
            "max_seq_length": self.tokens + 1,
            "grad_checkpoint": recompute,
        }


class Setup(NamedTuple):
    """A model, its batches, and how many command buffers are in flight."""

    model: str
    batches: tuple[Batch, ...] = (Batch(4, 128), Batch(4, 512), Batch(4, 2048))
    in_flight: int = 10


@dataclass(frozen=True)
class OurStep:
    """A warm iteration, and the relative errors of what was predicted of it."""

    iteration: dry_runs.Iteration
    plan_error: float
    estimate_error: float
    time_error: float


SETUPS = {
    LLAMA: Setup(
        LLAMA, (Batch(4, 128), Batch(16, 128), Batch(4, 512), Batch(4, 2048), Batch(1, 4096))
    ),
    f"{LLAMA}, one buffer in flight": Setup(LLAMA, (Batch(4, 512),), in_flight=1),
    "Qwen3-0.6B": Setup(
        "Qwen3-0.6B", (Batch(4, 128), Batch(4, 512), Batch(8, 1024), Batch(1, 4096))
    ),
    "Qwen3-30B-A3B": Setup("Qwen3-30B-A3B"),
    "gpt-oss-20b": Setup("gpt-oss-20b"),
    "Gemma 3 4B": Setup("Gemma 3 4B"),
    "Qwen3.5-9B": Setup("Qwen3.5-9B"),
}
# By setup, batch and whether both trainers recompute: how many times less memory than mlx-lm's a
# step is to need, and the most that it may take of mlx-lm's time.
TARGETS = {
    (LLAMA, Batch(16, 128), False): (9, 1.02),
    (LLAMA, Batch(4, 512), False): (9, 1.02),
    (LLAMA, Batch(4, 2048), False): (9, 1.02),
    (LLAMA, Batch(4, 128), True): (3.5, 1.1),
    (LLAMA, Batch(4, 512), True): (5.5, 1.1),
    (LLAMA, Batch(1, 4096), True): (7, 1.1),
    ("Qwen3-0.6B", Batch(8, 1024), False): (8, None),
    ("Qwen3-30B-A3B", Batch(4, 2048), False): (7, None),
    ("Qwen3-30B-A3B", Batch(4, 512), True): (3, None),
    ("gpt-oss-20b", Batch(4, 2048), False): (7, None),
    ("gpt-oss-20b", Batch(4, 512), True): (3, None),
}
SLOWEST_DEFAULT = 1.05  # Of mlx-lm's time, for any step that does not recompute.
# mlx-lm unrolls a scan over tokens, into a graph of a million operations at 4,096 of them.
LONGEST_UNROLLED = 512


def our_steps(scratch, setup, recompute):
    """Return an `OurStep` for each batch."""
    dry_runs.choose_mac(in_flight=setup.in_flight)
    folder = dry_runs.save_model(scratch, setup.model)
    without_weights = models.save(scratch / "bare", models.CONFIGS[setup.model], weights=False)
    steps = []
    for batch in setup.batches:
        config = batch.settings(recompute) | {
            "model": folder,
            "data": tiny.write_jsonl(scratch / "train.jsonl", rows_of(batch.rows, batch.tokens)),
            "val_batches": 0,
            "cache_frozen": False,  # Both trainers are to run all blocks.
        }
        planned_bytes, planned_seconds = predict(config)
        iterations, events = dry_runs.run_mlxtune(scratch, config)
        # Without weights the tile cannot be measured, so the estimate is told the run's.
        tile_tokens = next(event.tile_tokens for event in events if event.event == "plan")
        bare = {"model": without_weights, "tile_tokens": tile_tokens}
        estimated_bytes, _ = predict(config | bare)
        warm = iterations[-1]
        step = OurStep(
            warm,
            plan_error=planned_bytes / warm.step_bytes - 1,
            estimate_error=estimated_bytes / warm.step_bytes - 1,
            time_error=planned_seconds / warm.seconds - 1,
        )
        steps.append(step)
    return steps


def predict(config):
    """Return a step's bytes and seconds by the plan. An estimate has no seconds."""
    with twin.modelled_time():
        forecast = preview(load_config(config))
    seconds = forecast.seconds / forecast.steps if forecast.seconds else None
    return forecast.need.peak_bytes, seconds


def their_step(scratch, setup, recompute, batch):
    dry_runs.choose_mac(in_flight=setup.in_flight)
    folder = dry_runs.save_model(scratch, setup.model)
    settings = batch.settings(recompute) | dry_runs.KEEP_BUFFER_CACHE
    return dry_runs.run_mlx_lm(scratch, folder, rows_of(batch.rows, batch.tokens), settings)[-1]


def check_targets(name, recompute, batch, ours, theirs):
    least_saving, most_time = TARGETS.get((name, batch, recompute), (None, None))
    if not recompute:
        most_time = most_time or SLOWEST_DEFAULT
    row = f"{name}, {'recomputing' if recompute else 'default'}, {batch}"
    if least_saving:
        saving = theirs.step_bytes / ours.step_bytes
        targets.at_least(f"{row}: memory, theirs / ours", saving, least_saving)
    if most_time:
        targets.at_most(f"{row}: time, ours / theirs", ours.seconds / theirs.seconds, most_time)


def compare(name, recompute, batch, ours):
    """Run mlx-lm too, and return four cells: its MB, our MB, their ratio, and our share of time."""
    setup = SETUPS[name]
    our_megabytes = f"{ours.step_bytes / 1e6:,.0f}"
    has_scan = "linear_num_key_heads" in models.CONFIGS[setup.model]
    if has_scan and batch.tokens > LONGEST_UNROLLED:
        return ["not run", our_megabytes, "", ""]
    theirs = in_own_process(their_step, setup, recompute, batch)
    check_targets(name, recompute, batch, ours, theirs)
    return [
        f"{theirs.step_bytes / 1e6:,.0f}",
        our_megabytes,
        f"{theirs.step_bytes / ours.step_bytes:.1f}",
        f"{ours.seconds / theirs.seconds:.2f}",
    ]


def largest_error(name, errors):
    """Print all errors, and return the largest."""
    targets.note(f"errors of {name}: {' '.join(f'{error:+.1%}' for error in errors)}")
    return max(abs(error) for error in errors)


def main(_scratch):
    table, all_steps = [], []
    for name, setup in SETUPS.items():
        lines = [["", str(batch)] for batch in setup.batches]
        lines[0][0] = name
        for recompute in (False, True):
            steps = in_own_process(our_steps, setup, recompute)
            all_steps += steps
            for line, batch, step in zip(lines, setup.batches, steps, strict=True):
                line += compare(name, recompute, batch, step.iteration)
        for line in lines:
            targets.note(" | ".join(line))
        table += lines
    keeping = ["mlx-lm", "Default", "Ratio", "Time"]
    recomputing = ["mlx-lm, checkpointed", "Recomputing", "Ratio", "Time"]
    write_table("metal steps", ["Model", "Batch", *keeping, *recomputing], table)

    plan = largest_error("the plan", [step.plan_error for step in all_steps])
    estimate = largest_error("the estimate", [step.estimate_error for step in all_steps])
    time = largest_error("the plan's time", [step.time_error for step in all_steps])
    targets.at_most("largest error of the plan", plan, 0.05)
    targets.at_most("largest error of the estimate", estimate, 0.15)
    targets.figure("largest error of the plan's time", time)
