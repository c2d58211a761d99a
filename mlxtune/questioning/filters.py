"""Decide which of the facts, questions and answers that a model wrote are worth training on.

The tests compare words. So they catch what a model has made up, but not a wrong statement that is
made of the passage's own words.
"""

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
        with as and or also which who what when where how yes""",
    )
)


def words(text: str) -> tuple[str, ...]:
    """Return the words and numbers. In a script without spaces, each character is a word."""
    return tuple(_WORD.findall(unicodedata.normalize("NFKC", text).casefold()))


def is_faithful(fact: str, passage: Passage) -> bool:
    """Tell whether a fact says more than the title, and nothing that the passage lacks."""
    stated = _content(fact) - _content(passage.title)
    return len(stated) > 1 and stated <= _content(passage.text)


def question_fault(question: str, passage: Passage) -> str | None:
    """Return the reason to drop a question, if there is one."""
    if not question.endswith(_QUESTION_MARKS) or "\n" in question:
        return NOT_A_QUESTION
    if _POINTS_AT_PASSAGE.search(question):
        return NEEDS_PASSAGE
    if _has_number(_content(question) - _content(passage.with_title)):
        return UNSUPPORTED
    return None


def answer_fault(question: str, answer: str, fact: str, passage: Passage) -> str | None:
    """Return the reason to drop an answer, if there is one.

    What it adds to the question has to be in the `fact` that the question was written for. What
    it repeats of the question has to be in the passage, since a question can be made up too.
    """
    if _POINTS_AT_PASSAGE.search(answer):
        return NEEDS_PASSAGE
    added = _content(answer) - _content(question)
    if not added or answer.endswith(_QUESTION_MARKS):
        return NO_ANSWER
    in_fact = _is_supported(added, f"{passage.title} {fact}")
    if not in_fact or not _is_supported(_content(answer), passage.with_title):
        return UNSUPPORTED
    return None


def _is_supported(stated: set[str], source: str) -> bool:
    """Tell whether the source has all of these numbers, and most of these words."""
    missing = stated - _content(source)
    return not _has_number(missing) and len(missing) <= (1 - _LEAST_SUPPORT) * len(stated)


def _has_number(content: set[str]) -> bool:
    return any(word[0].isdigit() for word in content)


def _content(text: str) -> set[str]:
    """Return the numbers, and the start of each word that means something, whatever its ending."""
    return {
        word if word[0].isdigit() else word.removesuffix("s")[:_STEM_LETTERS]
        for word in words(text)
        if word not in _FUNCTION_WORDS
    }
