"""Decide which of the facts, questions and answers that a model wrote are worth training on.

The tests compare words. So they catch what a model has made up, but not a wrong statement that is
made of the passage's own words.
"""

import re
import unicodedata
from collections.abc import Iterable

from mlxtune.documents.passage import Passage

# The reasons for dropping, in words that can follow a number.
UNFINISHED = "unfinished"
NOT_A_QUESTION = "not a question"
REPEATED = "repeated"
NEEDS_PASSAGE = "pointing at the passage"
UNSUPPORTED = "not supported by the passage"
NO_ANSWER = "not answered"

_LEAST_SUPPORT_OF_QUESTION = 0.5  # A question may well use other words.
_LEAST_SUPPORT_OF_ANSWER = 0.8
_MOST_REWORDED = 0.25
_STEM_LETTERS = 5

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|\d+(?:[.,]\d+)*|[^\W\d_{_UNSPACED}]+")
_QUESTION_MARKS = ("?", "？", "؟")  # noqa: RUF001
_POINTS_AT_PASSAGE = re.compile(
    r"\b(?:the|this|that) (?:given |above )?(?:passage|text|sentence|paragraph|excerpt|fact)\b"
    r"(?! (?:that|editor|file|message)\b)"
    r"|\b(?:mentioned|described|listed|shown) (?:above|here)\b",
    re.IGNORECASE,
)
# Those of other languages count as content. That does little harm, as most are in the passage.
_FUNCTION_WORDS = frozenset(
    re.findall(
        r"\w+",
        """a an the this that these those it its s they their them he his she her you your we our
        there is are was were be been being has have had do does did of in on at to for from by
        with as and or also which who what when where how many much yes""",
    )
)


def words(text: str) -> tuple[str, ...]:
    """Return the words and numbers. In a script without spaces, each character is a word."""
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def is_faithful(fact: str, passage: Passage) -> bool:
    """Tell whether a fact says more than the title, and nothing that the passage lacks."""
    stated = _content(fact) - _content(passage.title)
    return len(stated) > 1 and stated <= _content(passage.text)


def is_new(fact: str, others: Iterable[str], passage: Passage) -> bool:
    """Tell whether a fact is more than another wording of one of the others."""
    title = _content(passage.title)
    stated = _content(fact) - title
    for other in others:
        known = _content(other) - title
        differing = stated ^ known
        if not _has_number(differing) and len(differing) <= _MOST_REWORDED * len(stated | known):
            return False
    return True


def question_fault(question: str, fact: str, passage: Passage) -> str | None:
    """Return the reason to drop a question that was written for a fact, if there is one."""
    if not question.endswith(_QUESTION_MARKS) or "\n" in question:
        return NOT_A_QUESTION
    if _POINTS_AT_PASSAGE.search(question):
        return NEEDS_PASSAGE
    if not _is_supported(question, fact, passage, _LEAST_SUPPORT_OF_QUESTION):
        return UNSUPPORTED
    return None


def answer_fault(question: str, answer: str, fact: str, passage: Passage) -> str | None:
    """Return the reason to drop the answer to such a question, if there is one."""
    if _POINTS_AT_PASSAGE.search(answer):
        return NEEDS_PASSAGE
    added = _content(answer) - _content(question)
    if not added or answer.endswith(_QUESTION_MARKS):
        return NO_ANSWER
    is_made_up = not added & _content(passage.with_title)
    if is_made_up or not _is_supported(answer, fact, passage, _LEAST_SUPPORT_OF_ANSWER):
        return UNSUPPORTED
    return None


def _is_supported(text: str, fact: str, passage: Passage, least_share: float) -> bool:
    """Tell whether a fact and its title have all of the text's numbers, and enough of its words."""
    stated = _content(text)
    missing = stated - _content(fact) - _content(passage.title)
    return not _has_number(missing) and len(stated - missing) >= least_share * len(stated)


def _has_number(content: set[str]) -> bool:
    return any(word[0].isdigit() for word in content)


def _content(text: str) -> set[str]:
    """Return the numbers, and the start of each word that means something, whatever its ending."""
    return {
        word if word[0].isdigit() else word.removesuffix("s")[:_STEM_LETTERS]
        for word in words(text)
        if word not in _FUNCTION_WORDS
    }
