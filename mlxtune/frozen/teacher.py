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
from mlxtune.engine.neftune import embedding_table
from mlxtune.engine.state import UnsupportedError
from mlxtune.engine.tile import Tile
from mlxtune.errors import InputError
from mlxtune.frozen.boundary import NO_TILES, ObstacleError, engine_above, is_tied
from mlxtune.frozen.cache import FrozenCache
from mlxtune.frozen.store import disk_limit
from mlxtune.model import cpu
from mlxtune.model.files import ModelFiles
from mlxtune.model.lora import dense_weight
from mlxtune.model.source import ModelSource
from mlxtune.model.streaming import StreamedWeights
from mlxtune.model.weights import materialize
from mlxtune.places import SETTINGS_FILE
from mlxtune.rows import Example, Row


def find_teacher(config: Config, student: ModelSource) -> ModelFiles:
    """Refuses one that cannot teach this student. No weights are fetched."""
    if not (name := config.teacher):
        raise InputError("objective: distill needs a teacher. Name a model in teacher.")
    if Path(name, SETTINGS_FILE).exists() and not Path(name, "config.json").exists():
        raise InputError(
            f"teacher: {name} is an adapter. mlxtune export --format merged makes a model of it."
        )
    try:
        files = ModelFiles.find(name, config.trust_remote_code, config.run_record.teacher_commit)
    except InputError as error:
        raise InputError(f"teacher: {str(error).removeprefix('model: ')}") from None
    if getattr(student, "has_tokenizer", True):
        ours, theirs = (each.tokenizer().get_vocab() for each in (student, files))
        if differing := ours.items() ^ theirs.items():
            piece, number = min(differing, key=lambda entry: entry[::-1])
            raise InputError(
                f"teacher: {name} has another vocabulary than {student.name}: only one of them has"
                f" {piece!r} as token {number}. Choose a teacher with the same tokenizer."
            )
    if (most := files.max_tokens(sys.maxsize)) < student.max_tokens(config.max_seq_length):
        raise InputError(f"teacher: {name} reads at most {most:,} tokens. Lower max_seq_length.")
    return files


class LoadedTeacher:
    """No weight is read before `load_head`."""

    def __init__(self, files: ModelFiles, config: Config, workload: Workload | None) -> None:
        self.workload, sample = workload, workload.sample() if workload else []
        self.name, self.stores, self.is_in_memory = files.name, not config.on_policy, False
        model, folder = files.load()
        self.model = cpu.float32_but_packed(model) if config.cpu_float32 else model
        table, whole = embedding_table(model), Engine(model, Support.TILES)
        self._vocabulary = dense_weight(table).shape[0]
        try:
            if whole.max_tiled_width < config.max_seq_length:
                raise ObstacleError("its position embeddings depend on a batch's length")
            unused = [*model.layers, *[table] * (not is_tied(model, table))]
            self.loader = StreamedWeights(model, folder, unused)
            self.loader.start()
            blocks, limit = len(model.layers), disk_limit(config)
            self.cache = FrozenCache(
                whole.split, blocks, files.name, files.version(), sample, limit
            )
            if not config.trains:
                self.cache.store.keep_quiet()
        except (ObstacleError, UnsupportedError) as obstacle:
            raise self._refusal(str(obstacle)) from None

    def load_head(self) -> None:
        """A model that the tests do not cover is also checked."""
        if self.is_in_memory:
            return
        materialize(self.model, but=self.loader.arrays())
        try:
            self.engine = engine_above(len(self.model.layers), self.model, None, self.loader, False)
        except ObstacleError:
            raise self._refusal(NO_TILES) from None
        self.is_in_memory = True

    def on(self, rows: Sequence[Row] | None) -> "TeacherBatch":
        """Without rows its output is blank, which is enough to measure a step."""
        return TeacherBatch(self, rows and [self._within_vocabulary(row) for row in rows])

    def _within_vocabulary(self, row: Row) -> Row:
        """A student may sample from the padding of its own, and MLX does not check an index."""
        tokens = np.minimum(row.examples[0].tokens, self._vocabulary - 1)
        return replace(row, examples=(Example(tokens),))

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"teacher: {self.name} cannot teach, because {reason}. Choose another.")


@dataclass(frozen=True)
class TeacherBatch:
    teacher: LoadedTeacher
    rows: Sequence[Row] | None

    def hidden(self, tiles: Sequence[Tile]) -> list[mx.array]:
        cache = self.teacher.cache
        if not self.rows:
            return cache.blank(tiles)
        cache = cache if self.teacher.stores else cache.only_for(self.rows)
        return cache.hidden(self.teacher.engine, self.rows, tiles)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.teacher.engine.split.tail(hidden)
