"""DPO's reference: the model as the run began, without a second model.

What trains is swapped for its first values, which are read from a file while rows are scored.
Each row is scored once. The sums go into a table on disk, so memory does not grow with the data.
"""

import hashlib
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from mlxtune.config import Config
from mlxtune.data.rows import Row
from mlxtune.engine import Engine
from mlxtune.engine.trees import Parameters
from mlxtune.errors import InputError, MlxtuneError
from mlxtune.model.adapters import StoredWeights, save_weights
from mlxtune.run.ranks import Ranks

FORMAT_VERSION = 1
WEIGHTS_FILE = "reference.safetensors"
TABLE_FILE = "reference.sqlite"
BASE_FILE = "base.safetensors"  # In scratch, from before a test loaded its adapter.


class Reference:
    """`weights` is None if nothing trains. The ranks tell each other of what they have scored."""

    def __init__(
        self, parameters: Parameters, weights: Path | None, table: Path, ranks: Ranks
    ) -> None:
        self._parameters, self._weights = parameters, weights
        self._table, self._ranks = table, ranks
        with self._open() as connection:
            if connection.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise sqlite3.DatabaseError("it was written by a newer mlxtune")
            connection.execute(
                "CREATE TABLE IF NOT EXISTS sums (row PRIMARY KEY, chosen, rejected)"
            )
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")

    def sums(self, rows: Sequence[Row], score: Callable[[list[Row]], np.ndarray]) -> np.ndarray:
        """Both sides' log-probabilities, (rows, 2). `score` is asked for those not yet known."""
        self.listen()
        keys = [hashlib.blake2b(row.to_bytes(), digest_size=16).hexdigest() for row in rows]
        with self._open() as table:
            query = "SELECT chosen, rejected FROM sums WHERE row = ?"
            known = {key: table.execute(query, [key]).fetchone() for key in keys}
        if missing := {key: row for key, row in zip(keys, rows, strict=True) if not known[key]}:
            with self._parameters.restored():
                if self._weights:
                    self._parameters.put(StoredWeights.open(self._weights).tensors)
                known |= zip(missing, score(list(missing.values())).tolist(), strict=True)
            self._store(fresh := [[key, *known[key]] for key in missing])
            self._ranks.post("reference", fresh)
        return np.array([known[key] for key in keys], np.float32).reshape(-1, 2)

    def listen(self) -> None:
        """Store what other ranks have scored."""
        for _, entries in self._ranks.take("reference"):
            self._store(entries)

    def _store(self, entries: list[list[object]]) -> None:
        with self._open() as table:
            table.executemany("INSERT OR IGNORE INTO sums VALUES (?, ?, ?)", entries)

    @contextmanager
    def _open(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._table)) as connection, connection:
                yield connection
        except sqlite3.Error as error:
            raise MlxtuneError(
                f"{self._table}: {error}. Make room on the disk, or delete the file and --resume;"
                " its figures are then computed again."
            ) from None


def reference_for(config: Config, engine: Engine, ranks: Ranks, resumed: bool) -> Reference:
    """A new run's is the model as it is now. A test's is that of the run, or else the base."""
    folder, parameters = Path(config.adapter_path), engine.split.parameters
    home = folder if config.trains and ranks.leads else ranks.scratch

    weights: Path | None = home / WEIGHTS_FILE
    if not parameters:
        weights = None
    elif config.trains and not resumed:
        save_weights(engine.model, home / WEIGHTS_FILE)
    elif (stored := ranks.from_leader(folder / WEIGHTS_FILE)).exists():
        weights = stored
        if config.trains:
            ranks.from_leader(folder / TABLE_FILE)
    elif not config.trains:
        weights = ranks.scratch / BASE_FILE
    else:
        raise InputError(
            f"Cannot resume {folder}: {WEIGHTS_FILE} is missing. Restore it, or start a new run"
            " with --overwrite."
        )
    if weights:
        StoredWeights.open(weights).check_shapes(engine.model)
    return Reference(parameters, weights, home / TABLE_FILE, ranks)
