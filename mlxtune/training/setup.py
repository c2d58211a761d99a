"""Work out what a trainer is to do, and refuse what is wrong before any weights are read."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from mlxtune import notices
from mlxtune.agents.environment import Environments
from mlxtune.config import Config
from mlxtune.config.flags import groups
from mlxtune.config.named_code import refuse_unnamed_code, with_only_named_code
from mlxtune.config.objectives import SELF
from mlxtune.config.record import RunRecord
from mlxtune.config.remembered import Reader, continuing, remembered, stored_config
from mlxtune.config.sources import with_default_data
from mlxtune.config.stored import read_stored, settings_file
from mlxtune.data.read.sources import GivenData
from mlxtune.data.splits import Splits, TrainerInputs, load_splits
from mlxtune.errors import InputError
from mlxtune.frozen.self_teacher import check_has_something_to_teach
from mlxtune.frozen.teacher import find_teacher
from mlxtune.graders import is_code
from mlxtune.model.adapter_files import WEIGHTS_FILE, StoredWeights, read_config, settings_text
from mlxtune.model.files import ModelFiles
from mlxtune.model.given import GivenModel
from mlxtune.model.source import ModelSource
from mlxtune.objectives import Objective, objective_of
from mlxtune.rl.rewards import NO_REWARDS, Rewards
from mlxtune.rl.rollouts import data_fingerprint
from mlxtune.session import checkpoint
from mlxtune.session.build import Blueprint, build_session
from mlxtune.session.checkpoint import Checkpoint
from mlxtune.session.optimizer import build_optimizer, warn_of_surprises, with_optimizer_chosen
from mlxtune.session.process import Process
from mlxtune.session.progress import Progress
from mlxtune.session.ranks import Ranks
from mlxtune.session.session import Session
from mlxtune.training.folder import RunFolder

_LOCAL_GROUPS = ("model", "data", "memory", "output")
_LOCAL_SETTINGS = {"resume_adapter_file", "rank_timeout", "teacher"}


@dataclass(frozen=True)
class Job:
    """What a trainer was asked to do. It stays the same when the run is loaded again."""

    config: Config
    source: ModelSource
    objective: Objective
    rewards: Rewards | None
    environments: Environments
    rows: GivenData


def complete_config(
    config: Config, ranks: Ranks, has_rows: bool, needs_data: bool, passed: Sequence[str]
) -> Config:
    """Add all that follows from a stored run, an adapter and the number of ranks.

    A trainer `has_rows` if a program or an environment gives them, and `needs_data` unless
    it may be handed its batches later. `passed` names the arguments that it got functions in.
    """
    given = config
    config = with_optimizer_chosen(remembered(config, _reader(ranks)))
    if not given.rewards and any(map(is_code, config.rewards or ())):
        rewards = shlex.quote(",".join(config.rewards or ()))
        raise InputError(  # Anyone may have written the run's settings.
            "The run's rewards are code, which runs only if you name it. If you trust it, pass the"
            f" run's config again, or --rewards {rewards}."
        )
    refuse_unnamed_code(config, given, passed)
    config = with_only_named_code(config, given, passed)
    if config.on_leak == "restart" and ranks.size > 1:
        notices.warn(
            "ranks-cannot-restart",
            "Several ranks cannot restart by themselves, so on_leak is stop.",
        )
        config = config.model_copy(update={"on_leak": "stop"})
    if config.names_data or (config.trains and (has_rows or not needs_data)):
        return config
    if config.adapter_path and (config.resume or not config.trains):
        _check_default_data_applies(config, ranks)
    return with_default_data(config)


def _check_default_data_applies(config: Config, ranks: Ranks) -> None:
    """Refuse to resume or test on the default data when the user must have meant other rows."""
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


def find_model(config: Config, model: Any, tokenizer: Any) -> tuple[Config, ModelSource]:
    """Take what the caller has not passed from the files that the config names."""
    if model is None and tokenizer is None:
        return config, ModelFiles.of(config)
    if model is not None and config.q_bits:
        raise InputError("q_bits is for a model in files. Quantize yours with nn.quantize instead.")
    if "model" not in config.model_fields_set:
        config = config.model_copy(update={"model": ""})
    if model is None or tokenizer is None:
        if not config.model:
            raise InputError("Pass both model and tokenizer, or name their folder in the config.")
        files = ModelFiles.of(config)
        if model is None:
            model = files.load()[0]
        if tokenizer is None:
            tokenizer = files.tokenizer()
    if config.offload == "all":
        raise InputError(
            "offload: all reads weights from their files as it goes, so it cannot take a model or a"
            " tokenizer that is loaded already. Name the model in the config instead."
        )
    given = GivenModel(model, tokenizer, config.model)
    if given.adapter_settings and config.trains and not config.resume_adapter_file:
        config = continuing(config, given.adapter_settings, "the adapter on the model")
    return config, given


def choose_objective(objective: Any, config: Config) -> Objective:
    """Return the objective that a program has passed, or else the one that the config names."""
    if objective is None:
        return objective_of(config)
    if not isinstance(objective, Objective) or not hasattr(objective, "loss"):
        raise InputError(
            "objective should be an instance of a subclass of mlxtune.Objective that has a method"
            " loss(logprobs, weights). The name of a built-in one goes into the config."
        )
    if config.objective != Config.model_fields["objective"].default:
        raise InputError(f"An objective is passed, but the config names {config.objective} too.")
    return objective


def find_rewards(
    functions: Sequence[Callable[..., Any]] | None,
    config: Config,
    environments: Environments,
    has_data: bool,
) -> Rewards | None:
    """Return the run's rewards, if it has any. Without data, `step` may be given them later."""
    if not config.method.has_rewards:
        if functions is not None:
            raise InputError("rewards are passed, so set objective: grpo in the config.")
        if environments:
            raise InputError("Tools and environments need rewards, so set objective: grpo.")
        return None
    rewards = Rewards(config, functions, environments)
    if has_data and not rewards:
        raise InputError(NO_REWARDS)
    return rewards or None


