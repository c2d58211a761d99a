"""Notice when GRPO's rewards teach nothing, and stop a run that would end untrained."""

import logging
from collections import deque
from collections.abc import Sequence

import numpy as np

from mlxtune.errors import InputError, switch
from mlxtune.session.progress import Progress
from mlxtune.text import count

log = logging.getLogger(__name__)

_RECENT_PROMPTS, _FEWEST_PROMPTS = 64, 8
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
    """All ranks see the same rewards, so they stop together. Only the one that `speaks` warns."""

    def __init__(self, progress: Progress, speaks: bool) -> None:
        self._progress, self._speaks = progress, speaks
        self._were_equal = deque[bool](maxlen=_RECENT_PROMPTS)
        self._said: set[str] = set()

    def note(
        self,
        origins: Sequence[str],
        rewards: np.ndarray,
        advantages: np.ndarray,
        trains: np.ndarray,
        is_last: bool,
    ) -> None:
        """Takes in a sampling. Each array has a line for a prompt and a column for a completion."""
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
        if idle := stored.get(_IDLE):
            idle["unrated"] += int(is_unrated.sum())
            idle["masked"] += int(is_masked.sum())
            idle["equal"] += int(is_equal.sum())
            # Rare successes are usual at first, so equal rewards get the whole run's time.
            is_hopeless = sum(idle.values()) >= _RECENT_PROMPTS and not idle["equal"]
            if is_last or is_hopeless:
                self.stop_if_untrained()
        if is_unrated.any():
            origin = origins[int(is_unrated.argmax())]
            self._say("unrated", f"No reward applies to {origin} or rows like it. {NO_REWARD_FIX}")
        if not trains.any():
            self._say("masked", f"All completions of an update were cut off. {_MASKED_FIX}")
        self._were_equal.extend(is_equal.tolist())
        equal, recent = sum(self._were_equal), len(self._were_equal)
        if recent >= _FEWEST_PROMPTS and 2 * equal > recent:
            self._say(
                "equal",
                f"For {equal} of the last {recent} prompts, all completions got equal rewards, and"
                f" such a group teaches nothing. {_EQUAL_FIX}",
            )

    def stop_if_untrained(self) -> None:
        """Raises an error with the most frequent cause, unless some prompt has taught something."""
        if not (idle := self._progress.rollouts.get(_IDLE)):
            return
        cause = max(idle, key=idle.get)
        if cause == "equal" and idle[cause] < _RECENT_PROMPTS:  # A short trial may just be unlucky.
            self._say("idle", f"No prompt has taught anything yet. {_EQUAL_FIX}")
            return
        explanation = {
            "unrated": f"no reward applied. {NO_REWARD_FIX}",
            "masked": f"the completions were cut off, and so are not trained. {_MASKED_FIX}",
            "equal": f"all completions got equal rewards. {_EQUAL_FIX}",
        }[cause]
        raise InputError(
            f"The run has learned nothing. For {idle[cause]:,} of its"
            f" {count(sum(idle.values()), 'prompt')}, {explanation} Then start again with"
            f" {switch('overwrite')}."
        )

    def note_thoughts(self, scores_by_name: dict[str, np.ndarray]) -> None:
        """Takes in what a user's functions gave to completions that had finished a thought."""
        for name, scores in scores_by_name.items():
            if scores.any():
                self._said.add(f"thoughts {name}")  # It can see what it is looking for.
            elif len(scores) >= _FEWEST_PROMPTS:
                self._say(
                    f"thoughts {name}",
                    f"{name} gave 0 to all {len(scores)} completions with a thought. If it looks"
                    " for the thought's tags, have it read completion_texts: a message's content"
                    " has only the answer.",
                )

    def _say(self, topic: str, message: str) -> None:
        if topic not in self._said and self._speaks:
            self._said.add(topic)
            log.warning("%s", message)
