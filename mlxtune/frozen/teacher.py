"""A teacher, whose blocks run through the frozen cache. Only its head runs in every step."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.config.objectives import SELF
from mlxtune.data.splits import Splits
from mlxtune.data.stream import Stream
from mlxtune.data.workload import Workload
from mlxtune.device import meter
from mlxtune.engine import Engine, Support
from mlxtune.engine.state import UnsupportedError
from mlxtune.engine.tile import Tile
from mlxtune.errors import InputError
from mlxtune.frozen.boundary import NO_TILES, ObstacleError, engine_above, is_tied
from mlxtune.frozen.cache import FrozenCache, store_for
from mlxtune.frozen.segments import Segment
from mlxtune.frozen.store import NoStore, disk_limit
from mlxtune.layers import embedding_table
from mlxtune.model import cpu
from mlxtune.model.files import ModelFiles, ModelNotFoundError
from mlxtune.model.lora import dense_weight
from mlxtune.model.source import ModelSource
from mlxtune.model.streaming import StreamedWeights
from mlxtune.model.weights import materialize
from mlxtune.places import SETTINGS_FILE
from mlxtune.rows import Example, Row
from mlxtune.text import size


def find_teacher(config: Config, student: ModelSource) -> ModelFiles | None:
    """Find the teacher's files without its weights, and refuse one that cannot teach `student`.

    `teacher: self` has no files of its own.
    """
    name = config.teacher
    if not name:
        raise InputError("objective: distill needs a teacher. Name a model in teacher.")
    if name == SELF:
        if Path(name, "config.json").exists():
            notices.warn(
                "folder-named-self",
                "teacher: self is the model that the run started from. For the model in the folder"
                " self, write teacher: ./self.",
            )
        return None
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


class LoadedTeacher(ABC):
    """A teacher with its frozen cache. No weight is read before `load_head`.

    It `stores` its hidden states, unless the student samples new rows in every step. Its
    `head_bytes` stay in memory, and `passing_bytes` of its weights are read at a time.
    """

    engine: Engine
    head_bytes: int
    passing_bytes: int

    def __init__(
        self, name: str, model: nn.Module, config: Config, workload: Workload | None
    ) -> None:
        self.name = name
        self.model = model
        self.workload = workload
        self.stores = not config.on_policy
        self.is_in_memory = False
        self._config = config
        self._vocabulary = dense_weight(embedding_table(model)).shape[0]
        whole = Engine(model, Support.TILES)
        if whole.max_tiled_width < config.max_seq_length:
            raise self._refusal("its position embeddings depend on a batch's length")
        self._split = whole.split
        sample = map(self._as_read, workload.sample() if workload else [])
        try:
            self.cache = FrozenCache(whole.split, len(model.layers), sample, NoStore())
        except UnsupportedError as obstacle:
            raise self._refusal(str(obstacle)) from None

    @abstractmethod
    def load_head(self, student: Engine) -> None:
        """Read the weights that stay in memory, and make the `engine` that runs the blocks."""

    @abstractmethod
    def describe(self) -> str:
        """Say for the plan what stays in memory, up to the words for how its blocks run."""

    def logits(self, hidden: mx.array) -> mx.array:
        return self.engine.split.tail(hidden)

    def on(self, rows: Sequence[Row] | None) -> "TeacherBatch":
        """Return the teacher's side of a batch. Without rows it is blank, to measure a step."""
        if not rows:
            return TeacherBatch(self, [], [])
        self._prepare()
        return TeacherBatch(self, list(map(self._as_read, rows)), list(map(_sources, rows)))

    def segments(self, rows: Iterable[Row]) -> Iterator[Segment]:
        """Yield the segments whose hidden states the loss on these rows needs."""
        self._prepare()
        return self.cache.segments(map(self._as_read, rows), only_wanted=True)

    def longest_with_context(self) -> int:
        """Return the most tokens that a row may have with its context, or 0 if none has one."""
        config = self._config
        expects_contexts = config.teacher_context or config.teacher == SELF
        if not self.workload:
            return config.max_seq_length if expects_contexts else 0
        data = self.workload.data
        sets = [*data.train.sets, *data.valid.sets, *data.test.sets]
        longest = max((rows.store.summary.longest_for_teacher for rows in sets), default=0)
        has_contexts = expects_contexts or longest or any(r.for_teacher for r in first_rows(data))
        if has_contexts and config.trains and not data.train.sets:  # The rows are not known yet.
            return data.encoder.limit
        return longest + config.max_completion_length if longest and config.on_policy else longest

    def _prepare(self) -> None:  # noqa: B027
        """Do what has to wait until rows are about to run."""

    def _open_store(self, weights: str, name: str) -> None:
        """Give the cache the store for the weights that this text stands for."""
        limit = disk_limit(self._config)
        self.cache.store = store_for(self._split, self.cache.blocks, weights, name, limit)
        if not self._config.trains:
            self.cache.store.keep_quiet()

    def _as_read(self, row: Row) -> Row:
        """Return a row with its context, and with only tokens that the teacher's embedding has.

        A student may sample the padding of its vocabulary, and MLX does not check an index.
        """
        row = row.for_teacher or row
        [example] = row.examples
        tokens = np.minimum(example.tokens, self._vocabulary - 1)
        return replace(row, examples=(Example(tokens, example.weights),))

    def _refusal(self, reason: str) -> InputError:
        return InputError(f"teacher: {self.name} cannot teach, because {reason}. Choose another.")


