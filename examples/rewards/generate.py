"""Write the data set: python -m examples.rewards.generate

Each prompt lists three amounts and asks for one of them, as a number alone. There are no answers to
imitate: only the rewards see the field `answer`. Held-out prompts have other names and things.
"""

import json
import random
from pathlib import Path

FOLDER = Path(__file__).with_name("data")
NAMES = "Ada Ben Cleo Dan Eva Finn Gus Hana Ivo Jana Kai Lena Max Nora Omar Pia"
THINGS = """pens cups hats keys books coins socks apples stamps plates nails bricks towels candles
    spoons lamps eggs ropes maps bells shells tickets boxes forks"""
# The rows of each file, and the shares of the names and things that are its own.
PARTS = {"train": (400, 0, 0.5), "valid": (32, 0.5, 0.75), "test": (100, 0.75, 1)}


def rows(rng, count, start, end):
    names, things = (
        words[int(start * len(words)) : int(end * len(words))]
        for words in (NAMES.split(), THINGS.split())
    )
    for _ in range(count):
        name = rng.choice(names)
        amounts = dict(zip(rng.sample(things, 3), rng.sample(range(2, 100), 3), strict=True))
        asked = rng.choice(list(amounts))
        first, second, third = (f"{amount} {thing}" for thing, amount in amounts.items())
        question = (
            f"{name} has {first}, {second} and {third}. How many {asked} does {name} have?"
            " Answer with the number alone."
        )
        yield {"prompt": [{"role": "user", "content": question}], "answer": amounts[asked]}


def files():
    rng = random.Random(0)
    return {
        f"{name}.jsonl": "".join(json.dumps(row) + "\n" for row in rows(rng, *part))
        for name, part in PARTS.items()
    }


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, text in files().items():
        (FOLDER / name).write_text(text, encoding="utf-8")
