"""Write the parcels and the questions about them: python -m examples.lookup.generate

A parcel's cities are drawn at random, so only the tool knows them. The questions have no calls or
replies to imitate: only the reward sees the field `answer`. No parcel is asked about twice.
"""

import json
import random
from pathlib import Path

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).with_name("data")
CITIES = """Paris London Berlin Rome Madrid Vienna Dublin Athens Boston Chicago Tokyo Sydney"""
# The questions about each of a parcel's places. They do not use the tool's words for them.
QUESTIONS = {
    "origin": ["Where was parcel {code} posted?", "Which city sent parcel {code}?"],
    "customs": ["Where was parcel {code} inspected?", "Which city checked parcel {code}?"],
    "depot": ["Where is parcel {code} now?", "Which city is holding parcel {code}?"],
    "target": ["Where is parcel {code} going?", "Which city will receive parcel {code}?"],
}
ROWS = {"train": 400, "valid": 48, "test": 200}


def row(rng, code, parcel):
    place = rng.choice(list(QUESTIONS))
    question = rng.choice(QUESTIONS[place]).format(code=code)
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
            cities = rng.sample(CITIES.split(), len(QUESTIONS))
            parcels[code] = dict(zip(QUESTIONS, cities, strict=True))
            rows.append(row(rng, code, parcels[code]))
        texts[f"{name}.jsonl"] = as_jsonl(rows)
    return texts | {"parcels.json": json.dumps(parcels)}


if __name__ == "__main__":
    write(FOLDER, files())
