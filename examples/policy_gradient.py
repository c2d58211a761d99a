"""Teach a model to answer in digits, with REINFORCE and a baseline for each prompt.

python examples/policy_gradient.py HuggingFaceTB/SmolLM2-135M
"""

import statistics
import sys

import mlxtune

PROMPTS = ["The answer is", "My lucky number is"]
GROUP = 8  # Answers to each prompt.


class Reinforce(mlxtune.Objective):
    def loss(self, logprobs, weights, advantage):
        return -(advantage * weights * logprobs).sum(axis=1)


def reward(text):
    return sum(character in "0123456789" for character in text) / max(1, len(text))


def train(config, steps=30):
    trainer = mlxtune.Trainer(config, objective=Reinforce())
    while trainer.iter < steps:  # With resume in the config, this goes on where it was.
        samples = trainer.generate([p for p in PROMPTS for _ in range(GROUP)], max_tokens=8)
        rewards = [reward(sample.text) for sample in samples]
        batch = []
        for start in range(0, len(samples), GROUP):
            group = rewards[start : start + GROUP]
            mean, spread = statistics.mean(group), statistics.pstdev(group) + 1e-4
            for sample, value in zip(samples[start : start + GROUP], group, strict=True):
                batch.append(sample.with_extras(advantage=(value - mean) / spread))
        trainer.step(batch)
        trainer.log(reward=statistics.mean(rewards))
    return trainer.save()


if __name__ == "__main__":
    train({"model": sys.argv[1], "learning_rate": 1e-4, "adapter_path": "adapters/digits"})
