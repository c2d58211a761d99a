"""Account for every record of a set, in bounded space, and say what deserves a notice."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, get_args

from mlxtune.data.encode.row_notices import RowNotice, UnusedColumns, key_of_note
from mlxtune.errors import format_list
from mlxtune.text import count

Fate = Literal["cut", "skipped", "alike"]
"""What may become of a row: it is cut, has nothing to learn, or is a pair of equal sides."""

_ORIGINS_KEPT = 5
_KINDS_KEPT = 40
_OTHERS = RowNotice("There are further notices for {rows}. Deal with those above to see them.")


@dataclass
class Summary:
    """What a pass over a set has found. The token cache stores it as JSON.

    `counts` has `rows`, `tokens` and `trained`, the encoder's remarks, and the number of rows of
    each `Fate` and each notice. `origins` has the first few rows of each fate and each notice.
    `file_notes` name the files in a folder of documents that were not read.
    """

    counts: Counter[str] = field(default_factory=Counter)
    forms: Counter[str] = field(default_factory=Counter)
    origins: dict[str, list[str]] = field(default_factory=dict)
    longest: int = 0
    longest_origin: str = ""
    longest_for_teacher: int = 0  # Of the rows that have a context, with it.
    unused_columns: list[str] = field(default_factory=list)
    file_notes: list[str] = field(default_factory=list)

    def add_fate(self, fate: Fate, origin: str) -> None:
        """Count the row at `origin` as cut or skipped."""
        self._add(fate, origin)

    def add_notice(self, notice: RowNotice, origin: str) -> None:
        """Count the row at `origin` for a notice. Beyond so many kinds, all are counted as one."""
        if notice not in self.counts:
            if len(self.origins) >= _KINDS_KEPT:
                notice = _OTHERS
            elif isinstance(notice, UnusedColumns):
                known = self.unused_columns
                self.unused_columns += [name for name in notice.names if name not in known]
        self._add(notice, origin)

    def notes(self, limit: int) -> dict[str, str]:
        """Return what the user should know, by the keys under which a run remembers it."""
        return self.about_rows() | {key_of_note(note): note for note in self.about_counts(limit)}

    def about_rows(self) -> dict[str, str]:
        """Return each note on files, and each notice with its rows named, by its key."""
        notices = [RowNotice(kind) for kind in self.origins if kind not in get_args(Fate)]
        notes = {key_of_note(note): note for note in self.file_notes}
        return notes | {notice.key: notice.about(self._rows(notice)) for notice in notices}

    def about_counts(self, limit: int) -> Iterator[str]:
        """Yield a note for each count that deserves one. Rows were cut at `limit` tokens."""
        counts = self.counts
        if counts["cut"]:
            yield (
                f"{self._rows_were('cut')} cut to {limit:,} tokens, losing"
                f" {counts['tokens_lost']:,} tokens in all. A max_seq_length of"
                f" {counts['longest_uncut']:,} would keep them."
            )
        if counts["skipped"]:
            yield f"{self._rows_were('skipped')} skipped, with no token left to learn."
        if counts["alike"]:
            yield f"{self._rows_were('alike')} skipped, as chosen and rejected are the same."
        if bool(counts["good"]) != bool(counts["bad"]):
            file = self.longest_origin.rpartition(":")[0] or "the set"
            label = "good" if counts["good"] else "bad"
            yield f"All answers in {file} are labelled {label}. kto works best with some of each."
        if counts["answers_masked"]:
            yield (
                f"Training on the last message leaves out {counts['answers_masked']:,} of"
                f" {counts['answers']:,} assistant turns. train_on: assistant trains them all."
            )
        if counts["no_request"]:
            yield f"{counts['no_request']:,} rows have an empty request. Is the right column read?"
        if counts["text_unmasked"]:
            yield f"{counts['text_unmasked']:,} rows are plain text, so all their tokens train."
        if counts["unpacked"]:
            yield f"{counts['unpacked']:,} rows are not plain text, so they are not packed."

    def _add(self, kind: str, origin: str) -> None:
        self.counts[kind] += 1
        if self.counts[kind] <= _ORIGINS_KEPT:
            self.origins.setdefault(kind, []).append(origin)

    def _rows(self, kind: str) -> str:
        """Name the rows of a fate or a notice, as in "3 rows (train.jsonl:1, 5, 9)"."""
        total = self.counts[kind]
        return f"{count(total, 'row')} ({format_list(self.origins[kind], total=total)})"

    def _rows_were(self, fate: Fate) -> str:
        verb = "was" if self.counts[fate] == 1 else "were"
        return f"{self._rows(fate)} {verb}"
