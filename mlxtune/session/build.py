"""Load a model under a plan that fits, and make a session of it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import mlx.optimizers as optim

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.config.objectives import SELF
from mlxtune.data.splits import Splits
from mlxtune.data.workload import Workload
from mlxtune.device import backend
from mlxtune.device.limits import Budget
from mlxtune.device.profile import back_end_profile
from mlxtune.engine import Engine, Plan
from mlxtune.errors import InputError
from mlxtune.frozen.self_teacher import SelfTeacher
from mlxtune.frozen.teacher import OtherTeacher
from mlxtune.model.adapter_files import StoredWeights
from mlxtune.model.files import ModelFiles
from mlxtune.model.given import GivenModel
from mlxtune.model.loading import announce, build_model
from mlxtune.model.source import ModelSource
from mlxtune.model.streaming import StreamedWeights
from mlxtune.model.weights import materialize
from mlxtune.objectives import Objective
from mlxtune.plan.demand import Demand, demand_of, rectangle, span_of
from mlxtune.plan.forecast import Forecast
from mlxtune.plan.frozen_cache import CacheChooser
from mlxtune.plan.guard import Guard
from mlxtune.plan.loading import ModelLoader, TeacherFor
from mlxtune.plan.profiler import Profiler
from mlxtune.session.checkpoint import Checkpoint
from mlxtune.session.loss_runner import LossRunner
from mlxtune.session.optimizer import build_optimizer, learning_rate
from mlxtune.session.process import Process
from mlxtune.session.reference import reference_for
from mlxtune.session.session import Session
from mlxtune.session.updates import Updater, init_optimizer


@dataclass(frozen=True)
class Blueprint:
    """What a session is built from.

    `adapters` has the settings of the adapters to attach, and is None for the base model. Their
    values come from the `checkpoint` of a resumed run, from stored `weights`, or are new. A resumed
    run also keeps its `plan`, its `profile`, and whether it `was_cached`. A `refusal` is raised
    once the stored tensors are known to fit the model, since a misfit is the more likely mistake.
    `teacher` has the files of a teacher that is another model.
    """

    config: Config
    source: ModelSource
    objective: Objective
    adapters: Config | None
    teacher: ModelFiles | None = None
    weights: StoredWeights | None = None
    checkpoint: Checkpoint | None = None
    plan: Plan | None = None
    profile: dict[str, Any] | None = None
    was_cached: bool | None = None
    refusal: InputError | None = None


@dataclass(frozen=True)
class PlannedModel:
    """A model that is loaded as far as its plan needs, before its adapter's values are put in."""

    engine: Engine
    forecast: Forecast
    optimizer: optim.Optimizer


def build_session(blueprint: Blueprint, data: Splits, process: Process) -> Session:
    """Make a session for these rows, or raise if it cannot fit. All ranks call this together."""
    backend.warn_if_slow()
    config, objective, ranks = blueprint.config, blueprint.objective, process.ranks
    done = blueprint.checkpoint.done if blueprint.checkpoint else 0
    span = max(ranks.gather(span_of(data, config.grad_accumulation_steps)))
    workload = Workload(data, range(done, config.iters), span, ranks.share)
    planned = plan_model(blueprint, workload, partial(_demand_of, workload, config))
    engine, forecast = planned.engine, planned.forecast
    forecast.check()

    updater = Updater(engine.model, planned.optimizer, learning_rate(config), config.max_grad_norm)
    reference = None
    teacher = forecast.teacher
    # Until the adapter's values are put in, the model is the base.
    if objective.uses_reference or isinstance(teacher, SelfTeacher):
        is_resumed = blueprint.checkpoint is not None
        place = Path(config.adapter_path)
        reference = reference_for(place, engine, ranks, config.trains, is_resumed)
        if isinstance(teacher, SelfTeacher):
            teacher.first_values = reference.first_values
    if blueprint.checkpoint:
        blueprint.checkpoint.restore(updater)
    elif blueprint.weights:
        blueprint.weights.load_into(engine.model)
    materialize(engine.model.trainable_parameters(), planned.optimizer.state, updater.grads)
    mx.synchronize()  # Metal reports a failure only now, and nothing is written until it has.

    if blueprint.adapters:
        announce(engine.model, blueprint.adapters)
    guard = Guard(engine, forecast, config, lambda: updater.grads, process)
    guard.explain(f"Rank {ranks.rank}. " if ranks.size > 1 else "")
    runner = LossRunner(
        engine,
        objective,
        neftune_alpha=config.neftune_alpha,
        reference=reference,
        cache=forecast.caching.cache,
        teacher=teacher,
        disable_dropout=config.disable_dropout,
    )
    return Session(data, runner, guard, updater, process)


