"""How much general ability a run has lost, by its loss on the base model's everyday answers."""

from dataclasses import dataclass

import numpy as np

from mlxtune.config import Features
from mlxtune.data.encode.requests import read_exchange
from mlxtune.data.encode.tokenize import Encoder
from mlxtune.evaluation.uncertainty import Column
from mlxtune.generation.sampler import Sampling
from mlxtune.rows import Example, Row
from mlxtune.session.session import Session

EVERYDAY_PROMPTS = (
    "What can I cook tonight with eggs, rice and an onion?",
    "Write a short message to my neighbour to thank her for watering my plants.",
    "Why does ice float on water?",
    "A train leaves at 9:40 and the trip takes 85 minutes. When does it arrive?",
    "Write a Python function that returns the longest word in a sentence.",
    "Translate into French: The shop is closed on Mondays.",
    "I keep putting off my homework. What could I try?",
    "Begin a bedtime story about a fox who is afraid of the dark.",
)
ANSWER_TOKENS = 48


@dataclass(frozen=True)
class EverydayAnswers:
    """The base model's answers to the `prompts`, as `rows` in which only an answer has weight."""

    prompts: list[list[int]]
    rows: list[Row]

    @classmethod
    def of_the_base(cls, session: Session) -> "EverydayAnswers":
        """Have the base model answer each everyday prompt with its likeliest tokens."""
        greedy = Sampling(ANSWER_TOKENS, temperature=0, top_p=1, top_k=0, seed=0)
        prompts = _prompts(session.data.encoder)
        rows = [
            Row((Example(sample.tokens, sample.weights),), "an everyday prompt")
            for sample in session.sample(prompts, greedy)
        ]
        return cls(prompts, rows)

    def losses(self, session: Session) -> Column | None:
        """Return a model's cross-entropy on the answers, or None if it has other prompts.

        That is so under another tokenizer, chat template or system prompt.
        """
        if _prompts(session.data.encoder) != self.prompts:
            return None
        weights = [row.examples[0].weights for row in self.rows]
        logprobs = session.logprobs(self.rows)
        sums = [-np.dot(own, weight) for own, weight in zip(logprobs, weights, strict=True)]
        return Column(np.array(sums, float), np.array([each.sum() for each in weights], float))


def _prompts(encoder: Encoder) -> list[list[int]]:
    records = [{"prompt": prompt} for prompt in EVERYDAY_PROMPTS]
    exchanges = [read_exchange(record, Features(), encoder.format) for record in records]
    return [encoder.prompt(exchange.prompt) for exchange in exchanges]
