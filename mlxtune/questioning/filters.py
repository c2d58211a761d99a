"""Decide which of the questions and answers that a model wrote are worth training on."""

import re
import unicodedata

from mlxtune.documents.passage import Passage

# The reasons for dropping, in words that can follow a number.
UNFINISHED = "unfinished"
NOT_A_QUESTION = "not a question"
REPEATED = "repeated"
NEEDS_PASSAGE = "pointing at the passage"
UNSUPPORTED = "not supported by the passage"
NO_ANSWER = "not answered"

_LEAST_SUPPORT = 0.75
_STEM_LETTERS = 5

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|\d+(?:[.,]\d+)*|[^\W\d_{_UNSPACED}]+")
_POINTS_AT_PASSAGE = re.compile(
    r"\b(?:the|this|that) (?:given |above )?(?:passage|text|sentence|paragraph|excerpt)\b"
    r"|\b(?:mentioned|described|listed|shown) (?:above|here)\b",
    re.IGNORECASE,
)


def words(text: str) -> list[str]:
    """Return the words and numbers. In a script without spaces, each character is a word."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).casefold())


def question_fault(question: str, earlier: set[tuple[str, ...]]) -> str | None:
    """Return the reason to drop a question, if there is one. `earlier` has the others' words."""
    if not question.endswith(("?", "？", "؟")):  # noqa: RUF001
        return NOT_A_QUESTION
    if _POINTS_AT_PASSAGE.search(question):
        return NEEDS_PASSAGE
    if tuple(words(question)) in earlier:
        return REPEATED
    return None


def answer_fault(question: str, answer: str, passage: Passage) -> str | None:
    """Return the reason to drop an answer, if there is one."""
    added = _stems(answer) - _stems(question)
    if not added:
        return NO_ANSWER
    if _POINTS_AT_PASSAGE.search(answer):
        return NEEDS_PASSAGE
    missing = added - _stems(passage.with_title)
    if any(word[0].isdigit() for word in missing) or len(missing) > (1 - _LEAST_SUPPORT) * len(
        added
    ):
        return UNSUPPORTED
    return None


def _stems(text: str) -> set[str]:
    return {word if word[0].isdigit() else word[:_STEM_LETTERS] for word in words(text)}
