"""A teacher, of which only the head is in memory. Its blocks run through the frozen cache."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import numpy as np

from mlxtune.config import Config
from mlxtune.data.workload import Workload
from mlxtune.engine import Engine, Support
from mlxtune.engine.state import UnsupportedError
from mlxtune.engine.tile import Tile
from mlxtune.errors import InputError
from mlxtune.frozen.boundary import NO_TILES, ObstacleError, engine_above, is_tied
from mlxtune.frozen.cache import FrozenCache
from mlxtune.frozen.store import disk_limit
from mlxtune.layers import embedding_table
from mlxtune.model import cpu
from mlxtune.model.files import ModelFiles, ModelNotFoundError
from mlxtune.model.lora import dense_weight
from mlxtune.model.source import ModelSource
from mlxtune.model.streaming import StreamedWeights
from mlxtune.model.weights import materialize
from mlxtune.places import SETTINGS_FILE
from mlxtune.rows import Example, Row


def find_teacher(config: Config, student: ModelSource) -> ModelFiles:
    """Find the teacher's files without its weights, and refuse one that cannot teach `student`."""
    name = config.teacher
    if not name:
        raise InputError("objective: distill needs a teacher. Name a model in teacher.")
    if Path(name, SETTINGS_FILE).exists() and not Path(name, "config.json").exists():
        raise InputError(
            f"teacher: {name} is an adapter. mlxtune export --format merged makes a model of it."
        )
    try:
        files = ModelFiles.find(name, config.trust_remote_code, config.run_record.teacher_commit)
    except InputError as error:
        reason = error.reason if isinstance(error, ModelNotFoundError) else error
        raise InputError(f"teacher: {reason}") from None
    if getattr(student, "has_tokenizer", True):
        _check_vocabulary(files, student)
    most = files.max_tokens(sys.maxsize)
    if most < student.max_tokens(config.max_seq_length):
        raise InputError(f"teacher: {name} reads at most {most:,} tokens. Lower max_seq_length.")
    return files


def _check_vocabulary(teacher: ModelFiles, student: ModelSource) -> None:
    differing = student.tokenizer().get_vocab().items() ^ teacher.tokenizer().get_vocab().items()
    if differing:
        number, piece = min((number, piece) for piece, number in differing)
        raise InputError(
            f"teacher: {teacher.name} has another vocabulary than {student.name}: only one of them"
            f" has {piece!r} as token {number}. Choose a teacher with the same tokenizer."
        )


class LoadedTeacher:
    """A teacher with its frozen cache. No weight is read before `load_head`.

    It `stores` its hidden states, unless the student samples new rows in every step.
    """

    def __init__(self, files: ModelFiles, config: Config, workload: Workload | None) -> None:
        self.name = files.name
        self.workload = workload
        self.stores = not config.on_policy
        self.is_in_memory = False
        sample = workload.sample() if workload else []
        model, folder = files.load()
        self.model = cpu.float32_but_packed(model) if config.cpu_float32 else model
        table = embedding_table(model)
        whole = Engine(model, Support.TILES)
        self._vocabulary = dense_weight(table).shape[0]
        try:
            if whole.max_tiled_width < config.max_seq_length:
                raise ObstacleError("its position embeddings depend on a batch's length")
            on_disk = list(model.layers)
            if not is_tied(model, table):
                on_disk.append(table)
            self.loader = StreamedWeights(model, folder, on_disk)
            self.loader.start()
            self.cache = FrozenCache(
                whole.split, len(model.layers), files, sample, disk_limit(config)
            )
        except (ObstacleError, UnsupportedError) as obstacle:
            raise self._refusal(str(obstacle)) from None
        if not config.trains:
            self.cache.store.keep_quiet()

    def load_head(self) -> None:
        """Read the weights that stay in memory, and check the model if its architecture is new."""
        if self.is_in_memory:
            return
        materialize(self.model, but=self.loader.arrays())
        try:
            self.engine = engine_above(
                len(self.model.layers),
                self.model,
                loader=None,
                whole_loader=self.loader,
                holds_all=False,
            )
        except ObstacleError:
            raise self._refusal(NO_TILES) from None
        self.is_in_memory = True

    def on(self, rows: Sequence[Row] | None) -> "TeacherBatch":
        """Return the teacher's side of a batch. Without rows it is blank, to measure a step."""
        return TeacherBatch(self, [self._within_vocabulary(row) for row in rows or []])

    def _within_vocabulary(self, row: Row) -> Row:
        """Clip a row's tokens to those that the teacher's embedding has.

        A student may sample the padding of its vocabulary, and MLX does not check an index.
        """
        tokens = np.minimum(row.examples[0].tokens, self._vocabulary - 1)
        return replace(row, examples=(Example(tokens),))

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"teacher: {self.name} cannot teach, because {reason}. Choose another.")


@dataclass(frozen=True)
class TeacherBatch:
    """What the teacher makes of a batch's `rows`: its last hidden states, and logits from those."""

    teacher: LoadedTeacher
    rows: Sequence[Row]

    def hidden(self, tiles: Sequence[Tile]) -> list[mx.array]:
        cache = self.teacher.cache
        if not self.rows:
            return cache.blank(tiles)
        if not self.teacher.stores:
            cache = cache.only_for(self.rows)
        return cache.hidden(self.teacher.engine, self.rows, tiles)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.teacher.engine.split.tail(hidden)
