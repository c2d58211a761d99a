"""The optimizer and its schedule, from the settings."""

import inspect
import logging
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim

from mlxtune.config import Config, Schedule, TrainingSettings
from mlxtune.errors import InputError, first_line, near_miss

log = logging.getLogger(__name__)

_CLASSES = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "adamw_torch": optim.AdamW,
    "muon": optim.Muon,
    "sgd": optim.SGD,
    "adafactor": optim.Adafactor,
}

Rate = Callable[[mx.array], mx.array]


def learning_rate(config: TrainingSettings) -> Rate:
    """The rate as a function of the number of updates made."""
    schedule, warmup = config.lr_schedule, _warmup_updates(config)
    if (arguments := _arguments(config)).get("relative_step"):
        return lambda done: _relative_step(done + 1, bool(arguments.get("warmup_init")))
    if isinstance(schedule, Schedule):
        return _schedule_of_mlx(schedule, warmup)
    peak, length = config.learning_rate, max(1, config.updates - warmup)
    rate: Rate = {
        "cosine": optim.cosine_decay(peak, length),
        "linear": optim.linear_schedule(peak, 0, length),
        "constant": lambda _: mx.array(peak),
    }[schedule or "constant"]
    if not warmup:
        return rate
    rise = optim.linear_schedule(0, peak, warmup)
    return lambda done: mx.where(done < warmup, rise(done), rate(mx.maximum(done, warmup) - warmup))


def has_run_out(config: TrainingSettings, updates: int) -> bool:
    """Tell whether the schedule has fallen to a rate of 0, to rounding, after so many updates."""
    if not (schedule := config.lr_schedule) or updates <= _warmup_updates(config):
        return False
    peak = schedule.arguments[0] if isinstance(schedule, Schedule) else config.learning_rate
    return peak > 0 and float(learning_rate(config)(mx.array(updates))) < 1e-6 * peak


def _warmup_updates(config: TrainingSettings) -> int:
    of_schedule = config.lr_schedule.warmup if isinstance(config.lr_schedule, Schedule) else 0
    by_ratio = math.ceil(round((config.warmup_ratio or 0) * config.updates, 6))
    return of_schedule or config.warmup_steps or by_ratio


def _relative_step(update: mx.array, warms_up: bool) -> mx.array:
    """The rate that Adafactor chooses for itself, so that the log can tell it."""
    return mx.minimum(1e-6 * update if warms_up else 1e-2, mx.rsqrt(update.astype(mx.float32)))


def _schedule_of_mlx(schedule: Schedule, warmup: int) -> Rate:
    build = getattr(optim.schedulers, schedule.name)
    try:
        rate = build(*schedule.arguments)
        if not mx.isfinite(rate(mx.array(0))):
            raise ValueError("the rate is not a number")
    except (TypeError, ValueError, ZeroDivisionError) as error:
        names = ", ".join(inspect.signature(build).parameters)
        raise InputError(
            f"lr_schedule.arguments: {first_line(error)}. {schedule.name} takes [{names}]."
        ) from None
    if not warmup:
        return rate
    rise = optim.linear_schedule(schedule.warmup_init, schedule.arguments[0], warmup)
    return optim.join_schedules([rise, rate], [warmup + 1])


def with_optimizer_chosen(config: Config) -> Config:
    """Adam has no weight decay, so asking for some makes AdamW the default."""
    is_open = "optimizer" not in config.model_fields_set and not config.optimizer_config.get("adam")
    if not (config.weight_decay and is_open):
        return config
    log.info("weight_decay is set, so the optimizer is adamw.")
    return config.model_copy(update={"optimizer": "adamw"})


def _entry_in_use(config: TrainingSettings) -> str:
    """Return the key of `optimizer_config` that is read. Both AdamWs take the same arguments."""
    if config.optimizer == "adamw_torch" and not config.optimizer_config.get("adamw_torch"):
        return "adamw"
    return config.optimizer


def _arguments(config: TrainingSettings) -> dict[str, Any]:
    name, decay = _entry_in_use(config), config.weight_decay
    arguments = dict(config.optimizer_config.get(name) or {})
    if name == "adam" and decay:
        raise InputError("weight_decay: adam has none. Write optimizer: adamw.")
    if (
        name != "adam"
        and decay is not None
        and arguments.setdefault("weight_decay", decay) != decay
    ):
        raise InputError(
            f"weight_decay is {decay:g}, but optimizer_config.{name}.weight_decay is"
            f" {arguments['weight_decay']}. Keep one."
        )
    if name == "adafactor":  # By MLX's defaults it would ignore the rate that it is given.
        is_relative = arguments.setdefault("relative_step", bool(arguments.get("warmup_init")))
        arguments.setdefault("scale_parameter", is_relative)
    if config.optimizer == "adamw_torch":
        return {"bias_correction": True, "weight_decay": 0.0} | arguments
    return arguments


def build_optimizer(config: TrainingSettings) -> optim.Optimizer:
    """Tries it on a scrap of data, so that wrong arguments show before any weights load."""
    for name in config.optimizer_config.keys() - _CLASSES.keys():
        raise InputError(
            f"optimizer_config: {name} is not an optimizer. Put arguments under its name, as in"
            f" {config.optimizer}: {{...}}."
        )
    cls, arguments = _CLASSES[config.optimizer], _arguments(config)
    known = [name for name in inspect.signature(cls).parameters if name != "learning_rate"]
    for name in arguments.keys() - known:
        meant = near_miss(name, known)
        raise InputError(
            f"optimizer_config: {config.optimizer} has no argument {name}. "
            + (f"Did you mean {meant}?" if meant else f"It takes {', '.join(known)}.")
        )
    rate = learning_rate(config)
    try:
        scrap = {"w": mx.ones((2, 2))}
        cls(rate, **arguments).apply_gradients(scrap, scrap)
    except (TypeError, ValueError, IndexError) as error:
        raise InputError(
            f"optimizer_config: {config.optimizer} rejects {arguments} ({first_line(error)})."
            " Correct the values."
        ) from None
    return cls(rate, **arguments)


def warn_of_surprises(config: TrainingSettings) -> None:
    for name, arguments in config.optimizer_config.items():
        if arguments and name != _entry_in_use(config):
            log.warning(
                "optimizer_config.%s has no effect, because the optimizer is %s.",
                name,
                config.optimizer,
            )
    if _arguments(config).get("relative_step"):
        log.warning(
            "With relative_step, adafactor chooses its own rate. learning_rate, lr_schedule and a"
            " warm-up have no effect."
        )
        return
    needed = _warmup_updates(config)
    if isinstance(schedule := config.lr_schedule, Schedule):
        rate = schedule.arguments[0]
        if "learning_rate" in config.model_fields_set and config.learning_rate != rate:
            log.warning("lr_schedule overrides learning_rate: the rate is %g.", rate)
        place = {"cosine_decay": 1, "linear_schedule": 2}.get(schedule.name)
        length = schedule.arguments[place] if place else 0
        if max(length, needed) > config.updates:
            log.warning(
                "lr_schedule cannot finish: it counts updates and needs %d, but the run makes %d.",
                length + needed,
                config.updates,
            )
    elif needed >= config.updates:
        log.warning(
            "The rate never reaches learning_rate: the warm-up takes %d updates, and the run makes"
            " %d.",
            needed,
            config.updates,
        )
