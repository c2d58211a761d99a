"""Records that come through Arrow: Parquet files, and data sets of the `datasets` library."""

from collections.abc import Iterable
from typing import IO, Any

from mlxtune.data.read.text import Records
from mlxtune.errors import InputError, first_line


def read_parquet(file: IO[bytes], name: str) -> Records:
    import pyarrow
    from pyarrow import parquet

    try:
        table = parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        batches = table.iter_batches(batch_size=64, use_threads=False)
        yield from numbered(row for batch in batches for row in batch.to_pylist())
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(
            f"{name} is not a whole Parquet file ({first_line(error)}). Write it again."
        ) from None


def numbered(rows: Iterable[Any]) -> Records:
    """A row keeps its own nulls, as those show which columns the table has."""
    return enumerate((dict.fromkeys(row) | _without_nulls(row) for row in rows), 1)


def load_dataset(path: str, complaint: str, **options: Any) -> Any:
    """`complaint` starts the message if that fails."""
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{complaint}, and reading it from the Hub needs a package: pip install datasets"
        ) from None
    try:
        return datasets.load_dataset(path, **options)
    except Exception as error:  # It passes on the errors of every library beneath it.
        raise InputError(
            f"{complaint}, and the Hub did not serve it ({first_line(error)}). Check the name,"
            " the split and the network."
        ) from None


def leave_images_encoded(feature: Any) -> None:
    """We decode them ourselves, within our limits, and name the row of a broken one."""
    if type(feature).__name__ == "Image":
        feature.decode = False
    inner = feature.values() if isinstance(feature, dict) else [getattr(feature, "feature", None)]
    for each in filter(None, inner):
        leave_images_encoded(each)


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, with nulls that nobody wrote."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [_without_nulls(item) for item in value] if isinstance(value, list) else value
