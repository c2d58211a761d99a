"""The settings that suit a file of questions about documents, as `mlxtune questions` writes it.

New facts take more room and larger steps than a new style does. docs/benchmarks.md compares SFT
with these settings to distillation and to training on the documents' own text.
"""

import math

from mlxtune.data.question_rows import QUESTION_FIELDS
from mlxtune.drafting.draft import Draft
from mlxtune.drafting.run_length import choose_epochs
from mlxtune.drafting.survey import Survey

RATE_FACTOR = 1.6
_EPOCHS = 3
# A few notes are only half learned in so few updates as that, so they get more epochs.
_FEWEST_UPDATES = 100
_MOST_EPOCHS = 8


def is_a_questions_file(draft: Draft, survey: Survey) -> bool:
    """Tell whether the rows have passages and their sources, and no classifier is asked for."""
    return all(name in survey for name in QUESTION_FIELDS) and not draft.config().is_classifier


def choose_for_questions(draft: Draft) -> None:
    """Choose what does not depend on the number of rows or on the model's size."""
    config = draft.config()
    why = "It learns the most. distill, with teacher: self, keeps more general ability."
    draft.choose("objective", "sft", why)
    draft.choose("train_on", "assistant", "Only the answers count in the loss.")
    if config.fine_tune_type != "full" and not config.resume_adapter_file:
        draft.choose("num_layers", -1, "Facts are stored in all blocks.")
        draft.choose("lora_parameters", {"rank": 16}, "They take more room than a style does.")
    draft.choose("batch_size", 8, "Each update sees several facts.")
    draft.choose("preferred_adapter", "last", "It has seen each fact most often.")


def choose_length_for_questions(draft: Draft, rows: int) -> None:
    """Choose the epochs for so many training `rows`."""
    config = draft.config()
    needed = math.ceil(_FEWEST_UPDATES * config.batch_size * config.grad_accumulation_steps / rows)
    choose_epochs(draft, max(_EPOCHS, min(needed, _MOST_EPOCHS)), rows)
