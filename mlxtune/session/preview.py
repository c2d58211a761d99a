"""`mlxtune plan`: say whether and how a run fits, without starting it."""

from dataclasses import replace
from pathlib import Path

from mlxtune.config import Config
from mlxtune.config.remembered import remembered
from mlxtune.data.splits import load_splits
from mlxtune.data.workload import Workload
from mlxtune.frozen.teacher import LoadedTeacher, find_teacher
from mlxtune.model.adapter_files import read_config
from mlxtune.model.files import ModelFiles
from mlxtune.model.loading import announce
from mlxtune.objectives import objective_of
from mlxtune.plan.advice import longest_that_fits
from mlxtune.plan.demand import Demand, demand_of, for_sampling, rectangle, span_of
from mlxtune.plan.forecast import Forecast
from mlxtune.session.build import cache_chooser, planning
from mlxtune.session.optimizer import build_optimizer, with_optimizer_chosen


def preview(config: Config, estimate: bool = False) -> Forecast:
    """Measured if the weights are on this machine, and otherwise or on request an `estimate`."""
    config = with_optimizer_chosen(remembered(config))
    shape: Config | None = config
    if not config.trains:
        shape = read_config(Path(config.adapter_path)) if config.adapter_path else None
    files, objective = ModelFiles.of(config), objective_of(config)
    files = replace(files, is_hollow=estimate or not files.has_weights)
    workload, teacher_files = None, find_teacher(config, files) if objective.needs_teacher else None
    if teacher_files:
        teacher_files = replace(teacher_files, is_hollow=estimate or not teacher_files.has_weights)
        files = replace(files, is_hollow=files.is_hollow or teacher_files.is_hollow)
    if config.names_data and (files.has_weights or files.has_tokenizer):
        data = load_splits(
            config, files, tested=None if config.trains else shape, gives_notes=False
        )
        config, files = data.completed(config), data.model_for(files, config)
        data.announce(config)
        span = span_of(data, config.grad_accumulation_steps)
        workload = Workload(data, range(config.iters), span, lambda sizes: range(len(sizes)))
        demand = demand_of(workload, config)
    elif each := objective.completions_per_prompt:
        length = files.max_tokens(config.max_seq_length)
        prompt = max(2, length - config.max_completion_length)
        demand = for_sampling(config, each, config.batch_size, prompt, length)
    else:
        examples = config.batch_size * (1 + objective.pairs)
        largest = rectangle(examples, files.max_tokens(config.max_seq_length))
        demand = Demand(largest if config.trains else None, largest, (), config.iters)
    chooser = cache_chooser(config, files, objective, workload, demand)
    teacher = LoadedTeacher(teacher_files, config, workload) if teacher_files else None
    parts = build_optimizer(config), objective, demand, chooser, teacher
    engine, forecast = planning(config, files, shape, *parts).load()
    if shape:
        announce(engine.model, shape)
    if files.has_weights or estimate or forecast.phases:
        return forecast
    context = files.context
    longest = in_memory = longest_that_fits(forecast, context, stretch=True)
    if forecast.planner.memory.streamed:
        in_memory = None
    elif config.offload != "none":
        without = replace(forecast, planner=replace(forecast.planner, offload="none"))
        in_memory = longest_that_fits(without, context, stretch=True)
    return replace(forecast, max_seq_length=longest, max_seq_length_in_memory=in_memory)
