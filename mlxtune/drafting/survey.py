"""Read a whole training set, and say what its columns hold."""

import csv
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxtune.config import Config
from mlxtune.data.classes import MOST_CLASSES
from mlxtune.data.encode import marks
from mlxtune.data.encode.forms import field_names
from mlxtune.data.encode.messages import holds_messages
from mlxtune.data.encode.record import ANSWER_NAMES, LABEL_NAMES, PROMPT_NAMES, is_blank
from mlxtune.data.pipeline import plain_opener
from mlxtune.data.read.files import read_file
from mlxtune.data.read.sources import Part, Source, find_sources
from mlxtune.data.read.text import Records
from mlxtune.decoding import decoded

NAMES_OF_VERDICTS = ("feedback", "rating", "vote", "thumbs", "verdict", "quality")
_NAMES_OF_RESULTS = ("answer", "completion", "output", "response", "result", "solution")
_MOST_COLUMNS = 200
_LONGEST_CLASS = 80  # In characters.
_MOST_WORDS_IN_A_CLASS = 5  # On average.
_MOST_NUMBERED_CLASSES = 10  # More numbers are amounts, unless they count up from 0 or 1.
_MOST_UNREPEATED = 0.05  # A share of the rows. With more, new rows would bring new answers.
_BOOKKEEPING = re.compile(
    r"(^|[\W_])(id|uuid|guid|idx|index|url|date|timestamp|created|updated|split|fold)s?([\W_]|$)"
    r"|^unnamed|^column 1$|(?-i:[a-z]I[dD]$)",
    re.IGNORECASE,
)
_HEADER_WITHIN = 20  # Lines.


