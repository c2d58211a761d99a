"""What the sampler asks of a sequence that has several turns."""

from concurrent.futures import Future
from typing import Any, Protocol

from mlxtune.generation.sample import Sample


class Dialogue(Protocol):
    """Gives prompts and hears their answers, in turn. Only the sampler's thread calls it."""

    def next_prompt(self) -> list[int] | None:
        """Return the whole context of the next answer, or None if the dialogue is over."""

    def hear(self, sample: Sample) -> Future[Any] | None:
        """Take an answer, which comes exactly once.

        The result is the work that `next_prompt` has to wait for, while others go on decoding.
        """


class SingleTurn:
    """The dialogue of one prompt, which keeps its `sample`."""

    sample: Sample

    def __init__(self, prompt: list[int]) -> None:
        self._prompt: list[int] | None = prompt

    def next_prompt(self) -> list[int] | None:
        return self._prompt

    def hear(self, sample: Sample) -> None:
        self.sample = sample
        self._prompt = None
