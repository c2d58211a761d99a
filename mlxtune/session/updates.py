"""Average gradients over batches and apply them, unless they are not finite."""

import math
from collections.abc import Sequence
from functools import partial

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim
from mlx.utils import tree_map

from mlxtune.engine.pace import Pace
from mlxtune.engine.trees import Arrays, Parameters, in_groups, trainable
from mlxtune.plan.planner import UPDATE_GROUP_BYTES, is_elementwise
from mlxtune.session.optimizer import Rate

MASTER = "master"  # The key of a tensor's float32 master weights in the optimizer's state.


def init_optimizer(optimizer: optim.Optimizer, model: nn.Module) -> None:
    """Create all the optimizer's state in float32, so that the plan counts it and it never grows.

    A half-precision tensor gets float32 master weights, since most updates are smaller than the
    gap between two of its values. `Updater.start` fills them.
    """
    trained = trainable(model)
    optimizer.init({name: mx.zeros(value.shape) for name, value in trained.items()})
    for name, value in trained.items():
        optimizer.state[name].pop(MASTER, None)  # The model may have been built in another type.
        if value.dtype in (mx.bfloat16, mx.float16):
            optimizer.state[name][MASTER] = mx.zeros(value.shape)


class Updater:
    """Owns the trained tensors, and the mean gradient of the batches since the last update.

    Save `trained`, and never what the model holds. The engine and a reference swap other
    values into the model, and an exception can leave them there. Only an update changes `trained`.

    It works in place, which keeps the floor of live memory exact to the byte. So if an
    evaluation fails in here, only a checkpoint has a good state.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: optim.Optimizer,
        schedule: Rate,
        max_grad_norm: float | None,
    ) -> None:
        self.model = model
        self.optimizer = optimizer
        self.max_grad_norm = max_grad_norm
        self._schedule = schedule
        self.trained: Arrays = {}
        self.grads: Arrays = {}
        self.count = 0.0
        self.culprits: list[str] = []  # The rows that may have made a gradient not finite.
        self._parameters = Parameters(model)
        self._known_norm: float | None = None
        # These see one set of shapes, so each is traced once. A partial's trace dies with it.
        self._norm = mx.compile(partial(_norm))
        self._step = mx.compile(partial(_step, optimizer), optimizer.state, optimizer.state)

    @property
    def rate(self) -> float:
        """The learning rate of the next update."""
        return float(self._schedule(self.optimizer.step))

    @property
    def updates(self) -> int:
        """How many updates have been made."""
        return int(self.optimizer.step)

    def restore_model(self) -> None:
        """After an exception, put back the values that training has reached."""
        self._parameters.put(self.trained)

    def start(self) -> None:
        """Take over the model's tensors, once any adapter or checkpoint has been loaded into it."""
        self.trained = self._parameters.get()
        for name, value in self.trained.items():
            state = self.optimizer.state[name]
            if MASTER in state:
                # Master weights from a checkpoint round to the model's, and so they are kept.
                is_current = state[MASTER].astype(value.dtype) == value
                state[MASTER] = mx.where(is_current, state[MASTER], value)
                mx.eval(state[MASTER])  # Frees the former ones.

    def accumulate(self, grads: Arrays, count: float, suspects: Sequence[str]) -> None:
        """Add a batch's gradient to the mean, with the weight `count`, and empty `grads`.

        If it is not finite, it is left out, and the rows `suspects` become `culprits`.
        """
        norm = self._measure(grads)
        if not math.isfinite(norm):
            self.culprits += suspects
        elif not self.grads:
            self.grads = dict(grads)
            self.count = count
            self._known_norm = norm
        else:
            self.count += count
            self._known_norm = None
            share = count / self.count
            for names in in_groups(self.grads, UPDATE_GROUP_BYTES):
                for name in names:
                    self.grads[name] = self.grads[name] * (1 - share) + grads.pop(name) * share
                mx.eval([self.grads[name] for name in names])  # Frees the batch's gradients.
        grads.clear()

    def apply(self) -> float:
        """Update the weights. Returns the gradient's norm before clipping."""
        norm = self._measure(self.grads) if self._known_norm is None else self._known_norm
        grads = dict(sorted(self.grads.items()))
        self.grads = {}
        if self.max_grad_norm and norm > self.max_grad_norm:
            grads = {name: grad * (self.max_grad_norm / norm) for name, grad in grads.items()}
        self.trained |= self._step(grads, self.trained)  # Another order would be traced again.
        self._parameters.put(self.trained)
        state = self.optimizer.state
        counters = [value for name, value in state.items() if name not in grads]
        pace = Pace(observer=None)
        pace.run_ahead(1 if is_elementwise(self.optimizer) else 0)
        for names in in_groups(grads, UPDATE_GROUP_BYTES):
            # The gradients are held until now, or results would move into their buffers.
            pace.launch([(self.trained[name], state[name]) for name in names], counters)
            for name in names:
                del grads[name]
        mx.synchronize()
        return norm

    def discard(self) -> tuple[str, ...]:
        """Drop the update. Returns the rows that spoiled it."""
        culprits = tuple(dict.fromkeys(self.culprits))
        self.grads = {}
        self.culprits = []
        return culprits

    def _measure(self, grads: Arrays) -> float:
        # By name, so that the sum's order survives a checkpoint.
        norm = self._norm([grads[name] for name in sorted(grads)])
        mx.eval(norm)
        return float(norm)


def _norm(grads: list[mx.array]) -> mx.array:
    flat = (grad.reshape(-1) for grad in grads)  # A dot product needs no temporary.
    return mx.sqrt(mx.stack([mx.inner(grad, grad) for grad in flat]).sum())


def _step(optimizer: optim.Optimizer, grads: Arrays, old: Arrays) -> Arrays:
    """Return the updated weights. Those that have master weights are updated through them."""
    state = optimizer.state
    precise = {name: state[name].get(MASTER, value) for name, value in old.items()}
    new = optimizer.apply_gradients(grads, precise)
    for name, value in new.items():
        if MASTER in state[name]:
            state[name][MASTER] = value
    # Unless something else reads the moments, they are fused with the weight into one kernel,
    # and a kernel with several outputs never works in place.
    state.update({name: tree_map(mx.contiguous, state[name]) for name in new})
    return {
        name: state[name].get(MASTER, value).astype(old[name].dtype) for name, value in new.items()
    }
