"""Tables as spreadsheets save them: any common delimiter, and perhaps titles above the header."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import IO, NamedTuple

from mlxtune.data.read import text
from mlxtune.errors import InputError, first_line

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20


class _Header(NamedTuple):
    """How many lines are above a table's header, and how its cells are set apart."""

    lines_above: int
    delimiter: str
    has_spaces: bool  # After each delimiter.


def read_csv(
    file: IO[bytes], name: str, fields: Collection[str], more_names: Collection[str] = ()
) -> text.Records:
    """Read a table's rows as records.

    `fields` are the column names that mean something. They or `more_names` show the header.
    """
    known = {field.lower(): field for field in fields}
    source = text.lines(text.decoded(file), name)
    top = list(itertools.islice(source, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    header = _find_header(top, name, {*known, *more_names})
    rows = _rows(itertools.chain(top[header.lines_above :], source), name, header)
    header_line, written = next(rows)
    columns = [known.get(_plain(cell), cell.strip()) for cell in written]
    for field in fields:
        if columns.count(field) > 1:
            raise InputError(f"{name}:{header_line}: two columns are named {field}. Rename one.")
    width = max(number for number, column in enumerate(columns, 1) if column)
    columns = [column or f"column {number}" for number, column in enumerate(columns, 1)]
    repeated_header = list(map(_plain, written))
    for line, cells in rows:
        if not "".join(cells).strip() or list(map(_plain, cells)) == repeated_header:
            continue
        if len(cells) < width or "".join(cells[len(columns) :]).strip():
            raise InputError(
                f"{name}:{line}: the row has {len(cells)} cells, but the header has {width}. Put"
                f" double quotes around a cell that holds {header.delimiter!r} or a line break."
            )
        yield line, dict(zip(columns, cells, strict=False))


def _find_header(top: list[str], name: str, known: set[str]) -> _Header:
    """Find the first line that names a known column, and the delimiter with which it names most.

    A title such as `Text,,` gives way to a fuller header, if there are only titles between them.
    """
    delimiters = _DELIMITERS  # The first wins a tie.
    if name.lower().endswith(".tsv"):
        delimiters = "\t" + delimiters
    found: _Header | None = None
    for number, line in enumerate(top):
        ways = {delimiter: line[:10_000].split(delimiter) for delimiter in delimiters}
        named = {key: len(known.intersection(map(_plain, cells))) for key, cells in ways.items()}
        delimiter = max(named, key=lambda key: named[key])
        cells = ways[delimiter]
        if not named[delimiter]:
            continue
        if found is None or _are_titles(
            top[found.lines_above : number], cells, delimiter, named[delimiter]
        ):
            has_spaces = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            found = _Header(number, delimiter, has_spaces)
    if found is None:
        raise InputError(
            f"{name}:1: no header names a known column, such as text, or prompt and completion."
            " Add one, or name your columns in text_feature, or in prompt_feature and"
            f" completion_feature. The file starts with: {top[0][:80].strip()}"
        )
    return found


def _are_titles(lines: list[str], header: list[str], delimiter: str, named: int) -> bool:
    """Tell whether the `lines` are titles above a `header` that has `named` known columns.

    A spreadsheet pads each title with empty cells. Without those, the header has to follow at once.
    """
    rows = [line.split(delimiter) for line in lines if line.strip()]
    if max(map(_filled_cells, rows)) != 1 or _filled_cells(header) <= 1:
        return False
    is_padded = all(len(row) > 1 for row in rows)
    return is_padded or (len(rows) == 1 and named > 1)


def _filled_cells(cells: list[str]) -> int:
    return sum(1 for cell in cells if _plain(cell))


def _rows(lines: Iterable[str], name: str, header: _Header) -> Iterator[tuple[int, list[str]]]:
    """Yield the cells of each row, with the line on which it starts."""
    reader = csv.reader(
        lines, strict=True, delimiter=header.delimiter, skipinitialspace=header.has_spaces
    )
    while True:
        line = header.lines_above + reader.line_num + 1
        limit = csv.field_size_limit(text.MAX_ROW_CHARACTERS)  # It is process-wide.
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):  # The csv module has one class for all its errors.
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
