"""Work out from a set's columns what is to be learned, or name the choices."""

import shlex

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.data.encode.forms import SIDES
from mlxtune.data.encode.marks import MARKS, VERDICTS
from mlxtune.data.encode.record import ANSWER_NAMES, LABEL_NAMES, PROMPT_NAMES
from mlxtune.drafting.draft import Draft
from mlxtune.drafting.label_columns import (
    RESERVED,
    label_columns,
    other_columns,
    prompt_flag,
    text_columns,
)
from mlxtune.drafting.survey import ColumnSurvey, Survey
from mlxtune.errors import InputError, format_list

_NAMES_OF_VERDICTS = ("feedback", "rating", "vote", "thumbs", "verdict", "quality")
_NAMES_OF_REPLIES = set(ANSWER_NAMES) - set(LABEL_NAMES)
_MOST_CHOICES = 6


def choose_task(draft: Draft, survey: Survey) -> bool:
    """Choose the objective and the columns to read. Return whether the rows need a template."""
    config = draft.config()
    if all(side in survey for side in SIDES) and not _has_own_answers(config, survey):
        draft.choose("objective", "dpo", "The rows are preference pairs.")
    if _choose_classification(draft, survey):
        return True
    config = draft.config()
    if config.method.rows in ("pairs", "prompts"):
        _choose_prompt(draft, survey)
    elif not _has_answers(config, survey):
        _choose_prompt_and_answer(draft, survey)
    if _has_answers(draft.config(), survey):
        _choose_verdicts(draft, survey)
    config = draft.config()
    if config.method.has_rewards and not config.rewards:
        raise InputError(
            "--objective grpo needs rewards. Pass --rewards exact if the model should write just"
            " the expected answer, --rewards number if it should end with the right number, or"
            " --rewards FILE.py:FUNCTION for your own."
        )
    if config.method.rows == "examples":
        return _has_answers(config, survey)
    has_messages = any(column.has_messages for column in survey.columns.values())
    return has_messages or "instruction" in survey or "system" in survey


def _choose_classification(draft: Draft, survey: Survey) -> bool:
    """Choose the columns of texts and of labels, if the set has such. Tell whether it has."""
    config = draft.config()
    if not _may_classify(draft, survey):
        return False
    candidates = label_columns(config, survey)
    if not candidates or _has_verdicts_on_answers(config, survey, candidates):
        return False
    if len(candidates) > 1:
        choices = _flags("completion", [column.name for column in candidates])
        raise _ambiguous(survey, "which column holds the labels", choices + _as_text(draft, survey))
    [labels] = candidates
    if not draft.is_given("prompt_feature"):
        names = _columns_to_classify(config, survey, labels)
        if not names:
            return False
        if len(names) > 1:
            draft.choose("prompt_feature", names, "The model is given these columns,")
        elif names != ["prompt"]:
            draft.choose("prompt_feature", names[0], "The model is given this column,")
    if labels.key != config.completion_feature.lower():
        draft.choose("completion_feature", labels.name, "and learns to answer with this one.")
    draft.choose("classes", "auto", "")  # They are listed once the rows have been read.
    _announce_classifier(draft, survey, labels)
    return True


def _may_classify(draft: Draft, survey: Survey) -> bool:
    """Tell whether the settings and the form of the rows leave room for a column of labels."""
    config = draft.config()
    if draft.is_given("classes") and not config.is_classifier:
        return False
    if config.method.rows != "examples" or draft.is_given("text_feature") or config.hf_dataset:
        return False
    if draft.is_given("prompt_feature"):
        return _has_prompt(config, survey)
    is_alpaca = "instruction" in survey and ("output" in survey or "response" in survey)
    other_forms = (config.chat_feature, "conversations", "input_ids", "tokens")
    return not is_alpaca and not any(name in survey for name in other_forms)


def _has_verdicts_on_answers(config: Config, survey: Survey, answers: list[ColumnSurvey]) -> bool:
    """Tell whether a column such as `feedback` may say which of the rows' answers are good."""
    if config.is_classifier:
        return False
    usual = (config.label_feature.lower(), *VERDICTS, *_NAMES_OF_VERDICTS)
    unused = {name.lower() for name in config.unused_columns}
    verdicts = [
        survey[name]
        for name in survey.named(usual)
        if survey[name].is_verdict and name.lower() not in unused
    ]
    return any(
        verdict is not answer and answer.key in _NAMES_OF_REPLIES
        for verdict in verdicts
        for answer in answers
    )


