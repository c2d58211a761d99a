"""Read a whole training set, and say what its columns hold."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mlxtune.config import Config
from mlxtune.data.encode import marks
from mlxtune.data.encode.messages import holds_messages
from mlxtune.data.encode.record import ANSWER_NAMES, PROMPT_NAMES, is_blank
from mlxtune.data.pipeline import plain_opener
from mlxtune.data.read.files import read_file
from mlxtune.data.read.sources import Part, find_sources
from mlxtune.data.read.text import Records

_MOST_COLUMNS = 200
_MOST_VALUES = 200
_LONGEST_CLASS = 80  # In characters.


@dataclass
class ColumnSurvey:
    """What one column holds: its first distinct `values`, and how many `rows` fill it."""

    name: str
    rows: int = 0
    values: set[str] = field(default_factory=set)
    has_messages: bool = False

    def add(self, value: Any) -> None:
        self.rows += 1
        self.has_messages = self.has_messages or holds_messages(value)
        if len(self.values) > _MOST_VALUES:
            return
        if isinstance(value, str | int | float):
            self.values.add(str(value)[: _LONGEST_CLASS + 1])
        else:  # Lists and the like all count as different.
            self.values.add(f"row {self.rows}")

    @property
    def is_verdict(self) -> bool:
        """Whether each value could call an answer good or bad."""
        return all(marks.verdict(value) is not None for value in self.values)

    @property
    def has_good_and_bad(self) -> bool:
        return {True, False} <= {marks.verdict(value) for value in self.values}

    @property
    def has_classes(self) -> bool:
        """Whether it has a few short values, which repeat."""
        is_short = all(len(value) <= _LONGEST_CLASS for value in self.values)
        return is_short and 2 <= len(self.values) <= min(_MOST_VALUES, self.rows // 2)


@dataclass(frozen=True)
class Survey:
    """The set's `columns`, by their names in lower case."""

    name: str
    columns: dict[str, ColumnSurvey]

    @classmethod
    def of(cls, config: Config) -> "Survey":
        sources = find_sources(config, {})
        parts = [part for source in sources for part in source.parts.get("train", [])]
        columns: dict[str, ColumnSurvey] = {}
        for record in _records(parts):
            for key, value in record.items():
                name = str(key).strip()
                has_room = name.lower() in columns or len(columns) < _MOST_COLUMNS
                if has_room and not is_blank(value):
                    columns.setdefault(name.lower(), ColumnSurvey(name)).add(value)
        return cls(parts[0].name if parts else "", columns)

    def __contains__(self, name: str) -> bool:
        return name.lower() in self.columns

    def __getitem__(self, name: str) -> ColumnSurvey:
        return self.columns[name.lower()]

    def named(self, names: tuple[str, ...]) -> list[str]:
        """Return the columns that have one of these names, as the file spells them."""
        return [column.name for key, column in self.columns.items() if key in names]


def _records(parts: list[Part]) -> Iterator[Mapping[Any, Any]]:
    for part in parts:
        yield from (record for _, record in _read(part) if isinstance(record, Mapping))


def _read(part: Part) -> Records:
    """Read a part's records. A header is also recognized by names that no setting has yet."""
    if Path(part.name).is_file():
        names = (*PROMPT_NAMES, *ANSWER_NAMES)
        return read_file(Path(part.name), part.features, plain_opener, names)
    return part.records(plain_opener)
