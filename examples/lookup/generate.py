"""Write the parcels and the questions about them: python -m examples.lookup.generate

A parcel's cities are drawn at random, so only the tool knows them. The questions have no calls or
replies to imitate: only the reward sees the field `answer`. No parcel is asked about twice.
"""

import json
import random
from pathlib import Path

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).with_name("data")
CITIES = "Paris London Rome Boston Chicago Washington Oxford Cambridge Lincoln Madison"
PLACES = ["origin", "port", "hub", "depot", "destination"]
QUESTIONS = [
    "What is the {place} of parcel {code}?",
    "Which city is parcel {code}'s {place}?",
    "Find the {place} for parcel {code}.",
]
ROWS = {"train": 400, "valid": 48, "test": 100}


def row(rng, code, parcel):
    place = rng.choice(PLACES)
    question = rng.choice(QUESTIONS).format(place=place, code=code)
    return {"prompt": [{"role": "user", "content": question}], "answer": parcel[place]}


def files():
    rng = random.Random(0)
    codes = iter(rng.sample(range(1000, 10_000), sum(ROWS.values())))
    parcels = {}
    texts = {}
    for name, count in ROWS.items():
        rows = []
        for _ in range(count):
            code = str(next(codes))
            cities = rng.sample(CITIES.split(), len(PLACES))
            places = rng.sample(PLACES, len(PLACES))
            parcels[code] = dict(zip(places, cities, strict=True))
            rows.append(row(rng, code, parcels[code]))
        texts[f"{name}.jsonl"] = as_jsonl(rows)
    return texts | {"parcels.json": json.dumps(parcels)}


if __name__ == "__main__":
    write(FOLDER, files())