def _columns_to_classify(config: Config, survey: Survey, labels: ColumnSurvey) -> list[str]:
    """Name the columns of a classifier's prompt. Offer the choices if there is more than one."""
    texts = text_columns(config, survey, labels)
    others = [column.name for column in other_columns(config, survey, labels)]
    if others and not texts:
        choices = [prompt_flag(others), *(prompt_flag([name]) for name in others)]
        raise _ambiguous(survey, f"what to predict {labels.name} from", choices[:_MOST_CHOICES])
    return [column.name for column in texts]


def _announce_classifier(draft: Draft, survey: Survey, labels: ColumnSurvey) -> None:
    """Say which columns a classifier reads, and accept the others as unused."""
    features = draft.config().features
    prompts = features.prompt_columns or (features.prompt_feature,)
    known = {name.lower() for name in (*prompts, labels.name, *RESERVED)}
    unused = [column.name for key, column in survey.columns.items() if key not in known]
    read = format_list(prompts, 10)
    note = f"The model will be a classifier: it reads {read}, and predicts {labels.name}."
    if unused and not draft.is_given("unused_columns"):
        draft.choose("unused_columns", unused, "The model sees none of these.")
        note += (
            f" It will not see {format_list(unused, 10)}. To show it a column, list that in"
            " prompt_feature."
        )
    notices.warn("classifier-chosen", note)


def _as_text(draft: Draft, survey: Survey) -> list[str]:
    """Return the flag that trains on a column `text` as it is, if that is a choice."""
    if draft.is_given("prompt_feature") or draft.config().is_classifier:
        return []
    return _flags("text", survey.named(("text",)))


def _has_prompt(config: Config, survey: Survey) -> bool:
    features = config.features
    return any(name in survey for name in features.prompt_columns or [features.prompt_feature])


def _has_own_answers(config: Config, survey: Survey) -> bool:
    """Tell whether the user has named a column that is to be imitated."""
    return "completion_feature" in config.model_fields_set and config.completion_feature in survey


def _has_answers(config: Config, survey: Survey) -> bool:
    """Tell whether the rows are in a form that has a prompt and its answer."""
    if config.text_feature != "text":
        return False
    has_strings = _has_prompt(config, survey) and config.completion_feature in survey
    is_alpaca = "instruction" in survey and ("output" in survey or "response" in survey)
    return has_strings or is_alpaca or config.chat_feature in survey or "conversations" in survey


def _choose_prompt(draft: Draft, survey: Survey) -> None:
    """Choose the column of prompts, for rows that need no column of answers."""
    config = draft.config()
    known = (config.features.prompt_feature, config.chat_feature, "conversations", "instruction")
    if draft.is_given("prompt_feature") or any(name in survey for name in known):
        return
    prompts = survey.named(PROMPT_NAMES)
    if len(prompts) > 1:
        raise _ambiguous(survey, "which column holds the prompts", _flags("prompt", prompts))
    if prompts:
        draft.choose("prompt_feature", prompts[0], "This column holds the prompts.")


def _choose_prompt_and_answer(draft: Draft, survey: Survey) -> None:
    """Choose a table's columns of prompts and answers, unless it has only a text to learn."""
    config = draft.config()
    if draft.is_given("text_feature") or "input_ids" in survey or "tokens" in survey:
        return
    prompts = survey.named(PROMPT_NAMES)
    answers = survey.named(ANSWER_NAMES)
    if draft.is_given("prompt_feature") or "prompt" in survey:
        prompts = [config.features.prompt_feature]
        if not _has_prompt(config, survey):
            return  # Reading the rows will say which column is missing.
    if draft.is_given("completion_feature") or "completion" in survey:
        answers = [config.completion_feature]
    if not all(name in survey for name in answers):
        return  # Reading the rows will say which column is missing.
    prompts = [name for name in prompts if name.lower() not in map(str.lower, answers)]
    texts = [name for name in answers if not survey[name].is_verdict]
    if len(answers) == 2 and len(texts) == 1:
        answers = texts  # The other one says whether this is good.
    if len(prompts) != 1 or len(answers) != 1:
        _ask_what_to_learn(draft, survey, prompts, answers)
        return
    if prompts[0].lower() != config.features.prompt_feature.lower():
        draft.choose("prompt_feature", prompts[0], "The model is given this column,")
    if answers[0].lower() != config.completion_feature.lower():
        draft.choose("completion_feature", answers[0], "and learns to answer with this one.")


