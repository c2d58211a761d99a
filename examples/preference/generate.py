"""Write the data set: python -m examples.preference.generate

Each pair answers a question twice, with the same quantity: metric units are chosen, and American
ones rejected. Validation and test questions are about things that training never mentions.
"""

import itertools
import random
from pathlib import Path

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).with_name("data")

# Questions, things, the range of the metric figure, both units, and the conversion.
QUANTITIES = [
    (
        ["How far away is the {}?", "What is the distance to the {}?", "How far is it to the {}?"],
        "harbour airport lake border castle station farm coast quarry stadium",
        (5, 90, "kilometres", "miles", lambda value: value * 0.62),
    ),
    (
        ["How heavy is the {}?", "What does the {} weigh?", "What is the weight of the {}?"],
        "suitcase crate anvil dog desk sack barrel bicycle engine parcel",
        (5, 45, "kilograms", "pounds", lambda value: value * 2.2),
    ),
    (
        ["How warm is the {}?", "What is the temperature in the {}?", "How hot is the {} now?"],
        "kitchen cellar greenhouse attic garage office pool tent barn lobby",
        (8, 35, "degrees Celsius", "degrees Fahrenheit", lambda value: value * 1.8 + 32),
    ),
    (
        ["How tall is the {}?", "What is the height of the {}?", "How high is the {}?"],
        "tower oak mast chimney crane dam statue cliff lighthouse wall",
        (4, 30, "metres", "feet", lambda value: value * 3.28),
    ),
]
ANSWERS = [" About {} {}.", " Roughly {} {}, I think.", " It is close to {} {}."]
THINGS = {"train": slice(0, 7), "valid": slice(7, 8), "test": slice(8, 10)}


def pairs(rng, part):
    for questions, things, (low, high, metric, american, convert) in QUANTITIES:
        for question, thing, answer in itertools.product(questions, things.split()[part], ANSWERS):
            value = rng.randint(low, high)
            yield {
                "prompt": f"Question: {question.format(thing)}\nAnswer:",
                "chosen": answer.format(value, metric),
                "rejected": answer.format(round(convert(value)), american),
            }


def files():
    rng = random.Random(0)
    return {f"{name}.jsonl": as_jsonl(pairs(rng, part)) for name, part in THINGS.items()}


if __name__ == "__main__":
    write(FOLDER, files())
