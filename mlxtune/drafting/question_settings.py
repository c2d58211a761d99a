"""The settings that suit a file of questions about documents, as `mlxtune questions` writes it."""

from typing import Any

from mlxtune.data.question_rows import QUESTION_FIELDS
from mlxtune.drafting.draft import Draft
from mlxtune.drafting.survey import Survey

EPOCHS = 4
RATE_FACTOR = 1.0  # Multiplies the usual learning rate for the model's size.

# Each setting has its value and its reason. `METHOD` is left out if the user names an objective,
# and `ADAPTERS` if the run tunes all weights or continues an adapter.
METHOD: dict[str, tuple[Any, str]] = {
    "objective": ("sft", "The model learns to give each answer without seeing its passage."),
}
ADAPTERS: dict[str, tuple[Any, str]] = {}
OTHERS: dict[str, tuple[Any, str]] = {
    "train_on": ("assistant", "Only the answers count in the loss."),
    "preferred_adapter": ("last", "Facts are still learned after the validation loss is lowest."),
}


def is_a_questions_file(draft: Draft, survey: Survey) -> bool:
    """Tell whether the rows have passages and their sources, and no classifier is asked for."""
    return all(name in survey for name in QUESTION_FIELDS) and not draft.config().is_classifier


def choose_for_questions(draft: Draft) -> None:
    """Choose what does not depend on the number of rows or on the model's size."""
    config = draft.config()
    settings = dict(OTHERS)
    if not draft.is_given("objective"):
        settings = METHOD | settings
    if config.fine_tune_type != "full" and not config.resume_adapter_file:
        settings |= ADAPTERS
    for key, (value, reason) in settings.items():
        draft.choose(key, value, reason)