def _ask_what_to_learn(
    draft: Draft, survey: Survey, prompts: list[str], answers: list[str]
) -> None:
    """Raise an error that offers the possible pairs of columns, unless there are none."""
    config = draft.config()
    taken = (*prompts, *config.features.prompt_columns, *config.unused_columns, *MARKS)
    unused = {name.lower() for name in taken}
    others = [column for key, column in survey.columns.items() if key not in unused]
    answers = answers or [column.name for column in others if column.has_classes]
    if not answers and "text" in survey and not draft.is_given("prompt_feature"):
        return
    answers = answers or [column.name for column in others]
    prompts = prompts or [column.name for column in others]
    choices = [
        f"{prompt_flag(config.features.prompt_columns or [prompt])}"
        f" --completion-feature {shlex.quote(answer)}"
        for prompt in prompts
        for answer in answers
        if answer != prompt
    ]
    if choices:
        choices = choices[:_MOST_CHOICES] + _flags("text", survey.named(("text",)))
        raise _ambiguous(survey, "what the model should learn", choices)


def _choose_verdicts(draft: Draft, survey: Survey) -> None:
    """Choose KTO and its column of labels, if the answers are marked as good and bad."""
    config = draft.config()
    prompts = config.features.prompt_columns or (config.features.prompt_feature,)
    taken = (*prompts, config.completion_feature, *config.unused_columns, *MARKS)
    columns = [
        column
        for key, column in survey.columns.items()
        if column.is_verdict and column.has_good_and_bad and key not in map(str.lower, taken)
    ]
    if (
        config.is_classifier
        or not columns
        or (draft.is_given("objective") and config.method.rows != "labelled")
    ):
        return
    usual = (config.label_feature.lower(), *VERDICTS, *_NAMES_OF_VERDICTS)
    labels = [column for column in columns if column.name.lower() in usual] or columns
    label = labels[0]
    is_clear = label.name.lower() in usual and not _may_repeat_the_answer(label, config, survey)
    if len(labels) > 1 or not (is_clear or draft.is_given("objective")):
        raise _ambiguous_labels(survey, [column.name for column in labels])
    draft.choose("objective", "kto", "The answers are labelled as good or bad.")
    if label.name.lower() not in VERDICTS:
        draft.choose("label_feature", label.name, "This column says which are good.")


def _may_repeat_the_answer(label: ColumnSurvey, config: Config, survey: Survey) -> bool:
    """Tell whether a column of 0 and 1 may only number the two classes that the answers name."""
    if config.completion_feature not in survey:
        return False
    answers = survey[config.completion_feature]
    is_number = all(value.replace(".", "").isdigit() for value in label.values)
    return is_number and len(answers.values) == 2 and answers.rows > 2


def _ambiguous_labels(survey: Survey, names: list[str]) -> InputError:
    choices = [f"--objective kto --label-feature {shlex.quote(name)}" for name in names]
    choices.append(f"--unused-columns {shlex.quote(','.join(names))}")
    return _ambiguous(survey, f"whether {format_list(names)} marks good and bad answers", choices)


def _flags(kind: str, columns: list[str]) -> list[str]:
    return [f"--{kind}-feature {shlex.quote(name)}" for name in columns]


def _ambiguous(survey: Survey, what: str, choices: list[str]) -> InputError:
    columns = format_list([column.name for column in survey.columns.values()], 10)
    listed = "".join(f"\n  {choice}" for choice in choices)
    return InputError(
        f"{survey.name} has the columns {columns}, and they do not show {what}. Nothing was"
        f" written. Run the command again with one of these:{listed}"
    )
