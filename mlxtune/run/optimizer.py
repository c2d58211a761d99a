"""The optimizer and its schedule, from the settings."""

import inspect
import logging
from collections.abc import Callable

import mlx.core as mx
import mlx.optimizers as optim

from mlxtune.config import Config
from mlxtune.errors import InputError, first_line, near_miss

log = logging.getLogger(__name__)

_CLASSES = {
    "adam": optim.Adam,
    "adamw": optim.AdamW,
    "muon": optim.Muon,
    "sgd": optim.SGD,
    "adafactor": optim.Adafactor,
}

Rate = Callable[[mx.array], mx.array]


def learning_rate(config: Config) -> Rate:
    """The rate as a function of the number of updates made."""
    schedule = config.lr_schedule
    if schedule is None:
        return lambda _: mx.array(config.learning_rate)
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
    if not schedule.warmup:
        return rate
    warmup = optim.linear_schedule(schedule.warmup_init, schedule.arguments[0], schedule.warmup)
    return optim.join_schedules([warmup, rate], [schedule.warmup + 1])


def build_optimizer(config: Config) -> optim.Optimizer:
    """Tries it on a scrap of data, so that wrong arguments show before any weights load."""
    for name in config.optimizer_config.keys() - _CLASSES.keys():
        raise InputError(
            f"optimizer_config: {name} is not an optimizer. Put arguments under its name, as in"
            f" {config.optimizer}: {{...}}."
        )
    cls, arguments = _CLASSES[config.optimizer], config.optimizer_config.get(config.optimizer) or {}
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


def warn_of_surprises(config: Config) -> None:
    if not (schedule := config.lr_schedule) or not config.trains:
        return
    rate = schedule.arguments[0]
    if "learning_rate" in config.model_fields_set and config.learning_rate != rate:
        log.warning("lr_schedule overrides learning_rate: the rate is %g.", rate)
    place = {"cosine_decay": 1, "linear_schedule": 2}.get(schedule.name)
    length = schedule.arguments[place] if place else 0
    if max(length, schedule.warmup) > config.updates:
        log.warning(
            "lr_schedule cannot finish: it counts updates and needs %d, but the run makes %d.",
            length + schedule.warmup,
            config.updates,
        )
