"""Memory over a long run of a tiny model with rows of many lengths."""

import numpy as np

from benchmarks.alarms.tiny_runs import train_for_alarms
from benchmarks.support import targets
from benchmarks.support.runs import on_step
from tests import scripted, tiny

SETTINGS = {"batch_size": 2, "tile_tokens": 96, "lora_parameters": {"dropout": 0.1}}
GRPO = {"objective": "grpo", "max_completion_length": 12, "num_generations": 4, "beta": 0.04}
RUNS = {
    "keeping": {"iters": 10_000},
    "recomputing": {"iters": 10_000, "grad_checkpoint": True},
    "grpo": {"iters": 2000} | GRPO,
    "tools": {"iters": 2000, "max_turns": 4, "chat_template": "chatml"} | GRPO,
}
CALLS = [
    '<tool_call>{"name": "repeat", "arguments": {"times": %d}}</tool_call>' % times  # noqa: UP031
    for times in (-1, 3, 20)
]


def repeat(times: int) -> str:
    """Repeat a word.

    Args:
        times: How often.
    """
    if times < 0:
        raise ValueError("times is negative")
    return "word " * times


def luck(completions):
    """Nothing can be learned from this reward, so the model goes on calling to the end."""
    return np.random.default_rng(len(str(completions))).random(len(completions))


def lengths(completions):
    return [len(completion) for completion in completions]


def data_for(name):
    """Return the arguments of `mlxtune.train` that give a run its rows and its rewards."""
    train = tiny.texts(500, 10, 120)
    valid = tiny.texts(8, 10, 120, seed=1)
    if "objective" not in RUNS[name]:
        return {"train_data": train, "valid_data": valid}
    return {
        "train_data": [{"prompt": row["text"]} for row in train],
        "valid_data": [{"prompt": row["text"]} for row in valid],
        "rewards": [luck if name == "tools" else lengths],
        "tools": [repeat] if name == "tools" else None,
    }


def measure(scratch, name):
    iters = RUNS[name]["iters"]
    # These are filled beforehand, so that the readings do not grow the process.
    live = np.ones(iters)
    process = np.ones(iters)
    cache = np.ones(iters)

    def note(step):
        live[step.iter - 1] = step.active_bytes
        process[step.iter - 1] = step.process_bytes
        cache[step.iter - 1] = step.cache_bytes

    settings = SETTINGS | RUNS[name]
    if name == "tools":
        settings["model"] = scripted.save(scratch / "model", [*CALLS, "Done."], chooses=True)
    alarms = train_for_alarms(scratch, settings, [on_step(note)], blocks=2, **data_for(name))
    targets.at_most(f"{name}: alarms", len(alarms), 0)
    targets.at_most(f"{name}: growth of live MLX bytes", live.max() - live[0], 0)
    # The process swings by megabytes between two readings, so a line is fitted to all of them.
    # With episodes, MLX's bounded cache of buffers swings by hundreds, which hides any slope.
    targets.figure(f"{name}: process bytes per iteration", _slope(process))
    targets.at_most(f"{name}: the same without MLX's cache", _slope(process - cache), 1000)


def _slope(readings):
    warm = len(readings) // 10
    return np.polyfit(np.arange(warm, len(readings)), readings[warm:], 1)[0]


def main(scratch, *names):
    for name in names or RUNS:
        measure(scratch / name, name)
