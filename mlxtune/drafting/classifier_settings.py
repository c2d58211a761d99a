"""The settings that suit a classifier."""

from collections.abc import Sequence

from mlxtune.drafting.draft import Draft
from mlxtune.drafting.run_length import choose_run_length


def choose_for_classifier(draft: Draft, rows: int, classes: Sequence[str]) -> None:
    """Choose how a classifier with so many training `rows` is trained.

    What is chosen here wins over the choices that `init` makes afterwards, such as the rate.
    """
    choose_run_length(draft, rows)
