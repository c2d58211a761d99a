"""Look for a phrase in a text, without finding it inside a longer word or number."""

import re
import unicodedata

from mlxtune.graders.numbers import normalized, number_spans

# Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese put no space between words, and Korean
# none before a particle.
WITHOUT_SPACES = re.compile(
    "[\u0e00-\u109f\u1100-\u11ff\u1780-\u17ff\u2e80-\u9fff\uac00-\ud7ff\uf900-\ufaff"
    "\uff66-\uffdc\U00020000-\U0003ffff]"
)
_CHINESE_NUMERALS = set("零一二三四五六七八九十百千万萬亿億")


def has_phrase(text: str, phrase: str) -> bool:
    """Tell whether the phrase is in the text, in upper or lower case."""
    text, phrase = _folded(text), _folded(phrase)
    in_a_number = {at for start, end in number_spans(text) for at in range(start + 1, end)}

    def is_boundary(at: int) -> bool:
        return at not in in_a_number and not _is_in_a_word(text, at)

    start = text.find(phrase)
    while start >= 0:
        if is_boundary(start) and is_boundary(start + len(phrase)):
            return True
        start = text.find(phrase, start + 1)
    return False


def _folded(text: str) -> str:
    """Return the text in lower case, with single spaces and one spelling for each number."""
    return " ".join(normalized(unicodedata.normalize("NFC", text.casefold())).split())


def _is_in_a_word(text: str, at: int) -> bool:
    """Tell whether the characters before and after a place belong to one word."""
    if not 0 < at < len(text):
        return False
    before, after = text[at - 1], text[at]
    if before in _CHINESE_NUMERALS and after in _CHINESE_NUMERALS:
        return True
    if before.isdigit() and after.isalpha():  # A unit, as in 42km.
        return False
    # An underscore joins two words, as in not_spam. Around one word it is emphasis.
    if before == "_" and at > 1:
        before = text[at - 2]
    if after == "_" and at + 1 < len(text):
        after = text[at + 1]
    return _is_letter_or_digit(before) and _is_letter_or_digit(after)


def _is_letter_or_digit(character: str) -> bool:
    is_vowel_sign = unicodedata.category(character).startswith("M") and character < "\ufe00"
    return (character.isalnum() or is_vowel_sign) and not WITHOUT_SPACES.match(character)