def plan_model(
    blueprint: Blueprint, workload: Workload | None, demand_at: Callable[[int], Demand]
) -> PlannedModel:
    """Load the model in the way that fits the budget. Without a `workload`, no rows are known.

    `demand_at` lays the rows out for a tile's cost, which is known once the model is loaded.
    """
    config, source = blueprint.config, blueprint.source
    demand_at = cache(demand_at)
    demand = demand_at(back_end_profile().tile_cost)
    if demand.may_grow:
        notices.inform(
            "planned-for-first-rows",
            "Memory is planned for the first rows, and again if a longer one arrives.",
        )
    optimizer = build_optimizer(config)
    teacher_for = _teacher_for(blueprint, workload)

    def build(room: int, streamed: bool) -> tuple[nn.Module, StreamedWeights | None]:
        model, loader = build_model(source, blueprint.adapters, config, room, streamed)
        stored = blueprint.checkpoint or blueprint.weights
        if stored:
            stored.check_shapes(model)
        if blueprint.refusal:
            raise blueprint.refusal
        if config.trains:
            init_optimizer(optimizer, model)
        return model, loader

    is_hollow = isinstance(source, ModelFiles) and source.is_hollow
    budget = Budget.of(config.memory_budget)
    if config.memory_budget and is_hollow:  # The question may be about another Mac.
        budget = Budget(config.memory_budget, config.memory_budget, False)
    obstacle = _obstacle_to_caching(config, blueprint.objective)
    engine, forecast = ModelLoader(
        build=build,
        optimizer=optimizer,
        objective=blueprint.objective,
        demand_at=demand_at,
        profiler=Profiler(config, blueprint.profile),
        batches_in_an_update=min(config.grad_accumulation_steps, config.iters),
        settings=config,
        budget=budget,
        chooser=CacheChooser(
            source, config, workload, demand.positions, obstacle, blueprint.was_cached
        ),
        stored=blueprint.plan,
        is_hollow=is_hollow,
        is_given=isinstance(source, GivenModel),
        teacher_for=teacher_for,
    ).load()
    return PlannedModel(engine, forecast, optimizer)


def _teacher_for(blueprint: Blueprint, workload: Workload | None) -> TeacherFor:
    """Return what gives a model its teacher. Another model serves every attempt at loading."""
    config = blueprint.config
    if blueprint.objective.needs_teacher and config.teacher == SELF:
        return partial(SelfTeacher, blueprint.source, config, workload)
    teacher = OtherTeacher(blueprint.teacher, config, workload) if blueprint.teacher else None
    return lambda model, loader: teacher


def _demand_of(workload: Workload, config: Config, tile_cost: int) -> Demand:
    """Return what the rows ask for. Where there are none yet, the first ones get their own plan."""
    demand = demand_of(workload, config, tile_cost)
    if config.trains and not demand.train:
        examples = workload.data.encoder.objective.examples_in_a_row
        return replace(demand, train=rectangle(examples, 0))
    if not demand.train and not demand.score:
        return replace(demand, score=rectangle(1, 0))
    return demand


def _obstacle_to_caching(config: Config, objective: Objective) -> str | None:
    """Say why the frozen cache cannot serve this run, if it cannot."""
    if objective.scores_new_sequences:
        return f"{objective.name} scores new sequences in every step"
    if config.trains and config.neftune_alpha:
        return "NEFTune changes the embeddings in every step"
    if config.trains and config.streaming:
        return "a stream's rows are not known beforehand"
    return None
