"""SQuAD's token F1: how many words an answer and the expected one have in common."""

import re
import string
import unicodedata
from collections import Counter

from mlxtune.graders.phrases import WITHOUT_SPACES

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_ARTICLES = re.compile(r"\b(?:a|an|the)\b")


def token_f1(answer: str, expected: str) -> float:
    """Return the harmonic mean of the precision and the recall of the answer's words."""
    given, wanted = Counter(_words(answer)), Counter(_words(expected))
    if not given or not wanted:
        return float(given == wanted)
    return 2 * (given & wanted).total() / (given.total() + wanted.total())


def _words(text: str) -> list[str]:
    """Split a text into words in lower case, without punctuation and English articles.

    In a script without spaces each character is a word, as MLQA has it for Chinese. Such a text
    loses its own punctuation too, where SQuAD removes only that of ASCII.
    """
    if WITHOUT_SPACES.search(text):
        text = unicodedata.normalize("NFKC", text)  # Digits and letters of full width.
        text = "".join(each for each in text if not unicodedata.category(each).startswith("P"))
        text = WITHOUT_SPACES.sub(r" \g<0> ", text)
    return _ARTICLES.sub(" ", text.lower().translate(_NO_PUNCTUATION)).split()
