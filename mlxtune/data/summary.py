"""Account for every record of a set, in bounded space, and say what deserves a notice."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

import xxhash

from mlxtune.data.encode.errors import UnusedColumns
from mlxtune.errors import format_list
from mlxtune.text import count

_ORIGINS_KEPT, _KINDS_KEPT = 5, 40
_OTHERS = "There are further notices for {rows}. Deal with those above to see them."


@dataclass
class Summary:
    """`counts` has `rows`, and whatever else happened."""

    counts: Counter[str] = field(default_factory=Counter)
    forms: Counter[str] = field(default_factory=Counter)
    origins: dict[str, list[str]] = field(default_factory=dict)
    longest: int = 0
    longest_origin: str = ""
    unused_columns: list[str] = field(default_factory=list)

    def note(self, what: str, origin: str) -> None:
        self.counts[what] += 1
        if self.counts[what] <= _ORIGINS_KEPT:
            self.origins.setdefault(what, []).append(origin)

    def notice(self, sentence: str, origin: str) -> None:
        """Count a row for a sentence that has `{rows}` in it."""
        is_new = sentence not in self.counts
        if is_new and isinstance(sentence, UnusedColumns) and len(self.origins) < _KINDS_KEPT:
            self.unused_columns += [n for n in sentence.names if n not in self.unused_columns]
        self.note(_OTHERS if is_new and len(self.origins) >= _KINDS_KEPT else sentence, origin)

    def notes(self, limit: int) -> dict[str, str]:
        """What the user should know, each under a key by which a run remembers having said it."""
        return self.about_rows() | {_key(note): note for note in self.about_counts(limit)}

    def about_rows(self) -> dict[str, str]:
        """The sentences that were given to `notice`, with their rows."""
        notes = {}
        for sentence, origins in self.origins.items():
            if "{rows}" in sentence:
                total = self.counts[sentence]
                rows = f"{count(total, 'row')} ({format_list(origins, total=total)})"
                notes[_key(sentence)] = sentence.replace("{rows}", rows, 1)
        return notes

    def about_counts(self, limit: int) -> Iterator[str]:
        counts = self.counts
        if counts["cut"]:
            yield (
                f"{self._rows('cut')} cut to {limit:,} tokens, losing {counts['tokens_lost']:,}"
                f" tokens in all. A max_seq_length of {counts['longest_uncut']:,} would keep them."
            )
        if counts["skipped"]:
            yield f"{self._rows('skipped')} skipped, with no token left to learn."
        if counts["alike"]:
            yield f"{self._rows('alike')} skipped, as chosen and rejected are the same."
        if bool(counts["good"]) != bool(counts["bad"]):
            yield (
                f"All answers in {self.longest_origin.rpartition(':')[0] or 'the set'} are labelled"
                f" {'good' if counts['good'] else 'bad'}. kto works best with some of each."
            )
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

    def _rows(self, what: str) -> str:
        number = self.counts[what]
        places = format_list(self.origins[what], total=number)
        return f"{count(number, 'row')} ({places}) {'was' if number == 1 else 'were'}"


def _key(note: str) -> str:
    return xxhash.xxh32_hexdigest(ascii(note).encode())
