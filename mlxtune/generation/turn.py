"""One answer while it is being sampled."""

from dataclasses import dataclass, field

import numpy as np

from mlxtune.engine.modality import ImageInputs


@dataclass(eq=False)
class Turn:
    """A prompt and its growing answer, whose random numbers follow from `seed` alone.

    `images` is how a vision model is given each token after the prompt. It `is_prepared` once its
    dialogue's cache has been rewound to the prompt.
    """

    prompt: list[int]
    max_tokens: int
    seed: list[int]
    answer: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    images: ImageInputs | None = None
    is_prepared: bool = False
    _noise: np.random.Generator | None = None

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.answer

    @property
    def longest(self) -> int:
        """Its length if the answer runs to the limit."""
        return len(self.prompt) + self.max_tokens

    def length_after(self, steps: int) -> int:
        """Return the greatest length that it can have after so many further tokens."""
        return min(self.longest, len(self.prompt) + len(self.answer) + steps)

    def gumbels(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return the noise for the next token that is drawn."""
        if self._noise is None:
            self._noise = np.random.default_rng(self.seed)
            for _ in self.answer:
                self._noise.gumbel(size=shape)
        return self._noise.gumbel(size=shape)

    def interrupt(self) -> None:
        """Forget a token that was drawn ahead, so that it is drawn again with the same noise."""
        self._noise = None

    def start_over(self) -> None:
        self.answer.clear()
        self.logprobs.clear()
        self.interrupt()
