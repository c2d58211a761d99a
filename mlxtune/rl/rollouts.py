"""Batches that the model writes itself: completions of the data's prompts, with their rewards."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, islice

import mlx.core as mx
import numpy as np

from mlxtune.agents.environment import Environments
from mlxtune.agents.episode import Episode
from mlxtune.agents.play import play
from mlxtune.config import Config
from mlxtune.data.cases import Case
from mlxtune.data.order import EvaluationBatches
from mlxtune.data.splits import Splits
from mlxtune.engine.seeds import derive_seed
from mlxtune.errors import InputError
from mlxtune.generation.sampler import Sampling
from mlxtune.objectives.grpo import GRPO
from mlxtune.rl.groups import Group, Scored, best_and_worst, episode_figures, rows_of
from mlxtune.rl.policy_rows import is_trained, policy_rows
from mlxtune.rl.reward_checks import NO_REWARD_FIX, RewardChecks
from mlxtune.rl.rewards import NO_REWARDS, Rewards, known_or_none, mean_and_std
from mlxtune.rows import Row
from mlxtune.session.batch_source import BatchSource, TrainingBatch
from mlxtune.session.progress import Progress
from mlxtune.session.session import Session
from mlxtune.session.waiting import Waiting, pack, unpack


def batch_source_for(
    session: Session,
    progress: Progress,
    rewards: Rewards | None = None,
    environments: Environments | None = None,
) -> BatchSource:
    """Return the source of a session's batches: its data set, or completions of its prompts."""
    if session.objective.completions_per_prompt:
        return Rollouts(session, progress, rewards, environments)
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
class _Sampled:
    """A group for each prompt, what the reward functions have `logged`, and sampling's peak."""

    groups: list[Group]
    logged: dict[str, float]
    peak_bytes: int


