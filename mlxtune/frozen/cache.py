"""Give the engine the hidden state at its boundary: read from disk, or computed and stored."""

import copy
import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from math import prod

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlxtune.device import backend
from mlxtune.engine import Batch, Engine
from mlxtune.engine.kernels import training
from mlxtune.engine.split import Split
from mlxtune.engine.tile import Tile
from mlxtune.frozen.segments import Cutter, Segment
from mlxtune.frozen.store import HiddenStateStore, NoStore
from mlxtune.rows import Row

FORMAT_VERSION = 2  # Part of the key, so raise it with any change to what an entry holds.
# So many pass each block while it is loaded. Reading a block then takes a fraction of the time
# that computing does, and a kill loses a minute's work on the largest models.
GROUP_TOKENS = 8192


class FrozenCache:
    """The output of a model's lowest `blocks`, by segment.

    `files` stands for the version of the model's files. `sample` is the start of the data set.
    """

    def __init__(
        self, split: Split, blocks: int, name: str, files: str, sample: Iterable[Row], limit: int
    ) -> None:
        hidden = split.sample()[0]
        self.blocks, self._shape, self._dtype = blocks, hidden.shape[2:], hidden.dtype
        self.bytes_for_a_token = prod(self._shape) * hidden.itemsize
        self.tile_tokens = backend.default_tile_tokens(split.model)
        self.cutter = Cutter(sample, self.tile_tokens, backend.tile_cost())
        self.store = HiddenStateStore(_model_key(split, blocks, files), name, limit)

    def only_for(self, rows: Sequence[Row]) -> "FrozenCache":
        """For rows that will not come again, so that nothing of them is stored."""
        passing = copy.copy(self)
        passing.cutter, passing.store = (
            Cutter(rows, self.tile_tokens, backend.tile_cost()),
            NoStore(),
        )
        return passing

    def hidden(self, engine: Engine, rows: Sequence[Row], tiles: Sequence[Tile]) -> list[mx.array]:
        """The hidden state for each of the `tiles` in which these rows run."""
        chains = [chain for row in rows for chain in self.cutter.segments(row)]
        tables = [np.empty((*t.inputs.shape, self.bytes_for_a_token), np.uint8) for t in tiles]
        places, padding = defaultdict[Segment, list[tuple[np.ndarray, int]]](list), []
        for tile, table in zip(tiles, tables, strict=True):
            for line, owner in zip(table, tile.owners, strict=False):
                for segment in chains[owner]:
                    start, end = max(segment.start, tile.offset), min(segment.end, tile.end)
                    if start < end:
                        place = line[start - tile.offset : end - tile.offset]
                        places[segment].append((place, start - segment.start))
                padding.append(line[max(0, chains[owner][-1].end - tile.offset) :])
        filler = np.zeros(self.bytes_for_a_token, np.uint8)
        for segment, values in self._values(engine, list(places)):
            filler = values[0]
            for place, start in places.pop(segment):
                place[:] = values[start : start + len(place)]
        while padding:  # With a real position, since a block may turn zeros into NaN.
            padding.pop()[:] = filler
        return [self._as_hidden(tables.pop(0)) for _ in tiles]

    def blank(self, tiles: Sequence[Tile]) -> list[mx.array]:
        """What takes as much memory as `hidden` would."""
        tables = [mx.ones((*tile.inputs.shape, *self._shape), self._dtype) for tile in tiles]
        mx.eval(tables)
        return tables

    def segments(self, rows: Iterable[Row]) -> Iterator[Segment]:
        """Each of theirs once, up to the first that the store would have no room for."""
        seen, room = set[str](), self.store.allowed_bytes()
        for segment in (s for row in rows for chain in self.cutter.segments(row) for s in chain):
            if segment.key not in seen:
                seen.add(segment.key)
                yield segment
                if (room := room - segment.width * self.bytes_for_a_token) < 0:
                    return

    def fill(self, engine: Engine, group: Sequence[Segment]) -> None:
        """Another run may have stored some of them meanwhile."""
        if wanted := [segment for segment in group if not self.store.touch(segment.key)]:
            for _ in self._computed(engine, wanted):
                pass

    def _values(
        self, engine: Engine, segments: Sequence[Segment]
    ) -> Iterator[tuple[Segment, np.ndarray]]:
        """Each with a line of bytes for each of its positions."""
        missing = []
        for segment in segments:
            if stored := self.store.read(segment.key, segment.width * self.bytes_for_a_token):
                yield segment, np.frombuffer(stored, np.uint8).reshape(segment.width, -1)
            else:
                missing.append(segment)
        for group in in_groups(missing):
            yield from self._computed(engine, group)

    def _computed(
        self, engine: Engine, wanted: Sequence[Segment]
    ) -> Iterator[tuple[Segment, np.ndarray]]:
        tokens = sum(segment.width for segment in wanted)
        self.store.make_room(tokens * self.bytes_for_a_token, len(wanted))
        layout, waiting = list(_tiles(wanted, self.tile_tokens)), set(wanted)
        with training(engine.model, dropout=False):  # Some kernels depend on the mode.
            hidden = engine.hidden_states(Batch([tile for tile, _ in layout], 0))
        for tile, lines in layout:
            table = np.array(hidden.pop(0).view(mx.uint8)).reshape(*tile.inputs.shape, -1)
            mx.synchronize()  # Nothing is stored that the device has not confirmed.
            for segment, line in zip(lines, table, strict=True):
                if segment in waiting:
                    self.store.write(segment.key, line[: segment.width].reshape(-1).data)
                    yield segment, line[: segment.width]

    def _as_hidden(self, table: np.ndarray) -> mx.array:
        return mx.array(table).view(self._dtype).reshape(*table.shape[:2], *self._shape)


