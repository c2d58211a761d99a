"""Give the engine the hidden state at its boundary: read from disk, or computed and stored."""

import copy
import hashlib
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from importlib.metadata import version
from math import prod

import mlx.core as mx
import numpy as np
from mlx.utils import tree_flatten

from mlxtune.device import backend
from mlxtune.device.profile import fixed_profile
from mlxtune.engine import Batch, Engine
from mlxtune.engine.kernels import training
from mlxtune.engine.split import Split
from mlxtune.engine.tile import Tile
from mlxtune.frozen.segments import Cutter, Segment
from mlxtune.frozen.store import HiddenStateStore, NoStore
from mlxtune.rows import Row

FORMAT_VERSION = 2  # Part of the key, so raise it with any change to what an entry holds.
# So many tokens pass each block while it is loaded. Reading a block then takes a fraction of the
# time that computing does, and a kill loses a minute's work on the largest models.
GROUP_TOKENS = 8192


class FrozenCache:
    """The output of a model's lowest `blocks`, by segment.

    `sample` is the start of the data set.
    """

    def __init__(
        self, split: Split, blocks: int, sample: Iterable[Row], store: HiddenStateStore
    ) -> None:
        hidden = split.sample()[0]
        self.blocks = blocks
        self._shape = hidden.shape[2:]
        self._dtype = hidden.dtype
        self.bytes_for_a_token = prod(self._shape) * hidden.itemsize
        # The cuts are part of an entry's key, so they must not follow a measurement and its noise.
        fixed = fixed_profile(split.model)
        self.tile_tokens = fixed.tile_tokens
        self._tile_cost = fixed.tile_cost
        self.cutter = Cutter(sample, self.tile_tokens, self._tile_cost)
        self.store = store

    def only_for(self, rows: Sequence[Row]) -> "FrozenCache":
        """Return a copy that stores nothing, for rows that will not come again."""
        passing = copy.copy(self)
        passing.cutter = Cutter(rows, self.tile_tokens, self._tile_cost)
        passing.store = NoStore()
        return passing

    def hidden(self, engine: Engine, rows: Sequence[Row], tiles: Sequence[Tile]) -> list[mx.array]:
        """Return the hidden state for each of the `tiles` in which these rows run."""
        chains = [chain for row in rows for chain in self.cutter.segments(row)]
        tables = [
            np.empty((*tile.inputs.shape, self.bytes_for_a_token), np.uint8) for tile in tiles
        ]
        places, padding = _places_in(tables, tiles, chains)
        # Each view and each table is popped as it is used, so that its memory can be freed.
        filler = np.zeros(self.bytes_for_a_token, np.uint8)
        for segment, values in self._read_or_compute(engine, list(places)):
            filler = values[0]
            for place, start in places.pop(segment):
                place[:] = values[start : start + len(place)]
        while padding:  # With a real position, since a block may turn zeros into NaN.
            padding.pop()[:] = filler
        return [self._as_hidden(tables.pop(0)) for _ in tiles]

    def picked(
        self,
        engine: Engine,
        rows: Sequence[Row],
        tiles: Sequence[Tile],
        sources: Sequence[np.ndarray],
    ) -> list[mx.array]:
        """Return hidden states of `rows` for the wanted positions of other rows' `tiles`.

        `sources[n][p]` is the position in `rows[n]` that stands for position p of the tiles' row n.
        Positions that are not wanted are zeros.
        """
        chains = [chain for row in rows for chain in self.cutter.segments(row)]
        tables = [
            np.zeros((*tile.inputs.shape, self.bytes_for_a_token), np.uint8) for tile in tiles
        ]
        places = _wanted_places_in(tables, tiles, chains, sources)
        for segment, values in self._read_or_compute(engine, list(places)):
            for line, columns, positions in places.pop(segment):
                line[columns] = values[positions]
        return [self._as_hidden(tables.pop(0)) for _ in tiles]

    def blank(self, tiles: Sequence[Tile]) -> list[mx.array]:
        """Return arrays of ones that take as much memory as those of `hidden` would."""
        tables = [mx.ones((*tile.inputs.shape, *self._shape), self._dtype) for tile in tiles]
        mx.eval(tables)
        return tables

    def segments(self, rows: Iterable[Row], only_wanted: bool = False) -> Iterator[Segment]:
        """Yield each segment of these rows once, up to the first for which there is no room.

        With `only_wanted`, those are left out that `picked` would not read.
        """
        seen = set[str]()
        contexts: dict[str, Segment] = {}
        room = self.store.allowed_bytes()
        for row in rows:
            for segment in itertools.chain.from_iterable(self.cutter.segments(row, contexts)):
                if only_wanted and not row.wanted()[0][segment.start + 1 : segment.end + 1].any():
                    continue
                if segment.key in seen:
                    continue
                seen.add(segment.key)
                yield segment
                room -= segment.width * self.bytes_for_a_token
                if room < 0:
                    return

    def fill(self, engine: Engine, group: Sequence[Segment]) -> None:
        """Compute and store these segments, except those that another run has stored meanwhile."""
        wanted = [segment for segment in group if not self.store.touch(segment.key)]
        if wanted:
            for _ in self._compute_and_store(engine, wanted):
                pass

    def _read_or_compute(
        self, engine: Engine, segments: Sequence[Segment]
    ) -> Iterator[tuple[Segment, np.ndarray]]:
        """Yield each segment with its hidden state, as a line of bytes for each position."""
        missing = []
        for segment in segments:
            if stored := self.store.read(segment.key, segment.width * self.bytes_for_a_token):
                yield segment, np.frombuffer(stored, np.uint8).reshape(segment.width, -1)
            else:
                missing.append(segment)
        for group in in_groups(missing):
            yield from self._compute_and_store(engine, group)

    def _compute_and_store(
        self, engine: Engine, segments: Sequence[Segment]
    ) -> Iterator[tuple[Segment, np.ndarray]]:
        """Run the frozen blocks, and yield each segment with its hidden state once it is stored."""
        tokens = sum(segment.width for segment in segments)
        self.store.make_room(tokens * self.bytes_for_a_token, len(segments))
        layout = list(_tiles(segments, self.tile_tokens))
        wanted = set(segments)  # The layout also has the segments that these continue.
        with training(engine.model, dropout=False):  # Some kernels depend on the mode.
            hidden = engine.hidden_states(Batch([tile for tile, _ in layout], 0))
        for tile, lines in layout:
            table = np.array(hidden.pop(0).view(mx.uint8)).reshape(*tile.inputs.shape, -1)
            mx.synchronize()  # Nothing is stored that the device has not confirmed.
            for segment, line in zip(lines, table, strict=True):
                if segment in wanted:
                    self.store.write(segment.key, line[: segment.width].reshape(-1).data)
                    yield segment, line[: segment.width]

    def _as_hidden(self, table: np.ndarray) -> mx.array:
        return mx.array(table).view(self._dtype).reshape(*table.shape[:2], *self._shape)


