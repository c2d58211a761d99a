"""A row's fields, with an account of which were read, so that none is left out in silence."""

from collections.abc import Collection, Mapping
from typing import Any

from mlxtune.config import Features
from mlxtune.data.encode.row_notices import RowNotice, UnusedColumns
from mlxtune.errors import format_list

# What people call the column that a model is given, and the one that it should write.
PROMPT_NAMES = (
    "prompt", "question", "query", "problem", "request", "instruction", "input", "inputs",
    "text", "sentence", "content", "message", "body", "review", "document", "article", "user",
)  # fmt: skip
LABEL_NAMES = ("label", "labels", "category", "class", "intent", "sentiment")
ANSWER_NAMES = (
    "completion", "answer", "response", "output", "outputs", "reply", "solution", "target",
    *LABEL_NAMES, "summary", "assistant",
)  # fmt: skip
_MOST_NAMES = 100


def is_blank(value: Any) -> bool:
    """Tell whether a value is empty, as a cell of a table may be. The number 0 is not."""
    return value is None or (isinstance(value, str | list | dict) and not value)


class Record:
    """The fields of one row, and which of them have been read.

    A field among the `known` may be written in any case, as a table's header may.

    A field that is null counts as absent. Indexing reads a field, and `peek` only looks at it.
    """

    def __init__(self, written: Mapping[Any, Any], known: Collection[str]) -> None:
        meant = {name.lower(): name for name in known if name not in written}
        self.written = written
        self.fields = {
            key if key in known else meant.pop(str(key).strip().lower(), key): value
            for key, value in written.items()
        }
        self.notices: list[RowNotice] = []  # Whoever reads a field may add to them.
        self._read: dict[str, None] = {}

    def __contains__(self, key: str) -> bool:
        return self.fields.get(key) is not None

    def __getitem__(self, key: str) -> Any:
        value = self.fields.get(key)
        if not is_blank(value):
            self._read[key] = None
        return value

    def peek(self, key: str) -> Any:
        """Return a field without counting it as read."""
        return self.fields.get(key)

    def unread(self) -> list[Any]:
        """Return the names of the fields that hold something and have not been read."""
        filled = [key for key, value in self.fields.items() if not is_blank(value)]
        return [key for key in filled if key not in self._read]

    def names(self) -> str:
        """List the names of all fields, for a message."""
        return _listed(self.fields) or "(none)"

    def final_notices(
        self, features: Features, expected: Collection[str] = ()
    ) -> tuple[RowNotice, ...]:
        """Return the `notices`, and one for any unused fields that are not `expected`.

        Call it once the row is read.
        """
        accepted = {name.lower() for name in (*features.unused_columns, *expected)}
        unused = [key for key in self.unread() if str(key).lower() not in accepted]
        if not unused:
            return tuple(self.notices)
        return (*self.notices, self._notice_of_unused(unused))

    def _notice_of_unused(self, unused: list[Any]) -> UnusedColumns:
        names, read = _listed(unused), _listed(self._read)
        fields = f"field {names} is" if len(unused) == 1 else f"fields {names} are"
        likely_answers = [key for key in unused if str(key).lower() in ANSWER_NAMES]
        if len(self._read) > 1:
            advice = f"Only {read} are read."
        elif likely_answers:
            answer = likely_answers[0]
            advice = (
                f"To predict {answer}, set prompt_feature: {read} and completion_feature: {answer}."
            )
        else:
            advice = f"Only {read} is read."
        notice = UnusedColumns(
            f"In {{rows}}, the {fields} not used. {advice} unused_columns accepts such fields."
        )
        notice.names = [str(key) for key in unused[:_MOST_NAMES]]
        return notice


def _listed(keys: Collection[Any]) -> str:
    return format_list([str(key)[:40] or "(unnamed)" for key in keys], 10)
