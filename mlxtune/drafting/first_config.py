"""Choose the settings of a first run, each with its reason."""

import math
import os
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

from mlxtune import errors, notices
from mlxtune.config import Config, load_config
from mlxtune.data.cases import cases_at
from mlxtune.data.encode.errors import TemplateError
from mlxtune.data.read.python_rows import as_sequence
from mlxtune.data.splits import Splits, load_splits
from mlxtune.drafting import classifier_settings, question_settings
from mlxtune.drafting.document_steps import (
    documents_in,
    mention_questions_for_text_files,
    needs_questions,
)
from mlxtune.drafting.draft import Draft
from mlxtune.drafting.run_length import choose_run_length, choose_validation_interval
from mlxtune.drafting.survey import Survey
from mlxtune.drafting.task import choose_task
from mlxtune.errors import InputError, format_list
from mlxtune.model.files import ModelFiles
from mlxtune.output.terminal import only_new_warnings, printing_notices, silence
from mlxtune.plan.forecast import Forecast
from mlxtune.session.preview import preview
from mlxtune.text import count, size

_LONGEST_ROW = 32_768
_ROWS_HELD_OUT = 200
_FEWEST_PROMPTS_HELD_OUT = 16  # A reward is often just 0 or 1, so it takes more rows than a loss.
_SHORTEST_COMPLETION = 32
_SHORTEST_CALCULATION = 256  # A model needs room to work a number out.
# The best rate falls as models get wider. The known one is from sweeps on SmolLM2-135M.
_KNOWN_RATE = 2e-4
_KNOWN_WIDTH = 576
_KNOWN_SCALE = 20


def init(*, quiet: bool = False, **settings: Any) -> Config:
    """Do what `mlxtune init` does, and return the config instead of writing it.

    Args:
        quiet: Print nothing. Notices still go to the `mlxtune` logger.
        settings: `model`, `data`, and any others that are not to be chosen. `data` may also be
            rows: a list, a DataFrame or a set of `datasets`. The config then carries those rows,
            and `train` uses them unless it is given others.

    Raises:
        InputError: A setting or a row is wrong, or the columns can be read in several ways. Or
            `data` is a folder of documents, and the message says how to write questions about them.
    """
    with silence() if quiet else printing_notices():
        rows = None
        if not _names_files(settings.get("data", "")):
            rows = as_sequence(settings.pop("data"), "data")
            if not len(rows):
                raise InputError("data has no rows. Pass some, or the path of a file.")
        given = load_config(settings).with_rows(rows)
        if documents := documents_in(given):
            raise needs_questions(documents, given)
        draft, verdict = draft_config(given)
        notices.inform("config-chosen", f"{draft.choices()}\n{verdict}")
        return draft.as_written()


def _names_files(data: Any) -> bool:
    """Tell a value of the setting `data` from rows."""
    if isinstance(data, list | tuple):
        return bool(data) and all(_names_files(entry) for entry in data)
    if isinstance(data, Mapping):
        return "path" in data and data.keys() <= {"path", "weight"}
    return data is None or isinstance(data, str | os.PathLike)


def draft_config(given: Config) -> tuple[Draft, str]:
    """Choose the settings that are not `given`. Also return a sentence on whether the run fits."""
    names_model = "model" in given.model_fields_set or given.resume_adapter_file
    if not names_model or not (given.names_data or given.given_rows is not None):
        both = "--model and --data" if errors.on_command_line else "model and data"
        raise InputError(f"init needs a model and your data. Pass {both}.")
    mention_questions_for_text_files(given)
    draft = Draft(given)
    with only_new_warnings(), redirect_stdout(sys.stderr):  # Some models print as they load.
        files = ModelFiles.of(draft.config())
        survey = Survey.of(draft.config())
        are_questions = question_settings.is_a_questions_file(draft, survey)
        if are_questions:
            question_settings.choose_for_questions(draft)
        needs_template = choose_task(draft, survey, may_classify=not are_questions)
        has_template = draft.config().chat_template or files.tokenizer().has_chat_template
        if needs_template and not has_template:
            draft.choose("chat_template", "chatml", "The model has no chat template of its own.")
        data = _read_rows(draft, files)
        _list_classes(draft, data)
        _accept_unused_columns(draft, data)
        _choose_completion_length(draft, data)
        _choose_row_length(draft, data, files)
        rows = _choose_held_out(draft, data, files)
        if data.encoder.classes:
            classifier_settings.choose_for_classifier(draft, rows)
        elif are_questions:
            question_settings.choose_length_for_questions(draft, rows)
        else:
            choose_run_length(draft, rows)
        choose_validation_interval(draft, rows)
        _choose_rate(draft, files, question_settings.RATE_FACTOR if are_questions else 1)
        return draft, _make_it_fit(draft, files, _longest_row(data))


