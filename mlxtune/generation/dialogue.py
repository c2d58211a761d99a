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
