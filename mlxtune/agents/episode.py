"""An episode that has been played, and the examples that its turns make."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np

from mlxtune.agents.environment import Environment
from mlxtune.data.cases import Case
from mlxtune.data.encode.messages import Chat
from mlxtune.generation.sample import Sample
from mlxtune.generation.tool_calls import Tools
from mlxtune.rows import Example

FinishReason = Literal["stop", "length", "max_turns"]


@dataclass(frozen=True)
class Episode:
    """What became of a case: the messages of its `prompt`, and the `messages` that followed.

    `samples` has one entry for each time that the model spoke. Without an `environment`, which
    also stands for plain tools, that is once.
    """

    case: Case
    prompt: Chat
    messages: Chat
    samples: Sequence[Sample]
    finish_reason: FinishReason
    environment: Environment | None = None
    calls: int = 0
    failed_calls: int = 0

    @classmethod
    def of_answer(cls, case: Case, sample: Sample) -> Self:
        """Make the episode in which the model answers once, and nothing responds."""
        finish_reason: FinishReason = "stop" if sample.finish_reason == "stop" else "length"
        return cls(
            case, as_messages(case.prompt), [sample.as_message(case.tools)], [sample], finish_reason
        )

    @property
    def tools(self) -> Tools:
        """The functions that the model was offered."""
        return (self.environment.schemas if self.environment else None) or self.case.tools

    @property
    def text(self) -> str:
        """All that the model wrote, with a line break between its turns."""
        return "\n".join(sample.text for sample in self.samples)

    @property
    def is_truncated(self) -> bool:
        """Whether an answer was cut off, or the context had no room for the next one."""
        return "length" in (self.finish_reason, *(each.finish_reason for each in self.samples))

    @property
    def completion_tokens(self) -> list[int]:
        """The tokens after the prompt, with those of the tools and the user between the turns."""
        return [
            token
            for example in joined(self.samples)
            for token in example.tokens[np.flatnonzero(example.weights)[0] :].tolist()
        ]


def as_messages(prompt: str | Chat) -> Chat:
    """Return a prompt's messages. A plain text is the user's."""
    return [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt


def joined(turns: Sequence[Example]) -> list[Example]:
    """Join an episode's turns into the fewest examples that keep every token's context.

    A turn continues an example if it begins with all of that example's tokens. Otherwise the chat
    template has changed the history, and the turn starts a new one. If the sampler has given the
    log-probabilities of all turns, the examples have them as the extra `sampler`.
    """
    has_logprobs = all(isinstance(turn, Sample) and turn.logprobs is not None for turn in turns)
    examples: list[Example] = []
    for turn in turns:
        weights = turn.weights.copy()
        logprobs = np.zeros_like(weights)
        if has_logprobs and isinstance(turn, Sample):
            logprobs[weights != 0] = turn.logprobs
        if examples and _continues(turn, examples[-1]):
            earlier = examples.pop()
            weights[: len(earlier.tokens)] = earlier.weights
            logprobs[: len(earlier.tokens)] = earlier.extras.get("sampler", 0)
        extras = {"sampler": logprobs} if has_logprobs else {}
        examples.append(Example(turn.tokens, weights, **extras))
    return examples


def _continues(turn: Example, earlier: Example) -> bool:
    length = len(earlier.tokens)
    return np.array_equal(turn.tokens[:length], earlier.tokens) and not turn.weights[:length].any()
