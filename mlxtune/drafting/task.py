"""Work out from a set's columns what is to be learned, or name the choices."""

from mlxtune.config import Config
from mlxtune.data.encode.forms import SIDES
from mlxtune.data.encode.marks import MARKS, VERDICTS
from mlxtune.data.encode.record import ANSWER_NAMES, PROMPT_NAMES
from mlxtune.drafting.choices import MOST_CHOICES, Choice, ambiguous, each_as
from mlxtune.drafting.classification import choose_classification
from mlxtune.drafting.draft import Draft
from mlxtune.drafting.survey import NAMES_OF_VERDICTS, ColumnSurvey, Survey
from mlxtune.errors import InputError, format_list


def choose_task(draft: Draft, survey: Survey, may_classify: bool = True) -> bool:
    """Choose the objective and the columns to read. Return whether the rows need a template."""
    config = draft.config()
    if all(side in survey for side in SIDES) and not _has_own_answers(config, survey):
        draft.choose("objective", "dpo", "The rows are preference pairs.")
    if may_classify and choose_classification(draft, survey):
        return True
    config = draft.config()
    if config.method.rows in ("pairs", "prompts"):
        _choose_prompt(draft, survey)
    elif not _has_answers(config, survey):
        _choose_prompt_and_answer(draft, survey)
    if _has_answers(draft.config(), survey) and not config.is_classifier:
        _choose_verdicts(draft, survey)
    config = draft.config()
    if config.method.has_rewards and not config.rewards and not config.environment:
        raise InputError(
            "--objective grpo needs rewards. Pass --rewards exact if the model should write just"
            " the expected answer, --rewards number if it should end with the right number, or"
            " --rewards FILE.py:FUNCTION for your own."
        )
    if config.method.rows == "examples":
        return _has_answers(config, survey)
    has_messages = any(column.has_messages for column in survey.columns.values())
    return has_messages or "instruction" in survey or "system" in survey


def _has_own_answers(config: Config, survey: Survey) -> bool:
    """Tell whether the user has named a column that is to be imitated."""
    return "completion_feature" in config.model_fields_set and config.completion_feature in survey


def _has_answers(config: Config, survey: Survey) -> bool:
    """Tell whether the rows are in a form that has a prompt and its answer."""
    if config.text_feature != "text":
        return False
    has_strings = survey.has_prompt(config) and config.completion_feature in survey
    has_chats = config.chat_feature in survey or "conversations" in survey
    return has_strings or has_chats or survey.is_alpaca


def _choose_prompt(draft: Draft, survey: Survey) -> None:
    """Choose the column of prompts, for rows that need no column of answers."""
    config = draft.config()
    known = (config.features.prompt_feature, config.chat_feature, "conversations", "instruction")
    if draft.is_given("prompt_feature") or any(name in survey for name in known):
        return
    prompts = survey.named(PROMPT_NAMES)
    if len(prompts) > 1:
        raise ambiguous(
            survey, "which column holds the prompts", each_as("prompt_feature", prompts)
        )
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
        if not survey.has_prompt(config):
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
    taken = (*prompts, *config.prompt_columns, *config.unused_columns, *MARKS)
    unused = {name.lower() for name in taken}
    others = [column for key, column in survey.columns.items() if key not in unused]
    answers = answers or [column.name for column in others if column.has_few_values]
    if not answers and "text" in survey and not draft.is_given("prompt_feature"):
        return
    answers = answers or [column.name for column in others]
    prompts = prompts or [column.name for column in others]
    several = list(config.features.prompt_columns)
    choices: list[Choice] = [
        {"prompt_feature": several or prompt, "completion_feature": answer}
        for prompt in prompts
        for answer in answers
        if answer != prompt
    ]
    if choices:
        choices = choices[:MOST_CHOICES] + each_as("text_feature", survey.named(("text",)))
        raise ambiguous(survey, "what the model should learn", choices)


def _choose_verdicts(draft: Draft, survey: Survey) -> None:
    """Choose KTO and its column of labels, if the answers are marked as good and bad."""
    config = draft.config()
    taken = (*config.prompt_columns, config.completion_feature, *config.unused_columns, *MARKS)
    columns = [
        column
        for key, column in survey.columns.items()
        if column.is_verdict and column.has_good_and_bad and key not in map(str.lower, taken)
    ]
    if not columns or (draft.is_given("objective") and config.method.rows != "labelled"):
        return
    usual = (config.label_feature.lower(), *VERDICTS, *NAMES_OF_VERDICTS)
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
    choices: list[Choice] = [{"objective": "kto", "label_feature": name} for name in names]
    choices.append({"unused_columns": names})
    return ambiguous(survey, f"whether {format_list(names)} marks good and bad answers", choices)
