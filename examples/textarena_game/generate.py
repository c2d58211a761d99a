"""Write the data set: python -m examples.textarena_game.generate

Rows differ only in their seed, which decides the secret number. The game adds its rules to the
prompt.
"""

from pathlib import Path

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).with_name("data")
SEEDS = {"train": range(100), "valid": range(100, 116)}
PROMPT = [{"role": "user", "content": "Play this game.\n\n"}]


def files():
    return {
        f"{name}.jsonl": as_jsonl({"prompt": PROMPT, "seed": seed} for seed in seeds)
        for name, seeds in SEEDS.items()
    }


if __name__ == "__main__":
    write(FOLDER, files())