class OtherTeacher(LoadedTeacher):
    """Another model than the student. Its blocks stay on disk."""

    def __init__(self, files: ModelFiles, config: Config, workload: Workload | None) -> None:
        model, folder = files.load()
        model = cpu.float32_but_packed(model) if config.cpu_float32 else model
        super().__init__(files.name, model, config, workload)
        table = embedding_table(model)
        on_disk = list(model.layers)
        if not is_tied(model, table):
            on_disk.append(table)
        self._loader = StreamedWeights(model, folder, on_disk)
        self._loader.start()
        self.head_bytes = meter.tree_bytes(model.state) - meter.tree_bytes(self._loader.arrays())
        self.passing_bytes = self._loader.largest_bytes()
        self._open_store(files.version(), files.name)

    def load_head(self, student: Engine) -> None:
        """Also check the model, if its architecture is new."""
        if self.is_in_memory:
            return
        materialize(self.model, but=self._loader.arrays())
        try:
            self.engine = engine_above(
                len(self.model.layers),
                self.model,
                loader=None,
                whole_loader=self._loader,
                holds_all=False,
            )
        except ObstacleError:
            raise self._refusal(NO_TILES) from None
        self.is_in_memory = True

    def describe(self) -> str:
        return f"Of the teacher, {size(self.head_bytes)} stay in memory. Its blocks run from disk"


@dataclass(frozen=True)
class TeacherBatch:
    """What the teacher makes of a batch: its last hidden states, and logits from those.

    `rows` are as the teacher reads them. `sources` has, for each position of the student's rows,
    the teacher's position that predicts the same token.
    """

    teacher: LoadedTeacher
    rows: Sequence[Row]
    sources: Sequence[np.ndarray]

    def hidden(self, tiles: Sequence[Tile]) -> list[mx.array]:
        cache = self.teacher.cache
        if not self.rows:
            return cache.blank(tiles)
        if not self.teacher.stores:
            cache = cache.only_for(self.rows)
        return cache.picked(self.teacher.engine, self.rows, tiles, self.sources)

    def logits(self, hidden: mx.array) -> mx.array:
        return self.teacher.logits(hidden)


def first_rows(data: Splits) -> Iterator[Row]:
    """Yield the first training rows of each stream."""
    for feed in data.train.feeds:
        if isinstance(feed, Stream):
            yield from feed.first_rows()


def _sources(row: Row) -> np.ndarray:
    """Map each of a row's wanted positions to the teacher's position with the same target."""
    sources = np.arange(row.length - 1)
    if row.for_teacher:
        sources[row.wanted()[0][1:]] = np.flatnonzero(row.for_teacher.wanted()[0][1:])
    return sources
