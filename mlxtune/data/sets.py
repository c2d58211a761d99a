"""A set of stored rows, and its division into a training set and a seeded hold-out."""

import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from math import ceil

import numpy as np

from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.pipeline import as_row, encode, why_useless
from mlxtune.data.read.sources import Part
from mlxtune.data.store import RowStore
from mlxtune.errors import InputError
from mlxtune.rows import Row


@dataclass(frozen=True)
class RowSet:
    """All rows of a store, or those `chosen`."""

    store: RowStore
    encoder: Encoder
    chosen: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.store if self.chosen is None else self.chosen)

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: int) -> Row:
        """Return a row. A caller's own sequence is asked again, as it may vary its rows."""
        part, line = self.place(index)
        if part.sequence is None or self.encoder.packing:
            return self.stored(index)
        found = encode(part.sequence[line], part, line, self.encoder)
        row = as_row(found, self.encoder, part.origin(line))
        if why_useless(row):
            raise InputError(f"{row.origin} now has no token to learn. Return another row.")
        return row

    def stored(self, index: int) -> Row:
        """Return a row as it was when the set was tokenized."""
        return self.store[self._index_in_store(index)]

    def size(self, index: int) -> int:
        return self.store.size(self._index_in_store(index))

    def place(self, index: int) -> tuple[Part, int]:
        """Return the part and the line that a row came from."""
        return self.store.place(self._index_in_store(index))

    def origin(self, index: int) -> str:
        """Name a row for the user, as in "train.jsonl:7"."""
        part, line = self.place(index)
        return part.origin(line)

    def identities(self) -> np.ndarray:
        """Return the `Identity` of each row, in the shape (rows, 2)."""
        identities = self.store.identities()
        return identities if self.chosen is None else identities[self.chosen]

    def where(self, is_wanted: np.ndarray) -> "RowSet":
        """Return the rows for which the mask is true."""
        if is_wanted.all() and self.chosen is None:
            return self
        places = np.flatnonzero(is_wanted).astype(np.int32)
        return replace(self, chosen=places if self.chosen is None else self.chosen[places])

    def divide_by_place(self, fraction: float, seed: int) -> tuple["RowSet", "RowSet"]:
        """Return rows to train on and rows to hold out, divided by position as a stream is."""
        is_held = np.zeros(len(self), bool)
        is_held[places_held_out(len(self), fraction, seed)] = True
        return self.where(~is_held), self.where(is_held)

    def _index_in_store(self, index: int) -> int:
        return int(index if self.chosen is None else self.chosen[index])


def places_held_out(count: int, fraction: float, seed: int) -> np.ndarray:
    """Return the numbers of the rows to hold out among `count`. At least one row is left."""
    picks = itertools.takewhile(lambda index: index < count, held_out_numbers(fraction, seed))
    return np.fromiter(picks, np.int32)[: max(0, count - 1)]


def held_out_numbers(fraction: float, seed: int) -> Iterator[int]:
    """Yield rising row numbers without end: one drawn from each stretch of 1 / `fraction` rows.

    So the hold-out is spread over the file, and a stream can be divided as it passes.
    """
    rows, stretches = (1 / Fraction(str(fraction))).as_integer_ratio()
    edges = (ceil(stretch * rows / stretches) for stretch in itertools.count())
    for start, stop in itertools.pairwise(edges):
        draw = hashlib.blake2b(f"{seed} {start}".encode(), digest_size=8).digest()
        yield start + int.from_bytes(draw) % (stop - start)
