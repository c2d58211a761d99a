"""A reward function as TRL has them. It gets each field of the rows as a keyword argument."""

from difflib import SequenceMatcher


def closeness(completions, answer, **kwargs):
    """A model that has never been exactly right needs a reward for getting closer."""
    pairs = zip(completions, answer, strict=True)
    return [SequenceMatcher(None, chat[0]["content"], year).ratio() for chat, year in pairs]
