"""Train on a set of any size in constant memory, tokenizing it as it is needed."""

import hashlib
import itertools
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from mlxtune.config import Config
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.lengths import by_length, window_rows
from mlxtune.data.pipeline import Place, one_pass
from mlxtune.data.read.files import Opener
from mlxtune.data.read.sources import Part
from mlxtune.data.read.text import Records
from mlxtune.data.sets import held_out_numbers
from mlxtune.data.summary import Summary
from mlxtune.errors import InputError, as_option
from mlxtune.model.file_changes import WatchedFile
from mlxtune.rows import Row

_ROWS_SAMPLED = 256


class Stream:
    """Rows by their place in an endless, shuffled sequence. Places may only rise.

    The sequence is a function of the seed, so a resumed run replays it up to where it was.
    Each `group` of places gets rows of like length. A `share` of the rows is held out.
    """

    def __init__(
        self, parts: Sequence[Part], encoder: Encoder, config: Config, share: float, group: int
    ) -> None:
        self.summary = Summary()  # Of the first pass, as far as it has come.
        self.buffer_rows = config.shuffle_buffer
        self._parts = [_of_one_version(part) for part in parts]
        self._encoder = encoder
        self._seed = config.seed
        self._share_held_out = share
        self._rows = self._shuffled(group)
        self._taken = 0
        self._digest = hashlib.sha256()

    def first_rows(self) -> list[Row]:
        """Return a sample of the training rows to plan by."""
        count = min(self.buffer_rows, _ROWS_SAMPLED)
        return [row for _, row in itertools.islice(self.in_file_order(Summary()), count)]

    def take(self, place: int) -> Row:
        self._skip_to(place)
        self._taken += 1
        return next(self._rows)

    def fingerprint(self, taken: int) -> str:
        """Return a digest of the rows that are read by the time that so many are `taken`.

        So a broken row further on can be mended before a resume.
        """
        self._skip_to(taken)
        return self._digest.hexdigest()

    def in_file_order(self, summary: Summary, held: bool = False) -> Iterator[tuple[Place, Row]]:
        """Make one pass over the training rows, or over those that are `held` out."""
        picks: Iterator[int] = iter(())
        if self._share_held_out:
            picks = held_out_numbers(self._share_held_out, self._seed)
        next_held = next(picks, None)
        for index, item in enumerate(one_pass(self._parts, self._encoder, summary)):
            is_held = index == next_held
            if is_held == held:
                yield item
            if is_held:
                next_held = next(picks)

    def _skip_to(self, place: int) -> None:
        assert place >= self._taken
        for _ in itertools.islice(self._rows, place - self._taken):
            self._taken += 1

    def _shuffled(self, group: int) -> Iterator[Row]:
        """Yield rows without end, shuffled through a buffer.

        The buffer is emptied at the end of each pass, so every row trains once in each.
        """
        draw = random.Random(self._seed).random  # Python promises that this never changes.
        buffer: list[Row] = []
        given = 0

        def pop() -> Row:
            index = int(draw() * len(buffer))
            buffer[index], buffer[-1] = buffer[-1], buffer[index]
            return buffer.pop()

        def pop_some(window: int) -> list[Row]:
            nonlocal given
            count = 1  # Rows go one by one up to the start of a group, and then a window at a time.
            if given % group == 0:
                whole_groups = len(buffer) // group * group
                count = max(1, min(window, whole_groups))
            given += count
            rows = [pop() for _ in range(count)]
            return by_length(rows, lambda row: row.size, group, draw) if count > 1 else rows

        for epoch in itertools.count():
            fullest = 0
            for _, row in self.in_file_order(Summary() if epoch else self.summary):
                self._digest.update(row.to_bytes())
                if len(buffer) == self.buffer_rows:
                    yield from pop_some(window_rows(fullest, group))
                buffer.append(row)
                fullest = max(fullest, len(buffer))
            if not buffer:
                raise nothing_to_learn(self._parts)
            while buffer:
                yield from pop_some(window_rows(fullest, group))


def _of_one_version(part: Part) -> Part:
    """Wrap a file's part, so that it raises once the file differs from what was first read.

    A run that had read from two versions of a file could be resumed with neither.
    """
    path = Path(part.name)
    watched = None
    if part.sequence is not None or not path.is_file():
        return part

    def check() -> None:
        if watched and watched.has_changed():
            raise InputError(
                f"{part.name} changed while the run was streaming it. No row of the new version"
                f" was trained on. Put the old version back and use {as_option('resume')}."
                " The new one resumes too, if it differs only after the rows that were read."
            )

    def records(opener: Opener) -> Records:
        nonlocal watched
        with suppress(OSError):  # Reading it will say why.
            watched = watched or WatchedFile(path)
        try:
            for record in part.records(opener):
                check()
                yield record
        except InputError:
            check()  # An edit under the reader looks like a broken row.
            raise
        check()

    return replace(part, records=records)


def nothing_to_learn(parts: Sequence[Part]) -> InputError:
    return InputError(
        f"{parts[0].name} has no row with a token to learn. Add rows with answers that are not"
        " marked to be left out, or raise max_seq_length."
    )
