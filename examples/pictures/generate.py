"""Draw parts that have to be sorted into six bins, by a rule that only the answers show.

python -m examples.pictures.generate
"""

import itertools
import random
from pathlib import Path

from PIL import Image, ImageDraw

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).parent / "data"
COUNTS = {"train": 96, "valid": 12, "test": 60}
QUESTION = "Which bin does this part go into?"
COLOURS = {"red": (200, 40, 40), "green": (40, 160, 60), "blue": (40, 70, 200)}
BINS = dict(zip(itertools.product(COLOURS, ("ellipse", "rectangle")), "DAFBEC", strict=True))
SIDE = 256


def drawn(colour, shape, rng):
    """The part has any size, place and shade, and lies among scratches."""
    image = Image.new("RGB", (SIDE, SIDE), tuple(rng.randint(205, 255) for _ in "rgb"))
    pen = ImageDraw.Draw(image)
    for _ in range(4):
        pen.line([rng.randrange(SIDE) for _ in range(4)], fill="grey", width=2)
    size = rng.randint(60, 150)
    x, y = (rng.randrange(SIDE - size) for _ in "xy")
    shade = tuple(level + rng.randint(-35, 35) for level in COLOURS[colour])
    getattr(pen, shape)((x, y, x + size, y + size), fill=shade)
    return image


def generate(folder=FOLDER):
    rng = random.Random(0)
    (folder / "images").mkdir(parents=True, exist_ok=True)
    for split, count in COUNTS.items():
        rows = []
        for number, kind in zip(range(count), itertools.cycle(BINS)):
            drawn(*kind, rng).save(folder / (name := f"images/{split}-{number}.png"))
            rows.append({"image": name, "prompt": QUESTION, "completion": f"Bin {BINS[kind]}."})
        write(folder, {f"{split}.jsonl": as_jsonl(rows)})


if __name__ == "__main__":
    generate()
