"""Tables as spreadsheets save them: any common delimiter, and perhaps titles above the header."""

import csv
import itertools
from collections.abc import Collection, Iterable, Iterator
from typing import IO, Any

from mlxtune.data.read import text
from mlxtune.errors import InputError, first_line

_DELIMITERS = ",;\t|"
_HEADER_WITHIN = 20


def read_csv(
    file: IO[bytes], name: str, fields: Collection[str], more_names: Collection[str] = ()
) -> text.Records:
    """`fields` are the column names that mean something. They or `more_names` show the header."""
    known = {field.lower(): field for field in fields}
    source = text.lines(text.decoded(file), name)
    top = list(itertools.islice(source, _HEADER_WITHIN))
    if not "".join(top).strip():
        return
    skipped, dialect = _find_header(top, name, {*known, *more_names})
    rows = _rows(itertools.chain(top[skipped:], source), name, skipped, dialect)
    header_line, written = next(rows)
    header = [known.get(_plain(cell), cell.strip()) for cell in written]
    for field in fields:
        if header.count(field) > 1:
            raise InputError(f"{name}:{header_line}: two columns are named {field}. Rename one.")
    width = max(number for number, cell in enumerate(header, 1) if cell)
    header = [cell or f"column {number}" for number, cell in enumerate(header, 1)]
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
    """The first line that names a known column, and the dialect in which it names the most.

    A title such as `Text,,` gives way to a fuller header, if there are only titles between them.
    """
    found: tuple[int, dict[str, Any]] | None = None
    delimiters = "\t" * name.lower().endswith(".tsv") + _DELIMITERS  # The first wins a tie.
    for number, line in enumerate(top):
        ways = {delimiter: line[:10_000].split(delimiter) for delimiter in delimiters}
        named = {key: len({*map(_plain, cells)} & {*known}) for key, cells in ways.items()}
        cells = ways[delimiter := max(named, key=named.__getitem__)]
        above = top[found[0] : number] if found else []
        if named[delimiter] and (
            not above or _are_titles(above, cells, delimiter, named[delimiter])
        ):
            spaced = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:])
            found = number, {"delimiter": delimiter, "skipinitialspace": spaced}
    if found is None:
        raise InputError(
            f"{name}:1: no header names a known column, such as text, or prompt and completion."
            " Add one, or name your columns in text_feature, or in prompt_feature and"
            f" completion_feature. The file starts with: {top[0][:80].strip()}"
        )
    return found


def _are_titles(lines: list[str], header: list[str], delimiter: str, named: int) -> bool:
    """A spreadsheet pads each with empty cells. Without those, the header has to follow at once."""
    rows = [line.split(delimiter) for line in lines if line.strip()]
    filled = [sum(bool(_plain(cell)) for cell in row) for row in (*rows, header)]
    is_padded = all(len(row) > 1 for row in rows)
    return max(filled[:-1]) == 1 < filled[-1] and (is_padded or (len(rows) == 1 and named > 1))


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
