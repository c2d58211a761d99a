"""The method `generate`, which a trainer and a loaded run share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager

from mlxtune.data.batch_reader import BatchReader
from mlxtune.data.read.python_rows import Rows, as_sequence
from mlxtune.generation.sample import Sample
from mlxtune.generation.sampler import Sampling
from mlxtune.session.session import Session


class Generating(ABC):
    """Gives `generate` to a class that has a session."""

    def generate(  # noqa: PLR0913 (a documented signature)
        self,
        prompts: Rows,
        *,
        max_tokens: int = 256,
        temperature: float = 1.0,
        top_p: float = 1.0,
        top_k: int = 0,
        seed: int | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> list[Sample]:
        """Sample an answer to each prompt, as many at once as the memory budget allows.

        A prompt is a text, a list of messages, a record that has a prompt, or token ids. A
        temperature of 0 takes the likeliest token. Without a `seed`, each call draws anew. An
        answer ends as soon as it contains a `stop` string, and its text ends before that.
        """
        if seed is None:
            seed = self._fresh_seed()
        if isinstance(stop, str):
            stop = [stop]
        sampling = Sampling(
            max_tokens, temperature, top_p, top_k, seed, stop=() if stop is None else stop
        )
        with self._public_call():
            tokens = self._reader.prompts(as_sequence(prompts, "prompts"))
            return self.session.sample(tokens, sampling)

    @property
    @abstractmethod
    def session(self) -> Session: ...

    @property
    @abstractmethod
    def _reader(self) -> BatchReader: ...

    @abstractmethod
    def _fresh_seed(self) -> int:
        """Return another seed at each call."""

    @abstractmethod
    def _public_call(self) -> AbstractContextManager[None]:
        """Return the context in which notices print."""
