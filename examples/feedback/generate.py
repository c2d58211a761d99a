"""Write the data set: python -m examples.feedback.generate

Each question of the preference example has one answer here, labelled as good if it is metric.
"""

import random
from pathlib import Path

from examples.jsonl import as_jsonl, write
from examples.preference.generate import THINGS, pairs

FOLDER = Path(__file__).with_name("data")


def rows(rng, part):
    for pair in pairs(rng, part):
        is_good = rng.random() < 0.5
        answer = pair["chosen" if is_good else "rejected"]
        yield {"prompt": pair["prompt"], "completion": answer, "label": is_good}


def files():
    rng = random.Random(0)
    return {f"{name}.jsonl": as_jsonl(rows(rng, part)) for name, part in THINGS.items()}


if __name__ == "__main__":
    write(FOLDER, files())
