"""Cut a row into the segments that are computed and stored as one.

Rounding depends on how positions are cut into tiles. So the cuts follow from a row and its data set
alone, and never from its batch or from what is stored already.
"""

import hashlib
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice, pairwise

import numpy as np

from mlxtune.engine.batch import tile_edges
from mlxtune.engine.layout import in_common
from mlxtune.engine.tile import MIN_WIDTH
from mlxtune.rows import Row

_SAMPLED_TOKENS = 2**20
_SAMPLED_ROWS = 4096


@dataclass(frozen=True)
class Segment:
    """A stretch of a row, which begins at `start` and continues its `parent`.

    Its positions read all but the last of `tokens`, and predict all but the first. `key` stands for
    all the tokens and all the cuts from the row's beginning up to here. If it comes after a
    teacher's context, `context` is the key of the segment with which that ends.
    """

    key: str
    tokens: np.ndarray = field(compare=False)
    start: int = field(compare=False)
    parent: "Segment | None" = field(compare=False, repr=False)
    is_last: bool = field(compare=False)
    context: str = field(compare=False)

    @property
    def width(self) -> int:
        return len(self.tokens) - 1

    @property
    def end(self) -> int:
        return self.start + self.width

    def lineage(self) -> Iterator["Segment"]:
        """Yield this segment, its parent, and so on up to the row's first segment."""
        segment: Segment | None = self
        while segment:
            yield segment
            segment = segment.parent


class Cutter:
    """Cuts rows after every tile, and at the end of a prefix that other rows share.

    A prefix gets a cut of its own if that saves `tile_cost` positions. Which prefixes are shared is
    judged from a `sample` of the data set. A teacher's context always counts as shared.
    """

    def __init__(self, sample: Iterable[Row], tile_tokens: int, tile_cost: int) -> None:
        self._tile_tokens = tile_tokens
        self._tile_cost = tile_cost
        self._sample = sorted(_first_examples(sample), key=np.ndarray.tobytes)
        # The length of the prefix that each row of the sorted sample shares with the next.
        self._common = np.array([in_common(*pair) for pair in pairwise(self._sample)], int)

    def segments(self, row: Row, contexts: dict[str, Segment] | None = None) -> list[list[Segment]]:
        """Return the segments of each of a row's examples, in order.

        Rows that are cut with the same `contexts` hold only one copy of a context between them.
        """
        contexts = {} if contexts is None else contexts
        lines = [example.tokens for example in row.examples]
        # The two examples of a pair share their prompt, whatever the sample holds.
        prompt = Counter({in_common(*pair): 2 for pair in pairwise(lines)})
        context_end = row.context_length - 1  # A segment also holds the token that it predicts.
        chains = []
        for tokens in lines:
            edges = self._edges(tokens, self._shared_prefixes(tokens) | prompt, context_end)
            chains.append(_chain(tokens, edges, context_end, contexts))
        return chains

    def _shared_prefixes(self, tokens: np.ndarray) -> Counter[int]:
        """Count the rows of the sample by the length of the prefix that they share with this."""
        place = bisect_left(self._sample, tokens.tobytes(), key=np.ndarray.tobytes)
        backwards = place - 1, self._common[: place - 1][::-1]
        forwards = place, self._common[place:]
        found = Counter[int]()
        for nearest, further in (backwards, forwards):
            if 0 <= nearest < len(self._sample):
                common = np.append(in_common(tokens, self._sample[nearest]), further)
                lengths, counts = np.unique(np.minimum.accumulate(common), return_counts=True)
                found.update(dict(zip(lengths.tolist(), counts.tolist(), strict=True)))
        return found

    def _edges(
        self, tokens: np.ndarray, shared_prefixes: Counter[int], context_end: int
    ) -> list[int]:
        """Return the positions at which segments begin, followed by the end of the last."""
        width = len(tokens) - 1
        cuts = [0]
        rows_sharing = shared_prefixes.total()
        for place, rows_leaving in sorted(shared_prefixes.items()):
            length = place - cuts[-1]
            # Equal rows share all but their ends, and are stored once without a cut.
            is_wide_enough = length >= MIN_WIDTH and place < width - MIN_WIDTH
            if is_wide_enough and length * (rows_sharing - 1) >= self._tile_cost:
                cuts.append(place)
            rows_sharing -= rows_leaving
        if MIN_WIDTH <= context_end < width:
            cuts = [cut for cut in cuts if abs(cut - context_end) >= MIN_WIDTH]
            insort(cuts, context_end)

        edges = [0]
        for start, end in pairwise([*cuts, width]):
            inner = tile_edges(tokens[None, start:end], self._tile_tokens)[1:-1]
            edges.extend(start + edge for edge in inner)
            edges.append(end)
        return edges


def _chain(
    tokens: np.ndarray, edges: list[int], context_end: int, contexts: dict[str, Segment]
) -> list[Segment]:
    """Make the segments between these edges, each of which continues the one before."""
    chain: list[Segment] = []
    context = ""
    for start, end in pairwise(edges):
        parent = chain[-1] if chain else None
        own = tokens[start : end + 1].copy()  # A view would keep the whole row in memory.
        is_last = end == len(tokens) - 1
        facts = f"{parent.key if parent else None} {is_last} ".encode() + own.tobytes()
        key = hashlib.blake2b(facts, digest_size=16).hexdigest()
        chain.append(Segment(key, own, start, parent, is_last, context))
        if end == context_end:
            context = key
            chain[-1] = contexts.setdefault(key, chain[-1])
    return chain


def _first_examples(rows: Iterable[Row]) -> Iterator[np.ndarray]:
    """Yield the tokens of each row's first example, until the sample is large enough."""
    total = 0
    for row in islice(rows, _SAMPLED_ROWS):
        yield row.examples[0].tokens
        total += row.length
        if total > _SAMPLED_TOKENS:
            return
