"""Read what a run left behind."""

import json
from pathlib import Path

import mlx.core as mx


def of_kind(events, kind):
    return [event for event in events if event.event == kind]


def weights(folder, name="adapters.safetensors"):
    tensors = mx.load(str(Path(folder) / name))
    mx.eval(tensors)
    return tensors


def metrics(folder, kind=None):
    lines = [json.loads(line) for line in (Path(folder) / "metrics.jsonl").read_text().splitlines()]
    return [line for line in lines if kind in (None, line["event"])]


def figures(folder, names, kinds=("step", "validation")):
    """List these fields of every event of these kinds, for a comparison with another run."""
    return [event[name] for kind in kinds for event in metrics(folder, kind) for name in names]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def episodes(folder):
    lines = (Path(folder) / "rollouts.jsonl").read_text("utf-8").splitlines()
    return [json.loads(line) for line in lines]
