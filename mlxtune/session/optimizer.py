"""The optimizer and its schedule, from the settings."""

import inspect
import math
from collections.abc import Callable
from typing import Any

import mlx.core as mx
import mlx.optimizers as optim

from mlxtune import notices
from mlxtune.config import Config, Schedule, TrainingSettings
from mlxtune.errors import InputError, first_line, near_miss

_CLASSES = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "adamw_torch": optim.AdamW,
    "muon": optim.Muon,
    "sgd": optim.SGD,
    "adafactor": optim.Adafactor,
}

_LENGTH_ARGUMENT = {"cosine_decay": 1, "linear_schedule": 2}  # Its index, in MLX's schedules.

Rate = Callable[[mx.array], mx.array]


def learning_rate(config: TrainingSettings) -> Rate:
    """Return the learning rate as a function of the number of updates made."""
    arguments = _arguments(config)
    if arguments.get("relative_step"):
        return lambda done: _relative_step(done + 1, bool(arguments.get("warmup_init")))
    warmup = _warmup_updates(config)
    if isinstance(config.lr_schedule, Schedule):
        return _schedule_of_mlx(config.lr_schedule, warmup)
    peak = config.learning_rate
    rate = _named_schedule(config.lr_schedule, peak, max(1, config.updates - warmup))
    if not warmup:
        return rate
    rise = optim.linear_schedule(0, peak, warmup)
    return lambda done: mx.where(done < warmup, rise(done), rate(mx.maximum(done, warmup) - warmup))


def _named_schedule(name: str | None, peak: float, updates: int) -> Rate:
    if name == "cosine":
        return optim.cosine_decay(peak, updates)
    if name == "linear":
        return optim.linear_schedule(peak, 0, updates)
    return lambda _: mx.array(peak)


def has_run_out(config: TrainingSettings, updates: int) -> bool:
    """Tell whether the schedule has fallen to a rate of 0, to rounding, after so many updates."""
    schedule = config.lr_schedule
    if not schedule or updates <= _warmup_updates(config):
        return False
    peak = schedule.arguments[0] if isinstance(schedule, Schedule) else config.learning_rate
    return peak > 0 and float(learning_rate(config)(mx.array(updates))) < 1e-6 * peak


def _warmup_updates(config: TrainingSettings) -> int:
    if isinstance(config.lr_schedule, Schedule) and config.lr_schedule.warmup:
        return config.lr_schedule.warmup
    if config.warmup_steps:
        return config.warmup_steps
    return math.ceil(round((config.warmup_ratio or 0) * config.updates, 6))


def _relative_step(update: mx.array, warms_up: bool) -> mx.array:
    """Compute the rate that Adafactor chooses for itself, so that the log can tell it."""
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
    """Choose AdamW if `weight_decay` is set and no optimizer is, since Adam has no decay."""
    is_chosen = "optimizer" in config.model_fields_set or config.optimizer_config.get("adam")
    if is_chosen or not config.weight_decay:
        return config
    notices.inform("adamw-chosen", "weight_decay is set, so the optimizer is adamw.")
    return config.model_copy(update={"optimizer": "adamw"})


def _entry_in_use(config: TrainingSettings) -> str:
    """Return the key of `optimizer_config` that is read. Both AdamWs take the same arguments."""
    if config.optimizer == "adamw_torch" and not config.optimizer_config.get("adamw_torch"):
        return "adamw"
    return config.optimizer


def _arguments(config: TrainingSettings) -> dict[str, Any]:
    """Collect the optimizer's arguments from `optimizer_config` and `weight_decay`."""
    name = _entry_in_use(config)
    decay = config.weight_decay
    arguments = dict(config.optimizer_config.get(name) or {})
    if name == "adam" and decay:
        raise InputError("weight_decay: adam has none. Write optimizer: adamw.")
    if name != "adam" and decay is not None:
        arguments.setdefault("weight_decay", decay)
        if arguments["weight_decay"] != decay:
            raise InputError(
                f"weight_decay is {decay:g}, but optimizer_config.{name}.weight_decay is"
                f" {arguments['weight_decay']}. Keep one."
            )
    if name == "adafactor":  # By MLX's defaults it would ignore the rate that it is given.
        arguments.setdefault("relative_step", bool(arguments.get("warmup_init")))
        arguments.setdefault("scale_parameter", arguments["relative_step"])
    if config.optimizer == "adamw_torch":
        return {"bias_correction": True, "weight_decay": 0.0} | arguments
    return arguments


def build_optimizer(config: TrainingSettings) -> optim.Optimizer:
    """Make the optimizer. It is tried on a scrap of data, so that wrong arguments show at once."""
    unknown = [name for name in config.optimizer_config if name not in _CLASSES]
    if unknown:
        raise InputError(
            f"optimizer_config: {unknown[0]} is not an optimizer. Put arguments under its name, as"
            f" in {config.optimizer}: {{...}}."
        )
    cls = _CLASSES[config.optimizer]
    arguments = _arguments(config)
    _check_argument_names(config.optimizer, arguments)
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


def _check_argument_names(optimizer: str, arguments: dict[str, Any]) -> None:
    parameters = inspect.signature(_CLASSES[optimizer]).parameters
    known = [name for name in parameters if name != "learning_rate"]
    unknown = [name for name in arguments if name not in known]
    if unknown:
        meant = near_miss(unknown[0], known)
        hint = f"Did you mean {meant}?" if meant else f"It takes {', '.join(known)}."
        raise InputError(f"optimizer_config: {optimizer} has no argument {unknown[0]}. {hint}")


def warn_of_surprises(config: TrainingSettings) -> None:
    """Warn of settings of the optimizer and its schedule that will not do what they seem to."""
    for name, arguments in config.optimizer_config.items():
        if arguments and name != _entry_in_use(config):
            notices.warn(
                "optimizer-config-unused",
                f"optimizer_config.{name} has no effect, because the optimizer is"
                f" {config.optimizer}.",
            )
    warmup = _warmup_updates(config)
    if _arguments(config).get("relative_step"):
        notices.warn(
            "adafactor-chooses-rate",
            "With relative_step, adafactor chooses its own rate. learning_rate, lr_schedule and a"
            " warm-up have no effect.",
        )
    elif isinstance(config.lr_schedule, Schedule):
        _warn_of_schedule(config, config.lr_schedule, warmup)
    elif warmup >= config.updates:
        notices.warn(
            "warmup-too-long",
            f"The rate never reaches learning_rate: the warm-up takes {warmup} updates, and the run"
            f" makes {config.updates}.",
        )


def _warn_of_schedule(config: TrainingSettings, schedule: Schedule, warmup: int) -> None:
    rate = schedule.arguments[0]
    if "learning_rate" in config.model_fields_set and config.learning_rate != rate:
        notices.warn(
            "schedule-overrides-rate", f"lr_schedule overrides learning_rate: the rate is {rate:g}."
        )
    length = 0.0
    if schedule.name in _LENGTH_ARGUMENT:
        length = schedule.arguments[_LENGTH_ARGUMENT[schedule.name]]
    if max(length, warmup) > config.updates:
        notices.warn(
            "schedule-too-long",
            f"lr_schedule cannot finish: it counts updates and needs {int(length + warmup)}, but"
            f" the run makes {config.updates}.",
        )
