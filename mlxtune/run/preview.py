"""`mlxtune plan`: say whether and how a run fits, without starting it."""

from dataclasses import replace

from mlxtune.config import Config
from mlxtune.data.demand import Demand
from mlxtune.data.splits import load_splits
from mlxtune.memory.forecast import Forecast, longest_that_fits
from mlxtune.memory.limits import Budget
from mlxtune.model.files import ModelFiles
from mlxtune.run.optimizer import build_optimizer
from mlxtune.run.planning import Job
from mlxtune.run.prepare import build_model, initial_adapter, start_optimizer

_LONGEST_CONTEXT = 2**20


def preview(config: Config) -> Forecast:
    """Measured if the weights are on this machine, and otherwise estimated without them."""
    optimizer, budget = build_optimizer(config), Budget.of(config.memory_budget)
    files = ModelFiles.find(config.model, config.trust_remote_code)
    if config.memory_budget and not files.has_weights:  # The question may be about another Mac.
        budget = Budget(config.memory_budget, config.memory_budget, False)
    if config.names_data and (files.has_weights or files.has_tokenizer):
        demand = load_splits(config, files).demand()
    else:
        demand = Demand.at_most(config, files.max_tokens(config.max_seq_length))
    shape = config if config.trains else initial_adapter(config)[0]
    model, _ = build_model(config, files, shape, budget, hollow=not files.has_weights)
    start_optimizer(optimizer, model, config)
    job = Job(config, files, model, optimizer, demand, budget)
    if files.has_weights:
        return job.load()[1]
    forecast = job.estimate()
    context = files.max_tokens(files.setting("max_position_embeddings") or _LONGEST_CONTEXT)
    return replace(forecast, max_seq_length=longest_that_fits(forecast, context, stretch=True))
