"""One pass over a set, in file order and constant memory: encode, cut or pack, and count."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO, Any

import numpy as np

from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.identity import identity_of_tokens
from mlxtune.data.encode.tokenize import Encoded, Encoder
from mlxtune.data.passages import passage_records
from mlxtune.data.question_rows import is_about_a_passage
from mlxtune.data.read.files import Opener
from mlxtune.data.read.sources import Part
from mlxtune.data.summary import Fate, Summary
from mlxtune.errors import InputError
from mlxtune.rows import Example, Row

Place = tuple[int, int]
"""The number of a part, and a line in it."""


def plain_opener(path: Path) -> IO[bytes]:
    """Open a file to read, without a progress bar."""
    return path.open("rb")


def encode(record: Any, part: Part, line: int, encoder: Encoder) -> Encoded:
    """Tokenize the record at this line of a part, and name that place in any error."""
    try:
        found = encoder(record, part.features, part.folder)
    except RecordError as error:
        raise InputError(f"{part.origin(line)}: {error}") from None
    encoder.check_notices(found, part.origin(line))
    return found


def as_row(found: Encoded, encoder: Encoder, origin: str) -> Row:
    """Make a row of an encoded record, cut to the encoder's limit."""
    examples = []
    for side in found.sides:
        example = Example(side.tokens, side.trained, **side.extras)
        if len(example.tokens) > encoder.limit:
            example = example.cut(encoder.images.uncut_length(example.tokens, encoder.limit))
        examples.append(example)
    identity = found.identity or identity_of_tokens([found.tokens])
    return Row(
        tuple(examples),
        origin,
        encoder.objective.scores_prompt,
        found.case,
        identity,
        found.for_teacher,
    )


def why_useless(row: Row) -> Fate | None:
    """Return why a row teaches nothing, or None if it does teach."""
    if not row.case and not all(example.weights.any() for example in row.examples):
        return "skipped"
    first, *others = row.examples
    if any(np.array_equal(first.tokens, other.tokens) for other in others):
        return "alike"
    return None


def one_pass(
    parts: Sequence[Part], encoder: Encoder, summary: Summary, opener: Opener = plain_opener
) -> Iterator[tuple[Place, Row]]:
    """Yield each row that teaches something, and account for every record in the `summary`."""
    records = _encoded(parts, encoder, summary, opener)
    if encoder.packing:
        records = _packed(records, encoder.limit, summary)
    counts = summary.counts
    for (number, line), found in records:
        row = as_row(found, encoder, parts[number].origin(line))
        lengths = [len(side.tokens) for side in found.sides]
        if max(lengths) > encoder.limit:
            summary.add_fate("cut", row.origin)
            kept = sum(len(example.tokens) for example in row.examples)
            counts["tokens_lost"] += sum(lengths) - kept
            counts["longest_uncut"] = max(counts["longest_uncut"], *lengths)
        if fate := why_useless(row):
            summary.add_fate(fate, row.origin)
            continue
        if row.length > summary.longest:
            summary.longest = row.length
            summary.longest_origin = row.origin
        if row.for_teacher:
            counts["with_context"] += 1
            summary.longest_for_teacher = max(summary.longest_for_teacher, row.for_teacher.length)
        counts.update(rows=1, tokens=row.size, trained=row.targets)
        yield (number, line), row


def _encoded(
    parts: Sequence[Part], encoder: Encoder, summary: Summary, opener: Opener
) -> Iterator[tuple[Place, Encoded]]:
    for number, part in enumerate(parts):
        if part.documents:
            records = passage_records(part.documents, part.features, encoder, summary)
        else:
            records = part.records(opener)
        for line, record in records:
            found = encode(record, part, line, encoder)
            summary.forms[found.form] += 1
            summary.counts.update(found.remarks)
            if is_about_a_passage(record):
                summary.counts["about_a_passage"] += 1
            for notice in dict.fromkeys(found.notices):
                summary.add_notice(notice, part.origin(line))
            yield (number, line), found


def _packed(
    records: Iterator[tuple[Place, Encoded]], limit: int, summary: Summary
) -> Iterator[tuple[Place, Encoded]]:
    """Lay texts end to end, each with its end token. A row has the place of its first text."""
    tokens = np.zeros(0, np.int32)
    trained = np.zeros(0, bool)
    start = (0, 0)
    for place, found in records:
        if found.form != "text":
            summary.counts["unpacked"] += 1
        if found.form != "text" or not found.trained.any():
            yield place, found
            continue
        if not len(tokens):
            start = place
        tokens = np.append(tokens, found.tokens)
        trained = np.append(trained, found.trained)
        while len(tokens) >= limit:
            yield start, Encoded("text", tokens[:limit], trained[:limit])
            tokens, trained = tokens[limit:], trained[limit:]
            start = place
    if len(tokens) > 1:
        yield start, Encoded("text", tokens, trained)
