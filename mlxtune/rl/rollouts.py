"""Batches that the model writes itself: completions of the data's prompts, with their rewards."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.data.order import EvaluationBatches
from mlxtune.data.splits import Splits
from mlxtune.engine.seeds import derive_seed
from mlxtune.errors import InputError
from mlxtune.generation.sample import Sample
from mlxtune.generation.sampler import Sampling
from mlxtune.objectives.grpo import GRPO
from mlxtune.rl.reward_checks import NO_REWARD_FIX, RewardChecks
from mlxtune.rl.rewards import Rewards
from mlxtune.rows import Example, Row
from mlxtune.session.batch_source import BatchSource, TrainingBatch
from mlxtune.session.progress import Progress
from mlxtune.session.session import Session
from mlxtune.session.waiting import Waiting, pack, unpack

_SHOWN_CHARACTERS = 2000
_NEXT_TO_NOTHING = 1e-9  # What a batch counts for in its update if all its tokens are masked.


def batch_source_for(session: Session, progress: Progress, rewards: Rewards | None) -> BatchSource:
    """Return the source of a session's batches: its data set, or completions of its prompts."""
    if session.objective.completions_per_prompt:
        return Rollouts(session, progress, rewards)
    return BatchSource(session)


def data_fingerprint(config: Config, data: Splits, done: int) -> str:
    """Return the fingerprint of the training data, as far as `done` iterations have read it."""
    if not data.encoder.objective.completions_per_prompt:
        return data.train.fingerprint(done)
    rounds = math.ceil(done / _round_length(config))
    return data.train.fingerprint(rounds * config.grad_accumulation_steps)


def _round_length(config: Config) -> int:
    """Count the iterations of a round, which train on completions that were sampled together."""
    return config.grad_accumulation_steps * config.num_iterations


@dataclass(frozen=True)
class _Group:
    """A prompt's completions, with a line of `scores` for each."""

    prompt: Row
    samples: list[Sample]
    scores: np.ndarray


@dataclass(frozen=True)
class _Sampled:
    """A group for each prompt, what the reward functions have `logged`, and sampling's peak."""

    groups: list[_Group]
    logged: dict[str, float]
    peak_bytes: int


_Answer = tuple[list[int], list[float]]
"""A completion's tokens and its scores, as they travel between ranks."""


