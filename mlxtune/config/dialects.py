"""Configs as people have them: older names, other tools' names, and slips of the finger."""

import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field, TypeAdapter, ValidationError

from mlxtune import notices
from mlxtune.config import methods
from mlxtune.config import other_trainers as others
from mlxtune.config.objectives import METHODS
from mlxtune.config.schema import Config, DataSet, HubSet, LoraParameters, Schedule
from mlxtune.config.values import Count, Number, Whole
from mlxtune.config.yaml_file import yaml_value
from mlxtune.errors import InputError, near_miss

Where = Callable[..., str]
"""Says where the key with a given path was written, such as `run.yaml:12`."""

_LORA = "lora_parameters"
# What mlx-lm and mlxtune store in adapter_config.json beside the settings.
_NOT_SETTINGS = ("config", "mlxtune_format_version", "mlxtune_working_directory")
# A group that is not known may be ignored, unless it has one of these.
_KEYS_OF_THE_LOSS = {
    "objective",
    "loss_type",
    "beta",
    "rewards",
    "reward_funcs",
    "teacher",
    "label_smoothing",
    *methods.METHOD_KEYS,
}
_FROM_LEAST_TO_MOST_MASKED = ["all", "assistant", "last"]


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
        self._where_written = where
        self._places: dict[tuple[str, ...], str] = {}
        written = self._with_trl_unindented(written)
        method_keys = _keys_that_name_a_method(written)
        aliases = {*others.NAMES, *_NOT_SETTINGS, *method_keys}
        self.values = _known_entries(written, Config, aliases, self.where, ())
        for name in _NOT_SETTINGS:
            self.values.pop(name, None)
        self._translate_objective(method_keys)
        objective = str(objective or self.values.get("objective")).lower()
        self._method = METHODS.get(objective, METHODS["sft"])
        self._translate_switches()
        self._translate_names()
        self._translate_values()
        self._refuse_unsupported_keys()
        self._drop_needless_keys()
        self._translate_update_counts()
        self._gather_lora_parameters()
        self._translate_groups()

    def where(self, *path: str) -> str:
        """Say where a setting was written, also if that was under another name."""
        place = self._places.get(path[:2]) or self._places.get(path[:1])
        return place or self._where_written(*path)

    def _take(self, names: Collection[str]) -> list[tuple[str, Any]]:
        """Remove the entries that have these names, and return them in their written order."""
        return [(name, self.values.pop(name)) for name in list(self.values) if name in names]

    def _set(self, path: tuple[str, ...], value: Any, old: str, place: str) -> None:
        """Give the setting at `path` the value that the key `old`, written at `place`, asks for."""
        group = self.values[path[0]] if len(path) > 1 else self.values
        new = path[-1]
        if group.get(new) is None:
            if not isinstance(value, Relative):
                _note_translation(place, old, f"{new}: {value}")
            group[new] = value
            self._places[path] = place
        elif old in others.SUPERSEDED:
            note_ignored(place, old, new)
        elif _comparable(value) != _comparable(group[new]):
            meant = new if isinstance(value, Relative) else f"{new}: {value}"
            raise InputError(
                f"{place}: {old} stands for {meant}, which is set to something else at"
                f" {self.where(*path)}. Keep one."
            )

    def _with_trl_unindented(self, written: Mapping[Any, Any]) -> Mapping[Any, Any]:
        """Lift the settings out of the group `trl`, where axolotl has them."""
        group = written.get("trl")
        if not isinstance(group, Mapping):
            return written
        lifted = {key: value for key, value in written.items() if key != "trl"}
        for key, value in group.items():
            place = self._where_written("trl", str(key))
            if value is not None and lifted.setdefault(key, value) != value:
                raise InputError(f"{place}: {key} is set twice. Keep one of the two.")
            self._places[(str(key),)] = place
        return lifted

    def _translate_objective(self, keys: Collection[str]) -> None:
        """Set `objective` from keys such as `stage`, with which other trainers name a method."""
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

    def _refuse_unsupported_keys(self) -> None:
        """Raise one error that says, for each such key, what to write in its place."""
        refusals = []
        if self.values.get("fine_tune_type") == "qlora":
            advice = others.REFUSED["load_in_4bit"]
            refusals.append(f"{self.where('fine_tune_type')}: qlora is not supported. {advice}")
        for name, value in self._take(others.REFUSED):
            if not self._is_off(name, value):
                entry = name if isinstance(value, bool | list | dict) else f"{name}: {value}"
                advice = others.REFUSED[name]
                refusals.append(f"{self.where(name)}: {entry} is not supported. {advice}")
        refusal_of_adam = self._refusal_of_adam_keys()
        if refusal_of_adam:
            refusals.append(refusal_of_adam)
        if refusals:
            raise InputError("\n".join(refusals))

    def _drop_needless_keys(self) -> None:
        for name, _ in self._take(others.NEEDLESS):
            notices.warn(
                "setting-without-effect",
                f"{self.where(name)}: {name} has no effect. {others.NEEDLESS[name]}",
            )

    def _is_off(self, name: str, value: Any) -> bool:
        """Tell whether a refused key has a value that asks for what is done anyway."""
        if name in others.OF_SAMPLING and not self._method.may_sample:
            return True
        if name in ("ref_model", "reference_model_path") and value == self.values.get("model"):
            return not self.values.get("resume_adapter_file")
        if name in others.OFF:
            return value in others.OFF[name]
        return not value

    def _refusal_of_adam_keys(self) -> str | None:
        """Spell out the `optimizer_config` for transformers' keys, unless they are its defaults."""
        given = {
            name: _read(value, Number, self.where(name), name)
            for name, value in self._take(others.ADAM)
        }
        changed = [name for name, value in given.items() if value != others.ADAM[name]]
        if not changed:
            return None
        beta1, beta2, epsilon = (others.ADAM | given).values()
        optimizer = self.values.get("optimizer")
        choice = ""
        if optimizer not in ("adam", "adamw", "adamw_torch"):
            optimizer = "adamw_torch"
            choice = "optimizer: adamw_torch and "
        arguments = f"{{betas: [{beta1}, {beta2}], eps: {yaml_value(epsilon)}}}"
        return (
            f"{self.where(changed[0])}: {changed[0]} is not supported. Write {choice}"
            f"optimizer_config: {{{optimizer}: {arguments}}} in place of {', '.join(changed)}."
        )

    def _translate_switches(self) -> None:
        """Turn keys that are true or false, such as `use_dora`, into the values they stand for."""
        switches = []
        for name, value in self._take(others.SWITCHES):
            key, if_on, if_off = others.SWITCHES[name]
            is_on = _read(value, bool, self.where(name), name)
            meant = if_on if is_on else if_off
            if meant is not None:
                switches.append((name, key, meant))
        # Each switch can only mask more of a chat, so the one that masks most holds.
        masks = [meant for _, key, meant in switches if key == "train_on"]
        narrowest = max(masks, key=_FROM_LEAST_TO_MOST_MASKED.index, default=None)
        for name, key, meant in switches:
            if meant == "dora":  # Others ask for it with `adapter: lora` and this switch.
                aliases = [old for old, new in others.RENAMED.items() if new == key]
                self._take([old for old in aliases if self.values.get(old) == "lora"])
            if key != "train_on" or meant == narrowest:
                self._set((key,), meant, name, self.where(name))

    def _translate_names(self) -> None:
        in_completions = self._take(others.IN_COMPLETIONS) if self._method.has_rewards else []
        for name, value in self._take(others.RENAMED):
            self._set((others.RENAMED[name],), value, name, self.where(name))
        for name, value in in_completions:
            self._set_batch_size_in_prompts(name, _read(value, Count, self.where(name), name))
        for name, value in self._take(others.IN_ROUNDS_OF_CALLS):
            rounds = _read(value, Annotated[Whole, Field(ge=0)], self.where(name), name)
            self._set(("max_turns",), rounds + 1, name, self.where(name))

    def _set_batch_size_in_prompts(self, name: str, completions: int) -> None:
        """Set `batch_size` from a key that counts a batch's completions.

        As in TRL, only a whole update has to consist of whole groups.
        """
        place = self.where(name)
        group = self._count("num_generations")
        batches = self._count("grad_accumulation_steps")
        if (completions * batches) % group != 0:
            raise InputError(
                f"{place}: {name} counts completions, and an update's {completions * batches} do"
                f" not make whole groups of {group}. Write batch_size, which counts prompts."
            )
        if completions % group != 0 and "batch_size" not in self.values:
            notices.warn(
                "batches-joined",
                f"{place}: the {batches} batches of an update are joined into one.",
            )
            completions *= batches
            self.values["grad_accumulation_steps"] = 1
        self._set(("batch_size",), completions // group, name, place)

    def _count(self, key: str) -> int:
        """Return a setting that counts something, or its default."""
        value = self.values.get(key, Config.model_fields[key].default)
        return _read(value, Count, self.where(key), key)

    def _translate_values(self) -> None:
        """Put choices into lower case, and replace other trainers' names for them."""
        for key in ("optimizer", "objective", "lr_schedule", "grad_checkpoint"):
            written = self.values.get(key)
            if not isinstance(written, str):
                continue
            value = written.lower()
            meant = others.VALUES.get(key, {}).get(value, value)
            self.values[key] = meant
            if meant != value:
                _note_translation(self.where(key), written, f"{key}: {meant}")

    def _translate_update_counts(self) -> None:
        """Turn keys such as `max_steps`, which count updates, into `Relative` values."""
        for name, value in self._take(others.IN_UPDATES):
            key = others.IN_UPDATES[name]
            place = self.where(name)
            if key == "iters" and _read(value, Whole, place, name) == -1:
                continue  # That is TRL's way to leave it unset.
            updates = Relative(name, _read(value, Count, place, name), place)
            self._set((key,), updates, name, place)
            if self.values.get("iters") is updates:
                epochs = self.values.pop("epochs", None)
                if epochs:
                    note_ignored(self.where("epochs"), "epochs", name)

    def _gather_lora_parameters(self) -> None:
        """Collect the adapters' settings, which may be inside `lora_parameters` or beside it."""
        inside = self.values.get(_LORA, {})
        if not isinstance(inside, Mapping):
            return  # Its own validation says what is wrong.
        aliases = others.IN_LORA_PARAMETERS
        lora = _known_entries(inside, LoraParameters, aliases, self._where_written, (_LORA,))
        aliased = []
        for name in list(lora):
            if name in aliases:
                aliased.append((name, lora.pop(name), self.where(_LORA, name)))
        for name, value in self._take(aliases):
            aliased.append((name, value, self.where(name)))
        self._move_rank_into(lora)
        if inside or lora or aliased:
            self.values[_LORA] = lora
        for name, value, place in aliased:
            key = aliases[name]
            if key == "alpha":
                key = "scale"
                value = Relative(name, _read(value, Number, place, name), place)
            elif key == "keys" and isinstance(value, str):
                is_all = value in ("all-linear", "all")
                value = None if is_all else re.split(r"[,\s]+", value.strip())
            self._set((_LORA, key), value, name, place)

    def _move_rank_into(self, lora: dict[str, Any]) -> None:
        rank = self.values.pop("rank", None)
        if rank is None:
            return
        place = self.where("rank")
        self._places[_LORA, "rank"] = place
        rank = _read(rank, Count, place, "rank")
        lora.setdefault("rank", rank)
        if lora["rank"] != rank:
            raise InputError(
                f"{place}: rank is {rank}, but {_LORA}.rank is {lora['rank']}. Keep one."
            )

    def _translate_groups(self) -> None:
        """Check the keys within the data sets and the schedule."""
        hub_sets = self.values.pop("hf_dataset", None)
        if hub_sets:
            self.values["hf_dataset"] = self._data_sets(hub_sets, HubSet, "hf_dataset")
        data = self.values.get("data")
        if isinstance(data, list | tuple | Mapping):
            self.values["data"] = self._data_sets(data, DataSet, "data")
        schedule = self.values.get("lr_schedule")
        if isinstance(schedule, Mapping):
            self.values["lr_schedule"] = _known_entries(
                schedule, Schedule, (), self._where_written, ("lr_schedule",)
            )

    def _data_sets(self, value: Any, schema: type[BaseModel], key: str) -> list[Any]:
        """Return a list of groups, from one set or several that are each a path or a group."""
        if not isinstance(value, list | tuple):
            return [self._data_set(value, schema, (key,))]
        return [
            self._data_set(entry, schema, (key, str(number))) for number, entry in enumerate(value)
        ]

    def _data_set(self, entry: Any, schema: type[BaseModel], path: tuple[str, ...]) -> Any:
        if isinstance(entry, str | os.PathLike):
            return {"path": entry}
        if not isinstance(entry, Mapping):
            return entry  # Its own validation says what is wrong.
        group = _known_entries(entry, schema, {"name"}, self.where, path)
        name = group.pop("name", None)  # Older configs call the path so.
        if name and "path" in group:
            note_ignored(self.where(path[0]), "name", "path")
        elif name:
            _note_translation(self.where(path[0]), "name", f"path: {name}")
            group["path"] = name
        return group


def resolve(values: dict[str, Any], where: Where, stored: Callable[[], Mapping[str, Any]]) -> None:
    """Replace each `Relative` with its number. `stored` gives what a run or adapter supplies."""
    lora = values.get(_LORA)
    if isinstance(lora, dict) and isinstance(lora.get("scale"), Relative):
        alpha = lora["scale"]
        rank = lora.get("rank")
        if rank is None:
            rank = stored().get(_LORA, {}).get("rank", LoraParameters().rank)
        rank = _read(rank, Count, where(_LORA, "rank"), "rank")
        lora["scale"] = alpha.value / rank
        _note_translation(alpha.place, alpha.name, f"scale: {lora['scale']}, at rank {rank}")
    accumulation = "grad_accumulation_steps"
    for key, updates in values.items():
        if not isinstance(updates, Relative):
            continue
        batches = values[accumulation] if accumulation in values else stored().get(accumulation, 1)
        values[key] = updates.value * _read(batches, Count, where(accumulation), accumulation)
        notices.warn(
            "setting-translated",
            f"{updates.place}: {updates.name} counts updates, and is read as {key}: {values[key]},"
            " which counts batches.",
        )


def note_ignored(place: str, loser: str, winner: str) -> None:
    """Say that a key has lost to another that decides the same thing."""
    notices.warn("setting-ignored", f"{place}: {loser} is ignored, because {winner} is set.")


def _note_translation(place: str, written: str, meant: str) -> None:
    notices.warn("setting-translated", f"{place}: {written} is read as {meant}.")


def _keys_that_name_a_method(written: Mapping[Any, Any]) -> list[str]:
    """Return the keys that choose the way of training, other than `objective`."""
    with_other_meanings = {*Config.model_fields, *others.NAMES} - set(methods.METHOD_KEYS)
    entries = {str(key).replace("-", "_"): value for key, value in written.items()}
    return [
        key
        for key, value in entries.items()
        if key not in with_other_meanings and methods.names_a_method(key, value)
    ]


def _comparable(value: Any) -> Any:
    """Return a value in a form that is the same from a file and from a flag."""
    if isinstance(value, Relative):
        value = value.value
    try:
        return float(value)
    except (TypeError, ValueError):
        return value.lower() if isinstance(value, str) else value


def _read(value: Any, annotation: Any, place: str, key: str) -> Any:
    """Validate one value ahead of the others, because a translation computes with it."""
    try:
        return TypeAdapter(annotation).validate_python(value)
    except ValidationError as error:
        raise InputError(f"{place}: {key}: {error.errors()[0]['msg']}.") from None


def _known_entries(
    values: Mapping[Any, Any],
    schema: type[BaseModel],
    aliases: Collection[str],
    where: Where,
    parent: tuple[str, ...],
) -> dict[str, Any]:
    """Return the entries that are fields of the `schema` or `aliases`, and name the others.

    `parent` is the path of their group. As in mlx-lm, an empty value stands for the default.
    """
    known: dict[str, Any] = {}
    unknown = []
    for written, value in values.items():
        key = str(written).replace("-", "_")
        place = where(*parent, key)
        if key not in schema.model_fields and key not in aliases:
            mistake = _mistake_in(str(written), value, schema, parent)
            if mistake:
                raise InputError(f"{place}: {mistake}")
            unknown.append(key)
            continue
        if key in known:
            raise InputError(f"{place}: {key} is set twice. Keep one of the two.")
        if key != written:
            _note_translation(place, written, key)
        field = schema.model_fields.get(key)
        # An empty value is kept if it can turn a stored setting off.
        can_be_turned_off = not parent and field is not None and field.default is None
        if value is not None or can_be_turned_off:
            known[key] = value
    if unknown:
        names = ", ".join(".".join([*parent, key]) for key in unknown)
        notices.warn(
            "settings-unknown", f"{where(*parent, unknown[0])}: ignoring unknown settings: {names}."
        )
    return known


def _mistake_in(
    written: str, value: Any, schema: type[BaseModel], parent: tuple[str, ...]
) -> str | None:
    """Say what is wrong with an entry whose key is unknown, or return None if it can be ignored."""
    key = written.replace("-", "_")
    joined = re.fullmatch(r"([\w-]+)[:=](.+)", written)
    if value is None and joined:
        return (
            f"{written} is read as one word. Write {joined[1]}: {joined[2]}, with a colon and a"
            " space."
        )
    if isinstance(value, Mapping) and _KEYS_OF_THE_LOSS & value.keys():
        inner = min(_KEYS_OF_THE_LOSS & value.keys())
        return (
            f"{written} is not a group of settings, so its {inner} would be ignored. Write its keys"
            " without indentation."
        )
    if parent == (_LORA,) and value and (key in others.REFUSED or key in others.SWITCHES):
        return f"{written} is not read here. Write {key}, without indentation."
    meant = _intended_setting(key, schema, parent)
    return f"{written} is not a setting here. Did you mean {meant}?" if meant else None


def _intended_setting(key: str, schema: type[BaseModel], parent: tuple[str, ...]) -> str | None:
    """Return the setting that was probably meant, also if the key is only indented wrongly."""
    plain = re.sub(r"\W+", "_", key.lower())
    if parent:
        if key in Config.model_fields:
            return f"{key}, without indentation"
        return near_miss(plain, schema.model_fields)
    for name, group in ((_LORA, LoraParameters), ("lr_schedule", Schedule)):
        if key != "name" and key in group.model_fields:
            return f"{key}, indented under {name}"
    translated = others.NAMES - {*others.NEEDLESS, *others.REFUSED, *others.ADAM}
    return near_miss(plain, schema.model_fields) or near_miss(plain, translated, cutoff=0.9)