def _places_in(
    tables: list[np.ndarray], tiles: Sequence[Tile], chains: list[list[Segment]]
) -> tuple[dict[Segment, list[tuple[np.ndarray, int]]], list[np.ndarray]]:
    """Find the views of the tiles' `tables` that each segment fills, and those that are padding.

    Each of a segment's views comes with the position in the segment at which it starts.
    """
    places = defaultdict(list)
    padding = []
    for tile, table in zip(tiles, tables, strict=True):
        for line, owner in zip(table, tile.owners, strict=False):
            for segment in chains[owner]:
                start = max(segment.start, tile.offset)
                end = min(segment.end, tile.end)
                if start < end:
                    place = line[start - tile.offset : end - tile.offset]
                    places[segment].append((place, start - segment.start))
            row_end = chains[owner][-1].end
            padding.append(line[max(0, row_end - tile.offset) :])
    return places, padding


def _wanted_places_in(
    tables: list[np.ndarray],
    tiles: Sequence[Tile],
    chains: list[list[Segment]],
    sources: Sequence[np.ndarray],
) -> dict[Segment, list[tuple[np.ndarray, np.ndarray, np.ndarray]]]:
    """Find what each segment fills: a table's line, its columns, and positions in the segment."""
    places = defaultdict(list)
    for tile, table in zip(tiles, tables, strict=True):
        for line, owner, wanted in zip(itertools.cycle(table), tile.owners, tile.wanted):
            columns = np.flatnonzero(wanted)
            positions = sources[owner][tile.offset + columns]
            for segment in chains[owner]:
                is_inside = (segment.start <= positions) & (positions < segment.end)
                if is_inside.any():
                    own = positions[is_inside] - segment.start
                    places[segment].append((line, columns[is_inside], own))
    return places


