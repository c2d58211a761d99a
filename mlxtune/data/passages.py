"""Make rows of plain text from documents, each short enough that none is cut."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from mlxtune.config import Features
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.data.read.text import Records
from mlxtune.data.summary import Summary
from mlxtune.documents.folder import passages_of
from mlxtune.documents.listing import Listing
from mlxtune.documents.passage import Passage
from mlxtune.errors import InputError


def passage_records(
    documents: Listing, features: Features, encoder: Encoder, summary: Summary
) -> Records:
    """Yield a record for each passage, or several with its number if it is too long for a row.

    Notes on the files go into the `summary`, so that they come again with the cached rows.
    """

    def record(passage: Passage) -> dict[str, str]:
        return {features.text_feature: passage.with_title}

    def tokens(passage: Passage) -> int:
        try:
            return len(encoder(record(passage), features).tokens)
        except RecordError as error:
            raise InputError(f"{documents.folder / passage.source}: {error}") from None

    passages = passages_of(documents, warn=lambda _, note: summary.file_notes.append(note))
    for number, passage in enumerate(passages, 1):
        for piece in [passage] if encoder.packing else _fitted(passage, tokens, encoder.limit):
            yield number, record(piece)


def _fitted(passage: Passage, tokens: Callable[[Passage], int], limit: int) -> Iterator[Passage]:
    """Yield the passage, or pieces of it that each have its title and up to `limit` tokens."""
    from mlxtune.documents.splitting import split_further

    length = tokens(passage)
    if length <= limit:
        yield passage
        return
    title_length = tokens(replace(passage, text=""))
    if 2 * title_length > limit or len(passage.text) == 1:
        raise InputError(
            f'{passage.source}: the title "{passage.title}" takes {title_length:,} of the'
            f" {limit:,} tokens of each row. Raise max_seq_length."
        )
    characters = len(passage.text) * (limit - title_length) // (length - title_length)
    for piece in split_further(passage, max(1, characters)):
        yield from _fitted(piece, tokens, limit)  # Some stretches have more tokens than others.
