"""Have a model write questions about passages, and answer them with the passage in view.

Asked about a whole sentence, a model keeps to its main point, and a small one mixes up its parts.
So each sentence is first split into simple facts, and the questions are about one fact each.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import xxhash

from mlxtune.data.batch_reader import BatchReader
from mlxtune.data.encode.messages import Chat
from mlxtune.documents.passage import Passage
from mlxtune.engine.seeds import derive_seed
from mlxtune.generation.sample import Sample
from mlxtune.generation.sampler import Sampling
from mlxtune.questioning import filters, prompts
from mlxtune.questioning.sentences import sentences
from mlxtune.session.session import Session

QUESTIONS_PER_FACT = 6

_LISTING = Sampling(256, temperature=0.7, top_p=0.95, top_k=0, seed=0, with_logprobs=False)
_ASKING = replace(_LISTING, max_tokens=64, temperature=0.9)
_ANSWERING = replace(_LISTING, max_tokens=96, temperature=0.0, top_p=1.0)
_THINKING_TOKENS = 2048


@dataclass
class Written:
    """A passage's questions with their answers, and how many were `dropped` for each reason."""

    pairs: list[tuple[str, str]] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)


def write_questions(session: Session, passage: Passage, per_fact: int) -> Written:
    """Write `per_fact` questions about each fact of a passage, and return those that are kept.

    The seed is made from the session's and the passage's text, so other passages have no effect.
    """
    return _Writer(session, passage).write(per_fact)


class _Writer:
    """Goes from one passage to its facts, from those to questions, and from those to answers."""

    def __init__(self, session: Session, passage: Passage) -> None:
        self._session = session
        self._passage = passage
        digest = xxhash.xxh32_intdigest(passage.with_title.encode())
        self._seed = derive_seed(session.config.seed, digest)
        self._dropped: Counter[str] = Counter()

    def write(self, per_fact: int) -> Written:
        facts = [fact for fact in self._facts() for _ in range(per_fact)]
        questions = list(self._questions(facts))
        return Written(list(self._answers(questions)), self._dropped)

    def _facts(self) -> list[str]:
        """Return the simple facts, and each sentence as it is, which has any that they lack."""
        passage = self._passage
        originals = sentences(passage.text)
        # Under the title alone a model keeps to the sentence, and in the passage it can tell what
        # "it" is. One list often leaves some facts out.
        contexts = (passage.title, passage.title, passage.with_title)
        chats = [prompts.for_facts(each, sentence) for each in contexts for sentence in originals]
        facts: list[str] = []
        for listed in self._replies(chats, _LISTING):
            for line in (listed or "").splitlines():
                fact = line.strip().removeprefix("- ")
                if filters.is_faithful(fact, passage) and filters.is_new(fact, facts, passage):
                    facts.append(fact)
        return facts + [each for each in originals if each not in facts]

    def _questions(self, facts: list[str]) -> Iterator[tuple[str, str]]:
        """Yield each question that is kept, after its fact."""
        # The title makes a question specific, but draws a small model away from the fact.
        # So every other request has it. Each kind is a batch, whose prompts then start alike.
        replies: list[str | None] = [None] * len(facts)
        for first, title in enumerate(("", self._passage.title)):
            chats = [prompts.for_question(fact, title) for fact in facts[first::2]]
            sampling = replace(_ASKING, numbers=range(first, len(facts), 2))
            replies[first::2] = self._replies(chats, sampling)
        seen = set()
        for fact, question in zip(facts, replies, strict=True):
            if question is None:
                self._dropped[filters.UNFINISHED] += 1
            elif fault := filters.question_fault(question, fact, self._passage):
                self._dropped[fault] += 1
            elif filters.words(question) in seen:
                self._dropped[filters.REPEATED] += 1
            else:
                seen.add(filters.words(question))
                yield fact, question

    def _answers(self, asked: list[tuple[str, str]]) -> Iterator[tuple[str, str]]:
        """Yield each question whose answer is kept, with that answer."""
        chats = [prompts.for_answer(self._passage, fact, question) for fact, question in asked]
        for (fact, question), answer in zip(asked, self._replies(chats, _ANSWERING), strict=True):
            if answer is None:
                self._dropped[filters.UNFINISHED] += 1
            elif fault := filters.answer_fault(question, answer, fact, self._passage):
                self._dropped[fault] += 1
            else:
                yield question, answer

    def _replies(self, chats: list[Chat], sampling: Sampling) -> list[str | None]:
        """Return the reply to each chat without any reasoning, or None if it was cut off."""
        if not chats:
            return []
        session = self._session
        tokens = BatchReader(session.data.encoder, session.config.features).prompts(chats)
        sampling = replace(sampling, seed=self._seed)
        samples = session.sample(tokens, sampling)
        if any(map(_is_cut_for_thinking, samples)):  # Some models cannot be told not to think.
            longer = sampling.max_tokens + _THINKING_TOKENS
            samples = session.sample(tokens, replace(sampling, max_tokens=longer))
        return [
            sample.message["content"].strip() if sample.finish_reason == "stop" else None
            for sample in samples
        ]


def _is_cut_for_thinking(sample: Sample) -> bool:
    return sample.finish_reason != "stop" and bool(sample.message.get("reasoning_content"))
