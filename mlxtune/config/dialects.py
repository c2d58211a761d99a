"""Configs as people have them: older names, other tools' names, and slips of the finger."""

import logging
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from mlxtune.config import methods
from mlxtune.config import other_trainers as others
from mlxtune.config.objectives import METHODS
from mlxtune.config.schema import Config, DataSet, HubSet, LoraParameters, Schedule
from mlxtune.config.values import Count, Number, Whole
from mlxtune.config.yaml_file import yaml_value
from mlxtune.errors import InputError, near_miss

log = logging.getLogger(__name__)

Where = Callable[..., str]
"""Says where the key with a given path was written, such as `run.yaml:12`."""

_LORA = "lora_parameters"
# What mlx-lm and mlxtune store in adapter_config.json beside the settings.
_RECORDS = ("config", "mlxtune_format_version", "mlxtune_working_directory")
# A group that is not known may be ignored, unless it has one of these.
_OF_THE_LOSS = {"objective", "loss_type", "beta", "rewards", "reward_funcs", "teacher"}
_OF_THE_LOSS |= {"label_smoothing", *methods.METHOD_KEYS}


@dataclass(frozen=True)
class Relative:
    """A value that depends on another setting, which a flag or a stored run may still supply.

    It is an alpha, which depends on the rank, or a number of updates.
    """

    name: str
    value: float
    place: str


