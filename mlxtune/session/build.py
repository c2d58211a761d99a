"""The steps of setting a trainer up. All that can be refused is, before the weights are read."""

import logging
import shlex
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune import events
from mlxtune.config import Config
from mlxtune.config.flags import groups
from mlxtune.config.record import RunRecord
from mlxtune.config.remembered import Reader, continuing, remembered, stored_config
from mlxtune.config.sources import with_default_data
from mlxtune.config.stored import read_stored, settings_file
from mlxtune.data.read.sources import GivenData
from mlxtune.data.splits import Splits, load_splits
from mlxtune.data.workload import Workload
from mlxtune.device import backend
from mlxtune.device.limits import Budget
from mlxtune.device.retries import RetryPolicy
from mlxtune.engine import Plan
from mlxtune.errors import InputError
from mlxtune.frozen.teacher import LoadedTeacher, find_teacher
from mlxtune.graders import is_code
from mlxtune.model.adapter_files import WEIGHTS_FILE, StoredWeights, read_config, settings_text
from mlxtune.model.attach import adapted_layers, adapter_keys
from mlxtune.model.files import ModelFiles
from mlxtune.model.given import GivenModel
from mlxtune.model.loading import announce, build_model
from mlxtune.model.source import ModelSource
from mlxtune.model.streaming import StreamedWeights
from mlxtune.model.weights import materialize
from mlxtune.objectives import Objective, objective_of
from mlxtune.plan.demand import Demand, demand_of, rectangle, span_of
from mlxtune.plan.frozen_cache import CacheChooser
from mlxtune.plan.guard import Guard
from mlxtune.plan.loading import ModelLoader
from mlxtune.rl.rewards import Rewards
from mlxtune.rl.rollouts import batches_read
from mlxtune.session import checkpoint
from mlxtune.session.checkpoint import Checkpoint
from mlxtune.session.loss_runner import LossRunner
from mlxtune.session.optimizer import (
    build_optimizer,
    learning_rate,
    warn_of_surprises,
    with_optimizer_chosen,
)
from mlxtune.session.progress import Progress
from mlxtune.session.ranks import Ranks
from mlxtune.session.reference import reference_for
from mlxtune.session.updates import Updater, init_optimizer
from mlxtune.training.folder import RunFolder

log = logging.getLogger(__name__)

_SHARED_GROUPS = ("adapter", "training", "sampling", "reward", "distillation", "kto", "evaluation")
_LOCAL_SETTINGS = {"resume_adapter_file", "rank_timeout", "teacher"}


def resolve(config: Config, ranks: Ranks, has_rows: bool, needs_data: bool) -> Config:
    """The config with all that follows from a stored run, an adapter and the number of ranks."""
    named, config = config.rewards, with_optimizer_chosen(remembered(config, _reader(ranks)))
    if not named and any(map(is_code, config.rewards or ())):  # Anyone may have written that file.
        rewards = shlex.quote(",".join(config.rewards or ()))
        raise InputError(
            "The run's rewards are code, which runs only if you name it. If you trust it, pass the"
            f" run's config again, or --rewards {rewards}."
        )
    if config.on_leak == "restart" and ranks.size > 1:
        log.warning("Several ranks cannot restart by themselves, so on_leak is stop.")
        config = config.model_copy(update={"on_leak": "stop"})
    if config.names_data or (config.trains and (has_rows or not needs_data)):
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
    return with_default_data(config)


def find_model(config: Config, model: Any, tokenizer: Any) -> tuple[Config, ModelSource]:
    """What the caller has not passed comes from the files that the config names."""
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
        model = files.load()[0] if model is None else model
        tokenizer = files.tokenizer() if tokenizer is None else tokenizer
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


def find_rewards(functions: Any, config: Config) -> Rewards | None:
    if functions is not None and config.objective != "grpo":
        raise InputError("rewards are passed, so set objective: grpo in the config.")
    return Rewards(config, functions) if config.objective == "grpo" else None


