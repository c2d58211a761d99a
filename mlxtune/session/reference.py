"""An objective's reference: the model as the run began, without a second model.

What trains is swapped for its first values, which are read from a file while rows are scored.
Each row is scored once. The sums go into a table on disk, so memory does not grow with the data.
"""

import hashlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np

from mlxtune.config.stored import run_folder
from mlxtune.engine import Engine
from mlxtune.engine.trees import Arrays, Parameters
from mlxtune.errors import InputError, as_option, first_line
from mlxtune.model.adapter_files import METADATA, StoredWeights
from mlxtune.rows import Example, Row
from mlxtune.session import checksums
from mlxtune.session.ranks import Ranks
from mlxtune.session.reference_table import ReferenceTable

WEIGHTS_FILE = "reference.safetensors"
TABLE_FILE = "reference.sqlite"


class Reference:
    """Scores rows under the values in the file `weights`, which is None if nothing trains.

    If it `is_new`, `start` writes that file. The ranks tell each other of what they have scored.
    """

    def __init__(
        self, parameters: Parameters, weights: Path | None, table: Path, ranks: Ranks, is_new: bool
    ) -> None:
        self._parameters = parameters
        self._weights = weights
        self._is_new = is_new
        self._table = ReferenceTable(table)
        self._ranks = ranks
        self._verified: tuple[int, ...] | None = None

    @property
    def is_lost(self) -> bool:
        return self._weights is not None and not self._weights.exists()

    def start(self) -> None:
        """If the reference is new, store the model's present values as its weights."""
        if self._is_new and self._weights:
            checksums.save(self._weights, self._parameters.get(), METADATA)
        self._is_new = False

    def added_to(
        self, rows: Sequence[Row], score: Callable[[list[Row]], list[list[float]]]
    ) -> list[Row]:
        """Return the rows with the extra `reference`. `score` is asked for those not yet known."""
        self.listen()
        keys = [_key(row) for row in rows]
        known = self._table.get(keys)
        missing = {key: row for key, row in zip(keys, rows, strict=True) if key not in known}
        if missing:
            with self.in_the_model():
                fresh = dict(zip(missing, score(list(missing.values())), strict=True))
            self._table.add(fresh)
            self._ranks.post("reference", fresh)
            known |= fresh
        return [_with_sums(row, known[key]) for key, row in zip(keys, rows, strict=True)]

    @contextmanager
    def in_the_model(self) -> Iterator[None]:
        """Swap the reference's values into the model for a while."""
        with self._parameters.restored():
            self._parameters.put(self.first_values())
            yield

    def listen(self) -> None:
        """Store what other ranks have scored."""
        for _, entries in self._ranks.take("reference"):
            self._table.add(entries)

    def first_values(self) -> Arrays:
        """Read the reference's values. The file is verified at first, and whenever it changes."""
        path = self._weights
        if not path:
            return {}
        if self._is_new:  # Nothing trains before `start`.
            return self._parameters.get()
        try:
            status = path.stat()
            version = (status.st_ino, status.st_size, status.st_mtime_ns)
            if version != self._verified:
                checksums.verify(path, required=False)
                self._verified = version
            return StoredWeights.open(path).tensors
        except (OSError, ValueError) as error:
            is_unreadable = isinstance(error, InputError)
            reason = "its header cannot be read" if is_unreadable else first_line(error)
            raise InputError(
                f"{path}, which holds the reference, is damaged ({reason})."
                f" Restore it, or start a new run with {as_option('overwrite')}."
            ) from None


def reference_for(
    place: Path, engine: Engine, ranks: Ranks, trains: bool, resumed: bool
) -> Reference:
    """Make the reference for the run or the adapter at `place`.

    A run's reference is the model that it started from. A test's is that of the run which it tests,
    or else the base model.
    """
    parameters = engine.split.parameters
    folder = place if trains else run_folder(place)
    home = place if trains and ranks.leads else ranks.scratch  # Where this rank may write.
    weights = home / WEIGHTS_FILE
    is_new = True
    if parameters and (resumed or not trains):
        stored = ranks.from_leader(folder / WEIGHTS_FILE)
        if stored.exists():
            weights = stored
            is_new = False
            if trains:
                ranks.from_leader(folder / TABLE_FILE)
        elif trains:
            raise InputError(
                f"Cannot resume {folder}: {WEIGHTS_FILE} is missing. Restore it, or start a new run"
                f" with {as_option('overwrite')}."
            )
    reference = Reference(
        parameters, weights if parameters else None, home / TABLE_FILE, ranks, is_new
    )
    if not is_new:
        StoredWeights(weights, reference.first_values()).check_shapes(engine.model)
    elif not trains:
        reference.start()
    return reference


def _key(row: Row) -> str:
    """Hash a row without its extras, which do not change its log-probabilities."""
    examples = tuple(Example(example.tokens, example.weights) for example in row.examples)
    plain = replace(row, examples=examples)
    return hashlib.blake2b(plain.to_bytes(), digest_size=16).hexdigest()


def _with_sums(row: Row, sums: list[float]) -> Row:
    examples = tuple(example.with_extras() for example in row.examples)
    for example, total in zip(examples, sums, strict=True):
        example.extras["reference"] = np.array(total, np.float32)  # It may not be finite.
    return replace(row, examples=examples)
