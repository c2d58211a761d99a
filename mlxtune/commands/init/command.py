"""Choose the settings of a first run, and write them with their reasons."""

import argparse
import logging
import math
import os
import shlex
import sys
from contextlib import redirect_stdout

from mlxtune.atomic import replacing, writable
from mlxtune.commands.init.draft import Draft
from mlxtune.commands.init.survey import Survey
from mlxtune.commands.init.task import choose_task
from mlxtune.config import Config
from mlxtune.data.cases import cases_at
from mlxtune.data.encode.errors import TemplateError
from mlxtune.data.splits import Splits, load_splits
from mlxtune.errors import InputError, format_list
from mlxtune.model.files import ModelFiles
from mlxtune.output.terminal import only_new_warnings
from mlxtune.session.preview import preview
from mlxtune.text import count, size

log = logging.getLogger(__name__)

_LONGEST_ROW = 32_768
_ROWS_HELD_OUT = 200
_FEWEST_PROMPTS_HELD_OUT = 16  # A reward is often just 0 or 1, so it takes more rows than a loss.
_SHORTEST_COMPLETION, _ROOM_TO_WORK = 32, 256
_VALIDATIONS = 5
# Epochs are added to reach so many updates, up to a limit. Five epochs overfit a set of 100 rows,
# so only a set that would otherwise get very few updates has more than two.
_MOST_EPOCHS_FOR_UPDATES = {200: 2, 40: 5}
# The best rate falls as models get wider. This one is from sweeps on SmolLM2-135M.
_RATE, _AT_WIDTH, _AT_SCALE = 2e-4, 576, 20


def run(arguments: argparse.Namespace, given: Config) -> None:
    """What is `given` goes into the config as it is."""
    names_model = "model" in given.model_fields_set or given.resume_adapter_file
    if not names_model or not given.names_data:
        raise InputError("init needs a model and your data. Pass --model and --data.")
    if os.path.lexists(path := writable("--output", arguments.output)):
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
        _choose_length(draft, rows)
        _choose_rate(draft, files)
        verdict = _make_it_fit(draft, files)
    with replacing(path) as partial:
        partial.write_text(draft.text(), "utf-8")
    log.info(
        "Wrote %s. %s\nStart the run: mlxtune lora -c %s", path, verdict, shlex.quote(str(path))
    )


def _read_rows(draft: Draft, files: ModelFiles) -> Splits:
    """All rows, as uncut as can be. If the model's template would lose a part, chatml is chosen."""
    config = draft.config(max_seq_length=min(_LONGEST_ROW, files.context))
    config = config.model_copy(update={"streaming": False, "early_stopping_patience": None})
    try:
        return load_splits(config, files, gives_notes=False)
    except TemplateError:
        if config.chat_template or config.resume_adapter_file or files.has_tower:
            raise
    why = "The model's own template would leave out a part of the rows, such as tool calls."
    draft.choose("chat_template", "chatml", why)
    log.warning("%s So the config has chat_template: chatml.", why)
    return _read_rows(draft, files)


def _accept_unused_columns(draft: Draft, data: Splits) -> None:
    summaries = (rows.store.summary for rows in (*data.train.sets, *data.valid.sets))
    names = list(dict.fromkeys(name for each in summaries for name in each.unused_columns))
    if names and not draft.is_given("unused_columns"):
        draft.choose("unused_columns", names, "The model sees none of these.")
        log.warning("The model will not see these columns: %s.", format_list(names, 10))


def _choose_completion_length(draft: Draft, data: Splits) -> None:
    """A few times the longest expected answer, unless the model thinks before it answers."""
    config, encoder = draft.config(), data.encoder
    thinks = config.chat_template_kwargs.get("enable_thinking", encoder.tokenizer.has_thinking)
    if not config.method.has_rewards or thinks:
        return
    cases = cases_at([(rows, index) for rows in data.train.sets for index in range(len(rows))])
    if any(case.expected is None for case in cases):
        return
    longest = max(len(encoder.tokenizer.encode(case.expected)) for case in cases)
    least = _ROOM_TO_WORK if "number" in (config.rewards or ()) else _SHORTEST_COMPLETION
    length = max(least, 2 ** math.ceil(math.log2(2 * max(1, longest))))
    why = f"The longest answer has {count(longest, 'token')}. Raise it to let the model reason."
    draft.choose("max_completion_length", length, why)


