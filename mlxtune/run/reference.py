"""DPO's reference: the model as the run began, without a second model.

What trains is swapped for its first values, which are read from a file while rows are scored.
Each row is scored once. The sums go into a table on disk, so memory does not grow with the data.
"""

import hashlib
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from mlxtune.config import Config
from mlxtune.data.rows import Row
from mlxtune.engine import Engine
from mlxtune.engine.trees import Arrays, Parameters
from mlxtune.errors import InputError, first_line
from mlxtune.model.adapters import FORMAT_VERSION, StoredWeights
from mlxtune.run import checksums
from mlxtune.run.ranks import Ranks
from mlxtune.run.reference_table import ReferenceTable

WEIGHTS_FILE = "reference.safetensors"
TABLE_FILE = "reference.sqlite"
BASE_FILE = "base.safetensors"  # In scratch, from before a test loaded its adapter.


class Reference:
    """`weights` is None if nothing trains. The ranks tell each other of what they have scored."""

    def __init__(
        self, parameters: Parameters, weights: Path | None, table: Path, ranks: Ranks
    ) -> None:
        self._parameters, self._weights = parameters, weights
        self._table, self._ranks = ReferenceTable(table), ranks
        self._verified: tuple[int, ...] | None = None

    @property
    def is_lost(self) -> bool:
        return self._weights is not None and not self._weights.exists()

    def sums(self, rows: Sequence[Row], score: Callable[[list[Row]], np.ndarray]) -> np.ndarray:
        """Both sides' log-probabilities, (rows, 2). `score` is asked for those not yet known."""
        self.listen()
        keys = [hashlib.blake2b(row.to_bytes(), digest_size=16).hexdigest() for row in rows]
        known = self._table.get(keys)
        if missing := {key: row for key, row in zip(keys, rows, strict=True) if key not in known}:
            with self._parameters.restored():
                self._parameters.put(self.first_values())
                fresh = dict(zip(missing, score(list(missing.values())).tolist(), strict=True))
            self._table.add(fresh)
            self._ranks.post("reference", fresh)
            known |= fresh
        return np.array([known[key] for key in keys], np.float32).reshape(-1, 2)

    def listen(self) -> None:
        """Store what other ranks have scored."""
        for _, entries in self._ranks.take("reference"):
            self._table.add(entries)

    def first_values(self) -> Arrays:
        """The file is verified when it is first read, and again whenever it has been written to."""
        if not (path := self._weights):
            return {}
        try:
            status = path.stat()
            if (version := (status.st_ino, status.st_size, status.st_mtime_ns)) != self._verified:
                checksums.verify(path, required=False)
                self._verified = version
            return StoredWeights.open(path).tensors
        except (OSError, ValueError) as error:
            reason = "its header cannot be read" if isinstance(error, InputError) else None
            raise InputError(
                f"{path}, which holds DPO's reference, is damaged ({reason or first_line(error)})."
                " Restore it, or start a new run with --overwrite."
            ) from None


def reference_for(config: Config, engine: Engine, ranks: Ranks, resumed: bool) -> Reference:
    """A new run's is the model as it is now. A test's is that of the run, or else the base."""
    folder, parameters = Path(config.adapter_path), engine.split.parameters
    home = folder if config.trains and ranks.leads else ranks.scratch

    weights: Path | None = home / WEIGHTS_FILE
    if not parameters:
        weights = None
    elif config.trains and not resumed:
        metadata = {"format": "mlx", "mlxtune_format_version": str(FORMAT_VERSION)}
        checksums.save(home / WEIGHTS_FILE, parameters.get(), metadata)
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
    reference = Reference(parameters, weights, home / TABLE_FILE, ranks)
    if weights:
        StoredWeights(weights, reference.first_values()).check_shapes(engine.model)
    return reference
