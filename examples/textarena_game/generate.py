"""Write the data set: python -m examples.textarena_game.generate

A row is only a seed, which decides the game's secret number. The game writes the prompt.
"""

from pathlib import Path

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).with_name("data")
SEEDS = {"train": range(100), "valid": range(100, 116)}


def files():
    return {
        f"{name}.jsonl": as_jsonl({"seed": seed} for seed in seeds) for name, seeds in SEEDS.items()
    }


if __name__ == "__main__":
    write(FOLDER, files())
