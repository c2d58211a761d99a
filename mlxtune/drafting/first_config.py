"""Choose the settings of a first run, and write them with their reasons."""

import argparse
import math
import os
import shlex
import sys
from contextlib import redirect_stdout

from mlxtune import notices
from mlxtune.atomic import replacing, writable
from mlxtune.config import Config
from mlxtune.data.cases import cases_at
from mlxtune.data.encode.errors import TemplateError
from mlxtune.data.splits import Splits, load_splits
from mlxtune.drafting.draft import Draft
from mlxtune.drafting.survey import Survey
from mlxtune.drafting.task import choose_task
from mlxtune.errors import InputError, format_list
from mlxtune.model.files import ModelFiles
from mlxtune.output.terminal import only_new_warnings
from mlxtune.session.preview import preview
from mlxtune.text import count, size

_LONGEST_ROW = 32_768
_ROWS_HELD_OUT = 200
_FEWEST_PROMPTS_HELD_OUT = 16  # A reward is often just 0 or 1, so it takes more rows than a loss.
_SHORTEST_COMPLETION = 32
_SHORTEST_CALCULATION = 256  # A model needs room to work a number out.
_VALIDATIONS = 5
# Epochs are added to reach so many updates, up to a limit. Five epochs overfit a set of 100 rows,
# so only a set that would otherwise get very few updates has more than two.
_MOST_EPOCHS_FOR_UPDATES = {200: 2, 40: 5}
# The best rate falls as models get wider. The known one is from sweeps on SmolLM2-135M.
_KNOWN_RATE = 2e-4
_KNOWN_WIDTH = 576
_KNOWN_SCALE = 20


def run(arguments: argparse.Namespace, given: Config) -> None:
    """Choose the settings that are not `given`, and write all to the file `--output`."""
    names_model = "model" in given.model_fields_set or given.resume_adapter_file
    if not names_model or not given.names_data:
        raise InputError("init needs a model and your data. Pass --model and --data.")
    path = writable("--output", arguments.output)
    if os.path.lexists(path):
        raise InputError(f"--output: {path} exists already. Name another file.")
    draft = Draft(given)
    with only_new_warnings(), redirect_stdout(sys.stderr):  # Some models print as they load.
        files = ModelFiles.of(draft.config())
        needs_template = choose_task(draft, Survey.of(draft.config()))
        has_template = draft.config().chat_template or files.tokenizer().has_chat_template
        if needs_template and not has_template:
            draft.choose("chat_template", "chatml", "The model has no chat template of its own.")
        data = _read_rows(draft, files)
        _accept_unused_columns(draft, data)
        _choose_completion_length(draft, data)
        _choose_row_length(draft, data, files)
        rows = _choose_held_out(draft, data, files)
        _choose_run_length(draft, rows)
        _choose_validation_interval(draft, rows)
        _choose_rate(draft, files)
        verdict = _make_it_fit(draft, files)
    with replacing(path) as partial:
        partial.write_text(draft.text(), "utf-8")
    start = f"mlxtune lora -c {shlex.quote(str(path))}"
    notices.inform("config-written", f"Wrote {path}. {verdict}\nStart the run: {start}")


def _read_rows(draft: Draft, files: ModelFiles) -> Splits:
    """Read all rows, cut as little as can be. Choose chatml if the template would lose a part."""
    config = draft.config(max_seq_length=min(_LONGEST_ROW, files.context))
    config = config.model_copy(update={"streaming": False, "early_stopping_patience": None})
    try:
        return load_splits(config, files, gives_notes=False)
    except TemplateError:
        if config.chat_template or config.resume_adapter_file or files.has_tower:
            raise
    why = "The model's own template would leave out a part of the rows, such as tool calls."
    draft.choose("chat_template", "chatml", why)
    notices.warn("template-replaced", f"{why} So the config has chat_template: chatml.")
    return _read_rows(draft, files)


def _accept_unused_columns(draft: Draft, data: Splits) -> None:
    summaries = (rows.store.summary for rows in (*data.train.sets, *data.valid.sets))
    names = list(dict.fromkeys(name for each in summaries for name in each.unused_columns))
    if names and not draft.is_given("unused_columns"):
        draft.choose("unused_columns", names, "The model sees none of these.")
        notices.warn(
            "columns-unused", f"The model will not see these columns: {format_list(names, 10)}."
        )


def _choose_completion_length(draft: Draft, data: Splits) -> None:
    """Allow a few times the longest expected answer, unless the model thinks before it answers."""
    config = draft.config()
    encoder = data.encoder
    thinks = config.chat_template_kwargs.get("enable_thinking", encoder.tokenizer.has_thinking)
    if not config.method.has_rewards or thinks:
        return
    cases = cases_at([(rows, index) for rows in data.train.sets for index in range(len(rows))])
    if any(case.expected is None for case in cases):
        return
    longest = max(len(encoder.tokenizer.encode(case.expected)) for case in cases)
    least = _SHORTEST_CALCULATION if "number" in (config.rewards or ()) else _SHORTEST_COMPLETION
    length = max(least, 2 ** math.ceil(math.log2(2 * max(1, longest))))
    why = f"The longest answer has {count(longest, 'token')}. Raise it to let the model reason."
    draft.choose("max_completion_length", length, why)