class Translation:
    """One file's or command line's settings, under the names that `Config` has.

    Each change gets a notice. `where` also finds a key that was written under another name.
    `objective` is that of a flag, which wins over the file's.
    """

    def __init__(self, written: Mapping[Any, Any], where: Where, objective: Any = None) -> None:
        self._where = where
        self._places: dict[tuple[str, ...], str] = {}
        written = self._with_trl_unindented(written)
        named = self._methods_among(written)
        aliases = {*others.NAMES, *_RECORDS, *named}
        self.values = values = _known(written, Config, aliases, self.where, ())
        for name in _RECORDS:
            values.pop(name, None)
        self._name_objective(named)
        self._method = METHODS.get(
            str(objective or values.get("objective")).lower(), METHODS["sft"]
        )
        self._switch()
        self._rename()
        self._respell()
        self._advise()
        self._count_updates()
        self._gather_lora()
        if hub := values.pop("hf_dataset", None):
            values["hf_dataset"] = self._sets(hub, HubSet, "hf_dataset")
        if isinstance(values.get("data"), list | tuple | Mapping):
            values["data"] = self._sets(values["data"], DataSet, "data")
        if isinstance(schedule := values.get("lr_schedule"), Mapping):
            values["lr_schedule"] = _known(schedule, Schedule, (), where, ("lr_schedule",))

    def where(self, *path: str) -> str:
        return self._places.get(path[:2]) or self._places.get(path[:1]) or self._where(*path)

    def _take(self, table: Collection[str]) -> list[tuple[str, Any]]:
        return [(name, self.values.pop(name)) for name in list(self.values) if name in table]

    def _set(self, path: tuple[str, ...], value: Any, old: str, place: str) -> None:
        values, new = self.values[path[0]] if path[1:] else self.values, path[-1]
        if values.get(new) is None:
            if not isinstance(value, Relative):
                log.warning("%s: %s is read as %s: %s.", place, old, new, value)
            values[new], self._places[path] = value, place
        elif old in others.SUPERSEDED:
            log.warning("%s: %s is ignored, because %s is set.", place, old, new)
        elif _comparable(value) != _comparable(values[new]):
            meant = new if isinstance(value, Relative) else f"{new}: {value}"
            raise InputError(
                f"{place}: {old} stands for {meant}, which is set to something else at"
                f" {self.where(*path)}. Keep one."
            )

    def _with_trl_unindented(self, written: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """Lift the settings out of the group `trl`, where axolotl has them."""
        if not isinstance(group := written.get("trl"), Mapping):
            return written
        lifted = {key: value for key, value in written.items() if key != "trl"}
        for key, value in group.items():
            place = self._where("trl", str(key))
            if value is not None and lifted.setdefault(key, value) != value:
                raise InputError(f"{place}: {key} is set twice. Keep one of the two.")
            self._places[(str(key),)] = place
        return lifted

    @staticmethod
    def _methods_among(written: Mapping[Any, Any]) -> list[str]:
        """Return the keys that name a method, other than `objective`."""
        taken = {*Config.model_fields, *others.NAMES} - {*methods.METHOD_KEYS}
        entries = {str(key).replace("-", "_"): value for key, value in written.items()}
        return [k for k, v in entries.items() if k not in taken and methods.names_a_method(k, v)]

    def _name_objective(self, keys: Collection[str]) -> None:
        for name, value in self._take(keys):
            if value:
                place = self.where(name)
                self._set(("objective",), methods.objective_for(name, value, place), name, place)
        loss = self.values.get("pref_loss")  # LLaMA-Factory has other methods as losses of DPO's.
        if isinstance(loss, str) and loss in METHODS:
            if self.values.get("objective") == "dpo":
                del self.values["objective"]
            del self.values["pref_loss"]
            self._set(("objective",), loss, "pref_loss", self.where("pref_loss"))

    def _advise(self) -> None:
        refusals = []
        if self.values.get("fine_tune_type") == "qlora":
            advice = others.REFUSED["load_in_4bit"]
            refusals.append(f"{self.where('fine_tune_type')}: qlora is not supported. {advice}")
        for name, value in self._take(others.REFUSED):
            if not self._is_off(name, value):
                entry = name if isinstance(value, bool | list | dict) else f"{name}: {value}"
                advice = others.REFUSED[name]
                refusals.append(f"{self.where(name)}: {entry} is not supported. {advice}")
        if advice := self._advice_for_adam():
            refusals.append(advice)
        if refusals:
            raise InputError("\n".join(refusals))
        for name, _ in self._take(others.NEEDLESS):
            log.warning("%s: %s has no effect. %s", self.where(name), name, others.NEEDLESS[name])

    def _is_off(self, name: str, value: Any) -> bool:
        """Tell whether a refused key has a value that asks for what is done anyway."""
        if name in others.OF_SAMPLING and not self._method.may_sample:
            return True
        if name in ("ref_model", "reference_model_path") and value == self.values.get("model"):
            return not self.values.get("resume_adapter_file")
        return value in others.OFF[name] if name in others.OFF else not value

    def _advice_for_adam(self) -> str:
        """Spell out the `optimizer_config` for transformers' keys, unless they are its defaults."""
        given = {k: _read(v, Number, self.where(k), k) for k, v in self._take(others.ADAM)}
        changed = [name for name, value in given.items() if value != others.ADAM[name]]
        if not changed:
            return ""
        first, second, epsilon = (others.ADAM | given).values()
        optimizer, choice = self.values.get("optimizer"), ""
        if optimizer not in ("adam", "adamw", "adamw_torch"):
            optimizer, choice = "adamw_torch", "optimizer: adamw_torch and "
        arguments = f"{{betas: [{first}, {second}], eps: {yaml_value(epsilon)}}}"
        return (
            f"{self.where(changed[0])}: {changed[0]} is not supported. Write {choice}"
            f"optimizer_config: {{{optimizer}: {arguments}}} in place of {', '.join(changed)}."
        )

    def _switch(self) -> None:
        settings = []
        for name, value in self._take(others.SWITCHES):
            key, on, off = others.SWITCHES[name]
            if (meant := on if _read(value, bool, self.where(name), name) else off) is not None:
                settings.append((name, key, meant))
        # Each switch can only mask more of a chat, so the one that masks most holds.
        masks = [meant for _, key, meant in settings if key == "train_on"]
        narrowest = max(masks, key=["all", "assistant", "last"].index, default=None)
        for name, key, meant in settings:
            if meant == "dora":  # Others ask for it with `adapter: lora` and this switch.
                kinds = [old for old, new in others.RENAMED.items() if new == key]
                self._take([old for old in kinds if self.values.get(old) == "lora"])
            if key != "train_on" or meant == narrowest:
                self._set((key,), meant, name, self.where(name))

    def _rename(self) -> None:
        in_completions = self._take(others.IN_COMPLETIONS if self._method.has_rewards else ())
        for name, value in self._take(others.RENAMED):
            self._set((others.RENAMED[name],), value, name, self.where(name))
        for name, value in in_completions:
            self._count_prompts(name, _read(value, Count, self.where(name), name))

    def _count_prompts(self, name: str, completions: int) -> None:
        """As in TRL, only a whole update has to consist of whole groups."""
        place, keys = self.where(name), ("num_generations", "grad_accumulation_steps")
        group, batches = (
            _read(self.values.get(k, Config.model_fields[k].default), Count, self.where(k), k)
            for k in keys
        )
        if completions * batches % group:
            raise InputError(
                f"{place}: {name} counts completions, and an update's {completions * batches} do"
                f" not make whole groups of {group}. Write batch_size, which counts prompts."
            )
        if completions % group and "batch_size" not in self.values:
            log.warning("%s: the %d batches of an update are joined into one.", place, batches)
            completions, self.values["grad_accumulation_steps"] = completions * batches, 1
        self._set(("batch_size",), completions // group, name, place)

    def _respell(self) -> None:
        for key in ("optimizer", "objective", "lr_schedule", "grad_checkpoint"):
            if isinstance(value := self.values.get(key), str):
                self.values[key] = meant = others.VALUES.get(key, {}).get(
                    value.lower(), value.lower()
                )
                if meant != value.lower():
                    log.warning("%s: %s is read as %s: %s.", self.where(key), value, key, meant)

    def _count_updates(self) -> None:
        for name, value in self._take(others.IN_UPDATES):
            key, place = others.IN_UPDATES[name], self.where(name)
            if key == "iters" and _read(value, Whole, place, name) == -1:
                continue  # That is TRL's way to leave it unset.
            updates = Relative(name, _read(value, Count, place, name), place)
            self._set((key,), updates, name, place)
            if self.values.get("iters") is updates and self.values.pop("epochs", None):
                log.warning("%s: epochs is ignored, because %s is set.", self.where("epochs"), name)

    def _gather_lora(self) -> None:
        """The adapters' settings may be written inside `lora_parameters` or beside it."""
        inside = self.values.get(_LORA, {})
        if not isinstance(inside, Mapping):
            return
        lora = _known(inside, LoraParameters, others.IN_LORA_PARAMETERS, self._where, (_LORA,))
        found = [
            (name, lora.pop(name), self.where(_LORA, name))
            for name in list(lora)
            if name in others.IN_LORA_PARAMETERS
        ]
        found += [(n, v, self.where(n)) for n, v in self._take(others.IN_LORA_PARAMETERS)]
        if (rank := self.values.pop("rank", None)) is not None:
            place = self._places[_LORA, "rank"] = self.where("rank")
            rank = _read(rank, Count, place, "rank")
            if lora.setdefault("rank", rank) != rank:
                raise InputError(
                    f"{place}: rank is {rank}, but {_LORA}.rank is {lora['rank']}. Keep one."
                )
        if inside or lora or found:
            self.values[_LORA] = lora
        for name, value, place in found:
            key = others.IN_LORA_PARAMETERS[name]
            if key == "alpha":
                key, value = "scale", Relative(name, _read(value, Number, place, name), place)
            elif key == "keys" and isinstance(value, str):
                is_all = value in ("all-linear", "all")
                value = None if is_all else re.split(r"[,\s]+", value.strip())
            self._set((_LORA, key), value, name, place)

    def _sets(self, value: Any, schema: type[BaseModel], key: str) -> list[Any]:
        """One set or several, each a path alone or a group. Older configs call the path `name`."""
        several = isinstance(value, list | tuple)
        sets = []
        for number, entry in enumerate(value if several else [value]):
            if isinstance(entry, Mapping):
                parent = (key, str(number))[: 1 + several]
                entry = _known(entry, schema, {"name"}, self.where, parent)
                if (name := entry.pop("name", None)) and "path" in entry:
                    log.warning("%s: name is ignored, because path is set.", self.where(key))
                elif name:
                    log.warning("%s: name is read as path: %s.", self.where(key), name)
                    entry["path"] = name
            sets.append({"path": entry} if isinstance(entry, str | os.PathLike) else entry)
        return sets


def resolve(values: dict[str, Any], where: Where, stored: Callable[[], Mapping[str, Any]]) -> None:
    """Replace each `Relative` with its number. `stored` gives what a run or adapter supplies."""
    lora = values.get(_LORA)
    if isinstance(lora, dict) and isinstance(alpha := lora.get("scale"), Relative):
        rank = lora.get("rank")
        if rank is None:
            rank = stored().get(_LORA, {}).get("rank", LoraParameters().rank)
        rank = _read(rank, Count, where(_LORA, "rank"), "rank")
        lora["scale"] = scale = alpha.value / rank
        log.warning(
            "%s: %s is read as scale: %s, at rank %d.", alpha.place, alpha.name, scale, rank
        )
    name = "grad_accumulation_steps"
    for key, updates in values.items():
        if isinstance(updates, Relative):
            batches = values[name] if name in values else stored().get(name, 1)
            values[key] = updates.value * _read(batches, Count, where(name), name)
            log.warning(
                "%s: %s counts updates, and is read as %s: %d, which counts batches.",
                *(updates.place, updates.name, key, values[key]),
            )


def _comparable(value: Any) -> Any:
    """Return a value in a form that is the same from a file and from a flag."""
    if isinstance(value, Relative):
        value = value.value
    try:
        return float(value)
    except (TypeError, ValueError):
        return value.lower() if isinstance(value, str) else value


def _read(value: Any, kind: Any, place: str, key: str) -> Any:
    try:
        return TypeAdapter(kind).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{place}: {key}: {error.errors()[0]['msg']}.") from None


def _known(
    values: Mapping[Any, Any],
    schema: type[BaseModel],
    aliases: Collection[str],
    where: Where,
    parent: tuple[str, ...],
) -> dict[str, Any]:
    """The entries that mean something. As in mlx-lm, an empty value stands for the default."""
    known: dict[str, Any] = {}
    ignored = []
    for written, value in values.items():
        key = str(written).replace("-", "_")
        place = where(*parent, key)
        if key in schema.model_fields or key in aliases:
            if key in known:
                raise InputError(f"{place}: {key} is set twice. Keep one of the two.")
            if key != written:
                log.warning("%s: %s is read as %s.", place, written, key)
            field = schema.model_fields.get(key)
            if value is not None or (field and field.default is None and not parent):
                known[key] = value  # An empty value also turns a stored setting off.
        elif value is None and (joined := re.fullmatch(r"([\w-]+)[:=](.+)", str(written))):
            raise InputError(
                f"{place}: {written} is read as one word. Write {joined[1]}: {joined[2]}, with a"
                " colon and a space."
            )
        elif isinstance(value, Mapping) and (inner := _OF_THE_LOSS & value.keys()):
            raise InputError(
                f"{place}: {written} is not a group of settings, so its {min(inner)} would be"
                " ignored. Write its keys without indentation."
            )
        elif parent == (_LORA,) and value and (key in others.REFUSED or key in others.SWITCHES):
            raise InputError(
                f"{place}: {written} is not read here. Write {key}, without indentation."
            )
        elif meant := _meant(key, schema, parent):
            raise InputError(f"{place}: {written} is not a setting here. Did you mean {meant}?")
        else:
            ignored.append(key)
    if ignored:
        names = ", ".join(".".join((*parent, key)) for key in ignored)
        log.warning("%s: ignoring unknown settings: %s.", where(*parent, ignored[0]), names)
    return known


def _meant(key: str, schema: type[BaseModel], parent: tuple[str, ...]) -> str | None:
    """The setting that was probably intended, also when it is only indented wrongly."""
    if parent and key in Config.model_fields:
        return f"{key}, without indentation"
    for name, nested in (("lora_parameters", LoraParameters), ("lr_schedule", Schedule)):
        if not parent and key != "name" and key in nested.model_fields:
            return f"{key}, indented under {name}"
    plain = re.sub(r"\W+", "_", key.lower())
    understood = () if parent else others.NAMES - {*others.NEEDLESS, *others.REFUSED, *others.ADAM}
    return near_miss(plain, schema.model_fields) or near_miss(plain, understood, 0.9)
