"""One pass over a set, in file order and constant memory: encode, cut or pack, and count."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.identity import identity_of_tokens
from mlxtune.data.encode.tokenize import Encoded, Encoder
from mlxtune.data.read.files import Opener
from mlxtune.data.read.sources import Part
from mlxtune.data.summary import Summary
from mlxtune.errors import InputError
from mlxtune.rows import Example, Row

Place = tuple[int, int]
"""The number of a part, and a line in it."""


def plain_opener(path: Path) -> IO[bytes]:
    return path.open("rb")


def encode(record: Any, part: Part, line: int, encoder: Encoder) -> Encoded:
    try:
        found = encoder(record, part.features, part.folder)
    except RecordError as error:
        raise InputError(f"{part.origin(line)}: {error}") from None
    encoder.check_notices(found, part.origin(line))
    return found


def as_row(found: Encoded, encoder: Encoder, origin: str) -> Row:
    sides = (side for side in (found, found.rejected) if side)
    examples = (Example(side.tokens, side.trained, **side.extras) for side in sides)
    limit, uncut = encoder.limit, encoder.images.uncut_length
    cut = (e.cut(uncut(e.tokens, limit)) if len(e.tokens) > limit else e for e in examples)
    identity = found.identity or identity_of_tokens([found.tokens])
    return Row(tuple(cut), origin, encoder.objective.scores_prompt, found.case, identity)


def why_useless(row: Row) -> str | None:
    """Why a row teaches nothing, as a key of the summary's counts. None if it does teach."""
    first, *others = row.examples
    if not row.case and not all(example.weights.any() for example in row.examples):
        return "skipped"
    return "alike" if any(np.array_equal(first.tokens, e.tokens) for e in others) else None


def one_pass(
    parts: Sequence[Part], encoder: Encoder, summary: Summary, opener: Opener = plain_opener
) -> Iterator[tuple[Place, Row]]:
    pieces = _encoded(parts, encoder, summary, opener)
    counts, limit = summary.counts, encoder.limit
    for place, found in _packed(pieces, limit, summary) if encoder.packing else pieces:
        row = as_row(found, encoder, parts[place[0]].origin(place[1]))
        lengths = [len(side.tokens) for side in (found, found.rejected) if side]
        if max(lengths) > limit:
            summary.note("cut", row.origin)
            counts["tokens_lost"] += sum(lengths) - sum(len(e.tokens) for e in row.examples)
            counts["longest_uncut"] = max(counts["longest_uncut"], *lengths)
        if reason := why_useless(row):
            summary.note(reason, row.origin)
            continue
        if row.length > summary.longest:
            summary.longest, summary.longest_origin = row.length, row.origin
        counts.update(rows=1, tokens=row.size, trained=row.targets)
        yield place, row


def _encoded(
    parts: Sequence[Part], encoder: Encoder, summary: Summary, opener: Opener
) -> Iterator[tuple[Place, Encoded]]:
    for number, part in enumerate(parts):
        for line, record in part.records(opener):
            found = encode(record, part, line, encoder)
            summary.forms[found.form] += 1
            summary.counts.update(found.remarks)
            for notice in dict.fromkeys(found.notices):
                summary.notice(notice, part.origin(line))
            yield (number, line), found


def _packed(
    pieces: Iterator[tuple[Place, Encoded]], limit: int, summary: Summary
) -> Iterator[tuple[Place, Encoded]]:
    """Lay texts end to end, each with its end token. A row has the place of its first text."""
    tokens, trained, start = np.zeros(0, np.int32), np.zeros(0, bool), (0, 0)
    for place, found in pieces:
        if found.form != "text" or not found.trained.any():
            summary.counts["unpacked"] += found.form != "text"
            yield place, found
            continue
        start = start if len(tokens) else place
        tokens, trained = np.append(tokens, found.tokens), np.append(trained, found.trained)
        while len(tokens) >= limit:
            yield start, Encoded("text", tokens[:limit], trained[:limit])
            tokens, trained, start = tokens[limit:], trained[limit:], place
    if len(tokens) > 1:
        yield start, Encoded("text", tokens, trained)
