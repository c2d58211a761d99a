"""What one model makes of the rows: its losses, its answers, and their grades."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mlxtune import notices
from mlxtune.agents.environment import Environments
from mlxtune.agents.episode import Episode
from mlxtune.agents.play import play
from mlxtune.data.cases import Case, cases_at
from mlxtune.errors import InputError
from mlxtune.evaluation.candidates import Candidate
from mlxtune.evaluation.classes import Classified, expected_labels
from mlxtune.evaluation.episodes import before_its_calls, episode_figures, note_unfinished_episodes
from mlxtune.evaluation.general_ability import EverydayAnswers
from mlxtune.evaluation.uncertainty import Column
from mlxtune.generation.replies import Reply
from mlxtune.generation.sample import Sample
from mlxtune.generation.sampler import Sampling
from mlxtune.graders import Grader
from mlxtune.graders.builtin import BUILT_IN
from mlxtune.output.progress_bar import ProgressBar
from mlxtune.prediction.classifier import Choice, Classifier
from mlxtune.session.inference import inference_session
from mlxtune.session.session import Session
from mlxtune.text import count
from mlxtune.training.scoring import RowLosses, row_losses

SHOWN_ROWS = 5
_PROMPTS_AT_ONCE = 32
_PROMPTS_CLASSIFIED_AT_ONCE = 64

Scores = list[float | None]
"""A grader's score for each row, or None where it does not apply."""


@dataclass(frozen=True)
class Answered:
    """A model's `answers` to some rows, and each grader's `scores` for them.

    A classifier's answers are labels, and `classified` has more about them. With tools or an
    environment, `episodes` has the figures of their turns and calls.
    """

    answers: list[str]
    scores: list[Scores]
    classified: Classified | None = None
    episodes: dict[str, float] | None = None


@dataclass(frozen=True)
class Measured:
    """What a model has made of the rows, with the fields of `Answered`.

    `columns` has the loss, the objective's other figures, and each grader's scores, whose names
    are in `metrics`. `general_loss` is the loss on the base model's everyday answers.
    """

    candidate: Candidate
    losses: RowLosses
    columns: dict[str, Column]
    metrics: list[str]
    cases: list[Case]
    answers: list[str]
    classified: Classified | None
    episodes: dict[str, float] | None
    general_loss: Column | None


def measure(
    candidate: Candidate,
    graders: Sequence[Grader],
    max_tokens: int,
    environments: Environments,
    everyday: EverydayAnswers | None = None,
) -> Measured:
    """Load a model, and score its losses and its answers.

    Without graders, it answers only the few rows that are shown.
    """
    classes = candidate.config.classes
    drawn = candidate.data.test.drawn
    cases = cases_at(drawn if graders else drawn[:SHOWN_ROWS])
    if environments.has_tools:
        cases = list(map(before_its_calls, cases))
    if not environments.gives_reward:
        _check_some_apply(graders, cases)
    if classes:
        expected_labels(cases, classes)  # It may refuse them, which should not wait for a model.
    losses = None
    with inference_session(candidate.config, candidate.files, candidate.data) as session:
        if not candidate.config.method.has_rewards:
            losses = row_losses(session, f"Scoring {candidate.name}")
        answered = answer(session, candidate.name, cases, graders, max_tokens, environments)
        general_loss = everyday.losses(session) if everyday else None
    scores = answered.scores
    if losses is None:  # Prompts have no loss of their own, so it is minus the sum of their scores.
        totals = 0 - np.nansum(np.array(scores, float), axis=0)  # A bare minus would give -0.
        losses = RowLosses([case.origin for case in cases], {"loss": totals}, np.ones(len(cases)))
    columns = _columns(losses, graders, scores, is_classifier=bool(classes))
    return Measured(
        candidate,
        losses,
        columns,
        metrics=[name for name in columns if name not in losses.sums],
        cases=cases,
        answers=answered.answers,
        classified=answered.classified,
        episodes=answered.episodes,
        general_loss=general_loss,
    )


def answer(  # noqa: PLR0913
    session: Session,
    name: str,
    cases: list[Case],
    graders: Sequence[Grader],
    max_tokens: int,
    environments: Environments,
) -> Answered:
    """Have a loaded model answer the rows with its likeliest tokens, and grade the answers."""
    if classes := session.config.classes:
        choices = _classify(session, name, cases, classes)
        classified = Classified(cases, expected_labels(cases, classes), choices)
        scores = [_grade_labels(session, grader, classified) for grader in graders]
        return Answered([choice.label for choice in choices], scores, classified)
    greedy = Sampling(max_tokens, temperature=0, top_p=1, top_k=0, seed=0, with_logprobs=False)
    play_all = partial(play, session, sampling=greedy, environments=environments)
    episodes, scores = _play(name, cases, graders, play_all)
    if graders:
        note_unfinished_episodes(name, episodes)
        samples = [sample for episode in episodes for sample in episode.samples]
        _note_unfinished_answers(name, samples, max_tokens)
    figures = episode_figures(episodes) if environments else None
    return Answered([episode.text for episode in episodes], scores, episodes=figures)


