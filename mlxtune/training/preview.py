"""`mlxtune plan`: say whether and how a run fits, without starting it."""

from dataclasses import replace
from pathlib import Path

from mlxtune.config import Config
from mlxtune.config.remembered import remembered
from mlxtune.data.splits import load_splits
from mlxtune.data.workload import Workload
from mlxtune.memory.advice import longest_that_fits
from mlxtune.memory.demand import Demand, demand_of, rectangle, span_of
from mlxtune.memory.forecast import Forecast
from mlxtune.model.adapters import read_config
from mlxtune.model.files import ModelFiles
from mlxtune.model.loading import announce
from mlxtune.objectives import objective_of
from mlxtune.training.optimizer import build_optimizer, with_optimizer_chosen
from mlxtune.training.setup import cache_chooser, planning


def preview(config: Config, estimate: bool = False) -> Forecast:
    """Measured if the weights are on this machine, and otherwise or on request an `estimate`."""
    config = with_optimizer_chosen(remembered(config))
    shape: Config | None = config
    if not config.trains:
        shape = read_config(Path(config.adapter_path)) if config.adapter_path else None
    files, objective = ModelFiles.of(config), objective_of(config)
    files = replace(files, is_hollow=estimate or not files.has_weights)
    workload = None
    if config.names_data and (files.has_weights or files.has_tokenizer):
        data = load_splits(config, files, tested=shape)  # It stays alive, as in a run.
        config = data.with_iters(config)
        data.announce(config.iters)
        span = span_of(data.train, config.grad_accumulation_steps)
        workload = Workload(data, range(config.iters), span, lambda sizes: range(len(sizes)))
        demand = demand_of(workload, config.steps_per_eval)
    else:
        examples = config.batch_size * (1 + objective.pairs)
        largest = rectangle(examples, files.max_tokens(config.max_seq_length))
        demand = Demand(largest if config.trains else None, largest, (), config.iters)
    optimizer, chooser = build_optimizer(config), cache_chooser(config, files, workload, demand)
    engine, forecast = planning(config, files, shape, optimizer, objective, demand, chooser).load()
    if shape:
        announce(engine.model, shape)
    if files.has_weights or estimate:
        return forecast
    context = files.context
    longest = in_memory = longest_that_fits(forecast, context, stretch=True)
    if forecast.planner.ledger.streamed:
        in_memory = None
    elif config.offload != "none":
        without = replace(forecast, planner=replace(forecast.planner, offload="none"))
        in_memory = longest_that_fits(without, context, stretch=True)
    return replace(forecast, max_seq_length=longest, max_seq_length_in_memory=in_memory)
