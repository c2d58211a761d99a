"""Work out from a set's columns what is to be learned, or name the choices."""

import shlex

from mlxtune.commands.init.draft import Draft
from mlxtune.commands.init.survey import Survey
from mlxtune.config import Config
from mlxtune.data.encode.forms import SIDES
from mlxtune.data.encode.marks import MARKS, VERDICTS
from mlxtune.data.encode.record import ANSWER_NAMES, PROMPT_NAMES
from mlxtune.errors import InputError, format_list

_NAMES_OF_VERDICTS = ("feedback", "rating", "vote", "thumbs", "verdict", "quality")
_MOST_CHOICES = 6


def choose_task(draft: Draft, survey: Survey) -> bool:
    """Choose the objective and the columns to read. Returns whether the rows need a template."""
    config = draft.config()
    if all(side in survey for side in SIDES) and not _has_own_answers(config, survey):
        draft.choose("objective", "dpo", "The rows are preference pairs.")
    config = draft.config()
    if config.method.rows in ("pairs", "prompts"):
        _choose_prompt(draft, survey)
    elif not _has_answers(config, survey):
        _choose_prompt_and_answer(draft, survey)
    if _has_answers(config := draft.config(), survey):
        _choose_verdicts(draft, survey)
    if (config := draft.config()).method.has_rewards and not config.rewards:
        raise InputError(
            "--objective grpo needs rewards. Pass --rewards exact if the model should write just"
            " the expected answer, --rewards number if it should end with the right number, or"
            " --rewards FILE.py:FUNCTION for your own."
        )
    has_chats = any(column.has_messages for column in survey.columns.values())
    has_chats = has_chats or "instruction" in survey or "system" in survey
    return _has_answers(config, survey) if config.method.rows == "examples" else has_chats


def _has_own_answers(config: Config, survey: Survey) -> bool:
    """Whether the user has named a column that is to be imitated."""
    return "completion_feature" in config.model_fields_set and config.completion_feature in survey


def _has_answers(config: Config, survey: Survey) -> bool:
    """Whether the rows are in a form that has a prompt and its answer."""
    if config.text_feature != "text":
        return False
    has_strings = config.prompt_feature in survey and config.completion_feature in survey
    is_alpaca = "instruction" in survey and ("output" in survey or "response" in survey)
    return has_strings or is_alpaca or config.chat_feature in survey or "conversations" in survey


def _choose_prompt(draft: Draft, survey: Survey) -> None:
    config = draft.config()
    known = (config.prompt_feature, config.chat_feature, "conversations", "instruction")
    if draft.is_given("prompt_feature") or any(name in survey for name in known):
        return
    if len(prompts := survey.named(PROMPT_NAMES)) > 1:
        raise _ambiguous(survey, "which column holds the prompts", _flags("prompt", prompts))
    if prompts:
        draft.choose("prompt_feature", prompts[0], "This column holds the prompts.")


def _choose_prompt_and_answer(draft: Draft, survey: Survey) -> None:
    """For a table. If it has only a text to learn, nothing is chosen."""
    config = draft.config()
    if draft.is_given("text_feature") or "input_ids" in survey or "tokens" in survey:
        return
    prompts, answers = survey.named(PROMPT_NAMES), survey.named(ANSWER_NAMES)
    if draft.is_given("prompt_feature") or "prompt" in survey:
        prompts = [config.prompt_feature]
    if draft.is_given("completion_feature") or "completion" in survey:
        answers = [config.completion_feature]
    if not all(name in survey for name in (*prompts, *answers)):
        return  # Reading the rows will say which column is missing.
    prompts = [name for name in prompts if name.lower() not in map(str.lower, answers)]
    if len(answers) == 2 and len(texts := [a for a in answers if not survey[a].is_verdict]) == 1:
        answers = texts  # The other one says whether this is good.
    if len(prompts) == len(answers) == 1:
        if prompts[0].lower() != config.prompt_feature.lower():
            draft.choose("prompt_feature", prompts[0], "The model is given this column,")
        if answers[0].lower() != config.completion_feature.lower():
            draft.choose("completion_feature", answers[0], "and learns to answer with this one.")
        return
    unused = {name.lower() for name in (*prompts, *config.unused_columns, *MARKS)}
    others = [column for key, column in survey.columns.items() if key not in unused]
    answers = answers or [column.name for column in others if column.has_classes]
    if not answers and "text" in survey and not draft.is_given("prompt_feature"):
        return
    answers = answers or [column.name for column in others]
    prompts = prompts or [column.name for column in others]
    choices = [
        f"--prompt-feature {shlex.quote(prompt)} --completion-feature {shlex.quote(answer)}"
        for prompt in prompts
        for answer in answers
        if answer != prompt
    ]
    if choices:
        choices = choices[:_MOST_CHOICES] + _flags("text", survey.named(("text",)))
        raise _ambiguous(survey, "what the model should learn", choices)


def _choose_verdicts(draft: Draft, survey: Survey) -> None:
    """Answers that are marked as good and bad are for KTO, whose labels may have any name."""
    config = draft.config()
    taken = (config.prompt_feature, config.completion_feature, *config.unused_columns, *MARKS)
    columns = [
        column
        for key, column in survey.columns.items()
        if column.is_verdict and column.has_good_and_bad and key not in map(str.lower, taken)
    ]
    if not columns or (draft.is_given("objective") and config.method.rows != "labelled"):
        return
    usual = (config.label_feature.lower(), *VERDICTS, *_NAMES_OF_VERDICTS)
    labels = [column for column in columns if column.name.lower() in usual] or columns
    label, answers = labels[0], survey.columns.get(config.completion_feature.lower())
    is_number = all(value.replace(".", "").isdigit() for value in label.values)
    repeats_answer = is_number and answers is not None and len(answers.values) == 2 < answers.rows
    is_clear = len(labels) == 1 and label.name.lower() in usual and not repeats_answer
    if not is_clear and not (draft.is_given("objective") and len(labels) == 1):
        names = [shlex.quote(column.name) for column in labels]
        choices = [f"--objective kto --label-feature {name}" for name in names]
        choices.append(f"--unused-columns {shlex.quote(','.join(c.name for c in labels))}")
        what = (
            f"whether {format_list([column.name for column in labels])} marks good and bad answers"
        )
        raise _ambiguous(survey, what, choices)
    draft.choose("objective", "kto", "The answers are labelled as good or bad.")
    if label.name.lower() not in VERDICTS:
        draft.choose("label_feature", label.name, "This column says which are good.")


def _flags(kind: str, columns: list[str]) -> list[str]:
    return [f"--{kind}-feature {shlex.quote(name)}" for name in columns]


def _ambiguous(survey: Survey, what: str, choices: list[str]) -> InputError:
    columns = format_list([column.name for column in survey.columns.values()], 10)
    listed = "".join(f"\n  {choice}" for choice in choices)
    return InputError(
        f"{survey.name} has the columns {columns}, and they do not show {what}. Nothing was"
        f" written. Run the command again with one of these:{listed}"
    )
