"""`mlxtune init`: write a config that suits a model, a data set and this machine."""

import logging
import math
import os
import shlex
from collections.abc import Mapping
from itertools import islice
from typing import Any

from mlxtune.atomic import replacing, writable
from mlxtune.config import Config, load_config
from mlxtune.config.sources import RIVALS
from mlxtune.config.yaml_file import yaml_line
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.forms import SIDES, read_content
from mlxtune.data.encode.image_fields import with_tags
from mlxtune.data.pipeline import plain_opener
from mlxtune.data.read.sources import find_sources
from mlxtune.data.splits import load_splits
from mlxtune.errors import InputError
from mlxtune.model.files import ModelFiles
from mlxtune.output.terminal import only_new_warnings
from mlxtune.text import count, size
from mlxtune.training.preview import preview

log = logging.getLogger(__name__)

_RECORDS_LOOKED_AT = 100
_LONGEST_ROW = 32_768
_ROWS_HELD_OUT = 200
_VALIDATIONS = 5
# Epochs are added to reach so many updates, up to a limit. Five epochs overfit a set of 100 rows,
# so only a set that would otherwise get very few updates has more than two.
_MOST_EPOCHS_FOR_UPDATES = {200: 2, 40: 5}
# The best rate falls as models get wider. This one is from sweeps on SmolLM2-135M.
_RATE, _AT_WIDTH, _AT_SCALE = 2e-4, 576, 20


def init(given: Config, output: str) -> None:
    """What is `given` goes into the config as it is."""
    if "model" not in given.model_fields_set or not given.names_data:
        raise InputError("init needs a model and your data. Pass --model and --data.")
    if os.path.lexists(path := writable("--output", output)):
        raise InputError(f"--output: {path} exists already. Remove it, or name another file.")
    draft, files = _Draft(given), ModelFiles.of(given)
    with only_new_warnings(but=["There is no validation set"]):
        _choose_objective(draft, files)
        rows = _choose_rows(draft, files)
        _choose_length(draft, rows)
        _choose_rate(draft, files)
        verdict = _make_it_fit(draft, files)
    with replacing(path) as partial:
        partial.write_text(draft.text(), "utf-8")
    log.info(
        "Wrote %s. %s\nStart the run: mlxtune lora -c %s", path, verdict, shlex.quote(str(path))
    )


class _Draft:
    """A config in the making, with a reason for each setting that is chosen."""

    def __init__(self, given: Config) -> None:
        self._given = given.model_dump(mode="json", exclude_unset=True)
        self._given.setdefault("adapter_path", given.adapter_path)
        self._chosen: dict[str, tuple[Any, str]] = {}

    def choose(self, key: str, value: Any, reason: str) -> None:
        if not self._given.keys() & {key, RIVALS.get(key)}:
            self._chosen[key] = value, reason

    def config(self, **changes: Any) -> Config:
        chosen = {key: value for key, (value, _) in self._chosen.items()}
        return load_config(load_config(changes | chosen | self._given))

    def text(self) -> str:
        lines = ["# mlxtune lora --help explains every setting. Paths start where you run it."]
        lines += (yaml_line(key, value) for key, value in self._given.items())
        lines.append("")
        lines += (f"{yaml_line(k, value):<23} # {why}" for k, (value, why) in self._chosen.items())
        return "\n".join(lines) + "\n"


def _choose_objective(draft: _Draft, files: ModelFiles) -> None:
    config = draft.config()
    parts = [part for source in find_sources(config, {}) for part in source.parts.get("train", [])]
    records = [
        (record, part.features)
        for part in parts
        for _, record in islice(part.records(plain_opener), _RECORDS_LOOKED_AT)
        if isinstance(record, Mapping)
    ]
    labels = {str(record.get("label")).lower() for record, _ in records}
    has_template = files.tokenizer().has_chat_template
    if records and all(side in record for record, _ in records for side in SIDES):
        draft.choose("objective", "dpo", "The rows are preference pairs.")
        are_chats = any(not isinstance(record["chosen"], str) for record, _ in records)
        are_chats |= any(record.keys() & {"instruction", "conversations"} for record, _ in records)
    elif config.objective == "grpo" or config.on_policy:
        are_chats = not all(isinstance(r.get(f.prompt_feature), str) for r, f in records)
    elif labels == {"true", "false"} and any(_is_chat(*each) for each in records):
        draft.choose("objective", "kto", "The answers are labelled as good or bad.")
        are_chats = not all(isinstance(r.get(f.prompt_feature), str) for r, f in records)
    elif are_chats := any(_is_chat(*each) for each in records):
        draft.choose("train_on", "assistant", "Learn the answers, and not the prompts.")
    if are_chats and not has_template:
        draft.choose("chat_template", "chatml", "The model has no chat template of its own.")


