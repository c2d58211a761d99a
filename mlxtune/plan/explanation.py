"""Show a run's plan before it starts, and say where that is not what the settings ask for."""

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.device import limits
from mlxtune.engine import Support
from mlxtune.plan.forecast import Forecast
from mlxtune.text import size

_ROOMY_UP_TO = 0.8  # Of the budget.


def explain(forecast: Forecast, config: Config, heading: str) -> None:
    """Show the plan after `heading`: in full if memory is tight, and else in brief."""
    asked_to_recompute = config.grad_checkpoint or config.offload in ("activations", "all")
    is_slowed = forecast.planner.train and forecast.need.plan.recompute and not asked_to_recompute
    is_tight = is_slowed or forecast.process_bytes > _ROOMY_UP_TO * forecast.budget.target
    notices.inform("plan", heading + (forecast.as_text() if is_tight else forecast.in_brief()))
    if not config.trains:  # The run that trained has given the notes already.
        return
    if is_slowed:
        notices.warn(
            "recomputing", "Activations that would not fit are recomputed, which takes longer."
        )
    _warn_of_unused_settings(forecast, config)
    _warn_of_the_budget(forecast, config)


def _warn_of_unused_settings(forecast: Forecast, config: Config) -> None:
    if forecast.planner.support is Support.WHOLE and config.offload == "activations":
        notices.warn(
            "offload-unused", "offload has no effect on a model that trains by plain autodiff."
        )
    if config.cache_frozen is True and not forecast.caching.cache:
        notices.warn(
            "cache-frozen-unused", f"cache_frozen has no effect, because {forecast.caching.reason}."
        )


def _warn_of_the_budget(forecast: Forecast, config: Config) -> None:
    budget = forecast.budget
    if config.memory_budget and budget.is_default:
        notices.warn(
            "budget-above-machine",
            "memory_budget is more than this machine has, so the default applies.",
        )
    elif (recommended := limits.recommended_bytes()) and budget.target > recommended:
        notices.warn(
            "budget-above-recommended",
            f"memory_budget is above the {size(recommended)} that Metal recommends for this Mac. A"
            " run that uses more may swap or fail. Lower memory_budget, or leave it out.",
        )
    if forecast.process_bytes > budget.target:
        notices.warn(
            "may-swap",
            "This is more than the machine can comfortably give, so it may swap. Close other"
            " programs, or lower batch_size or max_seq_length.",
        )
