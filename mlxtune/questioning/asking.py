"""Have a model write questions about passages, and answer them with the passage in view."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import xxhash

from mlxtune.data.batch_reader import BatchReader
from mlxtune.data.encode.messages import Chat, turn
from mlxtune.data.encode.teacher_context import with_context
from mlxtune.documents.passage import Passage
from mlxtune.engine.seeds import derive_seed
from mlxtune.generation.sampler import Sampling
from mlxtune.questioning import filters
from mlxtune.questioning.sentences import sentences
from mlxtune.session.session import Session

QUESTIONS_PER_SENTENCE = 8
VERSION = 1
"""Is raised when the prompts or the filters change, so that stored results can be told apart."""

_ASKING = Sampling(64, temperature=1.0, top_p=0.95, top_k=0, seed=0, with_logprobs=False)
_ANSWERING = replace(_ASKING, max_tokens=96, temperature=0.0, top_p=1.0)
_THINKING_TOKENS = 2048


@dataclass
class Written:
    """A passage's questions with their answers, and how many were `dropped` for each reason."""

    pairs: list[tuple[str, str]] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)


def write_questions(
    session: Session, passages: Sequence[Passage], per_sentence: int = QUESTIONS_PER_SENTENCE
) -> list[Written]:
    """Write `per_sentence` questions about each sentence, and return those that are kept.

    Each passage is sampled by itself, with a seed made from the session's and its own text. So its
    result does not depend on the others, and its prompts start alike, which is read only once.
    """
    return [_write(session, passage, per_sentence) for passage in passages]


def _write(session: Session, passage: Passage, per_sentence: int) -> Written:
    written = Written()
    seed = derive_seed(session.config.seed, xxhash.xxh32_intdigest(passage.with_title.encode()))
    requests = [
        with_context([turn("user", f"Write one question about: {sentence}")], passage.with_title)
        for sentence in sentences(passage.text)
        for _ in range(per_sentence)
    ]
    questions = []
    seen: set[tuple[str, ...]] = set()
    for question in _replies(session, requests, replace(_ASKING, seed=seed)):
        if question is None:
            written.dropped[filters.UNFINISHED] += 1
        elif fault := filters.question_fault(question, seen):
            written.dropped[fault] += 1
        else:
            seen.add(tuple(filters.words(question)))
            questions.append(question)
    requests = [with_context([turn("user", each)], passage.with_title) for each in questions]
    for question, answer in zip(questions, _replies(session, requests, _ANSWERING), strict=True):
        if answer is None:
            written.dropped[filters.UNFINISHED] += 1
        elif fault := filters.answer_fault(question, answer, passage):
            written.dropped[fault] += 1
        else:
            written.pairs.append((question, answer))
    return written


def _replies(session: Session, chats: list[Chat], sampling: Sampling) -> list[str | None]:
    """Return the reply to each chat without any reasoning, or None if it was cut off."""
    if not chats:
        return []
    prompts = BatchReader(session.data.encoder, session.config.features).prompts(chats)
    samples = session.sample(prompts, sampling)
    return [
        sample.message["content"].strip() if sample.finish_reason == "stop" else None
        for sample in samples
    ]