def _is_chat(record: Any, features: Any) -> bool:
    try:
        record, _ = with_tags(record, features, lambda image: 0)
        return bool(read_content(record, features, prefer_chat=True).messages)
    except RecordError:  # Tokenizing will report it, with its line.
        return False


def _choose_rows(draft: _Draft, files: ModelFiles) -> int:
    """Returns how many rows are left to train on."""
    usual, most = Config().max_seq_length, min(_LONGEST_ROW, files.context)
    config = draft.config(max_seq_length=most).model_copy(update={"streaming": False})
    data = load_splits(config, files)
    rows = sum(map(len, data.train.sets))
    longest = max(each.store.summary.longest for each in [*data.train.sets, *data.valid.sets])
    if longest > usual or most < usual:
        why = (
            f"The longest row has {longest:,} tokens." if longest < most else "Longer rows are cut."
        )
        draft.choose("max_seq_length", min(most, max(usual, 512 * math.ceil(longest / 512))), why)
    if data.valid:
        return rows
    if rows < 2 or not config.val_batches:
        log.warning("No rows are held out, so nothing will show how the model does on new ones.")
        return rows
    share = min(0.1, float(f"{_ROWS_HELD_OUT / rows:.1g}"))
    share = share if rows >= 10 else math.ceil(100 / rows) / 100
    held = max(1, round(share * rows))
    draft.choose("valid_fraction", share, f"Hold out about {held:,} of the {rows:,} rows.")
    return rows - held


def _choose_length(draft: _Draft, rows: int) -> None:
    config = draft.config()
    at_once = config.batch_size * config.grad_accumulation_steps
    limits = _MOST_EPOCHS_FOR_UPDATES.items()
    epochs = max(min(most, math.ceil(updates * at_once / rows)) for updates, most in limits)
    iters = math.ceil(epochs * rows / config.batch_size)
    why = f"That is {count(iters, 'iteration')} of {count(config.batch_size, 'row')}."
    draft.choose(*(("iters", iters) if config.streaming else ("epochs", epochs)), why)
    config = draft.config()
    iters = math.ceil(config.epochs * rows / config.batch_size) if config.epochs else config.iters
    every = min(Config().steps_per_eval, math.ceil(iters / _VALIDATIONS))
    draft.choose("steps_per_eval", every, "Validate this often, and keep the best adapter.")
    if rows > 1 and config.val_batches:
        draft.choose("sample_prompts", 3, "Each time, also answer three held-out prompts.")


def _choose_rate(draft: _Draft, files: ModelFiles) -> None:
    config, width = draft.config(), files.setting("hidden_size") or files.setting("n_embd") or 2048
    rate = _RATE * math.sqrt(_AT_WIDTH / max(width, _AT_WIDTH))
    rate *= (
        0.1 if config.fine_tune_type == "full" else _AT_SCALE / (config.lora_parameters.scale or 1)
    )
    rate *= {"sft": 1, "distill": 1, "grpo": 0.25}.get(config.objective, 0.1)
    why = "A first guess for this model's size. mlxtune sweep tries others."
    draft.choose("learning_rate", float(f"{rate:.1e}"), why)
    if "lr_schedule" not in config.model_fields_set:
        draft.choose("lr_schedule", "cosine", "The rate falls to zero over the run.")
        draft.choose("warmup_ratio", 0.05, "Before that, it rises from zero.")
    draft.choose("max_grad_norm", 1.0, "One odd batch cannot throw the run off.")


def _make_it_fit(draft: _Draft, files: ModelFiles) -> str:
    """By the estimate, so that no weights have to be downloaded. Returns the verdict."""
    forecast = preview(draft.config(cache_frozen=False), estimate=True)  # Sampling needs it all.
    budget = size(forecast.budget.target)
    is_easy = (
        forecast.process_bytes <= forecast.budget.target and not forecast.planner.ledger.streamed
    )
    if not is_easy and not files.quantization and draft.config().fine_tune_type != "full":
        draft.choose("q_bits", 4, f"The model does not fit in {budget} unless it is quantized.")
    if not is_easy:
        forecast = preview(draft.config(), estimate=True)
    if not forecast.fits:
        return f"It will probably not fit in {budget}. mlxtune plan says what would help."
    return f"The run should fit, in about {size(forecast.process_bytes)} of a budget of {budget}."