class Rollouts(BatchSource):
    """Samples completions of the data's prompts, and makes batches of them.

    A round's batches are kept in `progress`, so that a checkpoint within the round has them.
    """

    phase = "sampling"

    def __init__(
        self,
        session: Session,
        progress: Progress,
        rewards: Rewards | None,
        environments: Environments | None,
    ) -> None:
        super().__init__(session)
        self._progress = progress
        self._rewards = rewards
        self._environments = environments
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
        self._check_trains_once()
        return self._sample_round(rows, done, batch_count=1, is_last=False)[0]

    def given_episodes(self, groups: Sequence[Group]) -> TrainingBatch:
        """Make a batch of episodes that a program has played, whose one score is their reward."""
        self._check_trains_once()
        rewards = np.array([group.scores[:, 0] for group in groups])
        advantages = self._advantages(groups, rewards, is_last=False)
        figures = mean_and_std(rewards.ravel(), "reward", "reward_std")
        figures |= episode_figures(groups, has_turns=False)
        return self._policy_batch(groups, rewards, advantages, figures, by_name=lambda _: {})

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
        rows = rows_of(sampled.groups)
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

    def _check_trains_once(self) -> None:
        if self._config.num_iterations > 1:
            raise InputError("step trains on each sample once, so num_iterations needs fit.")

    def _sample_round(
        self, prompts: Sequence[Row], done: int, batch_count: int, is_last: bool
    ) -> list[TrainingBatch]:
        """Sample and score completions of the prompts, and divide them into batches."""
        config = self._config
        if config.method.has_rewards and not self._rewards:
            raise InputError(f"{NO_REWARDS} Or pass step your own episodes, and their rewards.")
        seed = derive_seed(config.seed, done, 3)
        per_prompt = self._objective.completions_per_prompt
        sampled = self._sample(prompts, per_prompt, config.temperature, seed)
        groups = sampled.groups
        if self._rewards:
            rewards = np.array([self._rewards.totals(group.scores) for group in groups])
            self._check_thoughts(groups, self._rewards)
            advantages = self._advantages(groups, rewards, is_last)

        size = len(groups) // batch_count
        batches = []
        for start in range(0, len(groups), size):
            part = slice(start, start + size)
            figures = self._figures(groups[part]) | sampled.logged
            if self._rewards:
                batch = self._policy_batch(
                    groups[part], rewards[part], advantages[part], figures, self._rewards.by_name
                )
            else:
                batch = replace(self._prepared(rows_of(groups[part])), figures=figures)
            batches.append(batch)
        batches[0] = replace(batches[0], peak_bytes=sampled.peak_bytes)
        return batches

    def _sample(
        self, prompts: Sequence[Row], per_prompt: int, temperature: float, seed: int
    ) -> _Sampled:
        """Play and score this rank's share of the prompts, and gather the groups of all ranks."""
        cases = [Case.of(prompt) for prompt in prompts]
        mine = super().share(prompts)
        numbers = [per_prompt * index + n for index in mine for n in range(per_prompt)]
        own: list[Scored] = []
        peak_bytes = 0
        if mine:
            sampling = Sampling(
                max_tokens=self._config.max_completion_length,
                temperature=temperature,
                top_p=self._config.top_p,
                top_k=self._config.top_k,
                seed=seed,
                numbers=numbers,
            )
            own_cases = [cases[number // per_prompt] for number in numbers]
            episodes = play(self.session, own_cases, sampling, self._environments)
            peak_bytes = mx.get_peak_memory()
            own = self._score(episodes)
        gathered = iter(self._gather_in_order(numbers, [episode.as_json() for episode in own]))
        groups = [
            Group(
                case.origin,
                case.shown,
                list(map(Scored.from_json, islice(gathered, per_prompt))),
                prompt.for_teacher,
            )
            for case, prompt in zip(cases, prompts, strict=True)
        ]
        own_logged = self._rewards.state.logged if self._rewards and mine else []
        return _Sampled(groups, self._mean_logged(own_logged), peak_bytes)

    def _score(self, episodes: Sequence[Episode]) -> list[Scored]:
        """Give each episode its scores, of which a run may have none."""
        if not self._rewards:
            return [Scored.of(episode, [], {}) for episode in episodes]
        state = self._rewards.state
        state.global_step = self._progress.done // self._config.grad_accumulation_steps
        state.max_steps = self._config.updates
        scores = self._rewards.scores(episodes).tolist()
        return list(map(Scored.of, episodes, scores, self._rewards.extras(len(episodes))))

    def _mean_logged(self, own: Sequence[tuple[str, float]]) -> dict[str, float]:
        """Average, over all ranks, each figure that the reward functions have logged."""
        values = defaultdict(list)
        for logged in self.session.gather(own):
            for name, value in logged:
                values[name].append(value)
        return {f"logged/{name}": float(np.mean(each)) for name, each in values.items()}

    @property
    def _grpo(self) -> GRPO:
        assert isinstance(self._objective, GRPO)
        return self._objective

    def _advantages(
        self, groups: Sequence[Group], rewards: np.ndarray, is_last: bool
    ) -> np.ndarray:
        """Compute a round's advantages. Warn, or stop the run, if they teach nothing."""
        advantages = self._grpo.advantages(rewards)
        trains = np.array(
            [[is_trained(each, self._grpo) for each in group.episodes] for group in groups]
        )
        self._checks.note([group.origin for group in groups], rewards, advantages, trains, is_last)
        return advantages

    def _policy_batch(
        self,
        groups: Sequence[Group],
        rewards: np.ndarray,
        advantages: np.ndarray,
        figures: dict[str, float],
        by_name: Callable[[Sequence[float]], dict[str, float | None]],
    ) -> TrainingBatch:
        """Make a batch for GRPO. `by_name` names an episode's scores."""
        rows, count = policy_rows(groups, advantages, self._grpo)
        all_rows = rows_of(groups)
        records = [
            {
                "row": group.origin,
                "reward": known_or_none(rewards[line, column]),
                "rewards": by_name(episode.scores),
                "advantage": float(advantages[line, column]),
                **episode.record,
            }
            for line, group in enumerate(groups)
            for column, episode in enumerate(group.episodes)
        ]
        return TrainingBatch(
            self._grpo.consult_model(rows, self),
            count,
            figures | {"equal_share": float(np.mean(~advantages.any(axis=1)))},
            longest=max(row.length for row in all_rows),
            shown=best_and_worst(groups, rewards),
            sampled_tokens=sum(row.targets for row in all_rows),
            episodes=records,
        )

    def _figures(self, groups: Sequence[Group]) -> dict[str, float]:
        """Sum up the groups' rewards and episodes."""
        figures = {}
        if self._rewards:
            figures = self._rewards.figures(np.concatenate([group.scores for group in groups]))
        return figures | episode_figures(groups, self._objective.has_turns)

    def _check_thoughts(self, groups: Sequence[Group], rewards: Rewards) -> None:
        scores = np.concatenate([group.scores for group in groups])
        has_thought = [episode.has_thought for group in groups for episode in group.episodes]
        self._checks.note_thoughts(rewards.of_own_functions(scores[has_thought]))


def _packed(batch: TrainingBatch) -> bytes:
    return pack(vars(batch) | {"peak_bytes": 0}, batch.rows)


def _unpacked(packed: bytes, has_trained: bool) -> TrainingBatch:
    """Restore a waiting batch. Its episodes are reported only the first time that it trains."""
    batch = TrainingBatch(**unpack(packed))
    return replace(batch, episodes=[]) if has_trained else batch
