"""Plan a session without starting it, in order to say whether and how a run fits."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from mlxtune.config import Config
from mlxtune.config.remembered import remembered
from mlxtune.data.splits import load_splits
from mlxtune.data.workload import Workload
from mlxtune.frozen.teacher import find_teacher
from mlxtune.model.adapter_files import read_config
from mlxtune.model.files import ModelFiles
from mlxtune.model.loading import announce
from mlxtune.objectives import Objective, objective_of
from mlxtune.plan.advice import longest_that_fits
from mlxtune.plan.demand import Demand, demand_of, for_sampling, rectangle, span_of
from mlxtune.plan.forecast import Forecast
from mlxtune.session.build import Blueprint, plan_model
from mlxtune.session.optimizer import with_optimizer_chosen


def preview(config: Config, estimate: bool = False) -> Forecast:
    """Measure a run if its weights are on this machine, and otherwise or on request estimate it."""
    config = with_optimizer_chosen(remembered(config))
    objective = objective_of(config)
    adapters = _adapters_of(config)
    files = ModelFiles.of(config)
    teacher = find_teacher(config, files) if objective.needs_teacher else None
    if teacher:
        teacher = replace(teacher, is_hollow=estimate or not teacher.has_weights)
    lacks_weights = not files.has_weights or bool(teacher and teacher.is_hollow)
    files = replace(files, is_hollow=estimate or lacks_weights)

    if config.names_data and (files.has_weights or files.has_tokenizer):
        tested = None if config.trains else adapters
        data = load_splits(config, files, tested=tested, gives_notes=False)
        config, files = data.completed(config), data.model_for(files, config)
        data.announce(config)
        span = span_of(data, config.grad_accumulation_steps)
        workload = Workload(data, range(config.iters), span, lambda sizes: range(len(sizes)))
        demand = partial(demand_of, workload, config)
    else:
        workload = None
        demand = partial(_demand_without_rows, config, files, objective)

    planned = plan_model(Blueprint(config, files, objective, adapters, teacher), workload, demand)
    if adapters:
        announce(planned.engine.model, adapters)
    if files.has_weights or estimate or planned.forecast.phases:
        return planned.forecast
    return _with_longest_rows(planned.forecast, config, files.context)


def _adapters_of(config: Config) -> Config | None:
    """Return the settings of the adapters that the run would attach, if any."""
    if config.trains:
        return config
    return read_config(Path(config.adapter_path)) if config.adapter_path else None


def _demand_without_rows(
    config: Config, files: ModelFiles, objective: Objective, tile_cost: int
) -> Demand:
    """Assume that every row is as long as it may be."""
    length = files.max_tokens(config.max_seq_length)
    if completions := objective.completions_per_prompt:
        prompt = 2 if objective.has_turns else max(2, length - config.max_completion_length)
        return for_sampling(config, completions, prompt, length, tile_cost)
    largest = rectangle(config.batch_size * objective.examples_in_a_row, length)
    return Demand(largest if config.trains else None, largest, (), config.iters)


def _with_longest_rows(forecast: Forecast, config: Config, context: int) -> Forecast:
    """Add the longest rows that would fit, with the help of the disk and without it."""
    longest = longest_that_fits(forecast, context, stretch=True)
    if forecast.planner.memory.streamed:
        in_memory = None
    elif config.offload == "none":
        in_memory = longest
    else:
        without_disk = replace(forecast, planner=replace(forecast.planner, offload="none"))
        in_memory = longest_that_fits(without_disk, context, stretch=True)
    return replace(forecast, max_seq_length=longest, max_seq_length_in_memory=in_memory)
