"""A row's fields, with an account of which were read, so that none is left out in silence."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode.errors import UnusedColumns
from mlxtune.errors import format_list

# What people call the column that a model is given, and the one that it should write.
PROMPT_NAMES = (
    *("prompt", "question", "query", "problem", "request", "instruction", "input", "inputs"),
    *("text", "sentence", "content", "message", "body", "review", "document", "article", "user"),
)
ANSWER_NAMES = (
    *("completion", "answer", "response", "output", "outputs", "reply", "solution", "target"),
    *("label", "labels", "category", "class", "intent", "sentiment", "summary", "assistant"),
)
_MOST_NAMES = 100


def is_blank(value: Any) -> bool:
    """As an empty cell of a table is. The number 0 is not."""
    return value is None or (isinstance(value, str | list | dict) and not value)


class Record:
    """A field among the `known` may be written in any case, as a table's header may.

    A field that is null counts as absent. Indexing reads a field, and `peek` only looks at it.
    """

    def __init__(self, written: Mapping[Any, Any], known: Collection[str]) -> None:
        meant = {name.lower(): name for name in known if name not in written}
        self.written = written
        self.fields = {
            key if key in known else meant.pop(str(key).strip().lower(), key): value
            for key, value in written.items()
        }
        self.remarks: list[str] = []  # Notices, as `Encoded` has them.
        self._read: dict[str, None] = {}

    def __contains__(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def __getitem__(self, key: str) -> Any:
        if not is_blank(value := self.fields.get(key)):
            self._read[key] = None
        return value

    def peek(self, key: str) -> Any:
        return self.fields.get(key)

    def unread(self) -> list[Any]:
        return [
            k for k, value in self.fields.items() if k not in self._read and not is_blank(value)
        ]

    def names(self) -> str:
        return _listed(self.fields) or "(none)"

    def notices(self, features: Features) -> Iterator[str]:
        """Call once the row has been read."""
        yield from self.remarks
        accepted = {name.lower() for name in features.unused_columns}
        if not (left := [key for key in self.unread() if str(key).lower() not in accepted]):
            return
        fields = f"field {_listed(left)} is" if len(left) == 1 else f"fields {_listed(left)} are"
        advice = f"Only {_listed(self._read)} is read."
        if len(self._read) > 1:
            advice = f"Only {_listed(self._read)} are read."
        elif answers := [key for key in left if str(key).lower() in ANSWER_NAMES]:
            advice = (
                f"To predict {answers[0]}, set prompt_feature: {_listed(self._read)} and"
                f" completion_feature: {answers[0]}."
            )
        notice = UnusedColumns(
            f"In {{rows}}, the {fields} not used. {advice} unused_columns accepts such fields."
        )
        notice.names = [str(key) for key in left[:_MOST_NAMES]]
        yield notice


def _listed(keys: Collection[Any]) -> str:
    return format_list([str(key)[:40] or "(unnamed)" for key in keys], 10)
