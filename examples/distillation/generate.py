"""Write the data set: python -m examples.distillation.generate

These are prompts alone. The student answers them, and the teacher corrects each of its tokens.
"""

import itertools
from pathlib import Path

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).with_name("data")
QUESTIONS = [
    "What is a {} for? Answer in one sentence.",
    "Describe a {} to a child.",
    "What is a {} made of?",
    "Give one tip for buying a {}.",
]
THINGS = """hammer kettle ladder bicycle compass violin tent pillow mirror candle wallet drum sofa
    helmet bucket camera blanket kite lantern shovel teapot backpack telescope doormat canoe
    toaster rake scarf thermometer saddle"""
PARTS = {"train": slice(0, 24), "valid": slice(24, 26), "test": slice(26, 30)}


def rows(part):
    for thing, question in itertools.product(THINGS.split()[part], QUESTIONS):
        yield {"prompt": [{"role": "user", "content": question.format(thing)}]}


def files():
    return {f"{name}.jsonl": as_jsonl(rows(part)) for name, part in PARTS.items()}


if __name__ == "__main__":
    write(FOLDER, files())
