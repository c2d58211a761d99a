"""Real leaks, to inject into real runs."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from tests import tiny

STEPS_PER_EVAL = 10
BURST_EVERY = 25


class Sampler:
    """A user's own sequence of rows, which does something whenever one is read."""

    def __init__(self, rows, action):
        self.rows, self.action = rows, action

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        self.action()
        return self.rows[index]


def evaluated(array):
    mx.eval(array)
    return array


def megabyte():
    return evaluated(mx.ones(250_000) + 1)


def keep_array(kept, step):
    kept.append(megabyte())


def keep_scalar(kept, step):
    kept.append(mx.array(step.loss))


def never_evaluate(kept, step):
    kept[:] = [sum(kept, mx.array(step.loss))]


def keep_slice(kept, step):
    kept.append(evaluated(megabyte()[:2]))


def trace_each_shape(kept, step):
    if not kept:
        kept.append(mx.compile(lambda x: x.sum() / x.size))
    evaluated(kept[0](mx.ones(step.seq_len)))


def keep_on_host(kept, step):
    kept.append(b"x" * 256_000)


def keep_in_bursts(kept, step):
    if step.iter % BURST_EVERY == 0:
        kept.append(np.ones(500_000))


def line_in(function, offset):
    return f"faults.py:{function.__code__.co_firstlineno + offset} allocates"


@dataclass(frozen=True)
class Fault:
    """`rate` is in bytes an iteration, or None where the order of the rows decides it.

    `holder` is a pattern for what the alarm names.
    """

    leak: Callable
    cause: str
    rate: float | None
    holder: str
    within: int = 20
    phase: str = "callback"
    start: int = 0

    def arguments(self):
        """For a run with batches of 1 and `STEPS_PER_EVAL`."""
        kept, running = [], []
        data = {"train": tiny.texts(300, 10, 200), "valid": tiny.texts(1)}

        def callback(event):
            running[:] = [True]
            if self.phase == "callback" and event.event == "step" and event.iter > self.start:
                self.leak(kept, event)

        if split := {"data": "train", "validation": "valid"}.get(self.phase):
            data[split] = Sampler(data[split], lambda: running and self.leak(kept, None))
        return {"callbacks": [callback], "train_data": data["train"], "valid_data": data["valid"]}


_LIST = r"kept in the closure of .*, a list of \d+ arrays"
_LINE = line_in(keep_on_host, 1)
FAULTS = {
    "1 MB array kept": Fault(keep_array, "arrays", 1e6, _LIST + r" \(10.0 MB\)$"),
    "4-byte array kept": Fault(keep_scalar, "buffers", 4, _LIST + r" \(40 B\)$"),
    "sum never evaluated": Fault(never_evaluate, "buffers", 4, r"kept\[0\] in .*, a graph of"),
    "slice pins its parent": Fault(keep_slice, "arrays", 1e6, _LIST + ".* slices"),
    "trace for each shape": Fault(trace_each_shape, "buffers", None, "MLX itself.* such as kept"),
    "arrays kept by a loader": Fault(keep_array, "arrays", 1e6, _LIST, phase="data"),
    "256 KB kept on the host": Fault(keep_on_host, "host", 256e3, _LINE, within=60),
    "host leak in a loader": Fault(keep_on_host, "host", 256e3, _LINE, within=60, phase="data"),
    "host leak that starts late": Fault(keep_on_host, "host", 256e3, _LINE, within=60, start=150),
    "host leak in bursts": Fault(
        keep_in_bursts, "host", 4e6 / BURST_EVERY, line_in(keep_in_bursts, 2), 10 * BURST_EVERY
    ),
    "leak at validation": Fault(
        keep_array, "arrays", 1e6 / STEPS_PER_EVAL, _LIST, 10 * STEPS_PER_EVAL, "validation"
    ),
    "leak that starts late": Fault(keep_array, "arrays", 1e6, _LIST, start=150),
}
