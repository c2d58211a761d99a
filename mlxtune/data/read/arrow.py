"""Records that come through Arrow: Parquet files, and data sets of the `datasets` library."""

import datetime
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from decimal import Decimal
from typing import IO, Any

import numpy as np
from huggingface_hub.utils import are_progress_bars_disabled

from mlxtune.data.encode.labels import with_class_names
from mlxtune.data.read.text import Records, WrittenFloat
from mlxtune.errors import InputError, first_line

_NARROW_FLOATS = {"float": np.float32, "halffloat": np.float16}  # By Arrow's names for them.


def read_parquet(file: IO[bytes], name: str) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = table.iter_batches(batch_size=64, use_threads=False)
        rows = (row for batch in batches for row in batch.to_pylist())
        yield from numbered(rows, table.schema_arrow)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{name} is not a whole Parquet file ({first_line(error)}). Write it again."
        ) from None


def numbered(rows: Iterable[Any], schema: Any = None) -> Records:
    """Number a table's rows from 1, as records. A set of `datasets` brings its own `schema`."""
    if features := getattr(rows, "features", None):
        schema = features.arrow_schema
    return enumerate((as_record(row, schema) for row in rows), 1)


def as_record(row: dict[Any, Any], schema: Any = None) -> dict[Any, Any]:
    """Convert a table's row to what a JSON file would have held.

    The row keeps its own nulls, as those show which columns the table has.
    """
    return with_class_names(dict.fromkeys(row) | _as_written(row, schema), schema)


def load_dataset(path: str, complaint: str, **options: Any) -> Any:
    """Load a set with `datasets`. `complaint` starts the message if that fails."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{complaint}, and reading it from the Hub needs a package: pip install datasets"
        ) from None
    try:
        with _bars_like_the_hubs(datasets):
            return datasets.load_dataset(path, **options)
    except Exception as error:  # It passes on the errors of every library beneath it.
        raise InputError(
            f"{complaint}, and the Hub did not serve it ({first_line(error)}). Check the name,"
            " the split and the network."
        ) from None


def leave_images_encoded(feature: Any) -> None:
    """Stop `datasets` from decoding the images of a feature, however deep they are in it.

    We decode them ourselves, within our limits, and name the row of a broken one.
    """
    if type(feature).__name__ == "Image":
        feature.decode = False
    inner = feature.values() if isinstance(feature, dict) else [getattr(feature, "feature", None)]
    for each in inner:
        if each:
            leave_images_encoded(each)


@contextmanager
def _bars_like_the_hubs(datasets: Any) -> Iterator[None]:
    """Hide the progress bars of `datasets` while those of the Hub are hidden."""
    hides = are_progress_bars_disabled() and not datasets.are_progress_bars_disabled()
    if hides:
        datasets.disable_progress_bars()
    try:
        yield
    finally:
        if hides:
            datasets.enable_progress_bars()


def _as_written(value: Any, kind: Any) -> Any:
    """Return a value as a person would write it. `kind` is its Arrow type, if that is known."""
    if isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        # Arrow gives every object the keys of all the others, with nulls that nobody wrote.
        present = ((key, item) for key, item in value.items() if item is not None)
        return {key: _as_written(item, _type_of_field(kind, key)) for key, item in present}
    if isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim == 1):
        inner = getattr(kind, "value_type", None)
        return [_as_written(item, inner) for item in value]
    return _scalar_as_written(value, kind)


def _scalar_as_written(value: Any, kind: Any) -> Any:
    if isinstance(value, float) and str(kind) in _NARROW_FLOATS:
        value = _NARROW_FLOATS[str(kind)](value)
    if isinstance(value, np.floating):
        return float(str(value))  # The fewest digits that give this number in its own type.
    if isinstance(value, Decimal):
        text = f"{value:f}"
        return int(text) if text.lstrip("-").isdecimal() else WrittenFloat(text)
    if isinstance(value, datetime.date | datetime.time | datetime.timedelta | uuid.UUID):
        return str(value)
    if isinstance(value, np.datetime64):
        return str(value).replace("T", " ")
    return value.item() if isinstance(value, np.generic) else value


def _type_of_field(kind: Any, name: Any) -> Any:
    index = kind.get_field_index(str(name)) if hasattr(kind, "get_field_index") else -1
    return kind.field(index).type if index >= 0 else None
