"""Hold out questions, and never all that there are about a passage."""

from collections import defaultdict

import numpy as np

from mlxtune.data.encode.forms import TEACHER_CONTEXT
from mlxtune.data.pipeline import encode, plain_opener
from mlxtune.data.question_rows import is_about_a_passage
from mlxtune.data.sets import RowSet


def with_every_passage_trained(rows: RowSet, is_held: np.ndarray) -> np.ndarray:
    """Return the mask of held-out rows, less one question of each passage that is wholly in it.

    A model cannot know a passage that it never met, so its questions would measure nothing.
    """
    if not rows.store.summary.counts["about_a_passage"]:
        return is_held
    contents = rows.identities()[:, 1]
    held = set(contents[is_held].tolist())
    trained = set(contents[~is_held].tolist())
    for questions in _questions_by_passage(rows):
        if trained.isdisjoint(questions):
            trained.update([each for each in questions if each in held][:1])
    return ~np.isin(contents, np.array(list(trained), np.uint64))


def _questions_by_passage(rows: RowSet) -> list[list[int]]:
    """Return for each passage the digests of its rows' whole contents."""
    questions = defaultdict[int, list[int]](list)
    for part in rows.store.parts:
        for line, record in part.records(plain_opener):
            if is_about_a_passage(record):
                identity = encode(record, part, line, rows.encoder).identity
                if identity:
                    questions[hash(str(record[TEACHER_CONTEXT]))].append(identity.whole)
    return list(questions.values())
