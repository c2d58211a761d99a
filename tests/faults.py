"""Real leaks, to inject into real runs."""

from collections.abc import Callable
from dataclasses import dataclass

import mlx.core as mx

from tests import tiny

STEPS_PER_EVAL = 10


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


@dataclass(frozen=True)
class Fault:
    """`rate` is in bytes an iteration, or None where the order of the rows decides it."""

    leak: Callable
    cause: str
    rate: float | None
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


FAULTS = {
    "1 MB array kept": Fault(keep_array, "arrays", 1e6),
    "4-byte array kept": Fault(keep_scalar, "buffers", 4),
    "sum never evaluated": Fault(never_evaluate, "buffers", 4),
    "slice pins its parent": Fault(keep_slice, "arrays", 1e6),
    "trace for each shape": Fault(trace_each_shape, "buffers", None),
    "arrays kept by a loader": Fault(keep_array, "arrays", 1e6, phase="data"),
    "256 KB kept on the host": Fault(keep_on_host, "host", 256e3, within=200),
    "host leak in a loader": Fault(keep_on_host, "host", 256e3, within=200, phase="data"),
    "leak at validation": Fault(keep_array, "arrays", 1e6 / STEPS_PER_EVAL, 200, "validation"),
    "leak that starts late": Fault(keep_array, "arrays", 1e6, start=150),
}
