"""Choose one of a classifier's labels for each prompt."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Choice:
    """A predicted label, and its probability among all of the labels."""

    label: str
    probability: float
