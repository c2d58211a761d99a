"""Train with mlxtune, and read what a run did."""

from dataclasses import fields
from pathlib import Path

import yaml

import mlxtune
from mlxtune.engine import Plan
from mlxtune.plan.forecast import describe
from tests.runs import weights


def shipped_config(name):
    """Return the settings of a file in configs/."""
    return yaml.safe_load(Path("configs", name).read_bytes())


def train_for_events(config, callbacks=(), **data):
    """Train quietly, and return all events. `data` are further arguments of `mlxtune.train`."""
    events = []
    mlxtune.train(config, [events.append, *callbacks], quiet=True, **data)
    return events


def on_step(function):
    """Make a callback that passes only the events of steps to `function`."""

    def callback(event):
        if event.event == "step":
            function(event)

    return callback


def describe_plan(event):
    """Put the event of a plan into words."""
    return describe(Plan(**{field.name: getattr(event, field.name) for field in fields(Plan)}))


def lora_updates(folder):
    """Return the matrices of an adapter that start at zero. After SGD they sum its gradients."""
    return {name: value for name, value in weights(folder).items() if name.endswith("lora_b")}


def letters(completions, **_):
    """Give hardly two completions the same reward, so that none is spared its backward pass."""
    return [sum(map(ord, text)) % 1009 / 1009 for text in completions]