def load(
    config: Config,
    source: ModelSource,
    objective: Objective,
    given: GivenData | Splits,
    ranks: Ranks,
    folder: RunFolder | None,
    retries: RetryPolicy,
    emit: events.Callback,
) -> tuple[Config, Splits, LossRunner, Updater, Guard, Progress]:
    """Read the data, load the model under a plan that fits, and put its adapter in place."""
    backend.warn_if_slow()
    place = Path(config.adapter_path)
    earlier = _to_resume(place, ranks, folder)
    progress = earlier.progress(config.grad_accumulation_steps) if earlier else Progress()
    build_optimizer(config)
    teacher_files = find_teacher(config, source) if objective.needs_teacher else None
    shape, start = (config, None) if earlier else _adapter_to_load(config, source, ranks)
    tested = shape if config.adapter_path and not config.trains else None
    data = (
        given
        if isinstance(given, Splits)
        else load_splits(config, source, given, tested, objective, locate=ranks.from_leader)
    )
    config, source = data.completed(config), data.model_for(source, config)

    models = source.identity()
    models |= {"teacher": teacher_files.identity()["model"]} if teacher_files else {}
    run = checkpoint.description(config, objective.name, models, ranks.size)
    if config.trains:
        data.announce(config)
        warn_of_surprises(config)
    if earlier:
        earlier.check(
            run, config.iters if data.train.feeds else None, partial(data_at, config, data)
        )
    _check_ranks_agree(ranks, config, data, objective, models, progress.done)

    span = max(ranks.gather(span_of(data, config.grad_accumulation_steps)))
    workload = Workload(data, range(progress.done, config.iters), span, ranks.share)
    demand = demand_of(workload, config)
    if config.trains and not demand.train:  # The first batch that `step` gets has its own plan.
        demand = replace(demand, train=rectangle(1 + objective.pairs, 0))
    elif not demand.train and not demand.score:  # It only answers prompts.
        demand = replace(demand, score=rectangle(1, 0))
    stored = earlier.plan(run) if earlier and ranks.leads else None
    was_cached = earlier.was_cached(run) if earlier else None
    chooser = cache_chooser(config, source, objective, workload, demand, was_cached)
    teacher = LoadedTeacher(teacher_files, config, workload) if teacher_files else None
    saved, optimizer = earlier or start, build_optimizer(config)
    lacks_scale = not earlier and _lacks_scale(config, ranks)

    def verify(model: nn.Module) -> None:
        if saved:
            saved.check_shapes(model)
        if lacks_scale:
            raise _scale_unknown(config)

    engine, forecast = planning(
        config, source, shape, optimizer, objective, demand, chooser, teacher, verify, stored
    ).load()
    forecast.check()

    model = engine.model
    updater = Updater(model, optimizer, learning_rate(config), config.max_grad_norm)
    reference = None
    if objective.uses_reference:  # Before a test loads its adapter, the model is still the base.
        reference = reference_for(place, engine, ranks, config.trains, resumed=bool(earlier))
    if earlier:
        earlier.restore(updater)
    elif start:
        start.load_into(model)
    materialize(model.trainable_parameters(), optimizer.state, updater.grads)
    mx.synchronize()  # Metal reports a failure only now, and nothing is written until it has.
    if shape:
        announce(model, shape)
    guard = Guard(engine, forecast, config, lambda: updater.grads, emit, retries)
    guard.explain(f"Rank {ranks.rank}. " * (ranks.size > 1))
    if folder:
        paths = [*adapted_layers(model)] if source.image_registry else []
        record = _record(config, source, data, teacher_files)
        stored_as = config.model_copy(update={"run_record": record})
        settings = settings_text(stored_as, adapter_keys(model), paths)
        folder.describe(settings, record.prompt_format.template, run, data.ledger)
    cache = forecast.caching.cache
    policy = LossRunner(engine, objective, config.neftune_alpha, reference, cache, teacher)
    return config, data, policy, updater, guard, progress


def _record(
    config: Config, source: ModelSource, data: Splits, teacher: ModelFiles | None
) -> RunRecord:
    return RunRecord(
        base=source.record(),
        prompt_format=data.encoder.format.record(),
        teacher_commit=teacher.commit if teacher else None,
        notes=tuple(sorted({*config.run_record.notes, *data.notes()})),
        began_in_format_1=config.run_record.began_in_format_1,
    )


