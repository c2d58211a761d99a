"""Tables as spreadsheets save them: any common delimiter, and perhaps titles above the header."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from mlxtune.data.read import text
from mlxtune.errors import InputError, first_line

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20


def read_csv(file: IO[bytes], name: str, fields: Collection[str]) -> text.Records:
    """`fields` are the column names that mean something, by which the header is recognized."""
    known = {field.lower(): field for field in fields}
    source = text.lines(text.decoded(file), name)
    top = list(itertools.islice(source, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    skipped, dialect = _find_header(top, name, known)
    rows = _rows(itertools.chain(top[skipped:], source), name, skipped, dialect)
    header_line, written = next(rows)
    header = [known.get(_plain(cell), cell.strip()) for cell in written]
    for field in fields:
        if header.count(field) > 1:
            raise InputError(f"{name}:{header_line}: two columns are named {field}. Rename one.")
    width = max(number for number, cell in enumerate(header, 1) if cell)
    repeated_header = list(map(_plain, written))
    for line, cells in rows:
        if not "".join(cells).strip() or list(map(_plain, cells)) == repeated_header:
            continue
        if len(cells) < width or "".join(cells[len(header) :]).strip():
            raise InputError(
                f"{name}:{line}: the row has {len(cells)} cells, but the header has {width}. Put"
                f" double quotes around a cell that holds {dialect['delimiter']!r} or a line break."
            )
        yield line, dict(zip(header, cells, strict=False))


def _find_header(top: list[str], name: str, known: Collection[str]) -> tuple[int, dict[str, Any]]:
    """The first line that names a known column, and the dialect in which it names the most."""
    best, found = 0, None
    delimiters = "\t" * name.lower().endswith(".tsv") + _DELIMITERS  # The first wins a tie.
    for (number, line), delimiter in itertools.product(enumerate(top), delimiters):
        cells = line[:10_000].split(delimiter)
        count = len({_plain(cell) for cell in cells} & set(known))
        if count > best and (found is None or found[0] == number):
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            best, found = count, (number, {"delimiter": delimiter, "skipinitialspace": spaced})
    if found is None:
        raise InputError(
            f"{name}:1: no header names a known column, such as text, or prompt and completion."
            " Add one, or name your columns in text_feature, or in prompt_feature and"
            f" completion_feature. The file starts with: {top[0][:80].strip()}"
        )
    return found


def _rows(
    lines: Iterable[str], name: str, skipped: int, dialect: dict[str, Any]
) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(lines, strict=True, **dialect)
    while True:
        line = skipped + reader.line_num + 1
        limit = csv.field_size_limit(text.MAX_ROW_CHARACTERS)  # It is process-wide.
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise text.too_large(f"{name}:{line}") from None
            raise InputError(
                f"{name}:{line}: a quote is out of place ({first_line(error)}). Close each quoted"
                ' cell, and write "" for a quote inside one.'
            ) from None
        finally:
            csv.field_size_limit(limit)
        if cells is None:
            return
        yield line, cells


def _plain(cell: str) -> str:
    return cell.strip().strip('\ufeff"').strip().lower()
