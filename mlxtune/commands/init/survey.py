"""Read a whole training set, and say what its columns hold."""

from collections import defaultdict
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

_MOST_COLUMNS, _MOST_VALUES, _LONGEST_CLASS = 200, 200, 80


@dataclass
class Column:
    """`values` has its first distinct ones, and `rows` counts those in which it is filled."""

    name: str = ""
    rows: int = 0
    values: dict[str, None] = field(default_factory=dict)
    has_messages: bool = False

    def add(self, name: str, value: Any) -> None:
        self.name, self.rows = self.name or name, self.rows + 1
        self.has_messages = self.has_messages or holds_messages(value)
        if len(self.values) <= _MOST_VALUES:
            is_plain = isinstance(value, str | int | float)
            self.values[str(value)[: _LONGEST_CLASS + 1] if is_plain else f"row {self.rows}"] = None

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
    columns: dict[str, Column]

    @classmethod
    def of(cls, config: Config) -> "Survey":
        sources = find_sources(config, {})
        parts = [part for source in sources for part in source.parts.get("train", [])]
        columns = defaultdict[str, Column](Column)
        for record in _records(parts):
            for key, value in record.items():
                name = str(key).strip()
                has_room = name.lower() in columns or len(columns) < _MOST_COLUMNS
                if has_room and not is_blank(value):
                    columns[name.lower()].add(name, value)
        return cls(parts[0].name if parts else "", dict(columns))

    def __contains__(self, name: str) -> bool:
        return name.lower() in self.columns

    def __getitem__(self, name: str) -> Column:
        return self.columns[name.lower()]

    def named(self, names: tuple[str, ...]) -> list[str]:
        """The columns that have one of these names, as the file spells them."""
        return [column.name for key, column in self.columns.items() if key in names]


def _records(parts: list[Part]) -> Iterator[Mapping[Any, Any]]:
    for part in parts:
        yield from (record for _, record in _read(part) if isinstance(record, Mapping))


def _read(part: Part) -> Records:
    """A table's header is also recognized by names that no setting has yet."""
    if Path(part.name).is_file():
        names = (*PROMPT_NAMES, *ANSWER_NAMES)
        return read_file(Path(part.name), part.features, plain_opener, names)
    return part.records(plain_opener)
