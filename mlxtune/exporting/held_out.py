"""Measure how much of its tuning a merged model has kept, on the rows that the run held out."""

import logging
from collections.abc import Iterator
from pathlib import Path

from mlxtune.config import Config
from mlxtune.data.read.sources import evaluation_parts, training_sources
from mlxtune.data.splits import load_held_out
from mlxtune.errors import MlxtuneError
from mlxtune.exporting.trained import Trained
from mlxtune.model.files import ModelFiles
from mlxtune.objectives import objective_of
from mlxtune.output.terminal import only_new_warnings
from mlxtune.session.inference import inference_session, settings_for_use, without_adapter
from mlxtune.text import count
from mlxtune.training.scoring import row_losses

log = logging.getLogger(__name__)

_MOST_ROWS = 100
_WELL_KEPT = 0.9


def findings(trained: Trained, merged: Path, remedy: str) -> list[str] | None:
    """Sentences that give the losses. None if there are no such rows, or they cannot be scored."""
    try:
        with only_new_warnings():
            if not _holds_rows_out(trained.shape):
                return None
            return list(_findings(trained, merged, remedy)) or None
    except MlxtuneError as error:
        log.warning("The merged model's loss could not be measured. %s", error)
        return None


def _holds_rows_out(run: Config) -> bool:
    """Other objectives would need a reference, a teacher or rewards beside the merged model."""
    if not run.names_data or not run.val_batches or not objective_of(run).needs_only_the_model:
        return False
    learned = {part.name for source in training_sources(run) for part in source.parts["train"]}
    scored = run.model_copy(update={"train": False})
    return bool(run.valid_fraction or {part.name for part in evaluation_parts(scored)} - learned)


def _findings(trained: Trained, merged: Path, remedy: str) -> Iterator[str]:
    files = trained.files
    given = Config(model=files.name, trust_remote_code=files.trust_remote_code, cache_frozen=False)
    config = settings_for_use(place := str(trained.stored.path), given)
    data = load_held_out(config, files, {place: trained.shape}, _MOST_ROWS)
    kind = "training row" if data.was_trained else "held-out row"
    models = {
        "the base model": (without_adapter(config), files),
        "the adapter": (config, files),
        "the merged model": (
            without_adapter(config),
            ModelFiles.find(str(merged), files.trust_remote_code),
        ),
    }
    losses = []
    for name, (settings, model) in models.items():
        with inference_session(settings, model, data) as session:
            losses.append(row_losses(session, f"Scoring {name}").mean)
    base, before, after = losses
    yield (
        f"On {count(len(data.test.drawn), kind)}, the loss is {base:.3f} for the base"
        f" model, {before:.3f} with the adapter, and {after:.3f} after merging."
    )
    if before < base:
        kept = (base - after) / (base - before)
        yield f"The merged model keeps {kept:.0%} of the adapter's improvement."
        if kept < _WELL_KEPT:
            log.warning("Merging has lost much of the tuning. Try %s.", remedy)
