"""Put rows of like length into one update, so that little of a batch is padding.

Only a window of the shuffled rows is sorted at a time, so the batches differ in every epoch.
"""

from collections.abc import Callable, Sequence
from typing import TypeVar

T = TypeVar("T")

_MOST_UPDATES = 64
_MOST_ROWS = 4096


def window_rows(rows: int, update_rows: int) -> int:
    """Return how many of a set's `rows` to sort at a time: whole updates, or 1 if it is no use."""
    within_row_limit = max(2, _MOST_ROWS // update_rows)
    third_of_the_set = rows // update_rows // 3
    updates = min(_MOST_UPDATES, within_row_limit, third_of_the_set)
    return updates * update_rows if updates > 1 and update_rows > 1 else 1


def by_length(
    window: Sequence[T], length: Callable[[T], int], update_rows: int, draw: Callable[[], float]
) -> list[T]:
    """Sort a window into updates of like length, and let `draw` shuffle those."""
    rows = sorted(window, key=length)
    starts = sorted(range(0, len(rows), update_rows), key=lambda _: draw())
    return [row for start in starts for row in rows[start : start + update_rows]]
