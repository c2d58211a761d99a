"""Check everything that can be checked, then load the model and put its adapter in place."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx

from mlxtune.config import Config
from mlxtune.config.flags import groups
from mlxtune.config.remembered import Reader, remembered, stored_config
from mlxtune.config.stored import read_stored, run_folder
from mlxtune.data.read.sources import GivenData
from mlxtune.data.splits import Splits, load_splits
from mlxtune.engine import Engine
from mlxtune.engine.trees import trainable
from mlxtune.errors import DoesNotFitError, InputError
from mlxtune.memory import limits
from mlxtune.memory.forecast import Forecast
from mlxtune.model.adapters import WEIGHTS_FILE, StoredWeights, read_config, save_weights
from mlxtune.model.files import ModelFiles
from mlxtune.model.weights import materialize
from mlxtune.objectives import objective_of
from mlxtune.places import cache_folder
from mlxtune.run import checkpoint, reference
from mlxtune.run.checkpoint import Checkpoint
from mlxtune.run.folder import RunFolder
from mlxtune.run.optimizer import build_optimizer, warn_of_surprises, with_optimizer_chosen
from mlxtune.run.planning import Job
from mlxtune.run.prepare import Built, Recipe
from mlxtune.run.ranks import Ranks
from mlxtune.run.updates import Updater
from mlxtune.text import size

_PLAN_SETTINGS = {"grad_checkpoint", "tile_tokens", "memory_budget", "offload"}
_SHARED_GROUPS = ("adapters", "training", "evaluation")
_LOCAL_SETTINGS = {"resume_adapter_file", "rank_timeout"}


@dataclass(frozen=True)
class Loaded:
    """`facts` go into each checkpoint. `earlier` is the one that the run resumes from."""

    data: Splits
    built: Built
    engine: Engine
    forecast: Forecast
    updater: Updater
    facts: dict[str, object]
    earlier: Checkpoint | None


def settled(config: Config, given: GivenData, ranks: Ranks) -> Config:
    """The config with all that a stored run or adapter adds to it."""
    config = with_optimizer_chosen(remembered(config, _reader(ranks)))
    if config.names_data or (config.trains and given.get("train") is not None):
        return config
    if config.adapter_path and (config.resume or not config.trains):
        if stored_config(Path(config.adapter_path), _reader(ranks)):
            raise InputError(
                f"{config.adapter_path} does not name its data, as when rows are passed from"
                " Python. Pass them again, or name them in data."
            )
        if config.resume and config.trains and "model" not in config.model_fields_set:
            raise InputError(
                f"There is no run to resume in {config.adapter_path}. Check adapter_path, or name a"
                " model and data to start one."
            )
    return config.model_copy(update={"data": config.data})  # The run will store it as its own.


def _reader(ranks: Ranks) -> Reader:
    """Only the first rank need have the run's folder."""
    return lambda place: ranks.gather(read_stored(place) if ranks.leads else None)[0]


def load(config: Config, given: GivenData, ranks: Ranks, folder: RunFolder | None) -> Loaded:
    """Whatever can be refused is, before the weights are read."""
    earlier = _to_resume(config, ranks, folder)
    build_optimizer(config)
    config, done = (earlier.continued(config), earlier.progress.done) if earlier else (config, 0)
    tested = None
    if not config.trains and config.adapter_path:
        tested = read_config(Path(config.adapter_path), _reader(ranks))
    shape = config if config.trains else tested
    start = None if earlier else _initial_adapter(config, ranks)
    files = ModelFiles.find(config.model, config.trust_remote_code)
    data = load_splits(config, files, given, tested)
    config = data.config
    warn_of_surprises(config)
    identity = checkpoint.identity(config, files.fingerprint())
    settings = config.model_dump(include=_PLAN_SETTINGS)
    if ranks.size > 1:
        settings["ranks"] = ranks.size
    if earlier:
        earlier.check(identity, config.iters, data.train.fingerprint)
    _check_ranks_agree(ranks, data, identity["model"], done)

    stored = earlier.plan(settings) if earlier and ranks.leads else None
    demand, budget = data.demand(done, ranks.share), limits.Budget.of(config.memory_budget)
    job, saved = Job(Recipe(config, files, shape), demand, budget, stored), earlier or start
    fitted = job.fit(saved.check_shapes) if saved else job.fit()
    if not fitted.engine or not fitted.forecast.fits:
        raise DoesNotFitError(fitted.forecast.as_text())
    _check_disk(fitted.forecast)

    built = fitted.built
    updater = Updater(built.model, built.optimizer, config.max_grad_norm)
    if earlier:
        earlier.restore(updater)
    elif start:
        if objective_of(config).needs_reference and not config.trains:
            _keep_reference(built, Path(config.adapter_path), ranks)
        start.load_into(built.model)
    materialize(built.model.trainable_parameters(), built.optimizer.state, updater.grads)
    mx.synchronize()  # Metal reports a failure only now, and nothing is written until it has.
    if shape:
        built.announce(shape)
    facts: dict[str, object] = {"identity": identity, "plan_settings": settings}
    return Loaded(data, built, fitted.engine, fitted.forecast, updater, facts, earlier)


def _to_resume(config: Config, ranks: Ranks, folder: RunFolder | None) -> Checkpoint | None:
    found = folder.to_resume(config.resume) if folder else None
    if not any(ranks.gather(bool(found))):
        return None
    path = ranks.from_leader(Path(config.adapter_path, checkpoint.FILE))
    return found or Checkpoint.open(path)


def _initial_adapter(config: Config, ranks: Ranks) -> StoredWeights | None:
    """The weights to test or to start from, if the adapter is not a new one."""
    if not (place := config.resume_adapter_file if config.trains else config.adapter_path):
        return None
    file = Path(place, WEIGHTS_FILE) if Path(place).is_dir() else Path(place)
    return StoredWeights.open(ranks.from_leader(file))


def _keep_reference(built: Built, place: Path, ranks: Ranks) -> None:
    """Every save of a run is tested against the run's reference, or else against the base."""
    stored = ranks.from_leader(run_folder(place) / reference.WEIGHTS_FILE)
    if stored.exists():
        (link := ranks.scratch / reference.BASE_FILE).unlink(missing_ok=True)
        link.symlink_to(stored)
    else:
        save_weights(trainable(built.model), ranks.scratch / reference.BASE_FILE)


def _check_ranks_agree(ranks: Ranks, data: Splits, model: str, done: int) -> None:
    """Ranks with other rows or settings would drift apart in silence."""
    fields = {name for group in _SHARED_GROUPS for name in groups()[group]} - _LOCAL_SETTINGS
    facts = data.config.model_dump(mode="json", include=fields) | {"the model": model}
    facts["the training data"] = data.train.fingerprint(done)
    facts["the data for evaluation"] = [data.valid.tokens, data.test.tokens]
    facts["save_every"] = data.config.save_every
    first, *others = ranks.gather(facts)
    for rank, theirs in enumerate(others, 1):
        if names := [name for name in first if theirs.get(name) != first[name]]:
            raise InputError(
                f"Ranks 0 and {rank} differ in {', '.join(names)}. Give every machine the same."
            )


def _check_disk(forecast: Forecast) -> None:
    folder, needed = cache_folder(), forecast.scratch_bytes
    if needed and needed > (free := shutil.disk_usage(folder).free):
        raise DoesNotFitError(
            f"Block inputs need {size(needed)} on disk, but {folder} has {size(free)} free. Make"
            " room, name another folder in MLXTUNE_CACHE, or lower max_seq_length."
        )