def in_groups(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    """Groups to compute at once. What a segment continues has to run too, so kin stay together."""
    group: list[Segment] = []
    running, tokens = set[Segment](), 0
    for segment in sorted(segments, key=lambda each: [s.key for s in each.lineage()][::-1]):
        if tokens >= GROUP_TOKENS and segment.parent != group[-1]:  # No row is divided.
            yield group
            group, running, tokens = [], set(), 0
        tokens += sum(each.width for each in segment.lineage() if each not in running)
        running.update(segment.lineage())
        group.append(segment)
    if group:
        yield group


def _tiles(wanted: Sequence[Segment], tile_tokens: int) -> Iterator[tuple[Tile, list[Segment]]]:
    """Tiles for these segments and all that they continue, depth first, with each one's lines."""
    children = defaultdict[Segment | None, list[Segment]](list)
    for segment in {each: None for last in wanted for each in last.lineage()}:
        children[segment.parent].append(segment)
    waiting: list[tuple[list[Segment], Tile | None]]
    waiting = [(lines, None) for lines in _side_by_side(children[None], tile_tokens)]
    for number in itertools.count():
        if not waiting:
            return
        lines, parent = waiting.pop()
        tokens, first = [segment.tokens for segment in lines], lines[0]
        tile = Tile.of(tokens, [np.ones(len(line)) for line in tokens], range(len(lines)))
        tile = replace(tile, number=number, segment=number, parent=parent, offset=first.start)
        yield (tile := replace(tile, is_continued=not first.is_last)), lines
        waiting += ((lines, tile) for lines in _side_by_side(children[first], tile_tokens))


def _side_by_side(siblings: Iterable[Segment], tile_tokens: int) -> list[list[Segment]]:
    """A GPU needs full tiles. On the CPU a segment runs alone, so that it always rounds alike."""
    groups: list[list[Segment]] = []
    for segment in sorted(siblings, key=lambda each: (each.is_last, -each.width)):
        group = groups[-1] if groups and groups[-1][0].is_last and not backend.on_cpu() else []
        if group and len(group) * group[0].width < tile_tokens:
            group.append(segment)
        else:
            groups.append([segment])
    return groups


def _model_key(split: Split, blocks: int, files: str) -> str:
    """All that the entries depend on, apart from their tokens."""
    lower = split.blocks[:blocks]
    kinds = sorted({type(module).__name__ for block in lower for module in block.modules()})
    types = sorted({str(value.dtype) for _, value in tree_flatten([b.parameters() for b in lower])})
    return store_key(files, blocks, kinds, types)


def store_key(*facts: object) -> str:
    """For entries that depend on these facts, and on what computes them."""
    libraries = [version(name) for name in ("mlxtune", "mlx", "mlx-lm")]
    back_end = mx.device_info().get("device_name"), mx.config.get("MLX_ENABLE_TF32", 1)
    parts = FORMAT_VERSION, *facts, libraries, back_end, backend.on_cpu()
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