def _choose_row_length(draft: Draft, data: Splits, files: ModelFiles) -> None:
    """Change `max_seq_length` if the rows need more than the default, or the model allows less."""
    usual = Config().max_seq_length
    most = min(_LONGEST_ROW, files.context)
    longest = max(each.store.summary.longest for each in [*data.train.sets, *data.valid.sets])
    why = f"The longest row has {longest:,} tokens." if longest < most else "Longer rows are cut."
    if data.encoder.objective.completions_per_prompt:
        longest += draft.config().max_completion_length
    if longest > usual or most < usual:
        rounded_up = 512 * math.ceil(longest / 512)
        draft.choose("max_seq_length", min(most, max(usual, rounded_up)), why)


def _choose_held_out(draft: Draft, data: Splits, files: ModelFiles) -> int:
    """Hold rows out if there is no validation set. Return how many are left to train on."""
    config = draft.config()
    rows = sum(map(len, data.train.sets))
    if not data.valid and rows > 1 and config.val_batches:
        share = _share_to_hold_out(rows, config)
        draft.choose("valid_fraction", share, "")  # The reason needs the rows to be split first.
        data = _read_rows(draft, files)
        held_out = sum(map(len, data.held_out))
        draft.choose("valid_fraction", share, f"Hold out {held_out:,} of the {rows:,} rows.")
    validation_rows = len(data.valid.drawn)
    if validation_rows:
        why = "At each validation, answer so many held-out prompts."
        draft.choose("sample_prompts", min(3, validation_rows), why)
    else:
        notices.warn(
            "no-validation-set",
            "No rows are held out, so nothing will show how the model does on new ones.",
        )
    return sum(map(len, data.train.sets))


def _share_to_hold_out(rows: int, config: Config) -> float:
    if rows >= 10:
        share = min(0.1, float(f"{_ROWS_HELD_OUT / rows:.1g}"))
    else:
        share = math.ceil(100 / rows) / 100  # One row.
    if config.method.has_rewards:
        share = max(share, min(0.25, round(_FEWEST_PROMPTS_HELD_OUT / rows, 2)))
    return share


def _choose_run_length(draft: Draft, rows: int) -> None:
    config = draft.config()
    rows_per_update = config.batch_size * config.grad_accumulation_steps
    epochs = max(
        min(most_epochs, math.ceil(updates * rows_per_update / rows))
        for updates, most_epochs in _MOST_EPOCHS_FOR_UPDATES.items()
    )
    iters = _iterations(epochs, rows, config)
    why = f"That is {count(iters, 'iteration')} of {count(config.batch_size, 'row')}."
    if config.streaming:
        draft.choose("iters", iters, why)
    else:
        draft.choose("epochs", epochs, why)


def _choose_validation_interval(draft: Draft, rows: int) -> None:
    config = draft.config()
    iters = _iterations(config.epochs, rows, config) if config.epochs else config.iters
    every = min(Config().steps_per_eval, math.ceil(iters / _VALIDATIONS))
    draft.choose("steps_per_eval", every, "Validate this often, and keep the best adapter.")


def _iterations(epochs: float, rows: int, config: Config) -> int:
    return math.ceil(epochs * rows / config.batch_size) * config.num_iterations


def _choose_rate(draft: Draft, files: ModelFiles) -> None:
    """Choose the learning rate, its schedule, and gradient clipping."""
    config = draft.config()
    width = files.setting("hidden_size") or files.setting("n_embd") or 2048
    rate = _KNOWN_RATE * math.sqrt(_KNOWN_WIDTH / max(width, _KNOWN_WIDTH))
    if config.fine_tune_type == "full":
        rate *= 0.1
    else:
        rate *= _KNOWN_SCALE / (config.lora_parameters.scale or 1)
    rate *= config.method.rate_factor
    why = "A first guess for this model's size. mlxtune sweep tries others."
    draft.choose("learning_rate", float(f"{rate:.1e}"), why)
    if "lr_schedule" not in config.model_fields_set:
        draft.choose("lr_schedule", "cosine", "The rate falls to zero over the run.")
        draft.choose("warmup_ratio", 0.05, "Before that, it rises from zero.")
    draft.choose("max_grad_norm", 1.0, "One odd batch cannot throw the run off.")


def _make_it_fit(draft: Draft, files: ModelFiles) -> str:
    """Quantize the model if it needs that, and return a sentence on whether the run will fit.

    It goes by the estimate, so that no weights have to be downloaded.
    """
    forecast = preview(draft.config(cache_frozen=False), estimate=True)  # Sampling needs it all.
    budget = size(forecast.budget.target)
    if forecast.process_bytes > forecast.budget.target or forecast.planner.memory.streamed:
        if not files.quantization and draft.config().fine_tune_type != "full":
            draft.choose("q_bits", 4, f"The model does not fit in {budget} unless it is quantized.")
        forecast = preview(draft.config(), estimate=True)
    if not forecast.fits:
        return f"It will probably not fit in {budget}. mlxtune plan says what would help."
    return f"The run should fit, in about {size(forecast.process_bytes)} of a budget of {budget}."
