"""Measure how much of its tuning a merged model has kept, on the rows that the run held out."""

from pathlib import Path

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.data.read.sources import evaluation_parts, training_sources
from mlxtune.data.splits import Splits, load_held_out
from mlxtune.errors import MlxtuneError
from mlxtune.exporting.trained import Trained
from mlxtune.model.files import ModelFiles
from mlxtune.objectives import objective_of
from mlxtune.output.terminal import only_new_warnings
from mlxtune.session.inference import inference_session, settings_for_use, without_adapter
from mlxtune.text import count
from mlxtune.training.scoring import row_losses

_MOST_ROWS = 100
_WELL_KEPT = 0.9


def can_score(trained: Trained) -> bool:
    """Tell whether the run has rows to score. If they cannot be found, the user is told."""
    try:
        with only_new_warnings():
            return _has_rows_to_score(trained.config)
    except MlxtuneError as error:
        warn_not_scored(str(error))
        return False


def findings(trained: Trained, merged: Path, remedy: str) -> list[str] | None:
    """Return sentences that give the losses of the base model, the adapter and the merged model.

    The result is None if the rows cannot be scored.
    """
    try:
        with only_new_warnings():
            return _compare_losses(trained, merged, remedy)
    except MlxtuneError as error:
        warn_not_scored(str(error))
        return None


def warn_not_scored(reason: str) -> None:
    notices.warn("merged-not-scored", f"The merged model's loss could not be measured. {reason}")


def _has_rows_to_score(config: Config) -> bool:
    """Tell whether the run held out rows whose loss needs nothing but a model."""
    if not config.names_data or not config.val_batches:
        return False
    if not objective_of(config).needs_only_the_model:
        return False
    sources = training_sources(config)
    trained_parts = {part.name for source in sources for part in source.parts["train"]}
    for_scoring = config.model_copy(update={"train": False})
    if config.valid_fraction:
        return True
    return any(part.name not in trained_parts for part in evaluation_parts(for_scoring))


def _compare_losses(trained: Trained, merged: Path, remedy: str) -> list[str]:
    files = trained.files
    run = str(trained.stored.path)
    given = Config(model=files.name, trust_remote_code=files.trust_remote_code, cache_frozen=False)
    config = settings_for_use(run, given)
    data = load_held_out(config, files, {run: trained.config}, _MOST_ROWS)
    merged_files = ModelFiles.find(str(merged), files.trust_remote_code)

    base_loss = _mean_loss("the base model", without_adapter(config), files, data)
    adapter_loss = _mean_loss("the adapter", config, files, data)
    merged_loss = _mean_loss("the merged model", without_adapter(config), merged_files, data)

    rows = count(len(data.test.drawn), "training row" if data.was_trained else "held-out row")
    sentences = [
        f"On {rows}, the loss is {base_loss:.3f} for the base model, {adapter_loss:.3f} with the"
        f" adapter, and {merged_loss:.3f} after merging."
    ]
    if adapter_loss < base_loss:
        kept = (base_loss - merged_loss) / (base_loss - adapter_loss)
        sentences.append(f"The merged model keeps {kept:.0%} of the adapter's improvement.")
        if kept < _WELL_KEPT:
            notices.warn("tuning-lost", f"Merging has lost much of the tuning. Try {remedy}.")
    return sentences


def _mean_loss(name: str, config: Config, files: ModelFiles, data: Splits) -> float:
    """Load a model, and return its loss on the test rows."""
    with inference_session(config, files, data) as session:
        return row_losses(session, f"Scoring {name}").mean
