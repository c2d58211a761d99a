"""Write a file's rows again with added columns, as CSV, JSONL or Parquet."""

import base64
import codecs
import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.data.read.text import WrittenFloat
from mlxtune.errors import format_list
from mlxtune.prediction.answers import AddedColumns
from mlxtune.prediction.input_file import InputFile
from mlxtune.prediction.journal import Journal
from mlxtune.text import count

_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"\s*[+-]?(\d[\d,]*\.?\d*|\.\d+)([eE][+-]?\d+)?%?\s*")
_GROUP_ROWS = 1024  # A row group of Parquet, which is held in memory.


@dataclass(frozen=True)
class Results:
    """The rows of a file, and the answers to all of them."""

    source: InputFile
    journal: Journal
    added: AddedColumns

    def own_cells(self) -> Iterator[Mapping[str, Any]]:
        return (row.fields for row in self.source.rows())

    def added_cells(self) -> Iterator[Mapping[str, Any]]:
        return map(self.added.cells, self.journal.answers())

    def rows(self) -> Iterator[dict[str, Any]]:
        for own, added in zip(self.own_cells(), self.added_cells(), strict=True):
            yield {**own, **added}


def write_jsonl(path: Path, results: Results) -> None:
    # Half of a surrogate pair is written as JSON's own escape.
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        for row in results.rows():
            file.write(_as_json(row) + "\n")


def write_csv(path: Path, results: Results) -> None:
    """Write text that a spreadsheet would run as a formula with an apostrophe before it."""
    source = results.source
    names = [*source.columns, *results.added.names.values()]
    guarded = 0

    def cell(value: Any) -> str:
        nonlocal guarded
        text = _as_text(value) or ""
        if isinstance(value, str) and _FORMULA.match(text) and not _NUMBER.fullmatch(text):
            guarded += 1
            return "'" + text
        return text

    encoding = "utf-8-sig" if _has_byte_order_mark(source.path) else "utf-8"  # Excel needs one.
    with path.open("w", encoding=encoding, errors="backslashreplace", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(map(cell, names))
        for row in results.rows():
            writer.writerow(cell(row.get(name)) for name in names)
    if guarded:
        notices.warn(
            "formulas-guarded",
            f"An apostrophe is put before {count(guarded, 'cell')} that a spreadsheet would take"
            " for a formula. JSONL and Parquet keep such text as it is.",
        )


def write_parquet(path: Path, results: Results) -> None:
    """Copy a Parquet file's columns with their types, and find a type for any other column."""
    import pyarrow
    from pyarrow import parquet

    source = results.source
    if source.suffix == ".parquet":
        own = _copied_tables(source.path)
    else:
        own = _inferred_tables(results.own_cells, source.columns)
    types = {
        name: pyarrow.float64() if part == "probability" else pyarrow.string()
        for part, name in results.added.names.items()
    }
    added_cells = results.added_cells()

    def joined(table: Any) -> Any:
        rows = list(itertools.islice(added_cells, len(table)))
        for name, kind in types.items():
            table = table.append_column(name, _array([row[name] for row in rows], kind))
        return table

    tables = map(joined, own)
    first = next(tables)
    with parquet.ParquetWriter(path, first.schema) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table)


WRITERS = {".csv": write_csv, ".jsonl": write_jsonl, ".parquet": write_parquet}


def _copied_tables(path: Path) -> Iterator[Any]:
    import pyarrow
    from pyarrow import parquet

    with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        for batch in file.iter_batches(batch_size=_GROUP_ROWS, use_threads=False):
            yield pyarrow.Table.from_batches([batch])


def _inferred_tables(
    read: Callable[[], Iterator[Mapping[str, Any]]], names: list[str]
) -> Iterator[Any]:
    """Yield records as tables of one schema. A column whose values have no common type is text."""
    import pyarrow

    def groups() -> Iterator[dict[str, list[Any]]]:
        rows = read()
        while group := list(itertools.islice(rows, _GROUP_ROWS)):
            yield {name: [row.get(name) for row in group] for name in names}

    types = dict.fromkeys(names, pyarrow.null())
    for _ in range(2):  # The second pass checks the early rows against a type that has widened.
        for group in groups():
            widened = {name: _widened(kind, group[name]) for name, kind in types.items()}
            types = {name: kind for name, kind in widened.items() if kind is not None}
    if mixed := [name for name in names if name not in types]:
        notices.warn(
            "column-as-text",
            f"Parquet has no type for the values of {format_list(mixed)}, so they are written as"
            " text. JSONL keeps them as they are.",
        )
    for group in groups():
        yield pyarrow.table(
            {name: _array(group[name], types.get(name, pyarrow.string())) for name in names}
        )


def _widened(kind: Any, values: list[Any]) -> Any:
    """Return a type of Parquet that holds both `kind` and these values, or None."""
    import pyarrow
    from pyarrow import parquet

    try:
        schemas = [pyarrow.schema({"": each}) for each in (kind, pyarrow.array(values).type)]
        schema = pyarrow.unify_schemas(schemas, promote_options="permissive")
        pyarrow.array(values, schema.types[0])
        parquet.write_table(schema.empty_table(), pyarrow.BufferOutputStream())
    except (pyarrow.ArrowException, OverflowError, UnicodeError):
        return None
    return schema.types[0]


def _array(values: list[Any], kind: Any) -> Any:
    import pyarrow

    if kind == pyarrow.string():
        texts = map(_as_text, values)
        values = [text and text.encode(errors="backslashreplace") for text in texts]
    return pyarrow.array(values, kind)


def _as_text(value: Any) -> str | None:
    """Return a text as it is, and any other value as JSON."""
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value if value is None or isinstance(value, str) else _as_json(value)


def _as_json(value: Any) -> str:
    """Do as `json.dumps` does, but spell each number as it was read, and bytes in base64."""
    if isinstance(value, WrittenFloat):
        return value.text
    if isinstance(value, dict):
        entries = (f"{_as_json(key)}: {_as_json(item)}" for key, item in value.items())
        return "{" + ", ".join(entries) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_as_json, value)) + "]"
    if isinstance(value, bytes):
        value = _as_text(value)
    return json.dumps(value, ensure_ascii=False, default=str)


def _has_byte_order_mark(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(3).startswith((codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
