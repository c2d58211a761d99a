"""Rows as a program has them, such as a DataFrame or a generator, as a sequence of records."""

import itertools
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mlxtune.config import Config
from mlxtune.data.read import arrow
from mlxtune.errors import InputError

_MOST_ROWS = 100_000  # An iterable that has more may have no end.

Rows = Sequence[Any] | Iterable[Any]
"""A list, a generator, a DataFrame, a dictionary of columns, or a set of `datasets`."""


def given_sets(train: Any, valid: Any, config: Config) -> dict[str, Sequence[Any] | None]:
    """Convert `train_data` and `valid_data`. A stream is read as far as the run needs it."""
    wanted: dict[str, int] = {}
    if config.streaming:
        trained = config.iters * config.batch_size + config.shuffle_buffer
        wanted["train"] = math.ceil(trained / (1 - config.valid_fraction))
        if config.val_batches >= 0:
            wanted["valid"] = max(1, config.val_batches) * config.batch_size
    return {
        split: None if rows is None else as_sequence(rows, f"{split}_data", wanted.get(split))
        for split, rows in {"train": train, "valid": valid}.items()
    }


def as_sequence(given: Any, name: str, wanted: int | None = None) -> Sequence[Any]:
    """Return rows that can be counted and indexed. A sequence of the caller's stays as it is.

    Of an iterable that has no length, only the first `wanted` rows are read, if that is given.
    """
    if isinstance(given, str | bytes) or hasattr(given, "__fspath__"):
        hint = " Name a file in the config, as data." if name.endswith("_data") else ""
        raise InputError(f"{name} should be a list, even if it has one entry.{hint}")
    rows = _of_datasets(given, name, wanted)
    if rows is None:
        rows = _of_table(given, name)
    if rows is not None:
        return rows
    if isinstance(given, Mapping) and 0 not in given:
        return _of_columns(given, name)
    if hasattr(given, "__len__") and hasattr(given, "__getitem__"):
        return given
    if isinstance(given, Iterable):
        return _read(given, name, wanted)
    raise InputError(
        f"{name} should be a list, a table or a generator, not {type(given).__name__}."
    )


def _of_datasets(given: Any, name: str, wanted: int | None) -> Sequence[Any] | None:
    """Convert a set of the `datasets` library. Return None for anything else."""
    if _is_instance(given, "datasets", "DatasetDict") or _is_instance(
        given, "datasets", "IterableDatasetDict"
    ):
        example = str(next(iter(given), "train"))
        raise InputError(
            f"{name} has the splits {', '.join(given)}. Pass one, such as {name}[{example!r}]."
        )
    if _is_instance(given, "datasets", "Dataset"):
        has_transform = given.format["type"] == "custom"  # It may vary its rows.
        return given if has_transform else _DatasetRows(given.with_format(None))
    if _is_instance(given, "datasets", "IterableDataset"):
        return _read((row for _, row in arrow.numbered(given.with_format(None))), name, wanted)
    return None


def _of_table(given: Any, name: str) -> list[Any] | None:
    """Convert a table of polars, Arrow or pandas. Return None for anything else."""
    if _is_instance(given, "polars", "DataFrame"):
        given = given.to_arrow()
    if _is_instance(given, "pyarrow", "Table"):
        return [arrow.as_record(row, given.schema) for row in given.to_pylist()]
    if _is_instance(given, "pandas", "DataFrame"):
        return _of_columns(dict(given.items()), name)
    if _is_instance(given, "pandas", "Series"):  # Indexing it would go by its labels.
        return _cells(given)
    return None


class _DatasetRows(Sequence[Any]):
    """The records of a `datasets.Dataset`, which stay on disk until they are asked for."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._schema = dataset.features.arrow_schema

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: Any) -> Any:
        return arrow.as_record(self._dataset[index], self._schema)


def _is_instance(given: Any, library: str, kind: str) -> bool:
    """Do as `isinstance` does, without importing a library that the caller has not."""
    return isinstance(given, getattr(sys.modules.get(library), kind, ()))


def _of_columns(columns: Mapping[Any, Any], name: str) -> list[Any]:
    """Turn a dictionary of columns into a record for each row."""
    import pyarrow

    for key, column in columns.items():
        if not _is_a_column(column):
            raise InputError(
                f"{name} should be a list, even if it has one entry. If it is a dictionary of"
                f" columns, give {key} a value for each row."
            )
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{key} has {len(column):,}" for key, column in columns.items())
        raise InputError(
            f"The columns of {name} differ in length: {lengths}. Give each a value for every row."
        )
    lines = zip(*map(_cells, columns.values()), strict=True)
    schema = pyarrow.schema(
        (str(key), column.dtype.pyarrow_dtype)
        for key, column in columns.items()
        if _is_instance(getattr(column, "dtype", None), "pandas", "ArrowDtype")
    )
    return [arrow.as_record(dict(zip(columns, line, strict=True)), schema) for line in lines]


def _is_a_column(value: Any) -> bool:
    """Tell a column from the field of one record, which may be a text or a list of messages."""
    if isinstance(value, str | bytes | Mapping) or not hasattr(value, "__len__"):
        return False
    first = next(iter(value), None)
    return not (isinstance(first, Mapping) and ("role" in first or "from" in first))


def _cells(column: Any) -> list[Any]:
    """Return a column's values, with None where pandas has one of its marks for an empty cell."""
    if not _is_instance(column, "pandas", "Series"):
        return list(column)
    cells = zip(column.array, column.isna(), strict=True)
    return [None if is_empty else value for value, is_empty in cells]


def _read(given: Iterable[Any], name: str, wanted: int | None) -> list[Any]:
    """Read the `wanted` rows of an iterable, or all if it has an end."""
    rows = list(itertools.islice(given, wanted or _MOST_ROWS + 1))
    if not rows:
        raise InputError(
            f"{name} gave no rows. A generator can be read only once, so make it anew."
        )
    if not wanted and len(rows) > _MOST_ROWS:
        remedy = "take some rows with itertools.islice"
        if name == "train_data":
            remedy = "set streaming: true, which reads as many as iters needs"
        raise InputError(
            f"{name} has not ended after {_MOST_ROWS:,} rows. If it does end, pass list({name})."
            f" If not, {remedy}."
        )
    return rows
