"""Batches that the model writes itself: completions of the data's prompts, with their rewards."""

import base64
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

import mlx.core as mx
import numpy as np

from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.data.order import Evaluation
from mlxtune.data.splits import Splits
from mlxtune.engine.seeds import derive_seed
from mlxtune.errors import InputError
from mlxtune.generation.sampler import Sample, Sampling
from mlxtune.objectives.grpo import GRPO
from mlxtune.rl.reward_checks import NO_REWARD_FIX, RewardChecks
from mlxtune.rl.rewards import Rewards
from mlxtune.rows import Example, Row
from mlxtune.session.batch_source import BatchSource, TrainingBatch
from mlxtune.session.progress import Progress
from mlxtune.session.session import Session

_SHOWN_CHARACTERS = 2000
_NEXT_TO_NOTHING = 1e-9  # What a batch counts for in its update if all its tokens are masked.


def batch_source_for(session: Session, progress: Progress, rewards: Rewards | None) -> BatchSource:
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
    """A round is the iterations that train on completions which were sampled together."""
    return config.grad_accumulation_steps * config.num_iterations


@dataclass(frozen=True)
class _Group:
    """A prompt's completions, with a line of `scores` for each."""

    prompt: Row
    samples: list[Sample]
    scores: np.ndarray


class Rollouts(BatchSource):
    """A round's batches are kept in `progress`, so that a checkpoint within the round has them."""

    phase = "sampling"

    def __init__(self, session: Session, progress: Progress, rewards: Rewards | None) -> None:
        super().__init__(session)
        self._progress, self._rewards = progress, rewards
        self._checks = RewardChecks(progress, speaks=self._ranks.leads)

    def following(self, done: int, count: int) -> list[TrainingBatch]:
        config, progress = self._config, self._progress
        number, place = divmod(done, _round_length(config))
        size = config.grad_accumulation_steps
        wanted = slice(place % size, place % size + count)
        if place and progress.rollouts.get("round") == number:
            return [_from_json(each) for each in progress.rollouts["batches"][wanted]]
        is_last = (number + 1) * _round_length(config) >= config.iters
        batches = self._round(self._data.train.batch(number * size, size), done, size, is_last)
        if _round_length(config) > 1:
            progress.rollouts |= {"round": number, "batches": [*map(_as_json, batches)]}
        return batches[wanted]

    def given(self, rows: Sequence[Row], done: int) -> TrainingBatch:
        if self._config.num_iterations > 1:
            raise InputError("step samples anew each time, so num_iterations needs fit.")
        return self._round(rows, done, 1, is_last=False)[0]

    def held_out(self, evaluation: Evaluation) -> Iterator[TrainingBatch]:
        """Rewards are those of the likeliest completions, and then the loss is minus their mean."""
        prompts, config = [row for batch in evaluation for row in batch], self._config
        patience = config.early_stopping_patience
        if patience and self._progress.validations_since_best + 1 >= patience:
            self._checks.stop_if_untrained()  # Or else this validation would end it as a success.
        temperature = 0 if self._rewards else config.temperature
        groups, figures, peak_bytes = self._groups(prompts, 1, temperature, config.seed)
        rows = [Row((group.samples[0],), group.prompt.origin) for group in groups]
        if not self._rewards:
            for start in range(0, len(rows), config.batch_size):
                yield self._prepared(rows[start : start + config.batch_size])
            return
        if "reward" not in (figures := figures | self._figures(groups)):
            raise InputError(
                f"No reward applies to any held-out row, such as {prompts[0].origin}."
                f" {NO_REWARD_FIX}"
            )
        figures["loss"], tokens = 0 - figures["reward"], sum(row.targets for row in rows)
        yield TrainingBatch([], 1, figures, peak_bytes=peak_bytes, sampled_tokens=tokens)

    def share(self, rows: Sequence[Row]) -> list[int]:
        """The completions of a prompt stay together if they can, so that it runs once."""
        groups = [[*own] for _, own in groupby(range(len(rows)), lambda n: rows[n].origin)]
        if len(groups) < self._ranks.size:
            return super().share(rows)
        mine = self._ranks.share([sum(rows[n].size for n in group) for group in groups])
        return [n for index in mine for n in groups[index]]

    def _round(
        self, prompts: Sequence[Row], done: int, batches: int, is_last: bool
    ) -> list[TrainingBatch]:
        config, objective = self._config, self._objective
        seed, each = derive_seed(config.seed, done, 3), objective.completions_per_prompt
        groups, logged, peak_bytes = self._groups(prompts, each, config.temperature, seed)
        size, advantages = len(groups) // batches, np.zeros((len(groups), each))
        if self._rewards and isinstance(objective, GRPO):
            rewards = np.array([self._rewards.totals(group.scores) for group in groups])
            advantages = objective.advantages(rewards)
            self._check(groups, rewards, advantages, is_last)
        parts = (slice(start, start + size) for start in range(0, len(groups), size))
        first, *others = (self._batch(groups[p], advantages[p], logged) for p in parts)
        return [replace(first, peak_bytes=peak_bytes), *others]

    def _groups(
        self, prompts: Sequence[Row], each: int, temperature: float, seed: int
    ) -> tuple[list[_Group], dict[str, float], int]:
        """Also the figures that reward functions have logged, and the peak of sampling."""
        config, encoder, rewards = self._config, self._data.encoder, self._rewards
        mine, found, logged, peak_bytes = super().share(prompts), [], [], 0
        if cases := [case for n in mine for case in [Case.of(prompts[n])] * each]:
            sampling = Sampling(
                max_tokens=config.max_completion_length,
                temperature=temperature,
                top_p=config.top_p,
                top_k=config.top_k,
                seed=seed,
                numbers=[each * n + k for n in mine for k in range(each)],
            )
            samples = self.session.sample([case.tokens for case in cases], sampling)
            scores, peak_bytes = np.zeros((len(samples), 0)), mx.get_peak_memory()
            if rewards:
                rewards.state.global_step = self._progress.done // config.grad_accumulation_steps
                rewards.state.max_steps = config.updates
                scores, logged = rewards.scores(cases, samples), rewards.state.logged
            answers = (sample.tokens[sample.weights != 0].tolist() for sample in samples)
            pairs = list(zip(answers, scores.tolist(), strict=True))
            found = [pairs[start : start + each] for start in range(0, len(pairs), each)]
        groups = []
        for prompt, pairs in zip(prompts, self._joined(mine, found), strict=True):
            tokens = prompt.examples[0].tokens.tolist()
            samples = [Sample(tokens, a, encoder.tokenizer, encoder.stops) for a, _ in pairs]
            groups.append(_Group(prompt, samples, np.array([line for _, line in pairs])))
        logged = [pair for own in self.session.gather(logged) for pair in own]
        means = {f"logged/{k}": np.mean([v for name, v in logged if name == k]) for k, _ in logged}
        return groups, {name: float(mean) for name, mean in means.items()}, peak_bytes

    def _batch(
        self, groups: Sequence[_Group], advantages: np.ndarray, logged: dict[str, float]
    ) -> TrainingBatch:
        objective, figures = self._objective, self._figures(groups) | logged
        rows: Sequence[Row] = [Row((s,), g.prompt.origin) for g in groups for s in g.samples]
        longest, tokens = max(row.length for row in rows), sum(row.targets for row in rows)
        if not isinstance(objective, GRPO):
            return replace(self._prepared(rows), figures=figures)
        rows = [
            Row((Example(s.tokens, s.weights * self._trains(s), advantage=a),), group.prompt.origin)
            for group, own in zip(groups, advantages, strict=True)
            for s, a in zip(group.samples, own, strict=True)
        ]
        count = sum(map(objective.count, rows)) or _NEXT_TO_NOTHING
        rows = objective.consult_model([*filter(objective.has_gradient, rows)], self)
        figures["equal_share"] = float(np.mean(~advantages.any(axis=1)))
        return TrainingBatch(rows, count, figures, longest, 0, self._best_and_worst(groups), tokens)

    def _trains(self, sample: Sample) -> bool:
        return sample.finish_reason == "stop" or not self._config.mask_truncated_completions

    def _figures(self, groups: Sequence[_Group]) -> dict[str, float]:
        samples = [sample for group in groups for sample in group.samples]
        scores = np.concatenate([group.scores for group in groups])
        return (self._rewards.figures(scores) if self._rewards else {}) | {
            "completion_length": float(np.mean([sample.weights.sum() for sample in samples])),
            "truncated_share": float(np.mean([s.finish_reason == "length" for s in samples])),
        }

    def _best_and_worst(self, groups: Sequence[_Group]) -> dict[str, Any]:
        """Of the prompt whose rewards differ most."""
        assert self._rewards
        rated = ((np.ma.masked_invalid(self._rewards.totals(g.scores)), g) for g in groups)
        if not (known := [(rewards, group) for rewards, group in rated if rewards.count()]):
            return {}
        rewards, group = max(known, key=lambda pair: pair[0].ptp())
        prompt = Case.of(group.prompt).shown[-_SHOWN_CHARACTERS:]
        shown: dict[str, Any] = {"row": group.prompt.origin, "prompt": prompt}
        for name, at in {"best": rewards.argmax(), "worst": rewards.argmin()}.items():
            shown[name] = group.samples[at].text[:_SHOWN_CHARACTERS]
            shown[f"{name}_reward"] = float(rewards[at])
        return shown

    def _check(
        self, groups: Sequence[_Group], rewards: np.ndarray, advantages: np.ndarray, is_last: bool
    ) -> None:
        assert self._rewards
        scores = np.concatenate([group.scores for group in groups])
        replies = (sample.reply() for group in groups for sample in group.samples)
        has_thought = [bool(reply.reasoning and reply.answer) for reply in replies]
        self._checks.note_thoughts(self._rewards.of_own_functions(scores[has_thought]))
        origins = [group.prompt.origin for group in groups]
        trains = np.array([[self._trains(sample) for sample in group.samples] for group in groups])
        self._checks.note(origins, rewards, advantages, trains, is_last)


def _as_json(batch: TrainingBatch) -> dict[str, Any]:
    rows = [[base64.b64encode(zlib.compress(r.to_bytes())).decode(), r.origin] for r in batch.rows]
    return vars(batch) | {"rows": rows, "peak_bytes": 0}


def _from_json(stored: dict[str, Any]) -> TrainingBatch:
    rows = [Row.from_bytes(zlib.decompress(base64.b64decode(b)), at) for b, at in stored["rows"]]
    return replace(TrainingBatch(**stored), rows=rows)
