"""`mlxtune plan`: say whether and how a run fits, without starting it."""

from dataclasses import replace
from pathlib import Path

from mlxtune.config import Config
from mlxtune.config.remembered import remembered
from mlxtune.data.demand import Demand
from mlxtune.data.splits import load_splits
from mlxtune.memory.advice import longest_that_fits
from mlxtune.memory.forecast import Forecast
from mlxtune.memory.limits import Budget
from mlxtune.model.adapters import read_config
from mlxtune.model.files import ModelFiles
from mlxtune.run.optimizer import with_optimizer_chosen
from mlxtune.run.planning import Job
from mlxtune.run.prepare import Recipe

_LONGEST_CONTEXT = 2**20


def preview(config: Config) -> Forecast:
    """Measured if the weights are on this machine, and otherwise estimated without them."""
    config = with_optimizer_chosen(remembered(config))
    shape: Config | None = config
    if not config.trains:
        shape = read_config(Path(config.adapter_path)) if config.adapter_path else None
    files, budget = (
        ModelFiles.find(config.model, config.trust_remote_code),
        Budget.of(config.memory_budget),
    )
    if config.memory_budget and not files.has_weights:  # The question may be about another Mac.
        budget = Budget(config.memory_budget, config.memory_budget, False)
    if config.names_data and (files.has_weights or files.has_tokenizer):
        data = load_splits(config, files, tested=shape)  # It stays alive, as in a run.
        demand = data.demand()
    else:
        demand = Demand.at_most(config, files.max_tokens(config.max_seq_length))
    fitted = Job(Recipe(config, files, shape, hollow=not files.has_weights), demand, budget).fit()
    if shape:
        fitted.built.announce(shape)
    if files.has_weights:
        return fitted.forecast
    context = files.max_tokens(files.setting("max_position_embeddings") or _LONGEST_CONTEXT)
    forecast, planner = fitted.forecast, fitted.forecast.planner
    longest = in_memory = longest_that_fits(forecast, context, stretch=True)
    if planner.ledger.streamed:
        in_memory = None
    elif config.offload != "none":
        without = replace(forecast, planner=replace(planner, offload="none"))
        in_memory = longest_that_fits(without, context, stretch=True)
    return replace(forecast, max_seq_length=longest, max_seq_length_in_memory=in_memory)