def _classify(
    session: Session, name: str, cases: list[Case], classes: Sequence[str]
) -> list[Choice]:
    """Return the model's choice for each row. Rows of like length run together."""
    classifier = Classifier(session, classes)
    longest_first = sorted(range(len(cases)), key=lambda row: -len(cases[row].tokens))
    choices: dict[int, Choice] = {}
    with ProgressBar(f"Classifying with {name}", "rows", len(cases)) as bar:
        for start in range(0, len(cases), _PROMPTS_CLASSIFIED_AT_ONCE):
            rows = longest_first[start : start + _PROMPTS_CLASSIFIED_AT_ONCE]
            chosen = classifier.choose([cases[row].tokens for row in rows])
            choices |= zip(rows, chosen, strict=True)
            bar.update(len(choices))
    return [choices[row] for row in range(len(cases))]


def _grade_labels(session: Session, grader: Grader, classified: Classified) -> Scores:
    """Score a classifier's labels as if it had written each of them and stopped."""
    if grader.is_built_in and grader.name == "exact":
        return classified.hits
    tokenizer, stops = session.data.encoder.tokenizer, session.data.encoder.stops
    samples = []
    for case, choice in zip(classified.cases, classified.choices, strict=True):
        answer = tokenizer.encode(choice.label, add_special_tokens=False) + next(iter(stops), [])
        # The prompt's end is left out, since a thought that it opens would swallow the label.
        samples.append(Sample(case.tokens[:1], answer, tokenizer, stops))
    return grader.score(list(map(Episode.of_answer, classified.cases, samples)))


def _play(
    name: str,
    cases: list[Case],
    graders: Sequence[Grader],
    play_all: Callable[[list[Case]], list[Episode]],
) -> tuple[list[Episode], list[Scores]]:
    """Return the model's episode for each case, and each grader's scores for them."""
    episodes: list[Episode] = []
    scores: list[Scores] = [[] for _ in graders]
    with ProgressBar(f"Answering with {name}", "rows", len(cases)) as bar:
        for start in range(0, len(cases), _PROMPTS_AT_ONCE):
            played = play_all(cases[start : start + _PROMPTS_AT_ONCE])
            for grader, own in zip(graders, scores, strict=True):
                own.extend(grader.score(played))
            episodes += [replace(each, environment=None) for each in played]  # This frees them.
            bar.update(len(episodes))
    return episodes, scores


def _columns(
    losses: RowLosses, graders: Sequence[Grader], scores: Sequence[Scores], is_classifier: bool
) -> dict[str, Column]:
    columns = {name: Column(sums, losses.counts) for name, sums in losses.sums.items()}
    for grader, own in zip(graders, scores, strict=True):
        is_taken = grader.name in columns or (is_classifier and grader.name == "macro_f1")
        heading = f"{grader.name}_metric" if is_taken else grader.name
        while heading in columns:  # As with several lambdas.
            heading += "_"
        columns[heading] = Column.of(own)
        missing = own.count(None)
        if missing:
            notices.warn(
                "metric-does-not-apply",
                f"{grader.name} does not apply to {missing} of the {len(own)} rows.",
            )
    return columns


def _check_some_apply(graders: Sequence[Grader], cases: Sequence[Case]) -> None:
    """Refuse built-in metrics that have nothing to compare with, before any model is loaded."""
    if not graders or not all(grader.is_built_in for grader in graders):
        return
    names = [grader.name for grader in graders]
    if all(BUILT_IN[name](Reply(), case) is None for name in names for case in cases):
        raise InputError(
            f"No row has an expected answer that {' or '.join(names)} can judge, starting with"
            f" {cases[0].origin}. Choose another --metric, or name other rows in --data."
        )


def _note_unfinished_answers(name: str, samples: Sequence[Sample], max_tokens: int) -> None:
    cut = [sample for sample in samples if sample.finish_reason == "length"]
    if cut:
        is_max_tokens = all(sample.weights.sum() == max_tokens for sample in cut)
        limits = "--max-tokens" if is_max_tokens else "--max-tokens and --max-seq-length"
        notices.warn(
            "answer-cut", f"{name} did not finish {count(len(cut), 'answer')} within {limits}."
        )
    thinking = sum(sample.reply().is_thinking for sample in samples)
    if thinking:
        notices.warn(
            "thought-unfinished",
            f"{name} was still thinking at the end of {count(thinking, 'row')}. An unfinished"
            " thought has no answer.",
        )
