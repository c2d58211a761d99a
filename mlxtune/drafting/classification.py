"""Recognize a table of texts and their labels by what its columns hold."""

from mlxtune import notices
from mlxtune.config import Config
from mlxtune.data.encode.forms import TEACHER_CONTEXT
from mlxtune.data.encode.marks import MARKS, VERDICTS
from mlxtune.data.encode.record import ANSWER_NAMES, LABEL_NAMES, PROMPT_NAMES
from mlxtune.drafting.choices import MOST_CHOICES, Choice, ambiguous, each_as
from mlxtune.drafting.draft import Draft
from mlxtune.drafting.survey import NAMES_OF_VERDICTS, ColumnSurvey, Survey
from mlxtune.errors import format_list

# Fields that mean something of their own in any row.
_RESERVED = (*MARKS, "system", "tools", "chat_template_kwargs", "image", "images", TEACHER_CONTEXT)


def choose_classification(draft: Draft, survey: Survey) -> bool:
    """Choose the columns of texts and of labels, if the set has such. Tell whether it has."""
    config = draft.config()
    if not _may_classify(draft, survey):
        return False
    candidates = _label_columns(config, survey)
    if not candidates or _has_verdicts_on_answers(config, survey, candidates):
        return False
    if len(candidates) > 1:
        choices = each_as("completion_feature", [column.name for column in candidates])
        if not draft.is_given("prompt_feature") and not config.is_classifier:
            choices += each_as("text_feature", survey.named(("text",)))
        raise ambiguous(survey, "which column holds the labels", choices)
    [labels] = candidates
    if not draft.is_given("prompt_feature") and "prompt" not in survey:
        texts = _text_columns(config, survey, labels)
        if not texts:
            return False
        if len(texts) > 1:
            draft.choose("prompt_feature", texts, "The model is given these columns,")
        else:
            draft.choose("prompt_feature", texts[0], "The model is given this column,")
    if labels.key != config.completion_feature.lower():
        draft.choose("completion_feature", labels.name, "and learns to answer with this one.")
    draft.choose("classes", "auto", "")  # They are listed once the rows have been read.
    _leave_the_rest_out(draft, survey, labels)
    return True


def _may_classify(draft: Draft, survey: Survey) -> bool:
    """Tell whether the settings and the form of the rows leave room for a column of labels."""
    config = draft.config()
    if draft.is_given("classes") and not config.is_classifier:
        return False
    if config.method.rows != "examples" or draft.is_given("text_feature") or config.hf_dataset:
        return False
    if draft.is_given("prompt_feature"):
        return survey.has_prompt(config)
    other_forms = (config.chat_feature, "conversations", "input_ids", "tokens")
    return not survey.is_alpaca and not any(name in survey for name in other_forms)


def _label_columns(config: Config, survey: Survey) -> list[ColumnSurvey]:
    """Return the columns that may hold the labels. A name such as `label` wins over other names.

    There are none if the table has a column of answers that are not labels.
    """
    columns = _free_columns(config, survey)
    is_named = "completion_feature" in config.model_fields_set or "completion" in survey
    if is_named:
        answers = [each for each in columns if each.key == config.completion_feature.lower()]
    else:
        answers = [each for each in columns if each.key in ANSWER_NAMES and len(each.values) > 1]
    if not config.is_classifier and not all(each.has_classes for each in answers):
        return []
    if is_named:
        return answers
    others = [each for each in columns if each.key not in PROMPT_NAMES and not each.is_bookkeeping]
    found = answers or [each for each in others if each.has_classes]
    in_words = [_in_words(each, others) for each in found]
    return list({each.key: each for each in in_words}.values())


def _in_words(labels: ColumnSurvey, others: list[ColumnSurvey]) -> ColumnSurvey:
    """Return the column that names these labels, if they are numbers and there is one."""
    if not labels.has_numbers:
        return labels
    names = (each for each in others if each.repeats(labels) and not each.has_numbers)
    return next(names, labels)


def _has_verdicts_on_answers(config: Config, survey: Survey, answers: list[ColumnSurvey]) -> bool:
    """Tell whether a column such as `feedback` may say which of these short answers are good."""
    replies = [each for each in answers if each.key in ANSWER_NAMES and each.key not in LABEL_NAMES]
    if config.is_classifier or not replies:
        return False
    usual = (config.label_feature.lower(), *VERDICTS, *NAMES_OF_VERDICTS)
    return any(each.key in usual and each.is_verdict for each in _free_columns(config, survey))


def _text_columns(config: Config, survey: Survey, labels: ColumnSurvey) -> list[str]:
    """Name the columns to predict the labels from. None of them gives the label away."""
    others = [
        each
        for each in _free_columns(config, survey)
        if each is not labels and not each.is_bookkeeping and not each.repeats(labels)
    ]
    texts = [each for each in others if each.has_texts]
    if len(texts) > 1:  # A prompt that is made of several needs them all in every row.
        texts = [each for each in texts if each.cells == survey.rows]
    names = [each.name for each in texts or others]
    if not texts and len(others) > 1:
        choices: list[Choice] = [{"prompt_feature": names}, *each_as("prompt_feature", names)]
        raise ambiguous(survey, f"what to predict {labels.name} from", choices[:MOST_CHOICES])
    return names


def _free_columns(config: Config, survey: Survey) -> list[ColumnSurvey]:
    """Return the columns that have no other use yet."""
    reserved = set(_RESERVED) - {config.completion_feature.lower()}
    taken = {name.lower() for name in (*reserved, *config.unused_columns, *config.prompt_columns)}
    return [column for column in survey.columns.values() if column.key not in taken]


def _leave_the_rest_out(draft: Draft, survey: Survey, labels: ColumnSurvey) -> None:
    """Accept the other columns as unused, and say what the model will see."""
    config = draft.config()
    read = format_list(config.prompt_columns, 10)
    note = f"The model will be a classifier: it reads {read}, and predicts {labels.name}."
    unused = [each.name for each in _free_columns(config, survey) if each is not labels]
    if unused:
        why = "The model sees none of these."
        draft.revise("unused_columns", [*config.unused_columns, *unused], why)
        note += f" It will not see {format_list(unused, 10)}."
    if not draft.is_given("prompt_feature") or not draft.is_given("completion_feature"):
        note += " To choose other columns, name them in prompt_feature and completion_feature."
    notices.warn("classifier-chosen", note)
