"""The settings that suit a classifier.

They were chosen on held-out training rows of banking77, with ten rows of each class. A classifier
soon knows its rows by heart, and does better on new ones with adapters in all blocks, dropout, and
half of the usual rate.
"""

from mlxtune.drafting.draft import Draft
from mlxtune.drafting.run_length import choose_epochs, choose_run_length

RATE_FACTOR = 0.5
_EPOCHS = 4
_BATCH_SIZE = 8
# A smaller set needs small batches to get enough updates, and a larger one gets them in two epochs.
_ROWS_FOR_THOSE = range(200, 2000)


def choose_for_classifier(draft: Draft, rows: int) -> None:
    """Choose the adapters and the run's length, for a classifier with so many training `rows`."""
    config = draft.config()
    if config.fine_tune_type != "full" and not config.resume_adapter_file:
        draft.choose("num_layers", -1, "A classifier gains from adapters in all blocks.")
        adapters = {"rank": 16, "scale": 10, "dropout": 0.1}
        draft.choose(
            "lora_parameters", adapters, "Dropout helps it with rows that it has not seen."
        )
    if rows >= _ROWS_FOR_THOSE.start:
        draft.choose("batch_size", _BATCH_SIZE, "Each update sees several classes.")
    if rows in _ROWS_FOR_THOSE:
        choose_epochs(draft, _EPOCHS, rows)
    else:
        choose_run_length(draft, rows)
