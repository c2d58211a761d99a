"""Notice when GRPO's rewards teach nothing, and stop a run that would end untrained."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from mlxtune import notices
from mlxtune.errors import InputError, as_option
from mlxtune.session.progress import Progress
from mlxtune.text import count

_RECENT_PROMPTS = 64
_FEWEST_PROMPTS = 8
_IDLE = "idle_prompts"  # In `Progress.rollouts`, from the start until a prompt teaches something.

NO_REWARD_FIX = (
    "The built-in rewards need a field called answer, solution or completion, with a number for"
    " number and a call for tool_call. A function of your own has to return numbers, not only None."
)
_MASKED_FIX = "Raise max_completion_length, or turn mask_truncated_completions off."
_EQUAL_FIX = (
    "If the rewards are high, use harder prompts. If not, try easier prompts, a reward for partial"
    " success, a higher temperature or more num_generations."
)


class RewardChecks:
    """Watches the rewards of each round of sampling.

    All ranks see the same rewards, so they stop together. Only the one that `speaks` warns.
    """

    def __init__(self, progress: Progress, speaks: bool) -> None:
        self._progress = progress
        self._were_equal = deque[bool](maxlen=_RECENT_PROMPTS)
        self._once = notices.Once(is_silent=not speaks)

    def note(
        self,
        origins: Sequence[str],
        rewards: np.ndarray,
        advantages: np.ndarray,
        trains: np.ndarray,
        is_last: bool,
    ) -> None:
        """Check a round. Each array has a line for a prompt and a column for a completion."""
        is_unrated = np.isnan(rewards).all(axis=1)
        is_equal = ~is_unrated & ~advantages.any(axis=1)
        teaches = ((advantages != 0) & trains).any(axis=1)
        is_masked = ~is_unrated & ~teaches & (~is_equal | ~trains.any(axis=1))
        is_equal &= ~is_masked
        stored = self._progress.rollouts
        if not self._progress.done:
            stored.setdefault(_IDLE, {"unrated": 0, "masked": 0, "equal": 0})
        if teaches.any():
            stored.pop(_IDLE, None)
        idle = stored.get(_IDLE)
        if idle:
            idle["unrated"] += int(is_unrated.sum())
            idle["masked"] += int(is_masked.sum())
            idle["equal"] += int(is_equal.sum())
            # Rare successes are usual at first, so equal rewards get the whole run's time.
            is_hopeless = sum(idle.values()) >= _RECENT_PROMPTS and not idle["equal"]
            if is_last or is_hopeless:
                self.stop_if_untrained()
        if is_unrated.any():
            origin = origins[int(is_unrated.argmax())]
            self._once.warn(
                "no-reward-applies",
                f"No reward applies to {origin} or rows like it. {NO_REWARD_FIX}",
            )
        if not trains.any():
            self._once.warn(
                "completions-cut-off", f"All completions of an update were cut off. {_MASKED_FIX}"
            )
        self._were_equal.extend(is_equal.tolist())
        equal = sum(self._were_equal)
        recent = len(self._were_equal)
        if recent >= _FEWEST_PROMPTS and 2 * equal > recent:
            self._once.warn(
                "equal-rewards",
                f"For {equal} of the last {recent} prompts, all completions got equal rewards, and"
                f" such a group teaches nothing. {_EQUAL_FIX}",
            )

    def stop_if_untrained(self) -> None:
        """Raise an error with the most frequent cause, unless some prompt has taught something."""
        idle = self._progress.rollouts.get(_IDLE)
        if not idle:
            return
        cause = max(idle, key=idle.get)
        if cause == "equal" and idle[cause] < _RECENT_PROMPTS:  # A short trial may just be unlucky.
            self._once.warn("nothing-taught", f"No prompt has taught anything yet. {_EQUAL_FIX}")
            return
        explanation = {
            "unrated": f"no reward applied. {NO_REWARD_FIX}",
            "masked": f"the completions were cut off, and so are not trained. {_MASKED_FIX}",
            "equal": f"all completions got equal rewards. {_EQUAL_FIX}",
        }[cause]
        raise InputError(
            f"The run has learned nothing. For {idle[cause]:,} of its"
            f" {count(sum(idle.values()), 'prompt')}, {explanation} Then start again with"
            f" {as_option('overwrite')}."
        )

    def note_thoughts(self, scores_by_name: dict[str, np.ndarray]) -> None:
        """Warn of a user's function that gives 0 to all completions that finished a thought."""
        for name, scores in scores_by_name.items():
            key = f"thoughts-unseen-{name}"
            if scores.any():
                self._once.dismiss(key)  # It can see what it is looking for.
            elif len(scores) >= _FEWEST_PROMPTS:
                self._once.warn(
                    key,
                    f"{name} gave 0 to all {len(scores)} completions with a thought. If it looks"
                    " for the thought's tags, have it read completion_texts: a message's content"
                    " has only the answer.",
                )