def _list_classes(draft: Draft, data: Splits) -> None:
    """Write a classifier's labels in place of `auto`, and say what looks wrong about them."""
    classes = data.encoder.classes
    if classes and not draft.config().classes:
        why = f"A prediction is always one of these {len(classes):,} labels."
        draft.revise("classes", list(classes), why)
    for key, note in data.doubts_about_classes().items():
        notices.warn(key, note)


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
    longest = _longest_row(data)
    why = f"The longest row has {longest:,} tokens." if longest < most else "Longer rows are cut."
    if data.encoder.objective.completions_per_prompt:
        longest += draft.config().max_completion_length
    if longest > usual or most < usual:
        rounded_up = 512 * math.ceil(longest / 512)
        draft.choose("max_seq_length", min(most, max(usual, rounded_up)), why)


def _longest_row(data: Splits) -> int:
    summaries = [each.store.summary for each in [*data.train.sets, *data.valid.sets]]
    return max(max(each.longest, each.longest_for_teacher) for each in summaries)


def _choose_held_out(draft: Draft, data: Splits, files: ModelFiles) -> int:
    """Hold rows out if there is no validation set. Return how many are left to train on."""
    config = draft.config()
    rows = sum(map(len, data.train.sets))
    if not data.valid and rows > 1 and config.val_batches:
        share = _share_to_hold_out(rows, config)
        draft.choose("valid_fraction", share, "")  # The reason needs the rows to be split first.
        data = _read_rows(draft, files)
        held_out = sum(map(len, data.held_out))
        if not draft.is_given("valid_fraction"):
            spread = ", from every class" if config.is_classifier else ""
            why = f"Hold out {held_out:,} of the {rows:,} rows{spread}."
            draft.revise("valid_fraction", share, why)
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


def _choose_rate(draft: Draft, files: ModelFiles, factor: float) -> None:
    """Choose the learning rate, times a `factor` for the data, its schedule, and clipping."""
    config = draft.config()
    width = files.setting("hidden_size") or files.setting("n_embd") or 2048
    rate = _KNOWN_RATE * math.sqrt(_KNOWN_WIDTH / max(width, _KNOWN_WIDTH))
    if config.fine_tune_type == "full":
        rate *= 0.1
    else:
        rate *= _KNOWN_SCALE / (config.lora_parameters.scale or 1)
    rate *= factor * config.method.rate_factor
    if config.classes:
        rate *= classifier_settings.RATE_FACTOR
    why = "A first guess for this model's size. mlxtune sweep tries others."
    draft.choose("learning_rate", float(f"{rate:.1e}"), why)
    if "lr_schedule" not in config.model_fields_set:
        draft.choose("lr_schedule", "cosine", "The rate falls to zero over the run.")
        draft.choose("warmup_ratio", 0.05, "Before that, it rises from zero.")
    draft.choose("max_grad_norm", 1.0, "One odd batch cannot throw the run off.")


def _make_it_fit(draft: Draft, files: ModelFiles, longest_row: int) -> str:
    """Quantize the model if it needs that, and return a sentence on whether the run will fit.

    It goes by the estimate, so that no weights have to be downloaded.
    """

    def estimate(**defaults: Any) -> Forecast:
        config = draft.config(**defaults)
        if not config.names_data:  # Then every row is taken to be as long as a row may be.
            room = config.max_completion_length if config.method.rows == "prompts" else 0
            length = min(config.max_seq_length, longest_row + room)
            config = config.model_copy(update={"max_seq_length": length})
        return preview(config, estimate=True)

    forecast = estimate(cache_frozen=False)  # Sampling needs it all.
    budget = size(forecast.budget.target)
    if forecast.process_bytes > forecast.budget.target or forecast.planner.memory.streamed:
        if not files.quantization and draft.config().fine_tune_type != "full":
            draft.choose("q_bits", 4, f"The model does not fit in {budget} unless it is quantized.")
        forecast = estimate()
    if not forecast.fits:
        return f"It will probably not fit in {budget}. mlxtune plan says what would help."
    return f"The run should fit, in about {size(forecast.process_bytes)} of a budget of {budget}."