def _choose_row_length(draft: Draft, data: Splits, files: ModelFiles) -> None:
    usual, most = Config().max_seq_length, min(_LONGEST_ROW, files.context)
    longest = max(each.store.summary.longest for each in [*data.train.sets, *data.valid.sets])
    why = f"The longest row has {longest:,} tokens." if longest < most else "Longer rows are cut."
    if data.encoder.objective.completions_per_prompt:
        longest += draft.config().max_completion_length
    if longest > usual or most < usual:
        draft.choose("max_seq_length", min(most, max(usual, 512 * math.ceil(longest / 512))), why)


def _choose_held_out(draft: Draft, data: Splits, files: ModelFiles) -> int:
    """Returns how many rows are left to train on."""
    config, rows = draft.config(), sum(map(len, data.train.sets))
    if not data.valid and rows > 1 and config.val_batches:
        share = min(0.1, float(f"{_ROWS_HELD_OUT / rows:.1g}"))
        share = share if rows >= 10 else math.ceil(100 / rows) / 100
        if config.method.has_rewards:
            share = max(share, min(0.25, round(_FEWEST_PROMPTS_HELD_OUT / rows, 2)))
        draft.choose("valid_fraction", share, "")
        data = _read_rows(draft, files)
        held = sum(map(len, data.held_out))
        draft.choose("valid_fraction", share, f"Hold out {held:,} of the {rows:,} rows.")
    if held := len(data.valid.drawn):
        shown = min(3, held)
        draft.choose(
            "sample_prompts", shown, "At each validation, answer so many held-out prompts."
        )
    else:
        log.warning("No rows are held out, so nothing will show how the model does on new ones.")
    return sum(map(len, data.train.sets))


def _choose_length(draft: Draft, rows: int) -> None:
    config = draft.config()
    at_once = config.batch_size * config.grad_accumulation_steps
    limits = _MOST_EPOCHS_FOR_UPDATES.items()
    epochs = max(min(most, math.ceil(updates * at_once / rows)) for updates, most in limits)
    iters = math.ceil(epochs * rows / config.batch_size) * config.num_iterations
    why = f"That is {count(iters, 'iteration')} of {count(config.batch_size, 'row')}."
    draft.choose(*(("iters", iters) if config.streaming else ("epochs", epochs)), why)
    config = draft.config()
    iters = config.iters
    if config.epochs:
        iters = math.ceil(config.epochs * rows / config.batch_size) * config.num_iterations
    every = min(Config().steps_per_eval, math.ceil(iters / _VALIDATIONS))
    draft.choose("steps_per_eval", every, "Validate this often, and keep the best adapter.")


def _choose_rate(draft: Draft, files: ModelFiles) -> None:
    config, width = draft.config(), files.setting("hidden_size") or files.setting("n_embd") or 2048
    rate = _RATE * math.sqrt(_AT_WIDTH / max(width, _AT_WIDTH))
    rate *= (
        0.1 if config.fine_tune_type == "full" else _AT_SCALE / (config.lora_parameters.scale or 1)
    )
    rate *= config.method.rate_factor
    why = "A first guess for this model's size. mlxtune sweep tries others."
    draft.choose("learning_rate", float(f"{rate:.1e}"), why)
    if "lr_schedule" not in config.model_fields_set:
        draft.choose("lr_schedule", "cosine", "The rate falls to zero over the run.")
        draft.choose("warmup_ratio", 0.05, "Before that, it rises from zero.")
    draft.choose("max_grad_norm", 1.0, "One odd batch cannot throw the run off.")


def _make_it_fit(draft: Draft, files: ModelFiles) -> str:
    """By the estimate, so that no weights have to be downloaded. Returns the verdict."""
    forecast = preview(draft.config(cache_frozen=False), estimate=True)  # Sampling needs it all.
    budget = size(forecast.budget.target)
    is_easy = (
        forecast.process_bytes <= forecast.budget.target and not forecast.planner.memory.streamed
    )
    if not is_easy and not files.quantization and draft.config().fine_tune_type != "full":
        draft.choose("q_bits", 4, f"The model does not fit in {budget} unless it is quantized.")
    if not is_easy:
        forecast = preview(draft.config(), estimate=True)
    if not forecast.fits:
        return f"It will probably not fit in {budget}. mlxtune plan says what would help."
    return f"The run should fit, in about {size(forecast.process_bytes)} of a budget of {budget}."
