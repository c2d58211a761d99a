"""Which objective a config asks for, in any trainer's words, and whether its settings agree."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from mlxtune import notices
from mlxtune.config.objectives import METHODS, OBJECTIVE_SETTINGS, EpisodeSettings, SamplingSettings
from mlxtune.config.schema import Config
from mlxtune.errors import InputError

METHOD_KEYS = ("stage", "rlhf_type", "train_mode", "rl")
"""The names for `objective` in LLaMA-Factory, ms-swift, mlx-lm-lora and axolotl."""

_LIKE_A_METHOD_KEY = re.compile(r"(^|_)(method|mode|type|stage|task|algo|algorithm|trainer)$")
_SYNONYMS = {"pt": "sft", "distillation": "distill"}
_OTHER_METHODS = re.compile(
    "ppo|rm|reward|rlhf.*|reinforce.*|rloo|gspo|gdpo|dapo|dr_grpo"
    "|ipo|cpo|bco|xpo|online_dpo|nash_md|gkd|kd|seq_cls"
)

# Whoever sets one of these wants the objective that reads it, whichever is named.
_DECISIVE = ("rewards", "tools", "environment", "teacher", "teacher_context", "on_policy")


def names_a_method(key: str, value: Any) -> bool:
    """Tell whether an entry that is no setting of ours chooses the way of training."""
    if key in METHOD_KEYS:
        return True
    method = _method_name(value)
    is_method = method in METHODS or bool(_OTHER_METHODS.fullmatch(method))
    return is_method and bool(_LIKE_A_METHOD_KEY.search(key))


def objective_for(key: str, value: Any, place: str) -> str:
    """Return the objective that an entry such as `stage: kto` names, or refuse its method."""
    method = _method_name(value)
    if method in METHODS:
        return method
    raise InputError(
        f"{place}: {key}: {value} is not supported. Write objective with one of"
        f" {', '.join(METHODS)} in its place."
    )


def will_train(values: Mapping[str, Any]) -> bool:
    """Tell what `Config.trains` will be, for settings that have not been validated yet."""
    if values.get("train") is None:
        return not values.get("test")
    return bool(values["train"])


def drop_settings_of_other_objectives(
    values: dict[str, Any],
    where: Callable[..., str],
    named: str | None,
    overridden: str | None,
) -> None:
    """Remove what the objective does not read. Refuse it if it asks for other training.

    `named` is the objective, or None if it is left to its default. `overridden` is one that the
    config file names and a flag replaces, whose settings are expected to be there.
    """
    objective = named or "sft"
    if objective not in METHODS:
        return  # Its own validation says what is wrong.
    trains = will_train(values)
    keys = [key for key in values if key == "beta" or key in OBJECTIVE_SETTINGS]
    if not trains and not values.get("test"):  # Any run can be used with tools.
        keys = [key for key in keys if key not in EpisodeSettings.model_fields]
    for key in keys:
        value = _unwrapped(values[key]) if key == "loss_type" else values[key]
        readers = _objectives_that_read(key, value)
        if objective in readers:
            if key == "loss_type" and key not in METHODS[objective].settings:
                del values[key]  # It names the loss that is used anyway.
            continue
        if key == "loss_type" and key in METHODS[objective].settings and overridden not in readers:
            continue  # Its own validation lists the choices.
        if trains and overridden not in readers:
            _refuse_if_it_asks_for_more(key, value, readers, named, where(key))
        if value != Config.model_fields[key].default:
            notices.warn(
                "setting-without-effect",
                f"{where(key)}: {key} has no effect, as the objective is {objective}.",
            )
        del values[key]


def _objectives_that_read(key: str, value: Any) -> list[str]:
    if key == "beta":
        return [name for name, method in METHODS.items() if method.beta is not None]
    if key == "loss_type":
        return [name for name, method in METHODS.items() if value in method.losses]
    return [name for name, method in METHODS.items() if key in method.settings]


def _refuse_if_it_asks_for_more(
    key: str, value: Any, readers: list[str], named: str | None, place: str
) -> None:
    """Raise if a setting that the objective does not read shows that another one was wanted."""
    objective = named or "sft"
    if key == "loss_type":
        if named and value == Config.model_fields[key].default:
            return  # A run's stored settings have it under every objective.
        remedy = f"Write objective: {readers[0]}, or remove it." if readers else "Remove it."
        raise InputError(
            f"{place}: loss_type: {value} is not supported with {objective}, whose only loss is"
            f" {METHODS[objective].losses[0]}. {remedy}"
        )
    # A config may well have a temperature for another program, which generates with the result.
    suggests_an_objective = not named and key not in SamplingSettings.model_fields
    if value and (key in _DECISIVE or suggests_an_objective):
        choices = readers[-1]
        if len(readers) > 1:
            choices = f"{', '.join(readers[:-1])} or {readers[-1]}"
        raise InputError(
            f"{place}: {key} is set, but the objective is {objective}, which does not use it. Write"
            f" objective: {choices}, or remove {key}."
        )


def _unwrapped(value: Any) -> Any:
    """Unwrap a list of one, as TRL writes DPO's `loss_type`."""
    return value[0] if isinstance(value, list | tuple) and len(value) == 1 else value


def _method_name(value: Any) -> str:
    """Return a method's name as it is spelled here."""
    name = str(value).lower().replace("-", "_").removeprefix("llm_")  # As in AutoTrain's llm-dpo.
    return _SYNONYMS.get(name, name)