def planning(
    config: Config,
    source: ModelSource,
    shape: Config | None,
    optimizer: optim.Optimizer,
    objective: Objective,
    demand: Demand,
    chooser: CacheChooser,
    teacher: LoadedTeacher | None,
    verify: Callable[[nn.Module], None] | None = None,
    stored: Plan | None = None,
) -> ModelLoader:
    """`shape` describes the adapters. `verify` may refuse the model before its weights are read."""

    def build(room: int, streamed: bool) -> tuple[nn.Module, StreamedWeights | None]:
        model, loader = build_model(source, shape, config.seed, config.cpu_float32, room, streamed)
        if verify:
            verify(model)
        if config.trains:
            init_optimizer(optimizer, model)
        return model, loader

    budget, is_hollow = Budget.of(config.memory_budget), getattr(source, "is_hollow", False)
    if config.memory_budget and is_hollow:  # The question may be about another Mac.
        budget = Budget(config.memory_budget, config.memory_budget, False)
    batches = min(config.grad_accumulation_steps, config.iters)
    facts = demand, batches, config, budget, chooser, stored
    is_given = isinstance(source, GivenModel)
    return ModelLoader(build, optimizer, objective, *facts, is_hollow, is_given, teacher)


def cache_chooser(
    config: Config,
    source: ModelSource,
    objective: Objective,
    workload: Workload | None,
    demand: Demand,
    stored: bool | None = None,
) -> CacheChooser:
    obstacle = None
    if objective.completions_per_prompt or objective.has_labels:
        obstacle = f"{objective.name} scores new sequences in every step"
    elif config.trains and config.neftune_alpha:
        obstacle = "NEFTune changes the embeddings in every step"
    elif config.trains and config.streaming:
        obstacle = "a stream's rows are not known beforehand"
    return CacheChooser(source, config, workload, demand.positions, obstacle, stored)


def data_at(config: Config, data: Splits, done: int) -> str:
    """The fingerprint of the training data, as far as `done` iterations have read it."""
    is_sampled = data.encoder.objective.completions_per_prompt
    return data.train.fingerprint(batches_read(done, config) if is_sampled else done)


def _to_resume(path: Path, ranks: Ranks, folder: RunFolder | None) -> Checkpoint | None:
    found = folder.to_resume() if folder else None
    if not any(ranks.gather(bool(found))):
        return None
    copy = ranks.from_leader(path / checkpoint.FILE)
    return found or Checkpoint.open(copy)


def _adapter_to_load(
    config: Config, source: ModelSource, ranks: Ranks
) -> tuple[Config | None, StoredWeights | None]:
    """The settings of the adapter that trains or is tested, and its weights unless it is new."""
    shape: Config | None = config
    if not (place := config.resume_adapter_file if config.trains else config.adapter_path):
        if isinstance(source, GivenModel):
            return config if config.trains else source.adapter_settings, source.adapter
        return config if config.trains else None, None
    if not config.trains:
        shape = read_config(Path(place), _reader(ranks))
    file = Path(place, WEIGHTS_FILE) if Path(place).is_dir() else Path(place)
    return shape, StoredWeights.open(ranks.from_leader(file))


def _lacks_scale(config: Config, ranks: Ranks) -> bool:
    """Whether it continues an adapter whose settings are lost, without naming the scale."""
    if not config.trains or not config.resume_adapter_file or config.fine_tune_type == "full":
        return False
    is_named = "scale" in config.lora_parameters.model_fields_set
    return not is_named and _reader(ranks)(Path(config.resume_adapter_file)) is None


def _scale_unknown(config: Config) -> InputError:
    return InputError(
        f"There is no {settings_file(Path(config.resume_adapter_file or ''))}, so the adapter's"
        " scale is not known, and at another scale it is another model. Put that file beside it,"
        f" or write lora_parameters: {{scale: {config.lora_parameters.scale:g}}} if it was trained"
        " with the default."
    )


def _check_ranks_agree(
    ranks: Ranks,
    config: Config,
    data: Splits,
    objective: Objective,
    models: dict[str, str],
    done: int,
) -> None:
    """Ranks with other rows or settings would drift apart in silence."""
    fields = {name for group in _SHARED_GROUPS for name in groups()[group]} - _LOCAL_SETTINGS
    shared = config.model_dump(mode="json", include={*fields, "save_every"})
    shared |= {"objective": objective.name, **objective.settings, "the model": models}
    shared["the training data"] = data_at(config, data, done)
    shared["the data for evaluation"] = [data.valid.tokens, data.test.tokens]
    ranks.check_agree(shared)


def _reader(ranks: Ranks) -> Reader:
    """Only the first rank need have the run's folder."""
    return lambda place: ranks.gather(read_stored(place) if ranks.leads else None)[0]