def training_session(
    job: Job, process: Process, folder: RunFolder | None
) -> tuple[Session, Progress]:
    """Read the data and load the model, as the job begins or as its last checkpoint has it."""
    config, objective, ranks = job.config, job.objective, process.ranks
    resumed = _checkpoint_to_resume(config, ranks, folder)
    progress = resumed.progress(config.grad_accumulation_steps) if resumed else Progress()
    build_optimizer(config)  # It refuses wrong arguments.
    teacher = find_teacher(config, job.source) if objective.needs_teacher else None
    blueprint = Blueprint(config, job.source, objective, config, teacher, checkpoint=resumed)
    if not resumed:
        blueprint = _with_first_adapter(blueprint, ranks)

    tested = blueprint.adapters if config.adapter_path and not config.trains else None
    inputs = TrainerInputs(job.rows, objective, locate=ranks.from_leader)
    data = load_splits(config, job.source, inputs, tested=tested)
    config, source = data.completed(config), data.model_for(job.source, config)
    blueprint = replace(blueprint, config=config, source=source)
    if config.trains:
        check_has_something_to_teach(config, data)
        data.announce(config)
        warn_of_surprises(config)

    models = blueprint.source.identity()
    if objective.needs_teacher:
        models["teacher"] = teacher.identity()["model"] if teacher else SELF
    description = checkpoint.description(config, objective.name, models, ranks.size)
    if resumed:
        iters = config.iters if data.train.feeds else None
        resumed.check(description, iters, partial(data_fingerprint, config, data))
        plan = resumed.plan(description) if ranks.leads else None
        blueprint = replace(
            blueprint,
            plan=plan,
            profile=resumed.profile(description, ranks.rank),
            was_cached=resumed.was_cached(description),
        )
    ranks.check_agree(_shared_by_ranks(config, data, models, progress.done))

    session = build_session(blueprint, data, process)
    if folder:
        record = _record(blueprint, data)
        settings = settings_text(config.model_copy(update={"run_record": record}), session.model)
        ledger = partial(data.ledger, keeps_validation_rows=not config.names_data)
        folder.describe(settings, record.prompt_format.template, description, ledger)
    return session, progress


