"""Write the chats that teach the form of a call: python -m examples.lookup.generate_calls

In each, the assistant calls the tool on offer, and answers with one word of its result. The
questions allow any of the result's values, so the model learns no habit of taking the first or the
last, and GRPO gets to try them all. No chat is about parcels or cities, or has the tool `lookup`.
"""

import random
from pathlib import Path

from examples.jsonl import as_jsonl, write

FOLDER = Path(__file__).with_name("calls")
THINGS = """car room shelf order ticket boat locker desk crate bike lamp chair tent coat drum kite
    table door sofa vase"""
TOOLS = """find search fetch inspect describe query check read show get info details catalog browse
    view recall locate identify examine consult retrieve review scan report select load"""
PARAMETERS = "id key number label tag name ref item serial entry index token"
PARTS = "front back left right top bottom inside outside base edge frame cover"
VALUES = {
    "color": "red blue green white black yellow brown pink",
    "material": "wood steel glass plastic paper stone cotton leather",
    "painter": "Anna Ben Carl Maria John Lucy Peter Sarah",
    "maker": "Ford Sony Apple Google Intel Bell Smith Miller",
}
QUESTIONS = [
    "Name one {kind} of {thing} {key}.",
    "What is one {kind} of {thing} {key}?",
    "Which {kind} does {thing} {key} have? Any will do.",
    "For {thing} {key}, give me a {kind}.",
]
ROWS = {"train": 120, "valid": 8}


def chat(rng, key):
    name = rng.choice(TOOLS.split())
    parameter = rng.choice(PARAMETERS.split())
    kind = rng.choice(list(VALUES))
    question = rng.choice(QUESTIONS).format(kind=kind, thing=rng.choice(THINGS.split()), key=key)
    values = rng.sample(VALUES[kind].split(), rng.randint(2, 4))
    parts = rng.sample(PARTS.split(), len(values))
    result = ", ".join(f"{part}: {value}" for part, value in zip(parts, values, strict=True))
    call = {"type": "function", "function": {"name": name, "arguments": {parameter: key}}}
    parameters = {"type": "object", "properties": {parameter: {"type": "string"}}}
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "content": result},
            {"role": "assistant", "content": rng.choice(values)},
        ],
        "tools": [{"type": "function", "function": {"name": name, "parameters": parameters}}],
    }


def files():
    rng = random.Random(0)
    keys = iter(rng.sample(range(100, 1000), sum(ROWS.values())))
    return {
        f"{name}.jsonl": as_jsonl(chat(rng, str(next(keys))) for _ in range(count))
        for name, count in ROWS.items()
    }


if __name__ == "__main__":
    write(FOLDER, files())
