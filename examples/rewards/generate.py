"""Write the data set: python -m examples.rewards.generate

Each prompt asks for the year in a sentence, and nothing else. There are no answers to imitate: only
the rewards see the field `answer`. Held-out prompts are about other things, in other sentences.
"""

import random
from pathlib import Path

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).with_name("data")
THINGS = """bridge school tower library station harbour museum theatre mill church canal hotel
    factory stadium castle market"""
SENTENCES = [
    "The {thing} was opened in {year} by the mayor.",
    "In {year}, a storm damaged the {thing}.",
    "It took {number} workers to finish the {thing} in {year}.",
    "The {thing} closed in {year}, after {number} winters.",
    "Since {year}, the town has owned the {thing}.",
    "A fire in {year} left {number} holes in the {thing}.",
    "About {number} people saw the {thing} in {year}.",
    "They sold the {thing} in {year} for {number} coins.",
    "The {thing} of {year} stands {number} steps from the river.",
    "Only {number} drawings of the {thing} survive from {year}.",
]
# The rows of each file, and its own things and sentences.
PARTS = {
    "train": (200, slice(0, 10), slice(0, 6)),
    "valid": (16, slice(10, 12), slice(6, 7)),
    "test": (100, slice(12, 16), slice(7, 10)),
}


def rows(rng, count, things, sentences):
    for year in rng.sample(range(1600, 2025), count):
        facts = {"thing": rng.choice(THINGS.split()[things]), "number": rng.randint(11, 99)}
        sentence = rng.choice(SENTENCES[sentences]).format(year=year, **facts)
        question = f'Extract the year, and write nothing else: "{sentence}"'
        yield {"prompt": [{"role": "user", "content": question}], "answer": str(year)}


def files():
    rng = random.Random(0)
    return {f"{name}.jsonl": as_jsonl(rows(rng, *part)) for name, part in PARTS.items()}


if __name__ == "__main__":
    write(FOLDER, files())