def _checkpoint_to_resume(
    config: Config, ranks: Ranks, folder: RunFolder | None
) -> Checkpoint | None:
    """Open the run's checkpoint, if it has one. The other ranks get a copy of the first's."""
    found = folder.to_resume() if folder else None
    if not any(ranks.gather(bool(found))):
        return None
    copy = ranks.from_leader(Path(config.adapter_path, checkpoint.FILE))
    return found or Checkpoint.open(copy)


def _with_first_adapter(blueprint: Blueprint, ranks: Ranks) -> Blueprint:
    """Add the adapter that a new run starts from, or that a test scores."""
    config, source = blueprint.config, blueprint.source
    place = config.resume_adapter_file if config.trains else config.adapter_path
    if not place and isinstance(source, GivenModel):
        adapters = config if config.trains else source.adapter_settings
        return replace(blueprint, adapters=adapters, weights=source.adapter)
    if not place:
        return replace(blueprint, adapters=config if config.trains else None)
    if config.trains:
        blueprint = replace(blueprint, refusal=_refusal_without_scale(config, Path(place), ranks))
    else:
        blueprint = replace(blueprint, adapters=read_config(Path(place), _reader(ranks)))
    file = Path(place, WEIGHTS_FILE) if Path(place).is_dir() else Path(place)
    return replace(blueprint, weights=StoredWeights.open(ranks.from_leader(file)))


def _refusal_without_scale(config: Config, adapter: Path, ranks: Ranks) -> InputError | None:
    """Return the error for continuing an adapter whose settings are lost, at a guessed scale."""
    lora = config.lora_parameters
    if config.fine_tune_type == "full" or "scale" in lora.model_fields_set:
        return None
    if _reader(ranks)(adapter) is not None:
        return None
    return InputError(
        f"There is no {settings_file(adapter)}, so the adapter's scale is not known, and at another"
        " scale it is another model. Put that file beside it, or write"
        f" lora_parameters: {{scale: {lora.scale:g}}} if it was trained with the default."
    )


def _record(blueprint: Blueprint, data: Splits) -> RunRecord:
    """Make the record of what the run is built from, which is stored with its settings."""
    earlier = blueprint.config.run_record
    teacher = blueprint.teacher
    return RunRecord(
        base=blueprint.source.record(),
        prompt_format=data.encoder.format.record(),
        teacher_commit=teacher.commit if teacher else None,
        notes=tuple(sorted({*earlier.notes, *data.notes()})),
        began_in_format_1=earlier.began_in_format_1,
        passed_from_python=earlier.passed_from_python,
    )


def _shared_by_ranks(
    config: Config, data: Splits, models: dict[str, str], done: int
) -> dict[str, Any]:
    """Return what all ranks must agree on. With other rows or settings they would drift apart."""
    shared_groups = (fields for title, fields in groups().items() if title not in _LOCAL_GROUPS)
    names = {name for fields in shared_groups for name in fields} - _LOCAL_SETTINGS
    objective = data.encoder.objective
    return {
        **config.model_dump(mode="json", include={*names, "save_every"}),
        "objective": objective.name,
        **objective.settings,
        "the model": models,
        "the training data": data_fingerprint(config, data, done),
        "the data for evaluation": [data.valid.tokens, data.test.tokens],
    }


def _reader(ranks: Ranks) -> Reader:
    """Return a function that reads stored settings on the first rank, for all ranks."""

    def read(place: Path) -> Any:
        stored = read_stored(place) if ranks.leads else None
        return ranks.gather(stored)[0]

    return read
