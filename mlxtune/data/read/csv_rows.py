"""Tables as spreadsheets save them: any common delimiter, and perhaps titles above the header."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import IO, NamedTuple

from mlxtune import notices
from mlxtune.data.read import text
from mlxtune.decoding import decoded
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
    source = text.lines(decoded(file), name)
    top = list(itertools.islice(source, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    header = _find_header(top, name, {*known, *more_names})
    if header is None:
        raise InputError(
            f"{name}:1: no header names a known column, such as text, or prompt and completion."
            " Add one, or name your columns in text_feature, or in prompt_feature and"
            f" completion_feature. The file starts with: {top[0][:80].strip()}"
        )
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
        _check_cells(cells, width, len(columns), header, f"{name}:{line}")
        yield line, dict(zip(columns, cells, strict=False))


def read_csv_as_written(file: IO[bytes], name: str, fields: Collection[str]) -> text.Records:
    """Read a table so that it can be written again: no name is respelled, and no row skipped.

    A line that is wholly empty is a row only in a table of one column.
    """
    source = text.lines(decoded(file), name)
    top = list(itertools.islice(source, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    header = _find_header(top, name, {field.lower() for field in fields})
    if header is None:
        first = next(number for number, line in enumerate(top) if line.strip())
        header = _Header(first, max(_DELIMITERS, key=top[first].count), has_spaces=False)
    if "".join(top[: header.lines_above]).strip():
        notices.warn(
            "titles-left-out",
            f"The header of {name} is on line {header.lines_above + 1}. What is above it is left"
            " out.",
        )
    rows = _rows(itertools.chain(top[header.lines_above :], source), name, header)
    header_line, written = next(rows)
    width = max((number for number, cell in enumerate(written, 1) if cell.strip()), default=1)
    columns: list[str] = []
    for number, cell in enumerate(written, 1):
        if cell in columns and cell.strip():
            raise InputError(f"{name}:{header_line}: two columns are named {cell}. Rename one.")
        columns.append(f"column {number}" if cell in columns else cell)
    for line, cells in _without_blank_lines(rows, keeps_inner=len(columns) == 1):
        if "".join(cells).strip():
            _check_cells(cells, width, len(columns), header, f"{name}:{line}")
        yield line, dict.fromkeys(columns, "") | dict(zip(columns, cells, strict=False))


def _without_blank_lines(
    rows: Iterable[tuple[int, list[str]]], keeps_inner: bool
) -> Iterator[tuple[int, list[str]]]:
    """Leave out the lines without a cell: all of them, or only those at the end."""
    blanks: list[tuple[int, list[str]]] = []
    for line, cells in rows:
        if cells:
            yield from blanks
            blanks.clear()
            yield line, cells
        elif keeps_inner:
            blanks.append((line, cells))


def _check_cells(cells: list[str], width: int, most: int, header: _Header, where: str) -> None:
    """Refuse a row with fewer cells than the header's `width`, or with text beyond the `most`."""
    if len(cells) < width or "".join(cells[most:]).strip():
        raise InputError(
            f"{where}: the row has {len(cells)} cells, but the header has {width}. Put"
            f" double quotes around a cell that holds {header.delimiter!r} or a line break."
        )


def _find_header(top: list[str], name: str, known: set[str]) -> _Header | None:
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
