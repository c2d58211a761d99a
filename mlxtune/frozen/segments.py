"""Cut a row into the segments that are computed and stored as one.

Rounding depends on how positions are cut into tiles. So the cuts follow from a row and its data set
alone, and never from its batch or from what is stored already.
"""

import hashlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np

from mlxtune.engine.batch import tile_edges
from mlxtune.engine.layout import in_common
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.rows import Row

_SAMPLED_TOKENS, _SAMPLED_ROWS = 2**20, 4096


@dataclass(frozen=True)
class Segment:
    """The positions from `start` on that read and predict these `tokens`, after their `parent`.

    `key` stands for all the tokens and all the cuts from the row's beginning up to here.
    """

    key: str
    tokens: np.ndarray = field(compare=False)
    start: int = field(compare=False)
    parent: "Segment | None" = field(compare=False, repr=False)
    is_last: bool = field(compare=False)

    @property
    def width(self) -> int:
        return len(self.tokens) - 1

    @property
    def end(self) -> int:
        return self.start + self.width

    def lineage(self) -> Iterator["Segment"]:
        """Itself, its parent, and so on."""
        segment: Segment | None = self
        while segment:
            yield segment
            segment = segment.parent


class Cutter:
    """Cuts after every tile, and where rows part ways if that saves `tile_cost` positions.

    It goes by a `sample` of the data set.
    """

    def __init__(self, sample: Iterable[Row], tile_tokens: int, tile_cost: int) -> None:
        self._tile_tokens, self._tile_cost = tile_tokens, tile_cost
        self._sample = sorted(_first_examples(sample), key=np.ndarray.tobytes)
        self._common = np.array([in_common(*pair) for pair in pairwise(self._sample)], int)

    def segments(self, row: Row) -> list[list[Segment]]:
        """Those of each of its examples, in order."""
        lines = [example.tokens for example in row.examples]
        # The two examples of a pair share their prompt, whatever the sample holds.
        prompt = Counter({in_common(*pair): 2 for pair in pairwise(lines)})
        return [self._chain(tokens, self._partings(tokens) | prompt) for tokens in lines]

    def _partings(self, tokens: np.ndarray) -> Counter[int]:
        """Each position at which rows of the sample leave this one, and how many do."""
        at = bisect_left(self._sample, tokens.tobytes(), key=np.ndarray.tobytes)
        found = Counter[int]()
        for nearest, further in ((at - 1, self._common[: at - 1][::-1]), (at, self._common[at:])):
            if 0 <= nearest < len(self._sample):
                common = np.append(in_common(tokens, self._sample[nearest]), further)
                places, counts = np.unique(np.minimum.accumulate(common), return_counts=True)
                found.update(dict(zip(places.tolist(), counts.tolist(), strict=True)))
        return found

    def _chain(self, tokens: np.ndarray, partings: Counter[int]) -> list[Segment]:
        width, cuts, together = len(tokens) - 1, [0], partings.total()
        for place, leaving in sorted(partings.items()):
            length = place - cuts[-1]
            # Equal rows share all but their ends, and are stored once without a cut.
            if length >= MIN_WIDTH and place < width - MIN_WIDTH:
                cuts += [place] * (length * (together - 1) >= self._tile_cost)
            together -= leaving
        edges = [0]
        for start, end in pairwise([*cuts, width]):
            inner = tile_edges(tokens[None, start:end], self._tile_tokens)[1:-1]
            edges += [*(start + edge for edge in inner), end]
        chain: list[Segment] = []
        for start, end in pairwise(edges):
            parent, own = chain[-1] if chain else None, tokens[start : end + 1]
            facts = f"{parent and parent.key} {end == width} ".encode() + own.tobytes()
            key = hashlib.blake2b(facts, digest_size=16).hexdigest()
            chain.append(Segment(key, own, start, parent, end == width))
        return chain


def _first_examples(rows: Iterable[Row]) -> Iterator[np.ndarray]:
    total = 0
    for row in islice(rows, _SAMPLED_ROWS):
        yield row.examples[0].tokens
        if (total := total + row.length) > _SAMPLED_TOKENS:
            return
