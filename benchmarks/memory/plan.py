"""The plan's predictions against real runs, each under a budget that only just holds it."""

from dataclasses import dataclass
from statistics import median

import mlx.core as mx

from benchmarks.support import targets
from benchmarks.support.models import SMOL
from benchmarks.support.processes import in_own_process
from benchmarks.support.runs import describe_plan, train_for_events
from mlxtune.config import load_config
from mlxtune.device import system
from mlxtune.session.preview import preview
from tests import tiny
from tests.runs import of_kind

SMALL = {
    "hidden_size": 128,
    "intermediate_size": 384,
    "head_dim": 32,
    "num_hidden_layers": 12,
    "vocab_size": 4000,
}
FOUR_BIT = {"bits": 4, "dtype": mx.bfloat16, "hidden_size": 64, "intermediate_size": 128}
# Each has the arguments that make the model, and the settings that train it.
SMALL_MODELS = {
    "llama": (SMALL, {}),
    "qwen3, full": (SMALL | {"family": "qwen3"}, {"fine_tune_type": "full", "num_layers": 4}),
    "gemma3, DoRA": (SMALL | {"family": "gemma3_text"}, {"fine_tune_type": "dora"}),
    "qwen3_moe": (SMALL | {"family": "qwen3_moe"}, {"grad_accumulation_steps": 2}),
    "llama, 4-bit": (SMALL | FOUR_BIT, {"cpu_float32": False}),
}


@dataclass(frozen=True)
class Case:
    model: str
    batch_size: int
    longest: int
    recompute: bool

    def prepare(self, scratch):
        """Write the model, and rows of uneven lengths with the longest last. Return the config."""
        records = tiny.texts(2 * self.batch_size - 1, self.longest // 3, self.longest)
        records += tiny.texts(1, self.longest, self.longest)
        if self.model == SMOL:
            config = {"model": SMOL}
            records = [{"text": " a" * len(row["text"])} for row in records]  # A token each.
        else:
            arguments, settings = SMALL_MODELS[self.model]
            config = settings | {"model": tiny.save(scratch / "model", **arguments)}
        tiny.write_jsonl(scratch / "data" / "train.jsonl", records)
        tiny.write_jsonl(scratch / "data" / "valid.jsonl", records[-1:])
        return config | {
            "data": str(scratch / "data"),
            "adapter_path": str(scratch / "run"),
            "iters": 2,
            "batch_size": self.batch_size,
            "grad_checkpoint": self.recompute,
        }


def cases():
    batches = {model: [(4, 64), (2, 256), (1, 768)] for model in SMALL_MODELS}
    batches[SMOL] = [(4, 128), (1, 512)]
    for model, shapes in batches.items():
        for batch_size, longest in shapes:
            for recompute in (False, True):
                yield Case(model, batch_size, longest, recompute)


def predict(scratch, case):
    """Return the process's peak by the plan, and how far the estimate is from the plan's step."""
    config = load_config(case.prepare(scratch) | {"clear_cache_threshold": "8MiB"})
    measured = preview(config)
    estimated = preview(config, estimate=True)
    return measured.process_bytes, estimated.need.peak_bytes / measured.need.peak_bytes - 1


def train(scratch, case, budget):
    """Return the plan in words, its error of a step's peak, and the process's peak."""
    events = train_for_events(case.prepare(scratch) | {"memory_budget": budget})
    plan = of_kind(events, "plan")[0]
    steps = of_kind(events, "step")
    peak = max(event.peak_bytes for event in steps + of_kind(events, "validation"))
    live = min(step.active_bytes for step in steps)
    error = (plan.peak_bytes - peak) / (peak - live)
    return describe_plan(plan), error, system.highest_process_bytes()  # Planning is included.


def main(_scratch):
    plan_errors, estimate_errors, budget_shares = [], [], []
    for case in cases():
        needed, estimate_error = in_own_process(predict, case)
        budget = int(1.02 * needed)
        plan, plan_error, process_bytes = in_own_process(train, case, budget)
        share = process_bytes / budget
        targets.note(
            f"{case.model}, {case.batch_size} x {case.longest}, {plan}: {plan_error:+.1%},"
            f" estimate {estimate_error:+.0%}, {share:.0%} of the budget"
        )
        plan_errors.append(abs(plan_error))
        estimate_errors.append(abs(estimate_error))
        budget_shares.append(share)
    runs = len(plan_errors)
    targets.figure(f"median error of a step's peak, in {runs} runs", median(plan_errors))
    targets.at_most("largest error of a step's peak", max(plan_errors), 0.05)
    targets.figure("median error of the estimate", median(estimate_errors))
    targets.figure("largest error of the estimate", max(estimate_errors))
    targets.at_most("largest share of its budget that a process used", max(budget_shares), 1)
