"""`teacher: self`: the model as the run started, which runs in the student's own layers.

What trains is swapped for its first values, one block at a time. So there is no second copy of the
weights, even if whole blocks train.
"""

import copy
import uuid
from collections.abc import Callable

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import xxhash

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.config.objectives import SELF
from mlxtune.data.splits import Splits
from mlxtune.data.workload import Workload
from mlxtune.device import meter
from mlxtune.engine import Engine, Support, WeightLoader
from mlxtune.engine.kernels import training
from mlxtune.engine.split import Split
from mlxtune.engine.trees import Arrays
from mlxtune.errors import InputError
from mlxtune.frozen.boundary import NO_TILES
from mlxtune.frozen.teacher import LoadedTeacher, first_rows
from mlxtune.model.attach import adapted_layers
from mlxtune.model.files import ModelFiles
from mlxtune.model.source import ModelSource
from mlxtune.model.streaming import StreamedWeights

_GIVE_A_CONTEXT = (
    "Set teacher_context, give the rows a field of that name, or name another teacher."
)


class SelfTeacher(LoadedTeacher):
    """The student's `model`, whose weights on disk are read by `loader`.

    Before rows run, `first_values` has to be set to a function that gives the values with which
    the trained parameters began. Each call gives a new dictionary, of arrays that may be unread.
    """

    first_values: Callable[[], Arrays]

    def __init__(
        self,
        source: ModelSource,
        config: Config,
        workload: Workload | None,
        model: nn.Module,
        loader: StreamedWeights | None,
    ) -> None:
        super().__init__(SELF, model, config, workload)
        self._source = source
        self._head: Arrays = {}  # The first values of what trains outside the blocks.
        self._is_prepared = False
        self.head_bytes = meter.tree_bytes(self._split.outer.get())
        swapped_bytes = max(meter.tree_bytes(block.get()) for block in self._split.by_block)
        self.passing_bytes = swapped_bytes + (loader.largest_bytes() if loader else 0)

    def load_head(self, student: Engine) -> None:
        """Take the head's memory, with zeros until its first values are known."""
        if student.support is not Support.TILES:
            raise self._refusal(NO_TILES)
        self.engine = copy.copy(student)
        self.engine.boundary = len(self.model.layers)
        self._head = {name: mx.zeros_like(value) for name, value in self._split.outer.get().items()}
        mx.eval(self._head)
        self.is_in_memory = True

    def describe(self) -> str:
        return "The teacher is the model as the run starts, and shares its weights. It runs"

    def logits(self, hidden: mx.array) -> mx.array:
        outer = self._split.outer
        if not outer:
            return super().logits(hidden)
        with outer.restored(), training(self.model, dropout=False):
            outer.put(self._head)
            return super().logits(hidden)

    def _prepare(self) -> None:
        if self._is_prepared:
            return
        values = self.first_values()
        # Arrays of their own, since the student's are updated in place.
        self._head = {name: mx.array(values[name]) for name in self._head}
        mx.eval(self._head)
        if self.stores:
            self._open_store(self._version(values), f"{self._source.name} (as its own teacher)")
        loader = self.engine.whole_loader
        self.engine.whole_loader = _FirstValues(self._split, loader, self.first_values)
        self._is_prepared = True

    def _version(self, values: Arrays) -> str:
        """Return a text that changes with the base and with the first `values`. It uses them up."""
        if not isinstance(self._source, ModelFiles):  # No later run can tell if it is the same.
            return uuid.uuid4().hex
        digest = xxhash.xxh3_128()
        for name in sorted(values):
            digest.update(name.encode())
            digest.update(np.array(values.pop(name).flatten().view(mx.uint8)).data)
        scales = sorted({layer.scale for layer in adapted_layers(self.model).values()})
        return repr([self._source.version(), digest.hexdigest(), scales])


class _FirstValues(WeightLoader):
    """Puts the first values into whichever part of the model is needed, and takes them out after.

    `frozen` is the loader of the weights that do not train.
    """

    streamed = True

    def __init__(self, split: Split, frozen: WeightLoader, read: Callable[[], Arrays]) -> None:
        self._frozen = frozen
        self._read = read
        self._parameters = split.parameters
        self._parts = dict(zip(map(id, split.blocks), split.by_block, strict=True))
        self._parts[id(None)] = split.outer
        self._unused: Arrays | None = None
        self._trained: Arrays = {}  # The student's values of the part that is swapped.

    def need(self, current: nn.Module | None, following: nn.Module | None = None) -> None:
        """Swap one part. A pass asks for each part once."""
        self._swap_back()
        self._frozen.need(current, following)
        if self._unused is None:
            self._unused = self._read()
        self._trained = self._parts[id(current)].get()
        self._parameters.put({name: self._unused.pop(name) for name in self._trained})

    def release(self) -> None:
        self._swap_back()
        self._unused = None
        self._frozen.release()

    def _swap_back(self) -> None:
        self._parameters.put(self._trained)
        self._trained = {}


def check_has_something_to_teach(config: Config, data: Splits) -> None:
    """Refuse to train a model towards itself, which it equals from the start.

    With `sft_weight` the rows teach, and the teacher holds the model near to where it began.
    """
    if config.teacher != SELF or config.sft_weight:
        return
    if data.train.sets:
        if not any(rows.store.summary.counts["with_context"] for rows in data.train.sets):
            raise InputError(
                "teacher: self has nothing to teach, since no training row has a teacher_context."
                f" {_GIVE_A_CONTEXT}"
            )
    elif data.train.feeds and not any(row.for_teacher for row in first_rows(data)):
        notices.warn(
            "nothing-to-teach",
            "The stream's first rows have no teacher_context, and without one teacher: self has"
            f" nothing to teach. {_GIVE_A_CONTEXT}",
        )
