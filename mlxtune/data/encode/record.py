"""A row's fields, with an account of which were read, so that none is left out in silence."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mlxtune.errors import some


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

    def notices(self) -> Iterator[str]:
        """Call once the row has been read."""
        yield from self.remarks
        if left := self.unread():
            fields = (
                f"field {_listed(left)} is" if len(left) == 1 else f"fields {_listed(left)} are"
            )
            yield (
                f"In {{rows}}, the {fields} not used. If the model should see such a text, move it"
                f" into a field that is read: {_listed(self._read)}."
            ) + " Images need a vision model." * bool({"image", "images"} & {*left})


def _listed(keys: Collection[Any]) -> str:
    return some([str(key)[:40] or "(unnamed)" for key in keys], 10)
