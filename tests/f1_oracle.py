"""Token F1 as the SQuAD paper defines it, computed by scikit-learn."""

import string
from itertools import groupby

from sklearn.metrics import f1_score


def bag_of_words(text):
    """Each word with how often it came before, without case, punctuation and articles."""
    bare = "".join(character for character in text.lower() if character not in string.punctuation)
    runs = ("".join(run) for _, run in groupby(bare, str.isalnum))
    words = "".join(" " if run in ("a", "an", "the") else run for run in runs).split()
    return {(word, words[:place].count(word)) for place, word in enumerate(words)}


def compute_f1(expected, answer):
    wanted, given = bag_of_words(expected), bag_of_words(answer)
    words = list(wanted | given)
    if not words:
        return 1.0
    return f1_score([word in wanted for word in words], [word in given for word in words])