class Rollouts(BatchSource):
    """Samples completions of the data's prompts, and makes batches of them.

    A round's batches are kept in `progress`, so that a checkpoint within the round has them.
    """

    phase = "sampling"

    def __init__(self, session: Session, progress: Progress, rewards: Rewards | None) -> None:
        super().__init__(session)
        self._progress = progress
        self._rewards = rewards
        self._checks = RewardChecks(progress, speaks=self._ranks.leads)

    def next_batches(self, done: int, count: int) -> list[TrainingBatch]:
        """Take the batches from the round that is under way, or else sample a new round."""
        config, waiting = self._config, self._progress.waiting
        round_length = _round_length(config)
        round_number, done_in_round = divmod(done, round_length)
        batch_count = config.grad_accumulation_steps
        first = done_in_round % batch_count
        round_end = (round_number + 1) * round_length
        if done_in_round and waiting.until == round_end:
            has_trained = done_in_round >= batch_count
            due = waiting.batches[first : first + count]
            return [_unpacked(packed, has_trained) for packed in due]

        prompts = self._data.train.batch(round_number * batch_count, batch_count)
        is_last = round_end >= config.iters
        batches = self._sample_round(prompts, done, batch_count, is_last)
        if round_length > 1:
            self._progress.waiting = Waiting(round_end, tuple(map(_packed, batches)))
        return batches[first : first + count]

    def given(self, rows: Sequence[Row], done: int) -> TrainingBatch:
        if self._config.num_iterations > 1:
            raise InputError("step samples anew each time, so num_iterations needs fit.")
        return self._sample_round(rows, done, batch_count=1, is_last=False)[0]

    def held_out(self, evaluation: EvaluationBatches) -> Iterator[TrainingBatch]:
        """Yield batches with one completion of each prompt.

        With rewards, the completions are the likeliest ones, and the loss is minus their mean
        reward. Then there is one batch, which has figures and no rows to run.
        """
        config = self._config
        prompts = [row for batch in evaluation for row in batch]
        patience = config.early_stopping_patience
        if patience and self._progress.validations_since_best + 1 >= patience:
            self._checks.stop_if_untrained()  # Or else this validation would end it as a success.
        temperature = 0 if self._rewards else config.temperature
        sampled = self._sample(prompts, 1, temperature, config.seed)
        rows = _rows_of(sampled.groups)
        if not self._rewards:
            for start in range(0, len(rows), config.batch_size):
                yield self._prepared(rows[start : start + config.batch_size])
            return
        figures = sampled.logged | self._figures(sampled.groups)
        if "reward" not in figures:
            raise InputError(
                f"No reward applies to any held-out row, such as {prompts[0].origin}."
                f" {NO_REWARD_FIX}"
            )
        figures["loss"] = 0 - figures["reward"]  # A plain minus would make -0.0 of 0.
        tokens = sum(row.targets for row in rows)
        yield TrainingBatch([], 1, figures, peak_bytes=sampled.peak_bytes, sampled_tokens=tokens)

    def share(self, rows: Sequence[Row]) -> list[int]:
        """Give all completions of a prompt to one rank if possible, so that it runs once."""
        by_prompt = groupby(range(len(rows)), key=lambda index: rows[index].origin)
        groups = [list(indices) for _, indices in by_prompt]
        if len(groups) < self._ranks.size:
            return super().share(rows)
        sizes = [sum(rows[index].size for index in group) for group in groups]
        return [index for mine in self._ranks.share(sizes) for index in groups[mine]]

    def _sample_round(
        self, prompts: Sequence[Row], done: int, batch_count: int, is_last: bool
    ) -> list[TrainingBatch]:
        """Sample and score completions of the prompts, and divide them into batches."""
        config, objective = self._config, self._objective
        per_prompt = objective.completions_per_prompt
        seed = derive_seed(config.seed, done, 3)
        sampled = self._sample(prompts, per_prompt, config.temperature, seed)
        groups = sampled.groups

        advantages = np.zeros((len(groups), per_prompt))
        if self._rewards and isinstance(objective, GRPO):
            rewards = np.array([self._rewards.totals(group.scores) for group in groups])
            advantages = objective.advantages(rewards)
            self._check(groups, rewards, advantages, is_last)

        size = len(groups) // batch_count
        batches = []
        for start in range(0, len(groups), size):
            part = slice(start, start + size)
            batches.append(self._batch(groups[part], advantages[part], sampled.logged))
        batches[0] = replace(batches[0], peak_bytes=sampled.peak_bytes)
        return batches

    def _sample(
        self, prompts: Sequence[Row], per_prompt: int, temperature: float, seed: int
    ) -> _Sampled:
        """Sample and score this rank's share of the prompts, and gather the groups of all ranks."""
        mine = super().share(prompts)
        own_answers: list[list[_Answer]] = []
        peak_bytes = 0
        if mine:
            own_cases = [Case.of(prompts[index]) for index in mine]
            cases = [case for case in own_cases for _ in range(per_prompt)]
            sampling = Sampling(
                max_tokens=self._config.max_completion_length,
                temperature=temperature,
                top_p=self._config.top_p,
                top_k=self._config.top_k,
                seed=seed,
                numbers=[per_prompt * index + n for index in mine for n in range(per_prompt)],
            )
            samples = self.session.sample([case.tokens for case in cases], sampling)
            peak_bytes = mx.get_peak_memory()
            answers = self._score(cases, samples)
            own_answers = [
                answers[start : start + per_prompt] for start in range(0, len(answers), per_prompt)
            ]
        all_answers = self._gather_in_order(mine, own_answers)
        groups = [
            self._group(prompt, answers)
            for prompt, answers in zip(prompts, all_answers, strict=True)
        ]
        own_logged = self._rewards.state.logged if self._rewards and mine else []
        return _Sampled(groups, self._mean_logged(own_logged), peak_bytes)

    def _score(self, cases: Sequence[Case], samples: Sequence[Sample]) -> list[_Answer]:
        """Return each sample's own tokens with its scores, of which a run may have none."""
        scores = np.zeros((len(samples), 0))
        if self._rewards:
            state = self._rewards.state
            state.global_step = self._progress.done // self._config.grad_accumulation_steps
            state.max_steps = self._config.updates
            scores = self._rewards.scores(cases, samples)
        completions = [sample.tokens[sample.weights != 0].tolist() for sample in samples]
        return list(zip(completions, scores.tolist(), strict=True))

    def _group(self, prompt: Row, answers: Sequence[_Answer]) -> _Group:
        encoder = self._data.encoder
        prompt_tokens = prompt.examples[0].tokens.tolist()
        samples = [
            Sample(prompt_tokens, tokens, encoder.tokenizer, encoder.stops) for tokens, _ in answers
        ]
        return _Group(prompt, samples, np.array([scores for _, scores in answers]))

    def _mean_logged(self, own: Sequence[tuple[str, float]]) -> dict[str, float]:
        """Average, over all ranks, each figure that the reward functions have logged."""
        values = defaultdict(list)
        for logged in self.session.gather(own):
            for name, value in logged:
                values[name].append(value)
        return {f"logged/{name}": float(np.mean(each)) for name, each in values.items()}

    def _batch(
        self, groups: Sequence[_Group], advantages: np.ndarray, logged: dict[str, float]
    ) -> TrainingBatch:
        """Make a batch of the groups' completions. GRPO leaves out those that have no gradient."""
        objective = self._objective
        figures = self._figures(groups) | logged
        all_rows = _rows_of(groups)
        if not isinstance(objective, GRPO):
            return replace(self._prepared(all_rows), figures=figures)

        rows = []
        for group, group_advantages in zip(groups, advantages, strict=True):
            for sample, advantage in zip(group.samples, group_advantages, strict=True):
                weights = sample.weights if self._trains(sample) else np.zeros_like(sample.weights)
                example = Example(sample.tokens, weights, advantage=advantage)
                rows.append(Row((example,), group.prompt.origin))
        count = sum(map(objective.count, rows)) or _NEXT_TO_NOTHING
        teaching = [row for row in rows if objective.has_gradient(row)]
        figures["equal_share"] = float(np.mean(~advantages.any(axis=1)))
        return TrainingBatch(
            objective.consult_model(teaching, self),
            count,
            figures,
            longest=max(row.length for row in all_rows),
            shown=self._best_and_worst(groups),
            sampled_tokens=sum(row.targets for row in all_rows),
        )

    def _trains(self, sample: Sample) -> bool:
        return sample.finish_reason == "stop" or not self._config.mask_truncated_completions

    def _figures(self, groups: Sequence[_Group]) -> dict[str, float]:
        """Sum up the rewards and the lengths of the groups' completions."""
        figures = {}
        if self._rewards:
            figures = self._rewards.figures(np.concatenate([group.scores for group in groups]))
        samples = [sample for group in groups for sample in group.samples]
        lengths = [sample.weights.sum() for sample in samples]
        are_truncated = [sample.finish_reason == "length" for sample in samples]
        figures["completion_length"] = float(np.mean(lengths))
        figures["truncated_share"] = float(np.mean(are_truncated))
        return figures

    def _best_and_worst(self, groups: Sequence[_Group]) -> dict[str, Any]:
        """Return the fields of a `Completions` event, for the prompt whose rewards differ most."""
        assert self._rewards
        rated = []
        for group in groups:
            rewards = np.ma.masked_invalid(self._rewards.totals(group.scores))
            if rewards.count():
                rated.append((rewards, group))
        if not rated:
            return {}
        rewards, group = max(rated, key=lambda pair: pair[0].ptp())
        best, worst = rewards.argmax(), rewards.argmin()
        return {
            "row": group.prompt.origin,
            "prompt": Case.of(group.prompt).shown[-_SHOWN_CHARACTERS:],
            "best": group.samples[best].text[:_SHOWN_CHARACTERS],
            "best_reward": float(rewards[best]),
            "worst": group.samples[worst].text[:_SHOWN_CHARACTERS],
            "worst_reward": float(rewards[worst]),
        }

    def _check(
        self, groups: Sequence[_Group], rewards: np.ndarray, advantages: np.ndarray, is_last: bool
    ) -> None:
        """Warn, or stop the run, if the round's rewards teach nothing."""
        assert self._rewards
        scores = np.concatenate([group.scores for group in groups])
        replies = (sample.reply() for group in groups for sample in group.samples)
        has_thought = [bool(reply.reasoning and reply.answer) for reply in replies]
        self._checks.note_thoughts(self._rewards.of_own_functions(scores[has_thought]))
        origins = [group.prompt.origin for group in groups]
        trains = np.array([[self._trains(sample) for sample in group.samples] for group in groups])
        self._checks.note(origins, rewards, advantages, trains, is_last)


def _rows_of(groups: Sequence[_Group]) -> list[Row]:
    return [Row((sample,), group.prompt.origin) for group in groups for sample in group.samples]


def _packed(batch: TrainingBatch) -> bytes:
    return pack(vars(batch) | {"peak_bytes": 0}, batch.rows)


def _unpacked(packed: bytes, has_trained: bool) -> TrainingBatch:
    """Restore a waiting batch. Its episodes are reported only the first time that it trains."""
    batch = TrainingBatch(**unpack(packed))
    return replace(batch, episodes=[]) if has_trained else batch