def in_groups(segments: Iterable[Segment]) -> Iterator[list[Segment]]:
    """Divide segments into groups of about `GROUP_TOKENS`, each to be computed at once.

    What a segment continues has to run too, so segments with the same beginning stay together.
    The rows of one context are divided only when they alone have that many tokens after it.
    """

    def keys_from_the_start(segment: Segment) -> list[str]:
        return [each.key for each in segment.lineage()][::-1]

    group: list[Segment] = []
    running = set[Segment]()
    tokens = 0
    after_context = Counter[str]()
    for segment in sorted(segments, key=keys_from_the_start):
        is_full = (after_context[segment.context] or tokens) >= GROUP_TOKENS
        if is_full and segment.parent != group[-1]:  # No row is divided.
            yield group
            group = []
            running.clear()
            tokens = 0
            after_context.clear()
        for each in set(segment.lineage()) - running:
            running.add(each)
            tokens += each.width
            if each.context:
                after_context[each.context] += each.width
        group.append(segment)
    if group:
        yield group


def _tiles(wanted: Sequence[Segment], tile_tokens: int) -> Iterator[tuple[Tile, list[Segment]]]:
    """Lay out these segments and all that they continue, depth first.

    Each tile comes with the segments that are its lines.
    """
    children = defaultdict[Segment | None, list[Segment]](list)
    for segment in dict.fromkeys(each for last in wanted for each in last.lineage()):
        children[segment.parent].append(segment)
    waiting: list[tuple[list[Segment], Tile | None]]
    waiting = [(lines, None) for lines in _side_by_side(children[None], tile_tokens)]
    number = 0
    while waiting:
        lines, parent = waiting.pop()
        first = lines[0]
        tokens = [segment.tokens for segment in lines]
        tile = replace(
            Tile.of(tokens, [np.ones(len(line)) for line in tokens], range(len(lines))),
            number=number,
            segment=number,
            parent=parent,
            offset=first.start,
            is_continued=not first.is_last,
        )
        yield tile, lines
        waiting.extend((group, tile) for group in _side_by_side(children[first], tile_tokens))
        number += 1


def _side_by_side(siblings: Iterable[Segment], tile_tokens: int) -> list[list[Segment]]:
    """Group segments that have the same parent into the lines of tiles.

    A GPU needs full tiles, so the last segments of rows share one. On the CPU each segment runs
    alone, so that it always rounds alike.
    """

    def has_room(lines: list[Segment]) -> bool:
        widest = lines[0]
        return widest.is_last and len(lines) * widest.width < tile_tokens

    groups: list[list[Segment]] = []
    for segment in sorted(siblings, key=lambda each: (each.is_last, -each.width)):
        if groups and has_room(groups[-1]) and not backend.on_cpu():
            groups[-1].append(segment)
        else:
            groups.append([segment])
    return groups


def store_for(split: Split, blocks: int, weights: str, name: str, limit: int) -> HiddenStateStore:
    """Open the store of a model's lowest `blocks`, which may take `limit` bytes.

    `weights` is a text that changes with them. The key has all else that entries depend on, apart
    from their tokens.
    """
    lower = split.blocks[:blocks]
    kinds = sorted({type(module).__name__ for block in lower for module in block.modules()})
    parameters = tree_flatten([block.parameters() for block in lower])
    dtypes = sorted({str(value.dtype) for _, value in parameters})
    return HiddenStateStore(store_key(weights, blocks, kinds, dtypes), name, limit)


def store_key(*facts: object) -> str:
    """Make a store's key from these facts, and from the libraries and the device that compute."""
    libraries = [version(name) for name in ("mlxtune", "mlx", "mlx-lm")]
    back_end = mx.device_info().get("device_name"), mx.config.get("MLX_ENABLE_TF32", 1)
    parts = FORMAT_VERSION, *facts, libraries, back_end, backend.on_cpu()
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
