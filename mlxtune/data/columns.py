"""Look at a whole training set, so that its columns are read as they were meant."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from mlxtune.config import Config, Features
from mlxtune.data.encode import forms, marks
from mlxtune.data.encode.errors import RecordError
from mlxtune.data.encode.messages import holds_messages
from mlxtune.data.encode.record import Record
from mlxtune.data.pipeline import plain_opener
from mlxtune.data.read.sources import Part, training_sources
from mlxtune.errors import InputError, format_list, near_miss

_RECORDS_OF_A_STREAM = 1000
_COLUMN_SETTINGS = (
    "text_feature",
    "prompt_feature",
    "completion_feature",
    "chat_feature",
    "label_feature",
)


def records_of(
    parts: Sequence[Part], most: int | None = None
) -> Iterator[tuple[str, Record, Part]]:
    """Yield each record that has fields, with its origin. `most` limits those of each part."""
    for part in parts:
        for line, written in islice(part.records(plain_opener), most):
            if isinstance(written, Mapping):
                try:
                    record = forms.as_record(written, part.features)
                except RecordError as error:
                    raise InputError(f"{part.origin(line)}: {error}") from None
                yield part.origin(line), record, part


def check_named_columns(parts: Sequence[Part], is_stream: bool) -> None:
    """Refuse a setting such as `prompt_feature` that names a column which no row has."""
    missing = {
        (key, getattr(part.features, key))
        for part in parts
        for key in _COLUMN_SETTINGS
        if getattr(part.features, key) != Features.model_fields[key].default
    }
    if not missing:
        return
    columns: list[str] = []  # Those of the first record that has any.
    for _, record, _ in records_of(parts, _RECORDS_OF_A_STREAM if is_stream else None):
        missing = {(key, name) for key, name in missing if name not in record.fields}
        if not missing:
            return
        if not columns:
            columns = list(dict.fromkeys(map(str, record.written)))
    if columns:
        key, name = min(missing)
        spellings = {column.lower(): column for column in columns}
        meant = near_miss(name.lower(), spellings, 0.6)
        if key == "prompt_feature" and "," in name:
            hint = f"For several columns, write a list: [{name}]."
        elif meant:
            hint = f"Did you mean {spellings[meant]}?"
        else:
            hint = f"It has {format_list(columns, 10)}."
        raise InputError(f"{key}: there is no column {name} in {parts[0].name}. {hint}")


def check_no_bad_answers(parts: Sequence[Part], is_stream: bool) -> None:
    """Refuse to imitate answers that a column of verdicts marks as bad.

    A row whose label is false is left out as it is read. A 0 may also be a class, or a score.
    """
    first_bad = None
    for origin, record, part in records_of(parts, _RECORDS_OF_A_STREAM if is_stream else None):
        key = marks.verdict_key(record, part.features)
        if not key or not _has_answer(record, part.features):
            break
        value = record.peek(key)
        if marks.verdict(value) is None:
            return
        if not marks.verdict(value) and not marks.is_truth_value(value):
            first_bad = first_bad or (origin, key, value)
    if first_bad:
        origin, key, value = first_bad
        raise InputError(
            f"{origin}: {key} is {value}, which marks a bad answer, and this run would teach that"
            " answer. Set objective: kto to learn from good and bad answers. If the column means"
            f" something else, set unused_columns: [{key}]."
        )


def with_strings_as_trained(run: Config) -> Config:
    """Turn the chat template off for a run of format 1 that joined its strings without it.

    Only the run's data shows that it did, so nothing changes if the data is not at hand.
    """
    if not run.run_record.prompt_format.strings_by_objective or run.system_prompt:
        return run
    if run.method.rows == "examples":
        return run
    try:
        parts = [part for source in training_sources(run) for part in source.parts["train"]]
        are_strings = [
            _is_strings(record, part.features)
            for _, record, part in records_of(parts, _RECORDS_OF_A_STREAM)
        ]
    except InputError:
        return run
    if not are_strings or not all(are_strings):
        return run
    return run.model_copy(update={"chat_template": "none", "chat_template_kwargs": {}})


def _is_strings(record: Record, features: Features) -> bool:
    """Tell whether a record has its prompt and answers as strings, and nothing of a chat."""
    keys = (features.prompt_feature, features.completion_feature, *forms.SIDES)
    has_messages = any(holds_messages(record.peek(key)) for key in keys)
    return not has_messages and not forms.has_chat_column(record, features)


def _has_answer(record: Record, features: Features) -> bool:
    named = (features.completion_feature, features.chat_feature)
    return any(key in record for key in (*named, "conversations", "output", "response"))