@dataclass
class ColumnSurvey:
    """What one column holds: its first distinct `values`, and how many `rows` fill it.

    `cells` also counts the rows in which it is empty, and `phrases` the values with several words.
    """

    name: str
    rows: int = 0
    cells: int = 0
    phrases: int = 0
    values: Counter[str] = field(default_factory=Counter)
    has_messages: bool = False
    _first_rows: dict[str, int] = field(default_factory=dict)
    _pattern: int = 0  # A digest of which rows have equal values.

    def add(self, value: Any) -> None:
        self.cells += 1
        if is_blank(value):
            return
        self.rows += 1
        self.has_messages = self.has_messages or holds_messages(value)
        self.phrases += _is_a_phrase(value)
        if len(self.values) > MOST_CLASSES:
            return
        if isinstance(value, str | int | float):
            text = str(value)[: _LONGEST_CLASS + 1]
        else:  # Lists and the like all count as different.
            text = f"row {self.rows}"
        self.values[text] += 1
        self._pattern = hash((self._pattern, self._first_rows.setdefault(text, self.rows)))

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def is_verdict(self) -> bool:
        """Whether each value could call an answer good or bad."""
        return all(marks.verdict(value) is not None for value in self.values)

    @property
    def has_good_and_bad(self) -> bool:
        return {True, False} <= {marks.verdict(value) for value in self.values}

    @property
    def has_numbers(self) -> bool:
        return all(re.fullmatch(r"[-+]?\d+(\.\d+)?", value.strip()) for value in self.values)

    @property
    def has_few_values(self) -> bool:
        """Whether it has a limited number of short values, which repeat."""
        is_short = all(len(value) <= _LONGEST_CLASS for value in self.values)
        is_limited = 2 <= len(self.values) <= min(MOST_CLASSES, self.rows // 2)
        return is_short and is_limited and not self.has_messages

    @property
    def has_classes(self) -> bool:
        """Whether its few values are labels, and not sentences, amounts or open-ended answers."""
        if not self.has_few_values or self.key in LABEL_NAMES:
            return self.has_few_values
        kinds = len(self.values)
        if self.has_numbers and kinds > _MOST_NUMBERED_CLASSES:
            numbers = sorted(map(float, self.values))
            counts_up = numbers in (list(range(kinds)), list(range(1, kinds + 1)))
            return counts_up and self.key not in _NAMES_OF_RESULTS
        words = sum(len(value.split()) for value in self.values)
        unrepeated = sum(rows == 1 for rows in self.values.values())
        is_closed = unrepeated <= max(2, _MOST_UNREPEATED * self.rows)
        return is_closed and words <= _MOST_WORDS_IN_A_CLASS * kinds

    @property
    def has_texts(self) -> bool:
        """Whether it holds running text, as opposed to codes, numbers, dates or a few values."""
        if self.key in PROMPT_NAMES and self.key != "user":  # That may also be a user's name.
            return True
        is_varied = len(self.values) > 1 and not self.has_classes
        return is_varied and not self.has_messages and 2 * self.phrases >= self.rows

    @property
    def is_bookkeeping(self) -> bool:
        """Whether its name says that it holds ids, dates or the like."""
        return bool(_BOOKKEEPING.search(self.name))

    def repeats(self, other: "ColumnSurvey") -> bool:
        """Tell whether it divides the rows exactly as another column does."""
        return self._pattern == other._pattern and len(self.values) < self.rows


def _is_a_phrase(value: Any) -> bool:
    """Tell whether a value is mostly letters, in several words or in a script without spaces."""
    if not isinstance(value, str):
        return False
    start = value[:200].strip()
    has_words = " " in start or not start.isascii()
    return has_words and 2 * sum(map(str.isalpha, start)) >= len(start.replace(" ", ""))


@dataclass(frozen=True)
class Survey:
    """The set's `columns` that are not empty, by their names in lower case."""

    name: str
    rows: int
    columns: dict[str, ColumnSurvey]

    @classmethod
    def of(cls, config: Config) -> "Survey":
        return cls.of_sources(find_sources(config, {"train": config.given_rows}))

    @classmethod
    def of_sources(cls, sources: list[Source]) -> "Survey":
        parts = [part for source in sources for part in source.parts.get("train", [])]
        columns: dict[str, ColumnSurvey] = {}
        rows = 0
        for record in _records(parts):
            rows += 1
            for key, value in record.items():
                name = str(key).strip()
                if name.lower() not in columns and len(columns) < _MOST_COLUMNS:
                    columns[name.lower()] = ColumnSurvey(name)
                if name.lower() in columns:
                    columns[name.lower()].add(value)
        filled = {key: column for key, column in columns.items() if column.rows}
        return cls(parts[0].name if parts else "", rows, filled)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self.columns

    def __getitem__(self, name: str) -> ColumnSurvey:
        return self.columns[name.lower()]

    @property
    def is_alpaca(self) -> bool:
        return "instruction" in self and ("output" in self or "response" in self)

    def has_prompt(self, config: Config) -> bool:
        """Tell whether it has a column that `prompt_feature` names."""
        return any(name in self for name in config.prompt_columns)

    def named(self, names: tuple[str, ...]) -> list[str]:
        """Return the columns that have one of these names, as the file spells them."""
        return [column.name for key, column in self.columns.items() if key in names]


def _records(parts: list[Part]) -> Iterator[Mapping[Any, Any]]:
    for part in parts:
        yield from (record for _, record in _read(part) if isinstance(record, Mapping))


def _read(part: Part) -> Records:
    """Read a part's records. A header is also recognized by names that no setting has yet."""
    path = Path(part.name)
    if part.sequence is not None or part.documents or not path.is_file():
        return part.records(plain_opener)
    names = [*PROMPT_NAMES, *ANSWER_NAMES]
    if path.suffix.lower() in (".csv", ".tsv"):
        usual = {name.lower() for name in (*names, *field_names(part.features))}
        names += _unusual_header(path, usual)
    return read_file(path, part.features, plain_opener, names)


def _unusual_header(path: Path, usual: set[str]) -> list[str]:
    """Return the names in a table's first full line, if no line has two `usual` ones.

    There are none if that line looks like the rows below it, as in a table without a header.
    """
    tables = []
    with suppress(OSError, UnicodeError, csv.Error), path.open("rb") as file:  # Reading says why.
        text = decoded(file)
        top = [text.readline(10_000) for _ in range(_HEADER_WITHIN)]
        for delimiter in ",;\t|":
            lines = csv.reader(top, delimiter=delimiter)
            cells = ([cell.strip().lower() for cell in line] for line in lines)
            tables.append([line for line in cells if sum(map(bool, line)) > 1])
    table = max(tables, key=len, default=[])
    if not table or any(len(usual.intersection(line)) > 1 for line in table):
        return []
    [(width, _)] = Counter(map(len, table)).most_common(1)
    header, *below = (line for line in table if len(line) == width)
    for name, *values in zip(header, *below, strict=True):
        if name and (name in values or not any(map(str.isalpha, name))):
            return []
    return [name for name in header if name]
